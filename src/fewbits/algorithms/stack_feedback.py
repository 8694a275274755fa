"""Error feedback (see `feedback`) for a stack of experts, each with a Hessian of its own."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import torch

from fewbits.algorithms.feedback import encode_rounded, round_ranges, starting_scales
from fewbits.algorithms.group_feedback import group_kept_together, scales_to_fill
from fewbits.algorithms.hessians import SLICE_ELEMENTS, HessianFactor
from fewbits.algorithms.methods import choose_scales, stored_format
from fewbits.numeric.formats import Format
from fewbits.tensors.core.scales import Scales
from fewbits.tensors.core.tensor import Tensor


class ExpertStatistics(NamedTuple):
    factor: HessianFactor | None  # None rounds the expert to nearest.
    corrected: torch.Tensor | None  # weights to round in place of its own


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
    (count, rows, cols), remaining = stack.shape, iter(statistics)
    at_once = max(1, SLICE_ELEMENTS // (max(rows, cols) * cols))
    # The scales' dtype, and any outer scale, belong to the whole stack.
    method = "search" if has_one_scale(format) else "nearest"
    whole = starting_scales(stack, format, method, importance)
    stored, in_groups = whole.blocks.format if whole else format, group_kept_together(format) > 1
    for first in range(0, count, at_once):
        factors = {}
        for index, (factor, corrected) in enumerate(islice(remaining, at_once), first):
            factors[index] = factor
            # If the correction widened the scales, the stack would exceed its planned size.
            if corrected is not None and stored_format(corrected, stored) == stored:
                stack[index] = corrected
            if whole and not (in_groups or has_one_scale(format)):
                pivots = factor.pivots if factor else None
                _, own = choose_scales(stack[index], stored, "search", pivots, whole.outer_scale)
                _set_scales(whole, index, own)
        if whole and in_groups:  # The super-blocks' scales must reach the corrected weights.
            _, nearest = choose_scales(stack[first : first + at_once], stored, "nearest", None)
            if nearest.blocks.format == stored:  # These experts alone may be too small for it.
                _set_scales(whole, first, scales_to_fill(nearest))
        round_ranges(stack, format, whole, rows, factors)
    return encode_rounded(stack, format, whole)


def _set_scales(whole: Scales, first: int, some: Scales) -> None:
    """Writes the scales of some experts, from number `first` on, into those of their stack."""
    start = first * whole.blocks.block_rows // whole.blocks.shape[0]
    for name, part in vars(some).items():
        if isinstance(part, torch.Tensor) and part.ndim == 2:
            getattr(whole, name)[start : start + len(part)] = part
