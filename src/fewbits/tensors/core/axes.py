"""The axes that a tensor's groups run along, which its storage holds as its last one."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch

from fewbits.errors import InputError, InputTypeError
from fewbits.tensors.core.views import View


class GroupAxes(NamedTuple):
    """Relates a tensor of `shape` to its storage, whose last axis is the `grouped` ones."""

    shape: tuple[int, ...]
    grouped: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], axis: int | Sequence[int]) -> Self:
        given: Any = (axis,) if isinstance(axis, Integral) else axis
        count = max(1, len(shape))
        if not isinstance(given, Sequence) or not all(isinstance(each, Integral) for each in given):
            raise InputTypeError(f"axis is an integer or a tuple of them, not {axis!r}")
        grouped = tuple(sorted({int(each) % count for each in given if -count <= each < count}))
        if not grouped or len(grouped) != len(given):
            raise InputError(
                f"axis={axis} must name different axes of a tensor of shape {tuple(shape)}"
            )
        return cls(tuple(shape), grouped)

    @property
    def _is_last(self) -> bool:
        return self.grouped[0] >= len(self.shape) - 1

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: axis in self.grouped)

    @property
    def view(self) -> View | None:
        """The tensor's view of its storage, or None if that has the tensor's own shape."""
        if self._is_last:
            return None
        stored = View.contiguous(tuple(self.shape[axis] for axis in self._order))
        return View(self.shape, tuple(stored.stride[i] for i in self._places))

    @property
    def _places(self) -> list[int]:
        return [*map(self._order.index, range(len(self.shape)))]

    def fold(self, x: torch.Tensor) -> torch.Tensor:
        """Arranges a tensor with these axes as it is stored."""
        return x if self._is_last else x.permute(self._order).flatten(-len(self.grouped))

    def unfold(self, stored: torch.Tensor) -> torch.Tensor:
        """Undoes `fold`."""
        if self._is_last:
            return stored
        return stored.reshape([self.shape[axis] for axis in self._order]).permute(self._places)

    def fold_scales(self, values: torch.Tensor) -> torch.Tensor:
        """Does the same for values of each group. A flat list is in the stored order already."""
        if self._is_last or values.ndim <= 1:
            return values
        if values.ndim > len(self.shape):
            raise InputError(f"scales of shape {tuple(values.shape)} do not fit shape {self.shape}")
        return self.fold(values.reshape((1,) * (len(self.shape) - values.ndim) + values.shape))
