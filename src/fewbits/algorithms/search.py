"""The search for each block's scale, by weighted least squares."""

import math
from collections.abc import Iterator
from dataclasses import replace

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

_Candidate = tuple[torch.Tensor, torch.Tensor | None]  # scales and zero points


def search_scales(
    x: torch.Tensor, extents: Extents, nearest: Scales, importance: torch.Tensor
) -> Scales:
    """Returns the scales with the least squared error, weighted by column, among the candidates.

    Each candidate scale determines the codes, and the best scale for those codes follows in closed
    form. `nearest` is the first candidate, so the result is never worse than it.
    """
    best, best_error = _refit(x, nearest, nearest.scale, importance)

    def consider(scale: torch.Tensor, zero_point: torch.Tensor | None) -> None:
        nonlocal best, best_error
        trial = replace(nearest, scale=nearest.rounded(scale), zero_point=zero_point)
        trial, error = _refit(x, trial, nearest.scale, importance)
        better = error < best_error  # The error is NaN after an overflow, or in an all-zero block.
        best_error = error.where(better, best_error)
        if zero_point is not None and best.zero_point is not None:
            zero_point = zero_point.where(better, best.zero_point)
        best = replace(best, scale=trial.scale.where(better, best.scale), zero_point=zero_point)

    is_asymmetric = extents.blocks.format.asymmetric
    candidates = _asymmetric_candidates if is_asymmetric else _symmetric_candidates
    for scale, zero_point in candidates(extents):
        consider(scale, zero_point)
    consider(best.scale, best.zero_point)  # The refitted scales may round to better codes.
    return best


def _refit(
    x: torch.Tensor, trial: Scales, unit: torch.Tensor, importance: torch.Tensor
) -> tuple[Scales, torch.Tensor]:
    """Returns the best storable scales for the codes of `trial`, and each block's error under them.

    The error is divided by `unit` squared, so that it neither overflows nor underflows.
    """
    # With x / scale = q + r for the codes q, these are the weighted sums of r * r, r * q and q * q.
    rr, rq, qq = trial.residuals(x, importance)
    scale = trial.rounded(trial.scale * (1 + (rq / qq).nan_to_num(0, 0, 0)))
    dtype = trial.blocks.format.dtype
    is_safe = (scale * (dtype.max - dtype.min)).isfinite() & (scale != 0)
    scale = scale.where(is_safe, trial.scale)
    change = scale / trial.scale - 1
    error = (rr + change * (change * qq - 2 * rq)) * (trial.scale / unit).square()
    return replace(trial, scale=scale), error.where(is_safe, math.nan)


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
