"""Choosing a back end."""

import os

import torch

from fewbits.kernels import cpu
from fewbits.kernels.interface import NEAREST, Backend, Rounding
from fewbits.kernels.reference import ReferenceBackend
from fewbits.kernels.tracing import is_traced
from fewbits.numeric.dtypes import DType

REFERENCE = ReferenceBackend()
_ON_CPU: dict[str, Backend] = {**cpu.BACKENDS, REFERENCE.name: REFERENCE}
_FASTEST = next(iter(_ON_CPU.values()))


def cpu_backend() -> Backend:
    """The fastest that this processor runs, or the one that FEWBITS_ISA names."""
    name = os.environ.get("FEWBITS_ISA")
    if not name:
        return _FASTEST
    if backend := _ON_CPU.get(name.strip().lower()):
        return backend
    raise ValueError(f"FEWBITS_ISA is {name!r}, but this machine runs only {', '.join(_ON_CPU)}")


def backend_for(tensor: torch.Tensor) -> Backend:
    return cpu_backend() if tensor.is_cpu and not is_traced(tensor) else REFERENCE


def round_to(x: torch.Tensor, dtype: DType, rounding: Rounding = NEAREST) -> torch.Tensor:
    """The float32 values that the matrix `x` has once it is stored in `dtype`."""
    backend = backend_for(x)
    return backend.decode(backend.encode(x, dtype, None, rounding)[0], x.shape[1], dtype, None)
