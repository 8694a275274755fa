"""Rounding with error feedback (GPTQ): each column makes up for those rounded before it.

With inputs X and the Hessian H = X^T X, a change d to a row of weights adds d H d^T to the squared
error of the outputs. Let H = L L^T. Columns are rounded from the last to the first, and each is
first shifted to cancel the errors of those already rounded, as weighted by L. The cost is then the
sum over columns j of the squared rounding error times the pivot L_jj^2.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch.linalg import solve_triangular

from fewbits.algorithms.methods import choose_scales
from fewbits.numeric.formats import Format
from fewbits.tensors import round_to
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.scales import Scales
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import from_storage

# The errors of this many columns reach all later columns in one matrix product, as in GPTQ's
# "lazy batch updates".
_BLOCK_COLUMNS = 128
# Rows are independent, so they are rounded in slices, which keeps each work array to 32 MB.
SLICE_ELEMENTS = 1 << 23
# GPTQ's usual damping of 1%, which keeps the Cholesky factorization stable.
_MIN_DAMPING = 0.01
# The extra damping for a Hessian of one sample for each column, falling as samples are added. A
# Hessian from few samples shows correlations that other inputs lack. The factor is empirical.
_SAMPLE_DAMPING = 4.0

# Takes a column and its index, and returns the values that the column has once it is quantized.
_ColumnRounding = Callable[[torch.Tensor, int], torch.Tensor]


@dataclass(frozen=True)
class HessianFactor:
    """The Cholesky factor L of a damped Hessian H whose columns are sorted by rising diagonal.

    Rounding starts from the last column, so the inputs of most energy go first (GPTQ's act-order).
    The methods take and return columns in their original order.
    """

    order: torch.Tensor
    factor: torch.Tensor

    @classmethod
    def of(cls, hessian: torch.Tensor, samples: int) -> Self | None:
        """Damps `hessian` in place and factors it. Returns None if it is all zero.

        samples: the number of input rows that the Hessian was summed over.
        """
        diagonal = hessian.diagonal()
        if not diagonal.any():
            return None
        order = diagonal.argsort(stable=True)
        damping = _MIN_DAMPING + _SAMPLE_DAMPING * len(diagonal) / samples
        # The median replaces GPTQ's mean, since a few inputs can be thousands of times the rest.
        diagonal += damping * (diagonal + diagonal[diagonal > 0].median())
        return cls(order, torch.linalg.cholesky(hessian[order[:, None], order]))

    @property
    def pivots(self) -> torch.Tensor:
        """The cost of a unit of squared rounding error in each column."""
        return self._unsorted(self.factor.diagonal().square())

    def solve(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns rows @ inverse(H)."""
        half = self._solve_transposed(rows)
        return self._unsorted(solve_triangular(self.factor, half, upper=False, left=False))

    def rounding_error_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Converts a gradient with respect to the weights into one with respect to rounding errors.

        They differ because feedback spreads each column's rounding error over the later columns.
        """
        return self._unsorted(self._solve_transposed(gradient) * self.factor.diagonal())

    def _solve_transposed(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns rows @ inverse(L^T), with its columns in sorted order."""
        upper = self.factor.T
        solved: torch.Tensor = solve_triangular(upper, rows[:, self.order], upper=True, left=False)
        return solved

    def _unsorted(self, values: torch.Tensor) -> torch.Tensor:
        return values[..., self.order.argsort()]


def uses_feedback(format: Format) -> bool:
    """Returns False for an unscaled format of 16 bits or more, which has too little error."""
    return format.is_scaled or format.dtype.bits < 16


def quantize_with_feedback(
    weight: torch.Tensor,
    format: Format,
    importance: torch.Tensor | None,
    hessian_factors: Iterable[HessianFactor | None],
    parts: int,
    outer_scale: torch.Tensor | None = None,
) -> Tensor:
    """Quantizes the float32 `weight` by GPTQ, and overwrites it in doing so.

    The scales are searched for first, with columns weighted by `importance`, and then stay fixed.
    The rows form `parts` equal ranges, a convolution's groups, each with its own Hessian factor. A
    range whose factor is None is rounded to nearest.
    """
    matrix, dtype, scales = weight.view(-1, weight.shape[-1]), format.dtype, None
    if format.is_scaled:
        _, scales = choose_scales(weight, format, "search", importance, outer_scale)
    height, step = len(matrix) // parts, max(1, SLICE_ELEMENTS // matrix.shape[1])
    for part, hessian_factor in enumerate(hessian_factors):
        if hessian_factor is None:
            continue
        end = (part + 1) * height
        for first in range(part * height, end, step):
            rows = slice(first, min(end, first + step))
            _feed_back(matrix[rows], hessian_factor, _column_rounding(format, scales, rows))
    if scales is None:
        return from_storage(encode_unscaled(weight.clamp_(dtype.min, dtype.max), dtype))
    return from_storage(scales.encode(matrix), torch.float32)


def _column_rounding(format: Format, scales: Scales | None, rows: slice) -> _ColumnRounding:
    """Returns a function that quantizes and dequantizes one column of these rows."""
    dtype = format.dtype
    if scales is None:
        return lambda column, _: round_to(column[None], dtype)[0]
    blocks = scales.blocks
    scale = blocks.spread(scales.scale)[rows].T.contiguous()
    divisors, factors = scale.where(scale != 0, torch.inf).unbind(), scale.unbind()
    zero = None if scales.zero_point is None else blocks.spread(scales.zero_point)[rows].T

    def round_column(column: torch.Tensor, index: int) -> torch.Tensor:
        group = index // blocks.group
        steps = column / divisors[group]
        if zero is not None:
            grid = steps.round_().clamp_(dtype.min - zero[group], dtype.max - zero[group])
        else:
            grid = round_to(steps[None], dtype)[0]
        return grid.mul_(factors[group])

    return round_column


def _feed_back(matrix: torch.Tensor, hessian: HessianFactor, round_column: _ColumnRounding) -> None:
    """Shifts each weight in place, so that rounding it to nearest then gives GPTQ's code."""
    order, factor = hessian.order, hessian.factor
    shifted, indices = matrix.T[order], order.tolist()
    errors = shifted.clone()  # Each entry holds the weight until the rounded value is subtracted.
    for end in range(len(order), 0, -_BLOCK_COLUMNS):
        start = max(0, end - _BLOCK_COLUMNS)
        feedback = (factor[start:, start:end] / factor.diagonal()[start:end]).T.contiguous()
        shifted[start:end].addmm_(feedback[:, end - start :], errors[end:])
        for j in range(end - 1, start - 1, -1):
            column = shifted[j]
            column.addmv_(errors[j + 1 : end].T, feedback[j - start, j + 1 - start : end - start])
            errors[j].sub_(round_column(column, indices[j]))
    matrix[:, order] = shifted.T
