"""Rounding with error feedback (GPTQ): each column makes up for those rounded before it.

With inputs X and the Hessian H = X^T X, a change d to a row of weights adds d H d^T to the squared
error of the outputs. Let H = L L^T. Columns are rounded from the last to the first, and each is
first shifted to cancel the errors of those already rounded, as weighted by L. The cost is then the
sum over columns j of the squared rounding error times the pivot L_jj^2.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch

from fewbits.algorithms.group_feedback import GroupRounding, group_kept_together, scales_to_fill
from fewbits.algorithms.hessians import SLICE_ELEMENTS, Basis, HessianFactor
from fewbits.algorithms.methods import choose_scales
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format
from fewbits.tensors import round_to
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.scales import Scales
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.trellis import rotation_for
from fewbits.tensors.core.weights import from_storage

# Takes a span of sorted columns, their weights, and what the rounded columns feed back to them.
# Returns their rounded values. These arrays are [matrices, columns, rows].
_Rounding = Callable[[slice, torch.Tensor, torch.Tensor], torch.Tensor]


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
    scales = starting_scales(weight, format, "search", importance, outer_scale)
    height = weight.shape[:-1].numel() // parts
    for part, factor in enumerate(hessian_factors):
        round_ranges(weight, format, scales, height, {part: factor})
    return encode_rounded(weight, format, scales)


def starting_scales(
    weight: torch.Tensor,
    format: Format,
    method: str,
    importance: torch.Tensor | None,
    outer_scale: torch.Tensor | None = None,
) -> Scales | None:
    """Returns the scales that `method` chooses, or placeholders for those of short groups."""
    if group_kept_together(format) > 1:
        return scales_to_fill(choose_scales(weight, format, "nearest", None)[1])
    if not format.is_scaled:
        return None
    return choose_scales(weight, format, method, importance, outer_scale)[1]


def encode_rounded(weight: torch.Tensor, format: Format, scales: Scales | None) -> Tensor:
    dtype = format.dtype
    if scales is None:
        return from_storage(encode_unscaled(weight.clamp_(dtype.min, dtype.max), dtype))
    return from_storage(scales.encode(weight.flatten(0, -2)), torch.float32)


def round_ranges(
    weight: torch.Tensor,
    format: Format,
    scales: Scales | None,
    height: int,
    factors: dict[int, HessianFactor | None],
) -> None:
    """Replaces ranges of `height` rows by their rounded values, and fills in short groups' scales.

    `factors` has the Hessian factor of each range, by its index. The ranges are rounded side by
    side, since rounding a column of one small matrix takes less time than calling torch does.
    """
    matrix, group, cols = weight.flatten(0, -2), group_kept_together(format), weight.shape[-1]
    # Only short groups have anything to gain without feedback: the search for their scales.
    known = {
        index: factor or HessianFactor.identity(matrix, group)
        for index, factor in factors.items()
        if factor or group > 1
    }
    if not known:
        return
    each = [factor.factor for factor in known.values()]
    lower = each[0][None] if len(each) == 1 else torch.stack(each)
    orders = torch.stack([factor.order for factor in known.values()])
    every = torch.arange(len(matrix), device=matrix.device).view(-1, height)[[*known]]
    # A short last group comes first in the order.
    spans = [slice(*pair) for pair in pairwise([0, *reversed(range(cols, 0, -group))])]
    for rows in every.split(max(1, SLICE_ELEMENTS // (len(known) * cols)), 1):
        pairs = [*zip(rows, orders, strict=True)]
        values = torch.stack([matrix[own].T.contiguous()[order] for own, order in pairs])
        rounding: _Rounding
        if scales and group > 1:
            rounding = GroupRounding(scales, rows, orders, lower)
        else:
            rounding = _ColumnRounding(format.dtype, scales, rows, orders, lower)
        _feed_back(values, torch.zeros_like(values), lower, spans, rounding)
        for (own, order), rounded in zip(pairs, values, strict=True):
            matrix[own] = rounded[order.argsort()].T


def _feed_back(
    values: torch.Tensor,
    work: torch.Tensor,
    lower: torch.Tensor,
    spans: Sequence[slice],
    rounding: _Rounding,
) -> None:
    """Rounds these spans of `values` in place, from the last to the first.

    A column of `work` holds what the rounded columns feed back to it, and afterwards its own error.
    The errors of the second half reach the first half in one product, so that nearly all of the
    arithmetic is in large products.
    """
    if not (half := len(spans) // 2):
        weights, own = values[:, spans[0]], work[:, spans[0]]
        rounded = rounding(spans[0], weights, own)
        torch.sub(weights, rounded, out=own)
        weights.copy_(rounded)
        return
    middle = spans[half].start
    first, second = slice(spans[0].start, middle), slice(middle, spans[-1].stop)
    _feed_back(values, work, lower, spans[half:], rounding)
    work[:, first].add_(lower[:, second, first].mT @ work[:, second])
    _feed_back(values, work, lower, spans[:half], rounding)


class _ColumnRounding:
    """Rounds one column of each matrix at a time, under scales that are fixed."""

    def __init__(
        self,
        dtype: DType,
        scales: Scales | None,
        rows: torch.Tensor,
        orders: torch.Tensor,
        lower: torch.Tensor,
    ) -> None:
        self._dtype, self._scale, self._zero = dtype, None, None
        self._roots = lower.diagonal(dim1=1, dim2=2)[..., None].split(1, 1)
        if scales is None:
            return
        blocks = scales.blocks

        def table(part: torch.Tensor) -> torch.Tensor:  # [matrices * groups, rows]
            return part[blocks.block_row(rows)].mT.flatten(0, 1).contiguous()

        self._scale = table(scales.scale)
        self._divisor = self._scale.where(self._scale != 0, torch.inf)
        self._zero = None if scales.zero_point is None else table(scales.zero_point)
        firsts = blocks.groups * torch.arange(len(orders), device=orders.device)
        self._groups = (orders.T // blocks.group + firsts).contiguous().unbind()

    def __call__(self, span: slice, weights: torch.Tensor, fed: torch.Tensor) -> torch.Tensor:
        dtype, wanted = self._dtype, weights.addcdiv(fed, self._roots[span.start]).squeeze(1)
        if self._scale is None:
            return round_to(wanted, dtype).unsqueeze(1)
        groups = self._groups[span.start]
        steps = wanted.div_(self._divisor.index_select(0, groups))
        if self._zero is None:
            grid = round_to(steps, dtype)
        else:
            zero = self._zero.index_select(0, groups)
            grid = steps.round_().clamp_(dtype.min - zero, dtype.max - zero)
        return grid.mul_(self._scale.index_select(0, groups)).unsqueeze(1)
