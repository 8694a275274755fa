"""Exporting a whole model to GGUF, by the table of architectures or like another file."""
