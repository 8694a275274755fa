"""Random bits that depend only on a seed and an element's index, so all back ends agree."""

from typing import TypeVar

import torch

_Words = TypeVar("_Words", int, torch.Tensor)
WORD = 0xFFFFFFFF


def mix(x: _Words) -> _Words:
    """Hashes 32-bit words."""
    x = (x ^ x >> 16) * 0x7FEB352D & WORD
    x = (x ^ x >> 15) * 0x846CA68B & WORD
    return x ^ x >> 16


def new_seed(generator: torch.Generator | None = None) -> torch.Tensor:
    """Draws 63 bits, by default from torch's global generator."""
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**63 - 1, (), generator=generator, device=device)


def indices_like(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape)


def uniform_like(like: torch.Tensor, seed: int) -> torch.Tensor:
    """Returns uniform float32 noise in [0, 1), in the shape of `like`."""
    index = indices_like(like)
    first = mix((index ^ seed) & WORD)
    bits = mix(first + (index >> 32) + (seed >> 32) & WORD)
    return (bits >> 8).float() * 2**-24
