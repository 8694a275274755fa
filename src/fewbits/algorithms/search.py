"""The search for each block's scale, by weighted least squares."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from fewbits.tensors.core.scales import Extents, Scales, end_steps

# Where a trial puts a block's extreme value: this many grid steps beyond the end of the grid.
_OVERSHOOTS = -0.9, -0.6, -0.4, -0.2, 0.0, 0.2, 0.4, 0.6, 0.9
# In a large block the extreme is an outlier, and clipping it hard can pay.
_LARGE_BLOCK = 64
_CLIPS = tuple(2 ** (sixths / 6) for sixths in (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18))

Trial = tuple[torch.Tensor, torch.Tensor | None]  # scales and zero points


def search_scales(
    x: torch.Tensor, extents: Extents, nearest: Scales, importance: torch.Tensor
) -> Scales:
    """Scales under which the squared error, weighted by column, is no more than `nearest`'s.

    Each trial fixes the codes, and the scale that suits those codes best follows in closed form.
    """
    best, least = _refit(x, nearest, nearest.scale, importance)

    def consider(scale: torch.Tensor, zero_point: torch.Tensor | None) -> None:
        nonlocal best, least
        trial = replace(nearest, scale=nearest.held(scale), zero_point=zero_point)
        trial, error = _refit(x, trial, nearest.scale, importance)
        better = error < least  # never where the trial overflowed, or the block is all zero
        least = error.where(better, least)
        if zero_point is not None and best.zero_point is not None:
            zero_point = zero_point.where(better, best.zero_point)
        best = replace(best, scale=trial.scale.where(better, best.scale), zero_point=zero_point)

    is_asymmetric = extents.blocks.format.asymmetric
    for trial in _asymmetric_trials(extents) if is_asymmetric else _symmetric_trials(extents):
        consider(*trial)
    consider(best.scale, best.zero_point)  # the refitted scales may prefer other codes
    return best


def _refit(
    x: torch.Tensor, trial: Scales, unit: torch.Tensor, importance: torch.Tensor
) -> tuple[Scales, torch.Tensor]:
    """The best storable scales for the trial's codes, and their error / `unit` squared."""
    rr, rq, qq = trial.residuals(x, importance)
    scale = trial.held(trial.scale * (1 + (rq / qq).nan_to_num(0, 0, 0)))
    dtype = trial.blocks.format.dtype
    is_safe = (scale * (dtype.max - dtype.min)).isfinite() & (scale != 0)
    scale = scale.where(is_safe, trial.scale)
    change = scale / trial.scale - 1
    error = (rr + change * (change * qq - 2 * rq)) * (trial.scale / unit).square()
    return replace(trial, scale=scale), error.where(is_safe, math.nan)


def _reaches(extents: Extents, end: float, step: float) -> list[float]:
    """The grid positions to try for a block's extreme, near an end of the grid."""
    blocks = extents.blocks
    reaches = [end + overshoot * step for overshoot in _OVERSHOOTS]
    if blocks.spans_rows or blocks.group > _LARGE_BLOCK:
        reaches += [end * clip for clip in _CLIPS]
    if blocks.format.scale_dtype and not blocks.format.scale_dtype.mantissa_bits:
        reaches = [end / 2, end, end * 2]  # only powers of two can be stored
    return reaches


def _symmetric_trials(extents: Extents) -> Iterator[Trial]:
    format = extents.blocks.format
    dtype, (low_step, high_step) = format.dtype, end_steps(format.dtype)
    may_flip = -dtype.max != dtype.min < 0 and format.scale_dtype and format.scale_dtype.signed
    if not may_flip:
        for reach in _reaches(extents, dtype.max, high_step):
            yield extents.largest / reach, None
        return
    # A negative scale mirrors the grid, so either of its ends can meet the extreme.
    extreme = extents.high.where(extents.high >= -extents.low, extents.low)
    for end, step in (dtype.min, -low_step), (dtype.max, high_step):
        for reach in _reaches(extents, end, step):
            yield extreme / reach, None


def _asymmetric_trials(extents: Extents) -> Iterator[Trial]:
    dtype = extents.blocks.format.dtype
    levels, half_span = dtype.max - dtype.min, extents.high / 2 - extents.low / 2
    # Clipping shrinks the range toward zero, which keeps its place on the grid.
    place = (dtype.min - levels * (extents.low / 2 / half_span)).nan_to_num(0)
    for reach in _reaches(extents, levels, 1):
        for zero_point in place.floor(), place.ceil():
            yield half_span / (reach / 2), zero_point.clamp(dtype.min, dtype.max)
