"""How an operand enters a multiplication. Its last axis is the one that is summed over."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.exact import as_float64
from fewbits.kernels.base.interface import NEAREST
from fewbits.kernels.ops.linear import round_operand
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import code_type, int8_table, is_rounded_to_int8, rounded_to_int8
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core import views
from fewbits.tensors.core.encoding import as_matrix
from fewbits.tensors.core.scales import Extents, nearest_scales
from fewbits.tensors.core.views import Stored, View


class Factored(NamedTuple):
    """Codes that a multiplier takes, and the scales that apply to their sums."""

    codes: torch.Tensor  # their values, less the zero point
    scale: torch.Tensor | None = None  # float32, [..., rows, groups]
    group: int = 0

    def span_scales(self, span: int) -> torch.Tensor:
        firsts = torch.arange(0, self.codes.shape[-1], span, device=self.codes.device)
        if self.scale is None:
            return firsts.new_ones(*self.codes.shape[:-1], len(firsts), dtype=torch.float32)
        return self.scale[..., firsts // self.group]


def _quantizes(x: Stored | torch.Tensor, compute: Format | None) -> bool:
    is_plain_float = isinstance(x, torch.Tensor) and x.is_floating_point()
    return is_plain_float and compute is not None and compute.is_scaled


def entering_type(x: Stored | torch.Tensor, compute: Format | None) -> DType:
    """The type of the codes that enter."""
    if compute and (_quantizes(x, compute) or not compute.is_scaled):
        return code_type(compute, compute)
    return code_type(x.encoded.format, compute) if isinstance(x, Stored) else as_dtype(x.dtype)


def as_read_by(encoded: Encoded, compute: Format | None) -> Encoded:
    """Integer compute reads a codebook as int8."""
    codebook = encoded.format.dtype
    if not (isinstance(codebook, CodebookDType) and is_rounded_to_int8(codebook, compute)):
        return encoded
    if as_read_by not in encoded.kernels:
        format = replace(encoded.format, dtype=rounded_to_int8(codebook))
        encoded.kernels[as_read_by] = replace(encoded, format=format)
    rounded: Encoded = encoded.kernels[as_read_by]
    return rounded


def entering_values(x: Stored | torch.Tensor, compute: Format | None) -> torch.Tensor:
    """With their scales multiplied in, in a dtype that holds them."""
    if isinstance(x, Stored):
        x = x._replace(encoded=as_read_by(x.encoded, compute))
        values = views.decode(x.encoded, x.view) if compute else x.values()
    elif compute and _quantizes(x, compute):
        return _quantized(x, compute, apply_scales=True).codes
    else:
        values = x
    if compute is None or compute.is_scaled or compute.dtype == dtypes.float64:
        return values
    assert isinstance(compute.dtype, FloatDType)
    wide = (
        values.float()
        if values.itemsize <= 2 or values.dtype == torch.float32
        else as_float64(values)
    )
    matrix = as_matrix(wide, Blocks(compute, tuple(wide.shape)), wide.dtype)
    return round_operand(matrix, compute.dtype).view(wide.shape)


def entering_codes(x: Stored | torch.Tensor, compute: Format | None) -> Factored:
    if compute and isinstance(x, torch.Tensor) and _quantizes(x, compute):
        return _quantized(x, compute, apply_scales=False)
    if isinstance(x, torch.Tensor) or (compute and not compute.is_scaled):
        return Factored(entering_values(x, compute))
    if upright := views.standalone(x.encoded, x.view):
        return _stored_codes(upright, compute)
    if not x.encoded.format.is_scaled or 0 in x.shape:
        return Factored(x.values())
    height = x.encoded.format.block[0] or 1
    if height > 1 and x.view.transposed().is_all_of(x.encoded):  # of 2-D blocks
        across = _stored_codes(x.encoded, compute)
        return Factored(across.codes.mT, across.span_scales(1).mT[..., ::height], height)
    raise InputError(
        f"this accumulator sums codes, so the groups of {x.encoded.format} must run along the "
        "axis that is summed over; quantize the transpose instead"
    )


def _stored_codes(encoded: Encoded, compute: Format | None) -> Factored:
    if encoded.offset is not None or encoded.order is not None:
        raise InputError(
            "this accumulator sums codes, which offsets or reordered columns do not allow; "
            "accumulate in a float type"
        )
    blocks, dtype, step = encoded.blocks, encoded.format.dtype, 1.0
    if isinstance(dtype, CodebookDType) and is_rounded_to_int8(dtype, compute):
        integers, step = int8_table(dtype)
        dtype = CodebookDType(tuple(map(float, integers)))
    codes = encoded.packed().codes
    ones = torch.ones(blocks.block_rows, blocks.groups, dtype=torch.float32, device=codes.device)
    scaling = blocks.scaling(ones, encoded.zero_points())
    values = backend_for(codes).decode(codes, blocks.cols, dtype, scaling).view(encoded.shape)
    if not encoded.format.is_scaled and step == 1:
        return Factored(values)
    scale = blocks.spread(encoded.scales() if encoded.format.is_scaled else ones) * step
    return Factored(values, scale.view(*encoded.shape[:-1], blocks.groups), blocks.group)


def _quantized(x: torch.Tensor, format: Format, apply_scales: bool) -> Factored:
    """A block with a value that is not finite becomes NaN, as does every output that it reaches."""
    blocks, backend = Blocks(format, tuple(x.shape)), backend_for(x)
    matrix = as_matrix(x, blocks)
    extents = Extents.of(matrix, blocks)
    is_finite = extents.largest.isfinite()
    if not (matrix.is_cpu and is_finite.all()):  # another device is not waited for
        matrix = matrix.nan_to_num(0, 0, 0)
        extents = Extents.of(matrix, blocks)
    scales = nearest_scales(extents, widen_blocks_alone=True)
    scaling = blocks.scaling(scales.scale, scales.zero_point)
    codes, _ = backend.encode(matrix, format.dtype, scaling, NEAREST)
    scale = blocks.spread(scales.scale.where(is_finite, math.nan))
    scaling = scaling._replace(scale=scale if apply_scales else torch.ones_like(scale))
    values = backend.decode(codes, blocks.cols, format.dtype, scaling).view(x.shape)
    return Factored(values, scale.view(*x.shape[:-1], blocks.groups), blocks.group)


def whole(encoded: Encoded, dtype: torch.dtype) -> Stored:
    return Stored(encoded, View.contiguous(encoded.shape), dtype)
