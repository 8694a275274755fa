"""A transformers model's architecture and generation config, in GGUF's terms."""
