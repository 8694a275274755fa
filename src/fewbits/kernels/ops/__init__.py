"""Operations on stored tensors: linear layers, emulated sums, searches and the cache."""
