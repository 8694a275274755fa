"""The GGUF container, its block types and its tokenizers."""
