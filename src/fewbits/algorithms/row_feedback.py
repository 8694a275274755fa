"""Error feedback from row to row, under a Hessian of the layer's outputs (as in YAQA).

The loss of an error E is about trace(G E H E^T), where H is the Hessian of the inputs and G that of
the outputs. GPTQ takes G for the identity. That holds well enough for most layers, but within an
attention head some directions of the queries and keys matter far more than others. So G is kept for
blocks of rows as wide as a head, and each block's rows are rounded in a few turns. The later turns
make up for the errors of the earlier ones.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch

_BLOCK_ROWS, _LEAST_BLOCK_ROWS = 128, 32
_TURNS = 8
_DAMPING = 0.15
# Sampling noise alone predicts a small gain, which would turn out to be a loss.
_WORTHWHILE = 0.8


def output_hessian(gradient: torch.Tensor) -> torch.Tensor | None:
    """Returns the diagonal blocks of G, from a gradient whose columns are independent samples."""
    size = math.gcd(len(gradient), _BLOCK_ROWS)
    blocks = gradient.unflatten(0, (-1, size))
    return blocks @ blocks.mT if size >= _LEAST_BLOCK_ROWS else None


@dataclass(frozen=True)
class RowFeedback:
    """The order in which a matrix's rows are rounded, and what they pass on."""

    rows: torch.Tensor  # [blocks, size]: the rows of each block, in that order
    shares: torch.Tensor  # [blocks, size, size]: how much of row k's error is added to row j
    gain: float  # the predicted loss, as a fraction of that without this feedback

    @classmethod
    def of(cls, hessian: torch.Tensor, weight: torch.Tensor) -> Self | None:
        """Plans the feedback for `output_hessian`. Returns None if it would gain too little."""
        hessian, (count, size, _) = hessian.to(weight.device, copy=True), hessian.shape
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        if not diagonal.any():
            return None
        diagonal += _DAMPING * (diagonal + diagonal[diagonal > 0].median())
        variances = weight.float().square().mean(1).view(count, size)
        costs = diagonal * variances
        order = costs.argsort(dim=1, descending=True, stable=True)
        blocks = torch.arange(count, device=weight.device)[:, None]
        hessian = hessian[blocks[..., None], order[..., None], order[:, None]]
        shares, pivots = torch.zeros_like(hessian), torch.empty_like(costs)
        for turn in _turns(size):
            later, step = hessian[:, turn.start :], size // _TURNS
            inverse = later[..., turn.start :].inverse()
            shares[:, turn, : turn.start] = inverse[:, :step] @ later[..., : turn.start]
            pivots[:, turn] = inverse[:, :step, :step].inverse().diagonal(dim1=1, dim2=2)
        gain = float((pivots * variances[blocks, order]).sum() / costs.sum())
        return cls(order + size * blocks, shares, gain) if gain < _WORTHWHILE else None

    @property
    def turns(self) -> list[slice]:
        return _turns(self.rows.shape[1])


def _turns(size: int) -> list[slice]:
    step = size // _TURNS
    return [slice(first, first + step) for first in range(0, size, step)]
