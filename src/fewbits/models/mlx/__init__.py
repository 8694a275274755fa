"""What mlx-lm calls a model's tensors and settings, for reading and for export."""
