"""Running a model's layers as fused steps. `architectures` is the table of what can be fused."""
