"""The operands of a product: their types, and the values that they have in the multiplier.

An operand's last axis is the one that is summed over.
"""

import math
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, Self

import torch

from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.exact import as_float64
from fewbits.kernels.base.interface import NEAREST
from fewbits.kernels.base.trellis import levels_of
from fewbits.kernels.ops.linear import round_operand
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import code_type, int8_table, is_rounded_to_int8, rounded_to_int8
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, TrellisDType
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core import views
from fewbits.tensors.core.encoding import as_matrix
from fewbits.tensors.core.scales import Extents, nearest_scales
from fewbits.tensors.core.views import Stored, View

Operand = Stored | torch.Tensor
Bias = torch.Tensor | None


class ViewKind(Enum):
    """How a weight relates to its storage, as far as the choice of a kernel depends on it."""

    MATRIX = auto()  # a plain matrix, or all of a packed one
    TRANSPOSED = auto()  # the transpose of all of a packed matrix
    SLICE = auto()  # whole groups of a packed tensor, adjacent within each row
    STRIDED_SLICE = auto()  # whole groups, with gaps between the elements of a row
    OTHER = auto()  # a batch of matrices, or a view that cuts through groups


class OperandType(NamedTuple):
    """All that a plan knows about an operand."""

    dtype: torch.dtype
    format: Format | None = None  # None for a plain tensor
    cols: int = 1 << 62  # by default, a row is longer than any group
    view: ViewKind = ViewKind.MATRIX
    is_empty: bool = False
    tiled_for: str | None = None  # the instruction set whose layout the storage has now

    @classmethod
    def of_matrix(cls, encoded: Encoded, dtype: torch.dtype) -> Self:
        """Describes a stored matrix, or any one of a stack."""
        cols, is_empty = encoded.blocks.cols, 0 in encoded.shape
        return cls(dtype, encoded.format, cols, ViewKind.MATRIX, is_empty, encoded.tiled_for)

    @classmethod
    def of_activations(cls, x: Operand) -> Self:
        format = x.encoded.format if isinstance(x, Stored) else None
        return cls(x.dtype, format, is_empty=0 in x.shape)

    def code_type(self, compute: Format | None) -> DType:
        """Returns the type in which this operand's codes enter the multiplier."""
        is_plain_float = self.format is None and self.dtype.is_floating_point
        if compute and (is_plain_float or not compute.is_scaled):
            return code_type(compute, compute)
        return code_type(self.format, compute) if self.format else as_dtype(self.dtype)


def classify(w: Operand) -> tuple[Operand, OperandType]:
    """Returns a weight and its type. A slice comes back as a packed matrix of its own."""
    if isinstance(w, torch.Tensor):
        kind = ViewKind.MATRIX if w.ndim == 2 else ViewKind.OTHER
        return w, OperandType(w.dtype, None, int(w.shape[-1]), kind, 0 in w.shape)
    encoded, view, dtype = w
    if len(w.shape) != 2:
        kind = ViewKind.OTHER
    elif view.is_all_of(encoded):
        kind = ViewKind.MATRIX
    elif view.transposed().is_all_of(encoded):
        kind = ViewKind.TRANSPOSED
    elif rows := view.matrix_of(encoded):
        kind, w = ViewKind.SLICE, whole(encoded.matrix(rows), dtype)
    elif matrix := views.standalone(encoded, view):
        kind = ViewKind.SLICE if view.stride[1] == 1 else ViewKind.STRIDED_SLICE
        w = whole(matrix, dtype)
    else:
        kind = ViewKind.OTHER
    return w, OperandType.of_matrix(w.encoded, dtype)._replace(view=kind)


def whole(encoded: Encoded, dtype: torch.dtype) -> Stored:
    return Stored(encoded, View.contiguous(encoded.shape), dtype)


