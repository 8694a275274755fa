"""Operations on stored tensors: linear layers, emulated sums, the cache and fused steps."""
