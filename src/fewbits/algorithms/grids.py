"""The search among a group's storable scales and offsets, by rounding it under each of them.

A K-quant's scale is a small integer, so the best real scale does not round to the best stored one.
This search only ever tries stored ones. It can also feed each column's rounding error to the next
while it tries them, which `group_feedback` uses.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from fewbits.numeric.formats import Format
from fewbits.numeric.parts import groups_in_super_block
from fewbits.tensors import Grids, search_grids
from fewbits.tensors.core.scales import Scales, end_steps, storable, super_scales

# Each candidate scale maps a group's extreme, or its span, this many steps past the grid's.
_OVERSHOOTS = [-1.4 + step / 6 for step in range(16)]
_SPAN_OVERSHOOTS = [-0.9 + 0.3 * step for step in range(8)]
# Each candidate offset moves the grid this many steps from the middle of the group's span.
_SHIFTS = [0.15 * step for step in range(-3, 4)]
# The elements that are searched at a time. Their candidates take several times as much memory.
_SLICE_ELEMENTS = 1 << 19


class Units(NamedTuple):
    """The second level of some groups' scales and offsets, as [groups, 1, rows]."""

    scale: torch.Tensor | None
    offset: torch.Tensor | None


def best_grids(
    x: torch.Tensor,
    format: Format,
    units: Units,
    costs: torch.Tensor,
    feedback: torch.Tensor | None = None,
    first: Grids | None = None,
) -> tuple[torch.Tensor, Grids]:
    """Rounds `x`, [groups, columns, rows], to the best grids that `format` can store.

    `search_grids` describes the arguments. The candidates in `first` win any tie.
    """
    low, high = x.aminmax(dim=1, keepdim=True)
    candidates = (_with_offsets if format.offset else _symmetric)(low, high, format, units)
    if first is not None:
        offsets = [each.offset for each in (first, candidates) if each.offset is not None]
        scale = torch.cat([first.scale, candidates.scale], 1)
        candidates = Grids(scale, torch.cat(offsets, 1) if offsets else None)
    return search_grids(x, format.dtype, candidates, costs, feedback)


def _symmetric(low: torch.Tensor, high: torch.Tensor, format: Format, units: Units) -> Grids:
    dtype, (low_step, high_step) = format.dtype, end_steps(format.dtype)
    assert format.scale_dtype is not None
    extreme, ends = torch.maximum(high, -low), [(dtype.max, high_step)]
    if dtype.min < 0 and format.scale_dtype.signed:
        # A negative scale mirrors the grid, so either of its ends can meet the extreme.
        extreme, ends = high.where(high >= -low, low), [(dtype.min, -low_step), *ends]
    # A long grid loses little to a wider range of candidates, and a short one has no room for it.
    targets = [
        end + step * overshoot * min(1.5, abs(end / step) / 3, abs(end / step / 8) ** 0.25)
        for end, step in ends
        for overshoot in _OVERSHOOTS
    ]
    return Grids(storable(extreme / low.new_tensor(targets)[:, None], format, units.scale), None)


def _with_offsets(low: torch.Tensor, high: torch.Tensor, format: Format, units: Units) -> Grids:
    dtype = format.dtype
    if format.has_super_blocks:  # Its minimums have one sign.
        low = low.clamp(max=0)
    targets = low.new_tensor(_SPAN_OVERSHOOTS)[:, None] + (dtype.max - dtype.min)
    scale = storable((high / 2 - low / 2) / (targets / 2), format, units.scale)[:, :, None]
    middles = low.new_tensor(_SHIFTS)[:, None] + (dtype.max + dtype.min) / 2
    offset = torch.addcmul((high / 2 + low / 2)[:, None], scale, middles, value=-1)
    scale = scale.expand_as(offset).flatten(1, 2)
    return Grids(scale, storable(offset.flatten(1, 2), format, units.offset))


def with_super_scales(scales: Scales, scale: torch.Tensor, offset: torch.Tensor | None) -> Scales:
    """Returns `scales` with a second level that just reaches these scales and offsets."""
    format = scales.blocks.format
    super_offset = None if offset is None else -super_scales(offset, format)
    return replace(scales, super_scale=super_scales(scale, format), super_offset=super_offset)


def search_stored_scales(x: torch.Tensor, nearest: Scales, importance: torch.Tensor) -> Scales:
    """Returns the scales with the least squared error, weighted by column, among the candidates.

    `nearest` is the first candidate, so the result is never worse than it.
    """
    best, error = _search(x, nearest, importance, nearest)
    format = nearest.blocks.format
    if not format.has_super_blocks:
        return best
    # The scales that won are mostly smaller than the nearest, so a finer second level reaches them.
    finer, finer_error = _search(x, with_super_scales(best, best.scale, best.offset), importance)
    size = groups_in_super_block(format)
    gain = pad(error - finer_error, (0, -error.shape[1] % size)).unflatten(1, (-1, size)).sum(-1)
    wins = {"super_scale": gain > 0, "super_offset": gain > 0}
    wins |= dict.fromkeys(("scale", "offset"), best.per_group(gain > 0))
    parts = {
        name: getattr(finer, name).where(where, getattr(best, name))
        for name, where in wins.items()
        if getattr(best, name) is not None
    }
    return replace(best, **parts)


def _search(
    x: torch.Tensor, levels: Scales, importance: torch.Tensor, first: Scales | None = None
) -> tuple[Scales, torch.Tensor]:
    """Returns the best scales under the second level of `levels`, and each group's error."""
    blocks, second = levels.blocks, (levels.super_scale, levels.super_offset)
    padding, shape = (0, -blocks.cols % blocks.group), (blocks.groups, blocks.group)
    costs, step = pad(importance, padding).view(shape), max(1, _SLICE_ELEMENTS // blocks.cols)
    scale, offset, error = x.new_zeros(3, blocks.rows, blocks.groups)
    for rows in (slice(start, start + step) for start in range(0, blocks.rows, step)):
        groups = pad(x[rows], padding, "replicate").T.reshape(*shape, -1).contiguous()
        given = None
        if first is not None:
            offsets = None if first.offset is None else first.offset[rows].T[:, None]
            given = Grids(first.scale[rows].T[:, None], offsets)
        each = (levels.per_group(None if level is None else level[rows]) for level in second)
        units = Units(*(None if unit is None else unit.T[:, None] for unit in each))
        rounded, best = best_grids(groups, blocks.format, units, costs, None, given)
        scale[rows] = best.scale.T
        if best.offset is not None:
            offset[rows] = best.offset.T
        error[rows] = (costs[:, None] @ rounded.sub_(groups).square_())[:, 0].T
    return replace(levels, scale=scale, offset=offset if blocks.format.offset else None), error
