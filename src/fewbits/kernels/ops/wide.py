"""Casts to float64, bool and the wide integers, which do not go through the float32 kernels."""

import math
from collections.abc import Callable

import torch

from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.exact import as_float64, exact_integers
from fewbits.kernels.base.interface import Rounding
from fewbits.kernels.base.memory import empty_like
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.cpu import CpuBackend
from fewbits.kernels.reference import rounds_away
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.names import as_dtype
from fewbits.numeric.promotion import holds

_PIECE = 1 << 17  # few enough elements that their rounded copy stays in the cache
_TORCH_ROUNDINGS: dict[str, Callable[..., torch.Tensor]] = {
    "nearest_even": torch.round,
    "toward_zero": torch.trunc,
    "up": torch.ceil,
    "down": torch.floor,
}


def is_wide(dtype: DType) -> bool:
    is_wide_integer = isinstance(dtype, IntDType) and dtype.bits > 16
    return is_wide_integer or dtype in (dtypes.float64, dtypes.boolean)


def torch_agrees(x: torch.Tensor, dtype: DType, rounding: Rounding) -> bool:
    """Tells whether torch's own conversion to a wide dtype gives the requested result."""
    if not dtype.is_floating_point:
        return is_wide(dtype) and not x.is_floating_point() and holds(dtype, as_dtype(x))
    return dtype == dtypes.float64 and rounding.mode == "nearest_even" and not rounding.saturate


def converted(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    """Returns a contiguous copy of `x`, converted by torch."""
    return empty_like(x, TORCH_DTYPES[dtype]).copy_(x)


def cast_wide(x: torch.Tensor, dtype: DType, rounding: Rounding) -> tuple[torch.Tensor, bool]:
    """Returns `x` as a plain tensor of `dtype`, and whether `dtype` could express every value."""
    if dtype == dtypes.float64:
        return _to_float64(x, rounding), True
    if dtype != dtypes.boolean and (plain := _to_integers_in_range(x, dtype, rounding)) is not None:
        return plain, True
    inexpressible = x.isnan()
    if dtype == dtypes.boolean:
        result = x != 0
    else:
        result, outside = _to_integers(x, dtype, rounding)
        if not rounding.saturate:
            inexpressible = inexpressible | outside
    return result, x.is_meta or not inexpressible.any()


def _to_float64(x: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    if x.is_floating_point() or x.itemsize < 8:
        wide = x.to(torch.float64, copy=True)
        return wide.clamp_(dtypes.float64.min, dtypes.float64.max) if rounding.saturate else wide
    # A 64-bit integer may lie between two float64s, and torch rounds only to the nearest.
    nearest, error = exact_integers(x)
    negative, size, excess = nearest < 0, nearest.abs(), error * nearest.sign()
    below = size.where(excess >= 0, size.nextafter(size.new_zeros(())))
    step = below.nextafter(size.new_full((), math.inf)) - below
    fraction = (size - below + excess) / step
    away = rounds_away(fraction, below.view(torch.int64), negative, rounding)
    return torch.where(away, below + step, below).copysign(nearest)


def _to_integers_in_range(x: torch.Tensor, dtype: DType, rounding: Rounding) -> torch.Tensor | None:
    """Casts in at most two passes over memory. Returns None if `_to_integers` is needed."""
    round_values = _TORCH_ROUNDINGS.get(rounding.mode)
    if round_values is None or x.is_meta or x.numel() == 0 or not x.is_signed():
        return None
    backend = backend_for(x)
    is_usual = (x.dtype, dtype, rounding.mode) == (torch.float32, dtypes.int32, "nearest_even")
    if is_usual and isinstance(backend, CpuBackend):
        return backend.round_to_int32(x)
    low, high = (end.item() for end in x.aminmax())
    if not dtype.min <= low <= high <= dtype.max:
        return None
    if not x.is_floating_point():
        return converted(x, dtype)
    out = empty_like(x, TORCH_DTYPES[dtype])
    for part, values in zip(out.view(-1).split(_PIECE), x.reshape(-1).split(_PIECE), strict=True):
        part.copy_(round_values(values))
    return out


def _to_integers(
    x: torch.Tensor, dtype: DType, rounding: Rounding
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the saturated integers, and a mask of the values that were out of range."""
    whole, target = as_float64(x), TORCH_DTYPES[dtype]
    if x.is_floating_point():
        below = whole.abs().nan_to_num(0).floor()
        away = rounds_away(whole.abs() - below, (below % 2).long(), whole < 0, rounding)
        x = whole = (below + away).copysign(whole)
    too_low, too_high = whole < dtype.min, whole >= float(dtype.max + 1)
    bits = x.to(target).long()
    top = -1 if target == torch.uint64 else dtype.max  # as the bits of an int64
    saturated = bits.masked_fill(too_low, dtype.min).masked_fill(too_high, top)
    return saturated.to(target), too_low | too_high
