"""What the CPU's linear kernels accept, and how all other weights are decoded for torch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import round_to
from fewbits.kernels.base.hardware import multiplies_in
from fewbits.kernels.base.interface import Rounding
from fewbits.kernels.native import has_int8_linear
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import FloatDType
from fewbits.numeric.formats import Format
from fewbits.numeric.promotion import holds

_SLAB_ELEMENTS = 1 << 20  # 4 MB once decoded, which is small beside any model
_MANY_ROWS = 16  # With fewer rows, a product is bound by memory and gains nothing from bfloat16.
_MOST_BITS_TO_FOLD = 6  # Rounding to int8 would add much to wider weights' error.
Compute = Format | None


class Int8Options(NamedTuple):
    """How the integer kernel quantizes activations."""

    group: int
    float16_scales: bool
    may_fold: bool


def suits_int8(format: Format, cols: int | None = None) -> bool:
    """Tells whether the integer kernel reads rows of this format, of `cols` or of any length."""
    group = format.block[1]
    fits = group is None or group % cpu.HALF_CHUNK == 0 or (cols is not None and group >= cols)
    return fits and has_int8_linear(format.dtype)


def int8_options(format: Format, compute: Compute, cols: int) -> Int8Options | None:
    """Returns the integer kernel's options for this weight format, or None if it cannot serve."""
    if (
        compute is None
        or (compute.dtype, compute.block[0], compute.asymmetric) != (dtypes.int8, 1, False)
        or compute.scale_dtype not in (dtypes.float16, dtypes.float32)
        or not (suits_int8(compute, cols) and suits_int8(format, cols))
    ):
        return None
    may_fold = compute.fold and format.dtype.bits <= _MOST_BITS_TO_FOLD
    return Int8Options(compute.block[1] or cols, compute.scale_dtype == dtypes.float16, may_fold)


def rounding_of(compute: Compute) -> FloatDType | None:
    """Returns the dtype that an unscaled compute rounds float32 to, if it rounds at all."""
    if compute is None or compute.is_scaled or holds(compute.dtype, dtypes.float32):
        return None
    assert isinstance(compute.dtype, FloatDType)
    return compute.dtype


def round_operand(x: torch.Tensor, dtype: FloatDType) -> torch.Tensor:
    """Rounds a matrix to `dtype` as `cast` would, but keeps a NaN even if `dtype` has none."""
    rounded = round_to(x, dtype, Rounding(saturate=dtype.infinity_code is None))
    return rounded if dtype.nan_code is not None else rounded.masked_fill(x.isnan(), torch.nan)


def hardware_rounding(x: torch.Tensor, weight_dtype: torch.dtype) -> FloatDType | None:
    """Returns bfloat16 if both operands stand for it and this CPU multiplies them faster in it."""
    are_narrow = x.dtype == weight_dtype == torch.bfloat16 and x.is_cpu and len(x) >= _MANY_ROWS
    return dtypes.bfloat16 if are_narrow and multiplies_in(x.device, dtypes.bfloat16) else None


def slabs(weight: Encoded) -> Iterator[tuple[slice, Encoded]]:
    """Splits a weight into runs of rows that are small enough to decode, and yields each one."""
    rows, step = weight.blocks.rows, max(1, _SLAB_ELEMENTS // max(1, weight.blocks.cols))
    for first in range(0, rows, step):
        chosen = torch.arange(first, min(rows, first + step), device=weight.codes.device)
        yield slice(first, first + step), weight.take_rows(chosen)


def decoded_slabs(
    weight: Encoded, rounding: FloatDType | None
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yields the float32 values of each slab, rounded to `rounding` if that is given."""
    for rows, slab in slabs(weight):
        yield rows, slab.decode() if rounding is None else round_operand(slab.decode(), rounding)
