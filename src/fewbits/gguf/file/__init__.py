"""The GGUF container, its block types and its tokenizers, with no knowledge of models."""
