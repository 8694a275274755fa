"""Launches the Triton kernel for norms and rotary positions."""

from dataclasses import dataclass
from typing import Any

import torch

from fewbits.kernels.triton import norms
from fewbits.kernels.triton.launch import launch, power_of_two


@dataclass(frozen=True)
class _Constants:
    is_centered: bool
    epsilon: float
    offset: float


def normalize(
    x: torch.Tensor, norm: Any, out: torch.Tensor, rotary: torch.Tensor | None = None,
    pairing: str = "halves",
) -> None:  # fmt: skip
    """Fills the contiguous `out` from `x`. Both are [rows, pieces, size].

    norm: None, or a `Norm` of runtime/steps.py.
    rotary: each row's float32 cosines and sines, as [2, rows, pairs].
    """
    rows, pieces, size = x.shape
    width = 1 << (size - 1).bit_length()
    launch(
        norms.normalize,
        (rows, pieces),
        *(x, norm and norm.weight, norm and norm.bias, rotary, out, rows, *x.stride()[:2]),
        N=norm and _Constants(norm.is_centered, float(norm.epsilon), float(norm.offset)),
        PAIRING=pairing,
        PAIRS=0 if rotary is None else rotary.shape[-1],
        SIZE=size,
        WIDTH=width,
        num_warps=power_of_two(width // 256, 1, 16),
    )
