"""Running a quantized model: the fused forward pass, the KV cache, and generation."""
