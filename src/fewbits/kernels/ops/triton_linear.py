"""Chooses and launches the Triton kernel for a linear layer, without waiting for the device."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.compat import torch_gpu
from fewbits.kernels.base.hardware import float32_sums, without_autocast
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.native import has_int8_linear
from fewbits.kernels.ops.linear import round_operand
from fewbits.kernels.ops.triton_weights import MIN_DEPTH, Weight, short_tiles, tall_tiles
from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.triton import elementwise, epilogues, products
from fewbits.kernels.triton.backend import group_grid
from fewbits.kernels.triton.elements import Element, element_of
from fewbits.kernels.triton.launch import aligned, capability, launch, power_of_two, sm_count
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import code_type, int8_table
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.numeric.parts import ceil_div
from fewbits.numeric.promotion import holds

_FP8 = {as_dtype(each): each for each in (torch.float8_e4m3fn, torch.float8_e5m2)}
FEW_ROWS = 16  # Up to here, a row's result does not depend on the number of rows.
_MOST_SHORT_ROWS = 64
_MANY_ROWS = 256  # From here on a product is compute-bound, and torch's tuned kernels take it.
_MAX_INT8_COLS = 1 << 17  # A sum of this many int8 products could overflow int32.
_SLAB = 1 << 26  # the most weights that are dequantized at once for torch
Bias = torch.Tensor | None


@dataclass(frozen=True)
class Epilogue:
    """Where a product y goes: out = f(y), out += scale * y, or out = f(out) * y."""

    kind: str  # "store", "add" or "gate"
    activation: str  # f
    scale: float


def _in_tiles(
    kernel: Any, inputs: tuple[torch.Tensor, ...], weight: Weight, bias: Bias, out: torch.Tensor,
    max_depth: int, is_short: bool, then: Epilogue | None = None, **constants: Any,
) -> None:  # fmt: skip
    """Runs `gemm` or `gemm_codes` into `out`, and adds up the partial sums of a split-K launch."""
    height, layout, sms = out.shape[0], weight.layout, sm_count(out.device)
    if is_short:
        grid, sizes = short_tiles(layout, height, max_depth, inputs[0].itemsize, sms)
    else:
        grid, sizes = tall_tiles(layout, height, max_depth, capability(out.device)[0] == 9)
    if grid[1] == 1:
        arguments = *inputs, weight.parts, bias, out, height, out.stride(0)
        launch(kernel, grid, *arguments, THEN=then, **constants, **sizes)
        return
    sums = out.new_empty(grid[1], *out.shape, dtype=torch.float32)
    arguments = *inputs, weight.parts, None, sums, height, out.shape[1]
    launch(kernel, grid, *arguments, THEN=None, **constants, **sizes)
    _epilogue(sums, bias, out, then)


def _epilogue(
    partials: torch.Tensor, bias: Bias, out: torch.Tensor, then: Epilogue | None = None,
    scales: tuple[torch.Tensor, torch.Tensor] | tuple[None, None] = (None, None),
) -> None:  # fmt: skip
    """Sums `partials` over their first axis into `out`, with any row and column scales and bias."""
    splits, height, width = partials.shape
    size = 1024 if splits == 1 else 128
    arguments = partials, *scales, bias, out, height, width, out.stride(0)
    grid = height, ceil_div(width, size)
    launch(epilogues.epilogue, grid, *arguments, THEN=then, SPLITS=splits, SIZE=size)


def linear_float(
    x: torch.Tensor, encoded: Encoded, bias: Bias, rounding: FloatDType | None, dtype: torch.dtype,
    experts: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """Returns `x @ weight.T + bias` in `dtype`, summed in float32.

    Both operands are first rounded to `rounding`, if it is given. Otherwise the weight may be
    rounded to the dtype of `x`. `experts` names each row's matrix and bias in a stack.
    """
    weight = Weight.of(encoded)
    layout, height = weight.layout, len(x)
    if rounding in TORCH_DTYPES:
        x = x.to(TORCH_DTYPES[rounding])
    elif rounding:
        x = round_operand(x.float().contiguous(), rounding)
        x = x.half() if holds(dtypes.float16, rounding) else x
    x = x.contiguous()
    suits_tensor_cores = x.dtype != torch.float32 or rounding == dtypes.tf32
    if experts is not None or (height <= FEW_ROWS and not suits_tensor_cores):
        # A program holds at most 16,384 weights at a time, in at most 32 rows.
        depth = power_of_two(x.shape[1], 32, 4096)
        out = x.new_empty(height, layout.rows, dtype=dtype)
        outputs = min(32, 16384 // depth)
        grid = (height * ceil_div(layout.rows, outputs),)
        constants = {"W": layout, "ROUND": _element(rounding), "OUTPUTS": outputs, "DEPTH": depth}
        launch(products.gemv, grid, x, experts, weight.parts, bias, out, height, **constants)
        return out
    if not suits_tensor_cores or (height >= _MANY_ROWS and x.dtype == dtype != torch.float32):
        return _by_torch(x, weight, bias, rounding, False).to(dtype)
    out = x.new_empty(height, layout.rows, dtype=dtype)
    on_tensor_cores(x, weight, bias, out, height <= _MOST_SHORT_ROWS, rounding)
    return out


def on_tensor_cores(
    x: torch.Tensor, weight: Weight, bias: Bias, out: torch.Tensor, is_short: bool,
    rounding: FloatDType | None = None, then: Epilogue | None = None,
) -> None:  # fmt: skip
    """Multiplies the contiguous `x` in its own dtype, into `out`, whose rows may lie apart.

    is_short: whether to use the tiles for few rows. Given that, a row's result does not depend on
        the other rows.
    """
    layout = weight.layout
    has_exact_codes = weight.format.has_trellis or holds(as_dtype(x.dtype), weight.format.dtype)
    has_row_scales = layout.is_scaled and layout.groups == 1 and not layout.has_offset
    max_depth = 32 if x.dtype == torch.float32 else 512
    _in_tiles(
        products.gemm,
        *((x,), weight, bias, out, max_depth, is_short, then),
        ROUND=_element(rounding, x.dtype),
        SCALE_AFTER_SUM=has_row_scales and has_exact_codes and rounding is None,
    )


def _element(rounding: FloatDType | None, cast: torch.dtype | None = None) -> Element | None:
    """Describes a rounding to a kernel, unless its `cast` of the weight does that anyway."""
    return element_of(rounding) if rounding and not (cast and as_dtype(cast) == rounding) else None


def linear_backward(x: torch.Tensor, encoded: Encoded, rounding: FloatDType | None) -> torch.Tensor:
    """Returns `x @ weight` in the dtype of `x`, with the weight rounded to `rounding` if given."""
    return _by_torch(x, Weight.of(encoded), None, rounding, True)


def _by_torch(
    x: torch.Tensor, weight: Weight, bias: Bias, rounding: FloatDType | None, is_backward: bool
) -> torch.Tensor:
    """Dequantizes the weight to the dtype of `x`, a slab of outputs at a time, for torch."""
    layout, depth, outputs, results = weight.layout, 512, 8, []
    count = layout.cols if is_backward else layout.rows
    step = max(1, _SLAB // x.shape[1] // depth) * depth
    for first in range(0, count, step):
        size = min(step, count - first)
        height, width = (layout.rows, size) if is_backward else (size, layout.cols)
        slab = x.new_empty(height, width)
        corner = (0, first // depth) if is_backward else (first, 0)
        launch(
            products.dequantize,
            (ceil_div(height, outputs) * ceil_div(width, depth),),
            *(slab, weight.parts, *corner, height, width),
            W=layout,
            ROUND=_element(rounding, x.dtype),
            OUTPUTS=outputs,
            DEPTH=depth,
        )
        own_bias = None if bias is None else bias[first : first + size].to(x.dtype)
        with without_autocast(x.device), float32_sums():
            results.append(x @ slab if is_backward else F.linear(x, slab, own_bias))
    return torch.cat(results, 1) if len(results) > 1 else results[0]


def can_quantize_operand(format: Format) -> bool:
    return (
        format.dtype in (dtypes.int8, *_FP8)
        and format.scale_dtype in (dtypes.float16, dtypes.float32)
        and format.block[0] in (1, None)
        and not format.asymmetric
    )


def quantize_operand(
    x: torch.Tensor, format: Format, as_values: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantizes a matrix, and returns its codes and a float32 scale for each group of each row.

    With `as_values`, the dequantized float32 values are returned in place of the codes.
    """
    rows, cols = x.shape
    x, dtype = x.contiguous(), format.dtype
    group = min(format.block[1] or cols, cols)
    out = torch.empty_like(x, dtype=torch.float32 if as_values else torch.uint8)
    scales = x.new_empty(rows, ceil_div(cols, group), dtype=torch.float32)
    tensor_absmax = torch.linalg.vector_norm(x, math.inf) if format.block[0] is None else None
    last_step = dtype.spacing(dtype.max) if isinstance(dtype, FloatDType) else 1
    grid, constants = group_grid(scales.numel(), group)
    launch(
        elementwise.quantize_operand,
        grid,
        *(x, tensor_absmax, out, scales, scales.numel(), cols, group),
        E=element_of(dtype),
        MAX_VALUE=float(dtype.max),
        CLIP_THRESHOLD=dtype.max + last_step / 2,
        FLOAT16_SCALES=format.scale_dtype == dtypes.float16,
        **constants,
    )
    return out, scales


