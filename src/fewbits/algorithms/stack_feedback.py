"""Error feedback (see `feedback`) for a stack of experts, whose columns are rounded side by side.

An expert is small, so rounding one of its columns takes less time than calling torch does. One step
here rounds a column of each of several experts, and each expert keeps its own order of columns.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from fewbits.algorithms.group_feedback import group_kept_together, round_groups, scales_to_fill
from fewbits.algorithms.hessians import SLICE_ELEMENTS, HessianFactor
from fewbits.algorithms.methods import choose_scales, stored_format
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format
from fewbits.tensors import round_to
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.scales import Scales
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import from_storage


class ExpertStatistics(NamedTuple):
    """What calibration found for one expert."""

    factor: HessianFactor | None  # None rounds the expert to nearest.
    corrected: torch.Tensor | None  # weights to round in place of its own


class _Expert(NamedTuple):
    matrix: torch.Tensor
    factor: HessianFactor | None
    scales: Scales | None


def has_one_scale(format: Format) -> bool:
    """Tells whether all the experts of a stack share their scale."""
    return format.is_scaled and format.block[0] is None


def quantize_stack_with_feedback(
    stack: torch.Tensor,
    format: Format,
    statistics: Iterable[ExpertStatistics],
    importance: torch.Tensor | None = None,
) -> Tensor:
    """Quantizes the float32 `stack`, [experts, outputs, inputs], by GPTQ, and overwrites it.

    statistics: Has an entry for each expert. They are large, so only a few are taken at a time.
    importance: Weights the columns in the search for a scale that all experts share. Other scales
        are searched for under each expert's own Hessian.
    """
    dtype, (_, rows, cols), whole = format.dtype, stack.shape, None
    at_once = max(1, SLICE_ELEMENTS // (max(rows, cols) * cols))
    if group_kept_together(format) > 1:
        return _round_in_groups(stack, format, statistics, at_once)
    if format.is_scaled:  # The scales' dtype, and any outer scale, belong to the whole stack.
        _, whole = choose_scales(
            stack, format, "search" if has_one_scale(format) else "nearest", importance
        )
    experts = (_prepare(*each, whole) for each in zip(stack, statistics, strict=True))
    scales = []
    while batch := [*islice(experts, at_once)]:
        _feed_back([expert for expert in batch if expert.factor], dtype)
        scales += [expert.scales for expert in batch if expert.scales]
        batch.clear()  # This frees the factors before the next are computed.
    if whole is None:
        return from_storage(encode_unscaled(stack.clamp_(dtype.min, dtype.max), dtype))
    if not has_one_scale(format):
        zero_points = [each.zero_point for each in scales if each.zero_point is not None]
        zero_point = torch.cat(zero_points) if zero_points else None
        whole = replace(whole, scale=torch.cat([s.scale for s in scales]), zero_point=zero_point)
    return from_storage(whole.encode(stack.view(-1, cols)), torch.float32)


def _round_in_groups(
    stack: torch.Tensor, format: Format, statistics: Iterable[ExpertStatistics], at_once: int
) -> Tensor:
    """Rounds a stack in a format whose scales are chosen inside the feedback."""
    group, (count, rows, cols) = group_kept_together(format), stack.shape
    whole = scales_to_fill(choose_scales(stack, format, "nearest", None)[1])
    format, each = whole.blocks.format, iter(statistics)
    for first in range(0, count, at_once):
        batch, ranges = stack[first : first + at_once], []
        for index, (matrix, (factor, corrected)) in enumerate(zip(batch, each, strict=False)):
            _correct(matrix, corrected, format)
            own = range(index * rows, (index + 1) * rows)
            ranges.append((own, factor or HessianFactor.identity(matrix, group)))
        # The super-blocks' scales must reach the corrected weights.
        scales = scales_to_fill(choose_scales(batch, format, "nearest", None)[1])
        if scales.blocks.format != format:  # These experts alone are too small for it.
            scales = whole.of_rows(slice(first * rows, (first + len(batch)) * rows))
        round_groups(batch.view(-1, cols), scales, ranges)
        whole.of_rows(slice(first * rows, (first + len(batch)) * rows)).copy_from(scales)
    return from_storage(whole.encode(stack.view(-1, cols)), torch.float32)


def _correct(matrix: torch.Tensor, corrected: torch.Tensor | None, format: Format | None) -> None:
    # If the correction widened the scales, the stack would exceed its planned size.
    if corrected is not None and (format is None or stored_format(corrected, format) == format):
        matrix.copy_(corrected)


def _prepare(matrix: torch.Tensor, statistics: ExpertStatistics, whole: Scales | None) -> _Expert:
    """Corrects one expert's weights in place, and searches for its scales."""
    factor, corrected = statistics
    format = whole.blocks.format if whole else None
    _correct(matrix, corrected, format)
    if whole is None or format is None or has_one_scale(format):
        return _Expert(matrix, factor, whole)
    importance = factor.pivots if factor else None
    _, scales = choose_scales(matrix, format, "search", importance, whole.outer_scale)
    return _Expert(matrix, factor, scales)


