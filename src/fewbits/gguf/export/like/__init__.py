"""Matching the tensors of a GGUF file to the parameters of a model, for `--like`."""
