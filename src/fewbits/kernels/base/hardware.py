"""Tells which dtypes a device multiplies natively. All others are emulated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType

# The first compute capability whose tensor cores multiply each dtype.
_CUDA_CAPABILITIES: dict[DType, tuple[int, int]] = {
    dtypes.float16: (7, 0),
    dtypes.bfloat16: (8, 0),
    dtypes.tf32: (8, 0),
    dtypes.int8: (8, 0),
    dtypes.float8_e4m3fn: (8, 9),
    dtypes.float8_e5m2: (8, 9),
}
_CPU_FEATURES: dict[DType, tuple[str, ...]] = {
    dtypes.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    dtypes.float16: ("avx512_fp16", "amx_fp16"),
}


@cache
def multiplies_in(device: torch.device, dtype: DType) -> bool:
    """Tells whether torch has native matrix products in `dtype` on this device."""
    if dtype in (dtypes.float32, dtypes.float64):
        return True
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        has_instructions = any(features.get(name) for name in _CPU_FEATURES.get(dtype, ()))
        return has_instructions and bool(torch.backends.mkldnn.is_available())
    if device.type != "cuda":
        return dtype in (dtypes.float16, dtypes.bfloat16)
    oldest = _CUDA_CAPABILITIES.get(dtype)
    return oldest is not None and torch.cuda.get_device_capability(device) >= oldest


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Returns float64, or float32 on a device that lacks it, such as an Apple GPU."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


@contextmanager
def tf32_products() -> Iterator[None]:
    """Makes CUDA's float32 matrix products use TF32 tensor cores inside the block."""
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        yield
    finally:
        settings.fp32_precision = before


@contextmanager
def float32_sums() -> Iterator[None]:
    """Keeps cuBLAS from adding the parts of a long 16-bit product in 16 bits."""
    names = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    allowed = [name for name in names if getattr(torch.backends.cuda.matmul, name)]
    for name in allowed:
        setattr(torch.backends.cuda.matmul, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(torch.backends.cuda.matmul, name, True)


def divided(x: torch.Tensor, number: float) -> torch.Tensor:
    """Returns `x / number` as a CPU rounds it. CUDA would multiply by the number's reciprocal."""
    return x / (number if x.is_cpu else x.new_full((), number))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Turns autocast off, on any device that has it."""
    has_autocast = torch.amp.autocast_mode.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if has_autocast else nullcontext()
