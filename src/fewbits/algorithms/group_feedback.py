"""Error feedback (see `feedback`) that chooses each group's scale when the group's turn comes.

Feedback moves the weights, so a scale that was chosen beforehand no longer fits them. Here the
columns of a group are consecutive in the order of rounding. When a group is reached, it is rounded
with feedback under each of some dozens of storable scales and offsets, and the best is kept. Only
the scales of super-blocks are fixed beforehand.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch.linalg import solve_triangular

from fewbits.algorithms.grids import Units, best_grids, with_super_scales
from fewbits.algorithms.hessians import SLICE_ELEMENTS, HessianFactor
from fewbits.numeric.dtypes import CodebookDType, IntDType, float16, float32
from fewbits.numeric.formats import Format
from fewbits.tensors import MAX_GRID_COLUMNS
from fewbits.tensors.core.scales import Scales

# Feedback widens the groups, so a super-block's scale reaches this much further than they need now.
_HEADROOM = 1.04


def group_kept_together(format: Format) -> int:
    """Returns the group size if this module rounds `format`, and otherwise 1."""
    has_fine_scales = format.has_super_blocks or format.scale_dtype in (float16, float32)
    is_grid = isinstance(format.dtype, IntDType) or (
        isinstance(format.dtype, CodebookDType) and format.dtype.bits <= 4
    )
    height, group = format.block
    if not (is_grid and has_fine_scales and height == 1 and group) or format.asymmetric:
        return 1
    return group if format.dtype.bits <= 8 and group <= MAX_GRID_COLUMNS else 1


def scales_to_fill(nearest: Scales) -> Scales:
    """Returns a copy of the nearest scales for `round_groups` to overwrite."""
    offset = None if nearest.offset is None else nearest.offset.clone()
    scales = replace(nearest, scale=nearest.scale.clone(), offset=offset)
    if not nearest.blocks.format.has_super_blocks:
        return scales
    wanted = None if offset is None else offset * _HEADROOM
    return with_super_scales(scales, scales.scale * _HEADROOM, wanted)


def round_groups(
    matrix: torch.Tensor, scales: Scales, ranges: Sequence[tuple[range, HessianFactor]]
) -> None:
    """Replaces ranges of rows by their rounded values, and their entries in `scales` to match.

    The ranges are equally long, and are rounded side by side. Each has its own Hessian factor,
    whose order must keep the format's groups together.
    """
    factors = [factor.factor for _, factor in ranges]
    factor = factors[0][None] if len(factors) == 1 else torch.stack(factors)
    orders = torch.stack([each.order for _, each in ranges])
    rows = torch.stack([torch.arange(r.start, r.stop, device=matrix.device) for r, _ in ranges])
    for some in rows.split(max(1, SLICE_ELEMENTS // (len(ranges) * matrix.shape[1])), 1):
        _GroupRounding(matrix, scales, some, orders, factor).run()


class _GroupRounding:
    """Rounds some rows of several matrices. Work arrays are [matrices, sorted columns, rows]."""

    def __init__(
        self,
        matrix: torch.Tensor,
        scales: Scales,
        rows: torch.Tensor,
        orders: torch.Tensor,
        factor: torch.Tensor,
    ) -> None:
        self._matrix, self._scales, self._rows = matrix, scales, rows
        self._orders, self._factor, blocks = orders, factor, scales.blocks
        pairs = zip(rows, orders, strict=True)
        self._values = torch.stack([matrix[each].T.contiguous()[order] for each, order in pairs])
        # A column holds what the rounded columns feed back to it, and afterwards its own error.
        self._work = torch.zeros_like(self._values)
        # A short last group comes first in the order.
        ends = [0, *reversed(range(blocks.cols, 0, -blocks.group))]
        self._spans = [slice(*pair) for pair in pairwise(ends)]
        self._groups = orders[:, ends[:-1]] // blocks.group  # [matrices, place in the order]
        self._at = rows[:, None], self._groups[..., None]  # This indexes the scales by place.
        levels = (scales.per_group(None if x is None else x[rows]) for x in self._super_levels)
        index = self._groups[..., None].expand(-1, -1, rows.shape[1])
        self._units = [None if x is None else x.mT.gather(1, index) for x in levels]
        self._chosen = matrix.new_zeros(2, *index.shape)

    @property
    def _super_levels(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return self._scales.super_scale, self._scales.super_offset

    def run(self) -> None:
        self._round(range(len(self._spans)))
        for rows, order, values in zip(self._rows, self._orders, self._values, strict=True):
            self._matrix[rows] = values[order.argsort()].T
        self._scales.scale[self._at] = self._chosen[0]
        if self._scales.offset is not None:
            self._scales.offset[self._at] = self._chosen[1]

    def _round(self, places: range) -> None:
        """Rounds groups from the last to the first. Halving keeps the products large."""
        if len(places) == 1:
            self._round_group(places[0])
            return
        half, spans = len(places) // 2, self._spans
        first = slice(spans[places[0]].start, spans[places[half]].start)
        second = slice(first.stop, spans[places[-1]].stop)
        self._round(places[half:])
        self._work[:, first].add_(self._factor[:, second, first].mT @ self._work[:, second])
        self._round(places[:half])

    def _round_group(self, place: int) -> None:
        span = self._spans[place]
        weights, own = self._values[:, span], self._factor[:, span, span].mT
        roots = own.diagonal(dim1=1, dim2=2)
        identity = torch.eye(own.shape[1], dtype=own.dtype, device=own.device)
        inverse = solve_triangular(own, identity.expand_as(own), upper=True)
        # These values would best make up for the groups that are rounded already.
        wanted = torch.baddbmm(weights, inverse, self._work[:, span])
        units = Units(*(None if x is None else x[:, place, None] for x in self._units))
        costs = (roots / roots.amax(1, keepdim=True)).square()
        format, feedback = self._scales.blocks.format, -inverse * roots[:, None]
        rounded, best = best_grids(wanted, format, units, costs, feedback)
        self._chosen[0, :, place] = best.scale
        if best.offset is not None:
            self._chosen[1, :, place] = best.offset
        torch.sub(weights, rounded, out=self._work[:, span])
        weights.copy_(rounded)
