"""Which elements of a tensor share a scale."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from fewbits.kernels.base.interface import Scaling
from fewbits.numeric import parts
from fewbits.numeric.formats import Format


@dataclass(frozen=True)
class Blocks:
    """Divides a tensor into the blocks that share a scale of the first level.

    The tensor's last axis is its columns, and all others count as rows. Back ends take one scale
    for each group of a row. Where a block spans rows, this class converts between their matrix,
    [rows, groups], and the stored one, [block_rows, groups].
    """

    format: Format
    shape: tuple[int, ...]

    @cached_property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @cached_property
    def cols(self) -> int:
        return self.shape[-1] if self.shape else 1

    @cached_property
    def group(self) -> int:
        return parts.group_size(self.format.block, self.cols)

    @cached_property
    def groups(self) -> int:
        return -(-self.cols // self.group)

    @cached_property
    def spans_rows(self) -> bool:
        return self.format.block[0] != 1

    @cached_property
    def block_rows(self) -> int:
        return parts.block_rows(self.format.block, self.shape)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The shape in which users see the scales."""
        if self.format.block[0] is None or not self.shape:
            return () if self.rows and self.cols else (0,)
        return (*self._row_axes, self.groups)

    @property
    def _row_axes(self) -> tuple[int, ...]:
        # A block never spans two matrices of a batch.
        if len(self.shape) < 2:
            return ()
        return (*self.shape[:-2], -(-self.shape[-2] // (self.format.block[0] or 1)))

    def block_row(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the index of the row of stored scales that each of these rows uses."""
        if self.format.block[0] is None or len(self.shape) < 2:
            return torch.zeros_like(rows)
        height = max(1, self.shape[-2])
        return rows // height * self._row_axes[-1] + rows % height // self.format.block[0]

    def spread(self, per_block: torch.Tensor) -> torch.Tensor:
        """Repeats each block's value for every row of the block."""
        if not self.spans_rows:
            return per_block
        return per_block[self.block_row(torch.arange(self.rows, device=per_block.device))]

    def by_column(self, per_group: torch.Tensor) -> torch.Tensor:
        """Repeats each group's value for every column of the group."""
        return per_group.repeat_interleave(self.group, 1)[:, : self.cols]

    def reduce(self, per_row: torch.Tensor, how: Literal["sum", "amin", "amax"]) -> torch.Tensor:
        """Combines the rows of each block, starting from zero."""
        if not self.spans_rows:
            return per_row
        index = self.block_row(torch.arange(self.rows, device=per_row.device))
        start = per_row.new_zeros(self.block_rows, self.groups)
        return start.scatter_reduce(0, index[:, None].expand_as(per_row), per_row, how)

    def scaling(self, scale: torch.Tensor, zero_point: torch.Tensor | None) -> Scaling:
        """Returns the stored scales and zero points in the form that back ends take."""
        spread_zero = None if zero_point is None else self.spread(zero_point)
        return Scaling(self.spread(scale), spread_zero, self.group)
