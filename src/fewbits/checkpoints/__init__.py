"""Tensors in files: finding a checkpoint, and fewbits' own and other programs' safetensors."""
