"""The change of basis between a matrix's columns and the columns that it stores."""

import math
from typing import Any, NamedTuple

import torch

from fewbits.errors import InputError
from fewbits.kernels.backends import TRITON, backend_for
from fewbits.kernels.base.hardware import without_autocast
from fewbits.kernels.base.torch_types import TRITON_FLOATS

_MAX_ROTATION = 128


def rotation_size(cols: int) -> int:
    """Returns the number of columns that are rotated together."""
    return math.gcd(cols, _MAX_ROTATION)


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """Multiplies each block of the last axis by Sylvester's Hadamard matrix of 1 and -1."""
    size = rotation_size(x.shape[-1])
    bits = torch.arange(size, device=x.device)
    bits = bits[:, None] & bits
    for shift in 4, 2, 1:
        bits = bits ^ bits >> shift
    with without_autocast(x.device):
        signs: torch.Tensor = 1 - 2 * (bits & 1)
        return (torch.unflatten(x, -1, (-1, size)) @ signs.to(x.dtype)).flatten(-2)


def butterflies(x: torch.Tensor, size: int) -> torch.Tensor:
    """Does as `hadamard` with no matmul, whose rounding of a row can depend on the other rows."""
    blocks, backend = x.reshape(-1, size), backend_for(x)
    if backend.name == TRITON and x.dtype == torch.float32 and not x.requires_grad:
        rotated: torch.Tensor = backend.rotate(blocks, None, size)  # type: ignore[attr-defined]
        return rotated.view_as(x)
    for _ in range(size.bit_length() - 1):
        even, odd = blocks[:, 0::2], blocks[:, 1::2]
        blocks = torch.cat([even + odd, even - odd], 1)
    return blocks.view_as(x)


def in_blocks(x: torch.Tensor) -> torch.Tensor:
    """Deals the columns out to the blocks in turn, and returns them block after block.

    Neighbouring columns are often alike, as those of one attention head are. Each block so gets
    some of every kind, and a row's blocks can share its scale.
    """
    return torch.unflatten(x, -1, (rotation_size(x.shape[-1]), -1)).mT.flatten(-2)


class InputTransform(NamedTuple):
    """Relates a weight to its stored form: `x @ undo(stored).T == apply(x) @ stored.T`.

    The fields are the parts of kind "transform" in `numeric/parts.py`, under the same names.
    Only one is present. With `column_scale`,
    `in_blocks(weight / column_scale)` is `hadamard(stored)`.
    """

    order: torch.Tensor | None = None  # the tensor's column that each stored one stands for, int32
    column_scale: torch.Tensor | None = None

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def apply(self, activations: torch.Tensor) -> torch.Tensor:
        """Returns the activations as the stored columns multiply them."""
        if self.column_scale is None:
            return activations[..., self.order]
        backend: Any = backend_for(activations)
        needs_graph = torch.is_grad_enabled() and (
            activations.requires_grad or self.column_scale.requires_grad
        )
        if backend.name == TRITON and activations.dtype in TRITON_FLOATS and not needs_graph:
            size = rotation_size(activations.shape[-1])
            rotated: torch.Tensor = backend.rotate(activations, self.column_scale, size)
            return rotated
        rotated = hadamard(in_blocks(activations * self.column_scale.float()))
        # A GPU's kernels multiply in the activations' dtype, and a CPU's in float32.
        keeps_dtype = activations.is_floating_point() and not activations.is_cpu
        return rotated.to(activations.dtype) if keeps_dtype else rotated

    def store(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the stored columns that stand for a float32 weight."""
        if self.column_scale is None:
            return weight[..., self.order]
        divisors = self.column_scale.float() * rotation_size(weight.shape[-1])
        return hadamard(in_blocks(weight / divisors))

    def undo(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns the weight that a matrix of stored columns stands for."""
        if self.order is not None:
            return stored[:, self.order.argsort()]
        assert self.column_scale is not None
        wide = stored.to(torch.promote_types(stored.dtype, torch.float32))
        size = rotation_size(wide.shape[-1])
        # A GPU's engine looks up a batch's embeddings here, which must not depend on each other.
        rotated = hadamard(wide) if wide.is_cpu else butterflies(wide, size)
        blocks = torch.unflatten(rotated, -1, (-1, size))
        return (blocks.mT.flatten(-2) * self.column_scale).to(stored.dtype)

    def require_valid(self) -> None:
        """Raises unless the transform can be undone, which one from a damaged file may not be."""
        if (order := self.order) is not None:
            if not order.sort().values.equal(torch.arange(len(order)).to(order)):
                raise InputError("its order does not name each column once")
        elif self.column_scale is not None and not self.column_scale.all():
            raise InputError("one of its column scales is zero")
