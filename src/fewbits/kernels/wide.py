"""Casts to float64, bool and the wide integers, whose values float32 cannot carry."""

import math

import torch

from fewbits.kernels.exact import as_float64, exact_integers
from fewbits.kernels.interface import Rounding
from fewbits.kernels.reference import rounds_away
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, IntDType


def is_wide(dtype: DType) -> bool:
    is_wide_integer = isinstance(dtype, IntDType) and dtype.bits > 16
    return is_wide_integer or dtype in (dtypes.float64, dtypes.boolean)


def cast_wide(x: torch.Tensor, dtype: DType, rounding: Rounding) -> tuple[torch.Tensor, bool]:
    """A plain tensor, and whether `dtype` could express every value."""
    if dtype == dtypes.float64:
        return _to_float64(x, rounding), True
    inexpressible = x.isnan()
    if dtype == dtypes.boolean:
        result = x != 0
    else:
        result, outside = _to_integers(x, dtype, rounding)
        inexpressible = inexpressible if rounding.saturate else inexpressible | outside
    return result, x.is_meta or not inexpressible.any()


def _to_float64(x: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    if x.is_floating_point() or x.itemsize < 8:
        wide = x.to(torch.float64, copy=True)
        return wide.clamp_(dtypes.float64.min, dtypes.float64.max) if rounding.saturate else wide
    nearest, error = exact_integers(x)
    negative, size, excess = nearest < 0, nearest.abs(), error * nearest.sign()
    below = size.where(excess >= 0, size.nextafter(size.new_zeros(())))
    step = below.nextafter(size.new_full((), math.inf)) - below
    fraction = (size - below + excess) / step
    away = rounds_away(fraction, below.view(torch.int64), negative, rounding)
    return (below + away * step).copysign(nearest)


def _to_integers(
    x: torch.Tensor, dtype: DType, rounding: Rounding
) -> tuple[torch.Tensor, torch.Tensor]:
    whole, target = as_float64(x), getattr(torch, dtype.name)
    if x.is_floating_point():
        below = whole.abs().nan_to_num(0).floor()
        away = rounds_away(whole.abs() - below, (below % 2).long(), whole < 0, rounding)
        x = whole = (below + away).copysign(whole)
    too_low, too_high = whole < dtype.min, whole >= float(dtype.max + 1)
    bits = x.to(target).long()
    top = -1 if target == torch.uint64 else dtype.max  # as the bits of an int64
    return bits.masked_fill(too_low, dtype.min).masked_fill(too_high, top).to(
        target
    ), too_low | too_high
