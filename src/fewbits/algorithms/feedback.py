"""Rounding with error feedback (GPTQ): later columns make up for the errors of earlier ones.

With inputs X and H = X^T X, a change d to a row of weights costs d H d^T. If H = L L^T, and columns
are rounded from the last to the first, each toward the value that cancels what L carries over to
it, the cost is the sum of each column's own rounding error squared, times its pivot L_jj^2.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch

from fewbits.algorithms.methods import choose_scales
from fewbits.numeric.formats import Format
from fewbits.tensors import round_to
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.scales import Scales
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import from_storage

_PANEL = 128  # columns whose errors reach all others in one matrix product
_SLAB_ELEMENTS = 1 << 23
_LEAST_DAMPING = 0.01
_DAMPING_A_COLUMN = 4.0


@dataclass(frozen=True)
class HessianFactor:
    """The factor of a damped Hessian, with its columns in rising order of their diagonal."""

    order: torch.Tensor
    factor: torch.Tensor

    @classmethod
    def of(cls, hessian: torch.Tensor, rows: int) -> Self | None:
        """Overwrites `hessian`, a sum over so many `rows` of inputs. None if all were zero."""
        diagonal = hessian.diagonal()
        if not diagonal.any():
            return None
        order = diagonal.argsort(stable=True)
        # With few rows for its columns, a Hessian shows correlations that other inputs lack.
        damping = _LEAST_DAMPING + _DAMPING_A_COLUMN * len(diagonal) / rows
        # A few inputs can be thousands of times the rest, and would set a damping by the mean.
        diagonal += damping * (diagonal + diagonal[diagonal > 0].median())
        ordered = hessian[order[:, None], order]
        return cls(order, torch.linalg.cholesky(ordered))

    @property
    def pivots(self) -> torch.Tensor:
        """What a squared rounding error costs in each column."""
        return self._unordered(self.factor.diagonal().square()[None])[0]

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """rows @ inverse(H)"""
        half = torch.linalg.solve_triangular(
            self.factor.T, rows[:, self.order], upper=True, left=False
        )
        return self._unordered(
            torch.linalg.solve_triangular(self.factor, half, upper=False, left=False)
        )

    def by_rounding_error(self, gradient: torch.Tensor) -> torch.Tensor:
        """A gradient by the weights, as one by each column's own rounding error."""
        solved = torch.linalg.solve_triangular(
            self.factor.T, gradient[:, self.order], upper=True, left=False
        )
        return self._unordered(solved * self.factor.diagonal())

    def _unordered(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[:, self.order.argsort()]


def has_feedback(format: Format) -> bool:
    """A wide float has too little error to feed back, and is often exact."""
    return format.is_scaled or format.dtype.bits < 16


def quantize_with_feedback(
    weight: torch.Tensor,
    format: Format,
    importance: torch.Tensor | None,
    hessian_factors: Iterable[HessianFactor | None],
    parts: int,
    outer_scale: torch.Tensor | None = None,
) -> Tensor:
    """Each of `parts` equal runs of rows has its curvature; without one it is rounded to nearest.

    Scales are searched for first, and stay as they are. Overwrites `weight`, which is float32.
    """
    matrix = weight.view(-1, weight.shape[-1])
    scales = choose_scales(weight, format, importance, outer_scale) if format.is_scaled else None
    height, step = len(matrix) // parts, max(1, _SLAB_ELEMENTS // matrix.shape[1])
    for part, hessian_factor in enumerate(hessian_factors):
        end = (part + 1) * height
        for first in range(part * height, end, step) if hessian_factor else ():
            assert hessian_factor
            rows = slice(first, min(end, first + step))
            _feed_back(matrix[rows], hessian_factor, _column_rounding(format, scales, rows))
    if scales is None:
        return from_storage(encode_unscaled(weight.clamp_(*_range(format)), format.dtype))
    return from_storage(scales.encode(matrix), torch.float32)


def _range(format: Format) -> tuple[float, float]:
    return format.dtype.min, format.dtype.max


Rounding = Callable[[torch.Tensor, int], torch.Tensor]  # a column and its index, to stored values


def _column_rounding(format: Format, scales: Scales | None, rows: slice) -> Rounding:
    dtype = format.dtype
    if scales is None:
        return lambda column, _: round_to(column[None], dtype)[0]
    blocks = scales.blocks
    scale = blocks.spread(scales.scale)[rows].T.contiguous()
    divisors, factors = scale.where(scale != 0, torch.inf).unbind(), scale.unbind()
    zero = None if scales.zero_point is None else blocks.spread(scales.zero_point)[rows].T

    def rounded(column: torch.Tensor, index: int) -> torch.Tensor:
        group = index // blocks.group
        steps = column / divisors[group]
        if zero is not None:
            grid = steps.round_().clamp_(dtype.min - zero[group], dtype.max - zero[group])
        else:
            grid = round_to(steps[None], dtype)[0]
        return grid.mul_(factors[group])

    return rounded


def _feed_back(matrix: torch.Tensor, hessian_factor: HessianFactor, rounded: Rounding) -> None:
    """Replaces each weight by the value that it is to be rounded from."""
    order, factor = hessian_factor.order, hessian_factor.factor
    wanted = matrix.T[order]
    errors, indices = wanted.clone(), order.tolist()  # the weights, until they are rounded
    for end in range(len(order), 0, -_PANEL):
        start = max(0, end - _PANEL)
        carry = (factor[start:, start:end] / factor.diagonal()[start:end]).T.contiguous()
        wanted[start:end].addmm_(carry[:, end - start :], errors[end:])
        for j in range(end - 1, start - 1, -1):
            column = wanted[j]
            column.addmv_(errors[j + 1 : end].T, carry[j - start, j + 1 - start : end - start])
            errors[j].sub_(rounded(column, indices[j]))
    matrix[:, order] = wanted.T
