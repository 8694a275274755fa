"""A layer's Hessian, damped, sorted and factored for error feedback (see `feedback`)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn.functional import pad

from fewbits.errors import InputError
from fewbits.tensors import (
    InputTransform,
    cholesky_in_place,
    column_sequence,
    contiguous,
    solve_right,
)

# The number of consecutive columns that stay together in the order, or else a rotation.
Basis = int | InputTransform
_MOST_ATTEMPTS = 8
_CACHED_ROWS = 128  # So many rows stay in a processor's cache while they are rotated.
_TOO_LARGE = "its calibration inputs are too large to square in float32"
# Rows are independent, so they are rounded in slices, which keeps each work array to 32 MB.
SLICE_ELEMENTS = 1 << 23
# GPTQ's usual damping of 1%, which keeps the Cholesky factorization stable.
_MIN_DAMPING = 0.01
# The extra damping for a Hessian of one sample for each column, falling as samples are added. A
# Hessian from few samples shows correlations that other inputs lack. The factor is empirical.
_SAMPLE_DAMPING = 4.0


@dataclass(frozen=True)
class HessianFactor:
    """The Cholesky factor L of a damped Hessian H, with columns sorted by rising diagonal.

    Rounding starts from the last column, so the inputs of most energy go first (GPTQ's act-order).
    The methods take and return columns in their original order. With a `rotation`, the factor is
    that of the rotated columns, in the order that the trellis search needs.
    """

    order: torch.Tensor
    factor: torch.Tensor
    rotation: InputTransform | None = None

    @classmethod
    def of(cls, hessian: torch.Tensor, samples: int, basis: Basis = 1) -> Self | None:
        """Damps and factors `hessian`, which it overwrites. Returns None if it is all zero.

        samples: the number of input rows that the Hessian was summed over.
        """
        diagonal = hessian.diagonal()
        if not diagonal.any():
            return None
        energies = diagonal.clone()
        damping = _MIN_DAMPING + _SAMPLE_DAMPING * len(diagonal) / samples
        # The median replaces GPTQ's mean, since a few inputs can be thousands of times the rest.
        diagonal += damping * (diagonal + diagonal[diagonal > 0].median())
        if isinstance(basis, int):
            order = _order_by_groups(energies, basis)
            step = max(1, SLICE_ELEMENTS // len(hessian))  # Slices spare a copy of the Hessian.
            for rows in hessian.split(step):
                rows.copy_(rows.gather(1, order.expand_as(rows)))
            for columns in hessian.split(step, 1):
                columns.copy_(columns[order])
            if (factor := cholesky_in_place(hessian)) is None:
                raise InputError(_TOO_LARGE)
            return cls(order, factor)
        order = column_sequence(len(hessian), hessian.device).flip(0)
        spare = torch.empty_like(hessian)
        step = _CACHED_ROWS if hessian.is_cpu else max(1, SLICE_ELEMENTS // len(hessian))
        for source, target in (hessian, spare), (spare, hessian):
            for rows, columns in zip(source.split(step), target.split(step, 1), strict=True):
                columns.copy_(contiguous(basis.apply(rows).T).index_select(0, order))
        return cls(order, _factor_rotated(hessian, spare), basis)

    @classmethod
    def identity(cls, like: torch.Tensor, group: int) -> Self:
        """Returns a factor under which no error is fed back, for rows as long as `like`'s."""
        ones = like.new_ones(like.shape[-1])
        return cls(_order_by_groups(ones, group), ones.diag())

    @property
    def pivots(self) -> torch.Tensor:
        """The cost of a unit of squared rounding error in each column."""
        return self._unsorted(self.factor.diagonal().square())

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns rows @ inverse(H)."""
        half = self._solve_transposed(self.rotation.apply(rows) if self.rotation else rows)
        solved = self._unsorted(solve_right(half, self.factor, upper=False))
        return self.rotation.undo(solved) if self.rotation else solved

    def rounding_error_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Converts a gradient with respect to the weights into one with respect to rounding errors.

        They differ because feedback spreads each column's rounding error over the later columns.
        """
        return self._unsorted(self._solve_transposed(gradient) * self.factor.diagonal())

    def whitened(self, gradient: torch.Tensor, count: int) -> torch.Tensor:
        """Returns up to `count` combinations of a gradient's columns, with uncorrelated inputs."""
        upper, columns = self.factor[:count, :count].T, gradient[:, self.order[:count]]
        return solve_right(columns, upper, upper=True)

    def _solve_transposed(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns rows @ inverse(L^T), with its columns in sorted order."""
        return solve_right(rows[:, self.order], self.factor.T, upper=True)

    def _unsorted(self, values: torch.Tensor) -> torch.Tensor:
        return values[..., self.order.argsort()]


def _factor_rotated(hessian: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """Factors a rotated Hessian, with more damping if float32 needs it, into `spare`.

    A rotation spreads a huge input over its block, whose rounding can then drown the other inputs.
    """
    extra = torch.finfo(torch.float32).eps * hessian.diagonal().max()
    for _ in range(_MOST_ATTEMPTS):
        if (factor := cholesky_in_place(spare.copy_(hessian))) is not None:
            return factor
        hessian.diagonal().add_(extra.mul_(10))
    raise InputError(_TOO_LARGE)


def _order_by_groups(diagonal: torch.Tensor, group: int) -> torch.Tensor:
    """Sorts the groups by their mean, and the columns within each. A short group comes first."""
    cols = len(diagonal)
    groups = pad(diagonal, (0, -cols % group)).view(-1, group)
    keys = groups.mean(1)
    if cols % group:
        keys[-1] = -1
    ranks = keys.argsort(stable=True).argsort().repeat_interleave(group)[:cols]
    order = diagonal.argsort(stable=True)
    return order[ranks[order].argsort(stable=True)]
