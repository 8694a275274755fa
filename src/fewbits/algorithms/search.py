"""The search for each block's scale, by weighted least squares."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from fewbits.numeric.dtypes import FloatDType
from fewbits.tensors.core.scales import Extents, Scales, end_steps

# Each candidate scale maps a block's extreme value this many steps beyond the end of the grid.
# ggml's search likewise tries scales near absmax. Every candidate costs a pass over the tensor.
_OVERSHOOTS = -0.9, -0.6, -0.4, -0.2, 0.0, 0.2, 0.4, 0.6, 0.9
# In a block of more elements than this, the extreme is often an outlier that is worth clipping.
_LARGE_BLOCK = 64
# Such a block also tries scales that are smaller by these ratios, from 1.12 to 8.
_CLIP_RATIOS = tuple(2 ** (sixths / 6) for sixths in (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18))
# Candidates are refitted together, up to this many scales. With fewer, calling torch takes longer
# than its arithmetic does.
_SCALES_AT_ONCE = 1 << 16

_Candidate = tuple[torch.Tensor, torch.Tensor | None]  # scales and zero points


def search_scales(
    x: torch.Tensor, extents: Extents, nearest: Scales, importance: torch.Tensor
) -> Scales:
    """Returns the scales with the least squared error, weighted by column, among the candidates.

    Each candidate scale determines the codes, and the best scale for those codes follows in closed
    form. `nearest` is the first candidate, so the result is never worse than it.
    """
    first = nearest.scale, nearest.zero_point
    [((scale, zero_point), least)] = _refit(x, nearest, [first], importance, is_rounded=True)

    def consider(candidates: list[_Candidate]) -> None:
        nonlocal scale, zero_point, least
        for (other_scale, other_zero_point), error in _refit(x, nearest, candidates, importance):
            better = error < least  # The error is NaN after an overflow, or in an all-zero block.
            least, scale = error.where(better, least), other_scale.where(better, scale)
            if other_zero_point is not None and zero_point is not None:
                zero_point = other_zero_point.where(better, zero_point)

    is_asymmetric = extents.blocks.format.asymmetric
    candidates = (_asymmetric_candidates if is_asymmetric else _symmetric_candidates)(extents)
    at_once = max(1, _SCALES_AT_ONCE // max(1, scale.numel()))
    while batch := [*islice(candidates, at_once)]:
        consider(batch)
    consider([(scale, zero_point)])  # The refitted scales may round to better codes.
    return replace(nearest, scale=scale, zero_point=zero_point)


def _refit(
    x: torch.Tensor,
    nearest: Scales,
    candidates: list[_Candidate],
    importance: torch.Tensor,
    is_rounded: bool = False,
) -> list[tuple[_Candidate, torch.Tensor]]:
    """Returns the best storable scales for each candidate's codes, and each block's error then.

    The error is divided by the square of the scale in `nearest`, so that it neither overflows nor
    underflows.
    """
    wanted, zero_points = zip(*candidates, strict=True)
    trial = _stacked(wanted) if is_rounded else nearest.rounded(_stacked(wanted))
    sums = (
        replace(nearest, scale=scale, zero_point=zero_point).residuals(x, importance)
        for scale, zero_point in zip(trial, zero_points, strict=True)
    )
    # With x / scale = q + r for the codes q, these are the weighted sums of r * r, r * q and q * q.
    rr, rq, qq = map(_stacked, zip(*sums, strict=True))
    scale = nearest.rounded(trial * (1 + (rq / qq).nan_to_num(0, 0, 0)))
    dtype = nearest.blocks.format.dtype
    is_safe = (scale * (dtype.max - dtype.min)).isfinite() & (scale != 0)
    scale = scale.where(is_safe, trial)
    change = scale / trial - 1
    error = (rr + change * (change * qq - 2 * rq)) * (trial / nearest.scale).square()
    refitted = zip(scale, zero_points, strict=True)
    return [*zip(refitted, error.where(is_safe, math.nan), strict=True)]


def _stacked(tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Stacks tensors, and does not copy one that is alone."""
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _targets(extents: Extents, end: float, step: float) -> list[float]:
    """Returns the grid values to map a block's extreme to, around the grid's `end`."""
    blocks = extents.blocks
    targets = [end + overshoot * step for overshoot in _OVERSHOOTS]
    if blocks.spans_rows or blocks.group > _LARGE_BLOCK:
        targets += [end * ratio for ratio in _CLIP_RATIOS]
    if isinstance(scale := blocks.format.scale_dtype, FloatDType) and not scale.mantissa_bits:
        targets = [end / 2, end, end * 2]  # The scale can only be a power of two.
    return targets


def _symmetric_candidates(extents: Extents) -> Iterator[_Candidate]:
    format = extents.blocks.format
    dtype, (low_step, high_step) = format.dtype, end_steps(format.dtype)
    has_uneven_sides = dtype.min < 0 and dtype.min != -dtype.max
    if not (has_uneven_sides and format.scale_dtype and format.scale_dtype.signed):
        for target in _targets(extents, dtype.max, high_step):
            yield extents.largest / target, None
        return
    # A negative scale mirrors the grid, so either of its ends can meet the extreme.
    extreme = extents.high.where(extents.high >= -extents.low, extents.low)
    for end, step in (dtype.min, -low_step), (dtype.max, high_step):
        for target in _targets(extents, end, step):
            yield extreme / target, None


def _asymmetric_candidates(extents: Extents) -> Iterator[_Candidate]:
    dtype = extents.blocks.format.dtype
    levels, half_span = dtype.max - dtype.min, extents.high / 2 - extents.low / 2
    # Clipping shrinks the range toward zero, so every candidate has the same exact zero point.
    exact_zero = (dtype.min - levels * (extents.low / 2 / half_span)).nan_to_num(0)
    for target in _targets(extents, levels, 1):
        for zero_point in exact_zero.floor(), exact_zero.ceil():
            yield half_span / (target / 2), zero_point.clamp(dtype.min, dtype.max)