@lru_cache(maxsize=1024)
def mma_type_for(format: Format, compute: Format, cols: int, device: torch.device) -> str | None:
    """Returns the tensor-core type that multiplies the codes of both formats exactly.

    That is "int8", "fp8" or "float16", or None if `linear_quantized` cannot take these formats.
    """
    if (
        not can_quantize_operand(compute)
        or format.offset
        or _max_depth(format, compute, cols) < MIN_DEPTH
    ):
        return None
    codes = code_type(format, compute)
    is_byte = isinstance(codes, IntDType) and holds(dtypes.int8, codes)
    is_fp4 = isinstance(codes, FloatDType) and has_int8_linear(codes)
    if compute.dtype == dtypes.int8 and (is_byte or is_fp4):
        return "int8"
    if compute.dtype in _FP8 and codes in _FP8 and capability(device) >= (8, 9):
        return "fp8"
    return "float16" if _fits_float16(codes) else None


def _fits_float16(codes: DType) -> bool:
    """Tells whether float16 holds a type's listed values exactly, or else its two limits."""
    if codes.bits >= 12:  # Float16 has 11 significant bits.
        return False
    values = getattr(codes, "values", ()) or (codes.min, codes.max)
    exact = torch.tensor(values, dtype=torch.float64, device="cpu").nan_to_num(0, 0, 0)
    return exact.half().double().equal(exact)