class Factored(NamedTuple):
    """An operand as codes for a multiplier, and the scales that apply to sums of their products."""

    codes: torch.Tensor  # their values, less the zero point
    scale: torch.Tensor | None = None  # float32, [..., rows, groups]
    group: int = 0

    def span_scales(self, span: int) -> torch.Tensor:
        """Returns the scale of each run of `span` columns. No run may cross a group's end."""
        firsts = torch.arange(0, self.codes.shape[-1], span, device=self.codes.device)
        if self.scale is None:
            return firsts.new_ones(*self.codes.shape[:-1], len(firsts), dtype=torch.float32)
        return self.scale[..., firsts // self.group]


def as_read_by(encoded: Encoded, compute: Format | None) -> Encoded:
    """Returns the same bytes with their codebook rounded to int8, if `compute` is an integer."""
    codebook = encoded.format.dtype
    if not (isinstance(codebook, CodebookDType) and is_rounded_to_int8(codebook, compute)):
        return encoded
    if as_read_by not in encoded.kernels:
        format = replace(encoded.format, dtype=rounded_to_int8(codebook))
        encoded.kernels[as_read_by] = replace(encoded, format=format)
    rounded: Encoded = encoded.kernels[as_read_by]
    return rounded


def entering_values(x: Operand, compute: Format | None) -> torch.Tensor:
    """Returns the values that an operand has under `compute`, with its scales multiplied in."""
    if isinstance(x, Stored):
        x = x._replace(encoded=as_read_by(x.encoded, compute))
        values = views.decode(x.encoded, x.view) if compute else x.values()
    elif compute and compute.is_scaled and x.is_floating_point():
        return _quantized(x, compute, apply_scales=True).codes
    else:
        values = x
    if compute is None or compute.is_scaled or compute.dtype == dtypes.float64:
        return values
    assert isinstance(compute.dtype, FloatDType)
    fits_float32 = values.itemsize <= 2 or values.dtype == torch.float32
    wide = values.float() if fits_float32 else as_float64(values)
    matrix = as_matrix(wide, Blocks(compute, tuple(wide.shape)), wide.dtype)
    return round_operand(matrix, compute.dtype).view(wide.shape)


def entering_codes(x: Operand, compute: Format | None) -> Factored:
    """Returns the codes and scales that an operand has under `compute`."""
    if compute and isinstance(x, torch.Tensor) and compute.is_scaled and x.is_floating_point():
        return _quantized(x, compute, apply_scales=False)
    if isinstance(x, torch.Tensor) or (compute and not compute.is_scaled):
        return Factored(entering_values(x, compute))
    if upright := views.standalone(x.encoded, x.view):
        return _stored_codes(upright, compute)
    if not x.encoded.format.is_scaled or 0 in x.shape:
        return Factored(x.values())
    height = x.encoded.format.block[0] or 1
    if height > 1 and x.view.transposed().is_all_of(x.encoded):
        # A 2-D block is a group along either axis.
        across = _stored_codes(x.encoded, compute)
        return Factored(across.codes.mT, across.span_scales(1).mT[..., ::height], height)
    raise InputError(
        f"this accumulator sums codes, so the groups of {x.encoded.format} must run along the "
        "axis that is summed over; quantize the transpose instead"
    )


def _stored_codes(encoded: Encoded, compute: Format | None) -> Factored:
    if encoded.offset is not None or encoded.transform is not None or encoded.residual:
        raise InputError(
            "this accumulator sums codes, which offsets, residuals or reordered columns do not "
            "allow; accumulate in a float type"
        )
    if isinstance(trellis := encoded.format.dtype, TrellisDType):
        levels = levels_of(encoded.unpacked("codes"), trellis).view(encoded.shape)
        return Factored(levels, encoded.scales().view(*encoded.shape[:-1], 1), encoded.blocks.cols)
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
    """Quantizes a plain operand. A block with a value that is not finite becomes all NaN."""
    blocks, backend = Blocks(format, tuple(x.shape)), backend_for(x)
    matrix = as_matrix(x, blocks)
    extents = Extents.of(matrix, blocks)
    is_finite = extents.largest.isfinite()
    if not (matrix.is_cpu and is_finite.all()):  # The check would stall any other device.
        matrix = matrix.nan_to_num(0, 0, 0)
        extents = Extents.of(matrix, blocks)
    scales = nearest_scales(extents, widen_blocks_alone=True)
    scaling = blocks.scaling(scales.scale, scales.zero_point)
    codes, _ = backend.encode(matrix, format.dtype, scaling, NEAREST)
    scale = blocks.spread(scales.scale.where(is_finite, math.nan))
    scaling = scaling._replace(scale=scale if apply_scales else torch.ones_like(scale))
    values = backend.decode(codes, blocks.cols, format.dtype, scaling).view(x.shape)
    return Factored(values, scale.view(*x.shape[:-1], blocks.groups), blocks.group)
