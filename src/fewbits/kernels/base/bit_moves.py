"""The kernel that moves bits within records, on NumPy arrays."""

from typing import Any

import numpy as np
import torch  # must load before the core, so that the core shares torch's OpenMP runtime

from fewbits.kernels import _core

_Array = np.ndarray[Any, np.dtype[Any]]


def run(source: _Array, moves: _Array, flip: _Array) -> _Array:
    """Takes bytes as [pieces, records, bytes], and returns a row like `flip` for each record."""
    target = np.empty((source.shape[1], len(flip)), np.uint8)
    _core.move_bits(source, moves, flip, target, torch.get_num_threads())
    return target
