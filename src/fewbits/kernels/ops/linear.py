"""Products of plain matrices with an encoded one. None makes a float copy of the whole."""

from collections.abc import Iterator

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import backend_for, round_to, why_no_triton
from fewbits.kernels.base.hardware import multiplies_in
from fewbits.kernels.base.interface import Rounding
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import FloatDType
from fewbits.numeric.formats import Format
from fewbits.numeric.promotion import holds

_SLAB_ELEMENTS = 1 << 20
_MANY_ROWS = 16
Compute = Format | None


def suits_int8(format: Format, cols: int | None = None) -> bool:
    """Whether the CPU's integer kernel can read rows of this format."""
    group = format.block[1]
    whole_chunks = group is None or group % cpu.CHUNK == 0 or (cols is not None and group >= cols)
    return whole_chunks and cpu.has_int8_linear(format.dtype)


def int8_options(weight: Encoded, compute: Format | None) -> tuple[int, bool] | None:
    """The activations' group and whether their scales are float16, if the integer kernel serves."""
    cols = weight.blocks.cols
    if (
        compute is None
        or weight.tiled_for is None
        or (compute.dtype, compute.block[0], compute.asymmetric) != (dtypes.int8, 1, False)
        or compute.scale_dtype not in (dtypes.float16, dtypes.float32)
        or not (suits_int8(compute, cols) and suits_int8(weight.format, cols))
    ):
        return None
    return compute.block[1] or cols, compute.scale_dtype == dtypes.float16


def kernel_name(weight: Encoded, compute: Format | None) -> str:
    if weight.tiled_for is None:
        cause = None if weight.codes.is_cpu else why_no_triton(weight.codes.device)
        slow = f"slow; {cause}" if cause else "slow"
        return f"{backend_for(weight.codes).name} decode, then torch's matmul ({slow})"
    threads = "" if cpu.HAS_THREADS else ", on one thread (built without OpenMP)"
    if int8_options(weight, compute):
        return f"{weight.tiled_for} int8{threads}"
    emulating = (
        "" if compute is None or compute.dtype == dtypes.float32 else f" emulating {compute}"
    )
    return f"{weight.tiled_for} float32{emulating}{threads}"


def rounding_of(compute: Compute) -> FloatDType | None:
    """What an unscaled compute rounds float32 to."""
    if compute is None or compute.is_scaled or holds(compute.dtype, dtypes.float32):
        return None
    assert isinstance(compute.dtype, FloatDType)
    return compute.dtype


def round_operand(x: torch.Tensor, dtype: FloatDType) -> torch.Tensor:
    """A NaN stays one, even where `dtype` has none."""
    rounded = round_to(x, dtype, Rounding(saturate=dtype.infinity_code is None))
    return rounded if dtype.nan_code is not None else rounded.masked_fill(x.isnan(), torch.nan)


def own_rounding(x: torch.Tensor, weight_dtype: torch.dtype) -> FloatDType | None:
    """bfloat16, where both operands stand for that and the processor is quicker in it."""
    are_narrow = x.dtype == weight_dtype == torch.bfloat16 and x.is_cpu and len(x) >= _MANY_ROWS
    return dtypes.bfloat16 if are_narrow and multiplies_in(x.device, dtypes.bfloat16) else None


def slabs(weight: Encoded) -> Iterator[tuple[slice, Encoded]]:
    """Runs of rows that are small enough to decode."""
    rows, step = weight.blocks.rows, max(1, _SLAB_ELEMENTS // max(1, weight.blocks.cols))
    for first in range(0, rows, step):
        chosen = torch.arange(first, min(rows, first + step), device=weight.codes.device)
        yield slice(first, first + step), weight.take_rows(chosen)


def _decoded(slab: Encoded, round_weight: FloatDType | None, dtype: torch.dtype) -> torch.Tensor:
    values = slab.decode()
    return (values if round_weight is None else round_operand(values, round_weight)).to(dtype)


def linear_float(
    x: torch.Tensor, weight: Encoded, bias: torch.Tensor | None, round_weight: FloatDType | None
) -> torch.Tensor:
    """x @ weight.T + bias, in float32 or float64, with the decoded weight rounded if asked."""
    if weight.tiled_for is not None and x.dtype == torch.float32:
        return weight.native.linear_float(x, bias, round_weight)
    out = x.new_empty(len(x), weight.blocks.rows)
    for rows, slab in slabs(weight):
        out[:, rows] = x @ _decoded(slab, round_weight, x.dtype).T
    return out if bias is None else out.add_(bias)


def combine_rows(x: torch.Tensor, weight: Encoded, round_weight: FloatDType | None) -> torch.Tensor:
    """x @ weight, in float32 or float64: the product that a backward pass needs."""
    if weight.tiled_for is not None and x.dtype != torch.float64:
        return weight.native.combine_rows(x, round_weight)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    out = x.new_zeros(len(x), weight.blocks.cols)
    for rows, slab in slabs(weight):
        out.addmm_(x[:, rows], _decoded(slab, round_weight, x.dtype))
    return out
