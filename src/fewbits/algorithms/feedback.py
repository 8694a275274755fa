"""Rounding with error feedback (GPTQ): each column makes up for those rounded before it.

With inputs X and the Hessian H = X^T X, a change d to a row of weights adds d H d^T to the squared
error of the outputs. Let H = L L^T. Columns are rounded from the last to the first, and each is
first shifted to cancel the errors of those already rounded, as weighted by L. The cost is then the
sum over columns j of the squared rounding error times the pivot L_jj^2.
"""

from collections.abc import Callable, Iterable

import torch

from fewbits.algorithms.group_feedback import group_kept_together, round_groups, scales_to_fill
from fewbits.algorithms.hessians import SLICE_ELEMENTS, Basis, HessianFactor
from fewbits.algorithms.methods import choose_scales
from fewbits.numeric.formats import Format
from fewbits.tensors import round_to
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.scales import Scales
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.trellis import rotation_for
from fewbits.tensors.core.weights import from_storage

# The errors of this many columns reach all later columns in one matrix product, as in GPTQ's
# "lazy batch updates".
_BLOCK_COLUMNS = 128

# Takes a column and its index, and returns the values that the column has once it is quantized.
_ColumnRounding = Callable[[torch.Tensor, int], torch.Tensor]


def uses_feedback(format: Format) -> bool:
    """Returns False for an unscaled format of 16 bits or more, which has too little error."""
    return format.is_scaled or format.dtype.bits < 16


def basis_for(weight: torch.Tensor, format: Format) -> Basis:
    """Returns the basis in which the Hessians of this weight must be factored."""
    return rotation_for(weight) if format.has_trellis else group_kept_together(format)


def quantize_with_feedback(
    weight: torch.Tensor,
    format: Format,
    importance: torch.Tensor | None,
    hessian_factors: Iterable[HessianFactor | None],
    parts: int,
    outer_scale: torch.Tensor | None = None,
) -> Tensor:
    """Quantizes the float32 `weight` by GPTQ, and overwrites it in doing so.

    The rows form `parts` equal ranges, a convolution's groups, each with its own Hessian factor,
    which keeps `group_kept_together(format)` columns together. A range whose factor is None gets no
    feedback. Short groups get their scales as they are rounded. Other scales are searched for
    first, with columns weighted by `importance`, and then stay fixed.
    """
    matrix, dtype, scales = weight.view(-1, weight.shape[-1]), format.dtype, None
    height, step = len(matrix) // parts, max(1, SLICE_ELEMENTS // matrix.shape[1])
    if (group := group_kept_together(format)) > 1:
        scales = scales_to_fill(choose_scales(weight, format, "nearest", None)[1])
        for part, factor in enumerate(hessian_factors):
            own = range(part * height, (part + 1) * height)
            round_groups(matrix, scales, [(own, factor or HessianFactor.identity(matrix, group))])
        return from_storage(scales.encode(matrix), torch.float32)
    if format.is_scaled:
        _, scales = choose_scales(weight, format, "search", importance, outer_scale)
    for part, hessian_factor in enumerate(hessian_factors):
        if hessian_factor is None:
            continue
        end = (part + 1) * height
        for first in range(part * height, end, step):
            rows = slice(first, min(end, first + step))
            _feed_back(matrix[rows], hessian_factor, _column_rounding(format, scales, rows))
    if scales is None:
        return from_storage(encode_unscaled(weight.clamp_(dtype.min, dtype.max), dtype))
    return from_storage(scales.encode(matrix), torch.float32)


def _column_rounding(format: Format, scales: Scales | None, rows: slice) -> _ColumnRounding:
    """Returns a function that quantizes and dequantizes one column of these rows."""
    dtype = format.dtype
    if scales is None:
        return lambda column, _: round_to(column[None], dtype)[0]
    blocks = scales.blocks
    scale = blocks.spread(scales.scale)[rows].T.contiguous()
    divisors, factors = scale.where(scale != 0, torch.inf).unbind(), scale.unbind()
    zero = None if scales.zero_point is None else blocks.spread(scales.zero_point)[rows].T

    def round_column(column: torch.Tensor, index: int) -> torch.Tensor:
        group = index // blocks.group
        steps = column / divisors[group]
        if zero is not None:
            grid = steps.round_().clamp_(dtype.min - zero[group], dtype.max - zero[group])
        else:
            grid = round_to(steps[None], dtype)[0]
        return grid.mul_(factors[group])

    return round_column


def _feed_back(matrix: torch.Tensor, hessian: HessianFactor, round_column: _ColumnRounding) -> None:
    """Shifts each weight in place, so that rounding it to nearest then gives GPTQ's code."""
    order, factor = hessian.order, hessian.factor
    shifted, indices = matrix.T[order], order.tolist()
    errors = shifted.clone()  # Each entry holds the weight until the rounded value is subtracted.
    for end in range(len(order), 0, -_BLOCK_COLUMNS):
        start = max(0, end - _BLOCK_COLUMNS)
        feedback = (factor[start:, start:end] / factor.diagonal()[start:end]).T.contiguous()
        shifted[start:end].addmm_(feedback[:, end - start :], errors[end:])
        for j in range(end - 1, start - 1, -1):
            column = shifted[j]
            column.addmv_(errors[j + 1 : end].T, feedback[j - start, j + 1 - start : end - start])
            errors[j].sub_(round_column(column, indices[j]))
    matrix[:, order] = shifted.T
