"""Linear layers on a GPU: choosing a kernel and its tiles. Nothing here waits for the device."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.cpu import has_int8_linear
from fewbits.kernels.ops.linear import round_operand
from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.triton import elementwise, products
from fewbits.kernels.triton.backend import by_groups
from fewbits.kernels.triton.elements import Element, element_of, table_of
from fewbits.kernels.triton.launch import (
    aligned,
    capability,
    ceil_div,
    launch,
    power_of_two,
    processors,
)
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import code_type, int8_table
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.promotion import holds

_FP8 = {dtypes.float8_e4m3fn: torch.float8_e4m3fn, dtypes.float8_e5m2: torch.float8_e5m2}
_MANY_ROWS = 256  # from which torch's own integer and FP8 products take over
Bias = torch.Tensor | None


@dataclass(frozen=True)
class Layout:
    rows: int
    cols: int
    group: int
    groups: int
    block_height: int  # the rows that share a scale; 0 is all of them
    codes: Element
    scales: Element
    is_scaled: bool
    has_zero_point: bool
    has_offset: bool
    has_outer_scale: bool


class Weight:
    """A packed matrix as the kernels take it. Its columns are in their stored order."""

    def __init__(self, encoded: Encoded) -> None:
        self.format, blocks = encoded.format, encoded.blocks
        parts = {name: aligned(part, 4) for name, part in encoded.parts.items()}
        codes, table = parts["codes"], table_of(self.format.dtype, encoded.codes.device)
        optional = [parts.get(name) for name in ("scale", "zero_point", "offset", "outer_scale")]
        # A part that is absent is never read, so any pointer stands in for it.
        self.parts = tuple(codes if part is None else part for part in (codes, table, *optional))
        self.layout = Layout(
            *(blocks.rows, blocks.cols, blocks.group, blocks.groups, self.format.block[0] or 0),
            element_of(self.format.dtype),
            element_of(self.format.scale_dtype or dtypes.float32),
            *(part is not None for part in optional),
        )

    @classmethod
    def of(cls, encoded: Encoded) -> "Weight":
        if cls not in encoded.kernels:
            encoded.kernels[cls] = cls(encoded.packed())
        weight: Weight = encoded.kernels[cls]
        return weight


@lru_cache(maxsize=4096)
def _tiles(height: int, layout: Layout, deepest: int, units: int) -> tuple[tuple[int, int], Any]:
    """Where the tiles are too few to keep the GPU busy, the columns are shared out as well."""
    rows, outputs = power_of_two(height, 16, 128), 64 if height <= 64 else 128
    depth = power_of_two(layout.cols, 32, min(deepest, 128 if height <= 32 else 256))
    tiles, steps = (
        ceil_div(height, rows) * ceil_div(layout.rows, outputs),
        ceil_div(layout.cols, depth),
    )
    each = ceil_div(steps, max(1, min(8, 4 * units // tiles if height <= 64 else 1, steps // 2)))
    shape = {"ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth, "STEPS": each}
    return (tiles, ceil_div(steps, each)), shape | {"num_warps": outputs // 16, "num_stages": 3}


def _in_tiles(
    kernel: Any, inputs: tuple[torch.Tensor, ...], weight: Weight, bias: Bias, out: torch.Tensor,
    deepest: int, **constants: Any,
) -> None:  # fmt: skip
    programs, shape = _tiles(len(out), weight.layout, deepest, processors(out.device))
    is_split = programs[1] > 1
    sums = out.new_empty(programs[1], *out.shape, dtype=torch.float32) if is_split else out
    arguments = *inputs, weight.parts, None if is_split else bias, sums, len(out)
    launch(kernel, programs, *arguments, W=weight.layout, **constants, **shape)
    if is_split:
        _finish(sums, (None, None), bias, out)


def _finish(planes: torch.Tensor, scales: tuple[Bias, Bias], bias: Bias, out: torch.Tensor) -> None:
    count, sizes = out.numel(), {"WIDTH": out.shape[1], "PLANES": len(planes), "SIZE": 1024}
    launch(products.finish, (ceil_div(count, 1024),), planes, *scales, bias, out, count, **sizes)


def linear_float(
    x: torch.Tensor, encoded: Encoded, bias: Bias, rounding: FloatDType | None, dtype: torch.dtype
) -> torch.Tensor:
    """x @ weight.T + bias, summed in float32, with both rounded if asked.

    Tensor cores take the weight in the type of x.
    """
    weight, out = Weight.of(encoded), x.new_empty(len(x), encoded.shape[0], dtype=dtype)
    if rounding in TORCH_DTYPES:
        x = x.to(TORCH_DTYPES[rounding])
    elif rounding:
        x = round_operand(x.float().contiguous(), rounding)
        x = x.half() if holds(dtypes.float16, rounding) else x
    x, element = x.contiguous(), rounding and element_of(rounding)
    if len(x) == 1:
        depth = power_of_two(x.shape[1], 32, 4096)
        shape = {"OUTPUTS": 16384 // max(depth, 512), "DEPTH": depth}
        programs = (ceil_div(out.shape[1], shape["OUTPUTS"]),)
        arguments = x, weight.parts, bias, out
        launch(products.vector, programs, *arguments, W=weight.layout, ROUND=element, **shape)
        return out
    is_wide = x.dtype == torch.float32
    _in_tiles(
        products.matrix,
        (x,),
        weight,
        bias,
        out,
        deepest=32 if is_wide else 128 if len(x) <= 64 else 64,
        ROUND=None if rounding in TORCH_DTYPES else element,
        PRECISION="tf32" if rounding == dtypes.tf32 else "ieee",
    )
    return out


def combine_rows(x: torch.Tensor, encoded: Encoded, rounding: FloatDType | None) -> torch.Tensor:
    """x @ weight, in the type of x."""
    weight, out = Weight.of(encoded), x.new_empty(len(x), encoded.shape[1])
    rows, width = power_of_two(len(x), 16, 128), 64 if x.dtype == torch.float32 else 128
    launch(
        products.backward,
        (ceil_div(len(x), rows) * ceil_div(out.shape[1], width),),
        *(x.contiguous(), weight.parts, out, len(x)),
        W=weight.layout,
        ROUND=None
        if not rounding or TORCH_DTYPES.get(rounding) == x.dtype
        else element_of(rounding),
        ROWS=rows,
        WIDTH=width,
        DEPTH=32,
        num_warps=8 if rows == 128 else 4,
    )
    return out


def quantizes_to(format: Format) -> bool:
    """Whether `quantize_operand` can."""
    return (
        format.dtype in (dtypes.int8, *_FP8)
        and format.scale_dtype in (dtypes.float16, dtypes.float32)
        and format.block[0] in (1, None)
        and not format.asymmetric
    )


def quantize_operand(
    x: torch.Tensor, format: Format, as_values: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, or their values; and a float32 scale for each group of each row."""
    x, (rows, cols), dtype = x.contiguous(), x.shape, format.dtype
    group = min(format.block[1] or cols, cols)
    out = torch.empty_like(x, dtype=torch.float32 if as_values else torch.uint8)
    scales = x.new_empty(rows, ceil_div(cols, group), dtype=torch.float32)
    largest = torch.linalg.vector_norm(x, math.inf) if format.block[0] is None else None
    last_step = dtype.spacing(dtype.max) if isinstance(dtype, FloatDType) else 1
    programs, shape = by_groups(scales.numel(), group)
    launch(
        elementwise.quantize_operand,
        programs,
        *(x, largest, out, scales, scales.numel(), cols, group),
        E=element_of(dtype),
        REACH=float(dtype.max),
        CLIPS_PAST=dtype.max + last_step / 2,
        HALF_SCALES=format.scale_dtype == dtypes.float16,
        **shape,
    )
    return out, scales


