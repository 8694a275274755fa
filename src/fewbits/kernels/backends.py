"""Chooses the back end that runs the kernels for a tensor."""

import os
from functools import cache
from importlib import import_module

import torch

from fewbits.errors import InputError
from fewbits.kernels import cpu
from fewbits.kernels.base.interface import NEAREST, Backend, Rounding
from fewbits.kernels.base.tracing import is_traced
from fewbits.kernels.native import chosen_isa
from fewbits.kernels.reference import ReferenceBackend
from fewbits.numeric.dtypes import DType

REFERENCE = ReferenceBackend()
TRITON = "triton"
_OLDEST_TRITON = 3, 6
_ON_CPU: dict[str, Backend] = {**cpu.BACKENDS, REFERENCE.name: REFERENCE}


def cpu_backend() -> Backend:
    """Returns the back end that FEWBITS_ISA names, or else the fastest for this processor."""
    if backend := _ON_CPU.get(name := chosen_isa()):
        return backend
    if name == TRITON and os.environ.get("TRITON_INTERPRET") == "1" and (backend := _triton()):
        return backend
    raise InputError(
        f"FEWBITS_ISA is {name!r}, but this build runs only {', '.join(_ON_CPU)} here. To compile "
        "all the kernels that this processor runs, install with FEWBITS_INSTRUCTION_SETS=supported"
    )


@cache
def _triton() -> Backend | None:
    """Returns the Triton back end, or None if Triton is missing or too old."""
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
    """Returns the reason why the Triton kernels cannot run on a device, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return f"the GPU kernels are for NVIDIA's, not {device.type}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU kernels need compute capability 8.0"
    return None if _triton() else "the GPU kernels need Triton 3.6 or later"


def backend_for(tensor: torch.Tensor) -> Backend:
    """Returns the fastest back end for a tensor. Only the reference can be traced."""
    if is_traced(tensor):
        return REFERENCE
    if tensor.is_cpu:
        return cpu_backend()
    if chosen_isa() == REFERENCE.name or why_no_triton(tensor.device):
        return REFERENCE
    return _triton() or REFERENCE


def round_to(x: torch.Tensor, dtype: DType, rounding: Rounding = NEAREST) -> torch.Tensor:
    """Rounds the matrix `x` to `dtype`, and returns the result as float32."""
    backend = backend_for(x)
    packed, _ = backend.encode(x, dtype, None, rounding)
    return backend.decode(packed, x.shape[1], dtype, None)
