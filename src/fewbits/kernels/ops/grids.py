"""Rounds groups of columns under each of several scales and offsets, and keeps each row's best."""

from typing import NamedTuple

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import backend_for, round_to
from fewbits.kernels.native import element_of
from fewbits.numeric.dtypes import DType

MAX_GRID_COLUMNS = 128  # The core's limit on a group.


class Grids(NamedTuple):
    """Scales and offsets, as [groups, candidates, rows] or, once chosen, as [groups, rows]."""

    scale: torch.Tensor
    offset: torch.Tensor | None


def search_grids(
    x: torch.Tensor,
    dtype: DType,
    candidates: Grids,
    costs: torch.Tensor,
    feedback: torch.Tensor | None = None,
) -> tuple[torch.Tensor, Grids]:
    """Returns `x` rounded to the candidate that costs each row of each group least, and that grid.

    x: Float32, [groups, columns, rows]. Columns are rounded from the last to the first.
    costs: [groups, columns], the cost of a unit of squared rounding error.
    feedback: [groups, columns, columns]. Entry [j, k] is the share of column k's rounding error
        that is added to column j before it is rounded, for k > j.
    """
    backend = backend_for(x)
    if not isinstance(backend, cpu.CpuBackend):
        return _search_in_torch(x, dtype, candidates, costs, feedback)
    rounded, best = x.new_empty(x.shape), x.new_empty(2, len(x), x.shape[2])
    arrays = map(cpu.array_of, (costs, feedback, *candidates, rounded, best))
    element, threads = element_of(dtype), torch.get_num_threads()
    backend.kernels.search_grids(cpu.array_of(x), element, *arrays, threads)  # type: ignore[call-arg]
    return rounded, Grids(best[0], None if candidates.offset is None else best[1])


def _search_in_torch(
    x: torch.Tensor,
    dtype: DType,
    candidates: Grids,
    costs: torch.Tensor,
    feedback: torch.Tensor | None,
) -> tuple[torch.Tensor, Grids]:
    scale, offset = candidates
    shift = 0 if offset is None else offset
    inverse = scale.reciprocal().masked_fill_(scale == 0, 0)
    groups, cols, rows = x.shape
    values, errors = x.new_zeros(2, groups, cols, scale.shape[1], rows)
    for j in reversed(range(cols)):
        wanted = x[:, j, None].expand_as(scale)
        if feedback is not None:
            shares = feedback[:, j, None, j + 1 :] @ errors[:, j + 1 :].flatten(2)
            wanted = wanted + shares.view_as(scale)
        steps = ((wanted - shift) * inverse).flatten(0, 1).nan_to_num(0)
        values[:, j] = round_to(steps, dtype).view_as(scale) * scale + shift
        errors[:, j] = wanted - values[:, j]
    total = (errors * costs[..., None, None]).mul_(errors).sum(1).nan_to_num(torch.inf, torch.inf)
    best = total.argmin(1, keepdim=True)
    rounded = values.gather(2, best[:, None].expand(groups, cols, 1, rows))[:, :, 0]
    chosen_offset = None if offset is None else offset.gather(1, best)[:, 0]
    return rounded, Grids(scale.gather(1, best)[:, 0], chosen_offset)
