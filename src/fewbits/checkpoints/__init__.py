"""Reads and writes tensors in files: fewbits' own format, GGUF, and other programs' layouts."""
