"""The Triton back end. It is imported only once a tensor needs it, as Triton is optional."""