def _max_depth(format: Format, compute: Format, cols: int) -> int:
    """Returns the deepest tile, a power of two up to 128, that never crosses a group boundary."""
    groups = (each.block[1] or cols for each in (format, compute))
    return math.gcd(128, *(group for group in groups if group < cols))


def linear_quantized(
    x: torch.Tensor, encoded: Encoded, bias: Bias, compute: Format, dtype: torch.dtype
) -> torch.Tensor:
    """Returns `x @ weight.T + bias` in `dtype`, quantizing `x` to `compute` and multiplying codes.

    `mma_type_for` must accept the two formats. Under integer compute, a codebook must already be
    rounded to int8.
    """
    weight = Weight.of(encoded)
    format, cols = weight.format, x.shape[1]
    codes, scales = quantize_operand(x, compute)
    out = x.new_empty(len(x), encoded.shape[0], dtype=dtype)
    if len(x) >= _MANY_ROWS and _try_torch_matmul(codes, scales, encoded, bias, compute, out):
        return out
    mma_type = mma_type_for(format, compute, cols, x.device)
    code_step = 1.0
    if mma_type == "int8" and isinstance(format.dtype, FloatDType):
        code_step = format.dtype.smallest_subnormal
    elif mma_type == "int8" and isinstance(format.dtype, CodebookDType):
        code_step = float(int8_table(format.dtype)[1])
    _in_tiles(
        products.gemm_codes,
        *((codes, scales), weight, bias, out, _max_depth(format, compute, cols)),
        is_short=len(x) <= _MOST_SHORT_ROWS,
        X=element_of(compute.dtype),
        X_GROUP=min(compute.block[1] or cols, cols),
        MMA_TYPE=mma_type,
        CODE_STEP=code_step,
    )
    return out


def _try_torch_matmul(
    codes: torch.Tensor, scales: torch.Tensor, weight: Encoded, bias: Bias, compute: Format,
    out: torch.Tensor,
) -> bool:  # fmt: skip
    """Fills `out` with torch's int8 or FP8 matmul if one applies, and tells whether it did."""
    format, (outputs, cols) = weight.format, weight.shape
    has_row_scales = format.is_scaled and weight.blocks.groups == scales.shape[1] == 1
    # torch's kernels take no zero point, and need sizes that are multiples of 16.
    if not has_row_scales or format.asymmetric or outputs % 16 or cols % 16:
        return False
    is_int8 = format.dtype == compute.dtype == dtypes.int8 and cols < _MAX_INT8_COLS
    is_fp8 = format.dtype == dtypes.float8_e4m3fn and compute.dtype in _FP8
    # For FP8 with row scales, torch's kernel is relied on only for bfloat16 results on Hopper.
    if not (is_int8 or (is_fp8 and out.dtype == torch.bfloat16 and capability(out.device)[0] == 9)):
        return False
    weight_codes = aligned(weight.codes, 16).T
    weight_scales = weight.blocks.spread(weight.scales())
    if is_int8:
        sums = torch_gpu.int8_matmul(codes.view(torch.int8), weight_codes.view(torch.int8))
        _epilogue(sums[None], bias, out, scales=(scales, weight_scales))
    else:
        operands = codes.view(_FP8[compute.dtype]), weight_codes.view(torch.float8_e4m3fn)
        bias = None if bias is None else bias.to(out.dtype)
        torch_gpu.fp8_matmul(*operands, scales, weight_scales.view(1, -1), bias, out)
    return True
