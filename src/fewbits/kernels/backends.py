"""Choosing a back end."""

import os
from functools import cache
from importlib import import_module

import torch

from fewbits.errors import InputError
from fewbits.kernels import cpu
from fewbits.kernels.base.interface import NEAREST, Backend, Rounding
from fewbits.kernels.base.tracing import is_traced
from fewbits.kernels.reference import ReferenceBackend
from fewbits.numeric.dtypes import DType

REFERENCE = ReferenceBackend()
TRITON = "triton"
_OLDEST_TRITON = 3, 6
_ON_CPU: dict[str, Backend] = {**cpu.BACKENDS, REFERENCE.name: REFERENCE}
_FASTEST = next(iter(_ON_CPU.values()))


def _named() -> str:
    return os.environ.get("FEWBITS_ISA", "").strip().lower()


def cpu_backend() -> Backend:
    """The fastest that this processor runs, or the one that FEWBITS_ISA names."""
    if not (name := _named()):
        return _FASTEST
    if backend := _ON_CPU.get(name):
        return backend
    if name == TRITON and os.environ.get("TRITON_INTERPRET") == "1" and (backend := _triton()):
        return backend
    raise InputError(f"FEWBITS_ISA is {name!r}, but this machine runs only {', '.join(_ON_CPU)}")


@cache
def _triton() -> Backend | None:
    try:
        version = import_module("triton").__version__
    except ImportError:
        return None
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
        return None
    from fewbits.kernels.triton.backend import TritonBackend

    return TritonBackend()


@cache
def why_no_triton(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"the GPU kernels are for NVIDIA's, not {device.type}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU kernels need compute capability 8.0"
    return None if _triton() else "the GPU kernels need Triton 3.6 or later"


def backend_for(tensor: torch.Tensor) -> Backend:
    if is_traced(tensor):
        return REFERENCE
    if tensor.is_cpu:
        return cpu_backend()
    is_plain = _named() == REFERENCE.name or why_no_triton(tensor.device)
    return REFERENCE if is_plain else _triton() or REFERENCE


def is_on_gpu(tensor: torch.Tensor) -> bool:
    """Whether the Triton kernels serve it, as they do a CPU's tensors in the interpreter."""
    return backend_for(tensor).name == TRITON


def round_to(x: torch.Tensor, dtype: DType, rounding: Rounding = NEAREST) -> torch.Tensor:
    """The float32 values that the matrix `x` has once it is stored in `dtype`."""
    backend = backend_for(x)
    return backend.decode(backend.encode(x, dtype, None, rounding)[0], x.shape[1], dtype, None)