@lru_cache(maxsize=1024)
def unit_for(format: Format, compute: Format, cols: int, device: torch.device) -> str | None:
    """The tensor cores' type that takes the codes of both exactly, if there is one."""
    if not quantizes_to(compute) or format.offset or _span(format, compute, cols) < 32:
        return None
    codes: DType = code_type(format, compute)
    is_byte = isinstance(codes, IntDType) and holds(dtypes.int8, codes)
    is_fp4 = isinstance(codes, FloatDType) and has_int8_linear(codes)
    if compute.dtype == dtypes.int8 and (is_byte or is_fp4):
        return "int8"
    if compute.dtype in _FP8 and codes in _FP8 and capability(device) >= (8, 9):
        return "fp8"
    values = getattr(codes, "values", ()) or ((codes.min, codes.max) if codes.bits < 12 else (1e9,))
    exact = torch.tensor(values, dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0)
    return "float16" if exact.half().double().equal(exact) else None


def _span(format: Format, compute: Format, cols: int) -> int:
    """The most columns, as a power of two, that no group ends inside."""
    groups = (each.block[1] or cols for each in (format, compute))
    return math.gcd(128, *(group for group in groups if group < cols))


def linear_coded(
    x: torch.Tensor, encoded: Encoded, bias: Bias, compute: Format, dtype: torch.dtype
) -> torch.Tensor:
    """For formats that have a `unit_for`. A codebook must be as integer compute reads it."""
    weight, (codes, scales) = Weight.of(encoded), quantize_operand(x, compute)
    format, cols, step = weight.format, x.shape[1], 1.0
    unit, out = (
        unit_for(format, compute, cols, x.device),
        x.new_empty(len(x), encoded.shape[0], dtype=dtype),
    )
    if len(x) >= _MANY_ROWS and _by_torch(codes, scales, encoded, bias, compute, out):
        return out
    if unit == "int8" and isinstance(format.dtype, FloatDType):
        step = format.dtype.smallest_subnormal
    elif unit == "int8" and isinstance(format.dtype, CodebookDType):
        step = float(int8_table(format.dtype)[1])
    _in_tiles(
        products.coded,
        (codes, scales),
        weight,
        bias,
        out,
        deepest=_span(format, compute, cols),
        X=element_of(compute.dtype),
        X_GROUP=min(compute.block[1] or cols, cols),
        UNIT=unit,
        STEP=step,
    )
    return out


