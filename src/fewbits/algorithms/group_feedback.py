"""Error feedback (see `feedback`) that chooses each group's scale when the group's turn comes.

Feedback moves the weights, so a scale that was chosen beforehand no longer fits them. Here the
columns of a group are consecutive in the order of rounding. When a group is reached, it is rounded
with feedback under each of some dozens of storable scales and offsets, and the best is kept. Only
the scales of super-blocks are fixed beforehand.
"""

from dataclasses import replace

import torch
from torch.linalg import solve_triangular

from fewbits.algorithms.grids import Units, best_grids, with_super_scales
from fewbits.numeric.dtypes import CodebookDType, IntDType, float16, float32
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import groups_in_super_block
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
    """Returns a copy of the nearest scales for `GroupRounding` to overwrite."""
    offset = None if nearest.offset is None else nearest.offset.clone()
    scales = replace(nearest, scale=nearest.scale.clone(), offset=offset)
    if not nearest.blocks.format.has_super_blocks:
        return scales
    wanted = None if offset is None else offset * _HEADROOM
    return with_super_scales(scales, scales.scale * _HEADROOM, wanted)


class GroupRounding:
    """Rounds one group of each matrix at a time, and writes the scales that it chose to `scales`.

    `rows`, `orders` and the Hessians' factors `lower` have an entry for each matrix.
    """

    def __init__(
        self, scales: Scales, rows: torch.Tensor, orders: torch.Tensor, lower: torch.Tensor
    ) -> None:
        self._scales, self._rows, self._lower = scales, rows, lower
        self._groups = orders // scales.blocks.group

    def __call__(self, span: slice, weights: torch.Tensor, fed: torch.Tensor) -> torch.Tensor:
        scales, own = self._scales, self._lower[:, span, span].mT
        format, groups = scales.blocks.format, self._groups[:, span.start, None]
        roots = own.diagonal(dim1=1, dim2=2)
        identity = torch.eye(own.shape[1], dtype=own.dtype, device=own.device)
        inverse = solve_triangular(own, identity.expand_as(own), upper=True)
        # These values would best make up for the groups that are rounded already.
        wanted = torch.baddbmm(weights, inverse, fed)
        at = self._rows[:, None], groups[:, None] // groups_in_super_block(format)
        levels = scales.super_scale, scales.super_offset
        units = Units(*(None if level is None else level[at] for level in levels))
        costs = (roots / roots.amax(1, keepdim=True)).square()
        rounded, best = best_grids(wanted, format, units, costs, -inverse * roots[:, None])
        scales.scale[self._rows, groups] = best.scale
        if scales.offset is not None and best.offset is not None:
            scales.offset[self._rows, groups] = best.offset
        return rounded
