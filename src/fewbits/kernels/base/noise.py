"""Random bits from a seed and each element's index alone: the same on every back end."""

from typing import TypeVar

import torch

_Words = TypeVar("_Words", int, torch.Tensor)
WORD = 0xFFFFFFFF


def mix(x: _Words) -> _Words:
    """A hash of 32 bits."""
    x = (x ^ x >> 16) * 0x7FEB352D & WORD
    x = (x ^ x >> 15) * 0x846CA68B & WORD
    return x ^ x >> 16


def indices_like(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)


def uniform_like(like: torch.Tensor, seed: int) -> torch.Tensor:
    """In [0, 1)."""
    index = indices_like(like)
    first = mix((index ^ seed) & WORD)
    return (mix(first + (index >> 32) + (seed >> 32) & WORD) >> 8).float() * 2**-24