def _by_torch(
    codes: torch.Tensor, scales: torch.Tensor, weight: Encoded, bias: Bias, compute: Format,
    out: torch.Tensor,
) -> bool:  # fmt: skip
    """Fills `out`, if torch has a kernel for these."""
    format, (outputs, cols) = weight.format, weight.shape
    is_by_rows = format.is_scaled and weight.blocks.groups == scales.shape[1] == 1
    if not is_by_rows or format.asymmetric or outputs % 16 or cols % 16:
        return False
    is_int8 = format.dtype == compute.dtype == dtypes.int8 and cols < 1 << 17  # or int32 overflows
    is_fp8 = format.dtype == dtypes.float8_e4m3fn and compute.dtype in _FP8
    if not (is_int8 or (is_fp8 and out.dtype == torch.bfloat16 and capability(out.device)[0] == 9)):
        return False
    left, right = codes, aligned(weight.codes, 16)
    own_scales = weight.blocks.spread(weight.scales())
    if is_int8:
        sums = torch._int_mm(left.view(torch.int8), right.view(torch.int8).T)
        _finish(sums[None], (scales, own_scales), bias, out)
        return True
    left, right = left.view(_FP8[compute.dtype]), right.view(torch.float8_e4m3fn)  # type: ignore[index]
    bias = None if bias is None else bias.to(out.dtype)
    torch._scaled_mm(
        left, right.T, scales, own_scales.view(1, -1), bias, out_dtype=out.dtype, out=out
    )
    return True
