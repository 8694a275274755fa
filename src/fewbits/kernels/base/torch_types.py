"""The dtypes that plain torch tensors hold. Values of any other dtype are packed."""

import torch

from fewbits.numeric.names import as_dtype

TRITON_FLOATS = torch.float16, torch.bfloat16, torch.float32  # what the Triton kernels read
FLOATS = *TRITON_FLOATS, torch.float64
_INTEGERS = "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
TORCH_DTYPES = {as_dtype(d): d for d in (*FLOATS, *(getattr(torch, name) for name in _INTEGERS))}
