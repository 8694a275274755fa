"""The back end in Triton. Its modules are imported only once a tensor is on a CUDA device."""