def _feed_back(experts: list[_Expert], dtype: DType) -> None:
    """Shifts each weight in place, so that rounding it to nearest then gives GPTQ's code."""
    if not (factors := [expert.factor for expert in experts if expert.factor]):
        return
    orders = torch.stack([each.order for each in factors])
    feedback = torch.stack([each.factor.T for each in factors])
    feedback /= feedback.diagonal(dim1=1, dim2=2).clone()[..., None]
    height, cols = experts[0].matrix.shape
    step = max(1, SLICE_ELEMENTS // cols)
    for rows in (slice(first, min(height, first + step)) for first in range(0, height, step)):
        pairs = [(each.matrix[rows], order) for each, order in zip(experts, orders, strict=True)]
        shifted = torch.stack([matrix.T.contiguous()[order] for matrix, order in pairs])
        grids = _Grids(dtype, [each.scales for each in experts if each.scales], orders, rows)
        _shift(shifted, shifted.clone(), feedback, grids, range(cols))
        for (matrix, order), columns in zip(pairs, shifted, strict=True):
            matrix.copy_(columns[order.argsort()].T)


class _Grids:
    """The values that some rows of several experts can take, by place in each one's order."""

    def __init__(self, dtype: DType, scales: list[Scales], orders: torch.Tensor, rows: slice):
        self._dtype, self._scale, self._zero = dtype, None, None
        if not scales:
            return
        blocks = scales[0].blocks

        def table(parts: list[torch.Tensor]) -> torch.Tensor:  # [experts * groups, rows]
            return torch.cat([blocks.spread(part)[rows].T for part in parts]).contiguous()

        self._scale = table([each.scale for each in scales])
        self._divisor = self._scale.where(self._scale != 0, torch.inf)
        if zero_points := [each.zero_point for each in scales if each.zero_point is not None]:
            self._zero = table(zero_points)
        firsts = blocks.groups * torch.arange(len(scales), device=orders.device)
        self._groups = (orders.T // blocks.group + firsts).contiguous().unbind()

    def round(self, columns: torch.Tensor, place: int) -> torch.Tensor:
        """Quantizes and dequantizes one column of each expert, given as [experts, rows]."""
        dtype = self._dtype
        if self._scale is None:
            return round_to(columns.contiguous(), dtype)
        groups = self._groups[place]
        steps = columns / self._divisor.index_select(0, groups)
        if self._zero is None:
            grid = round_to(steps, dtype)
        else:
            zero = self._zero.index_select(0, groups)
            grid = steps.round_().clamp_(dtype.min - zero, dtype.max - zero)
        return grid.mul_(self._scale.index_select(0, groups))


def _shift(
    shifted: torch.Tensor, errors: torch.Tensor, feedback: torch.Tensor, grids: _Grids, span: range
) -> None:
    """Rounds a span of columns from the last to the first. Arrays are [experts, columns, rows].

    The errors of the span's second half reach its first half in one product, so that nearly all of
    the arithmetic is in large products. An entry of `errors` holds the weight until it is rounded.
    """
    if len(span) == 1:
        errors[:, span.start].sub_(grids.round(shifted[:, span.start], span.start))
        return
    half = len(span) // 2
    first, second = slice(span.start, span[half]), slice(span[half], span.stop)
    _shift(shifted, errors, feedback, grids, span[half:])
    shifted[:, first].add_(feedback[:, first, second] @ errors[:, second])
    _shift(shifted, errors, feedback, grids, span[:half])
