"""Views of stored values. A view has torch's sizes, strides and offset, counted in elements."""

import math
from typing import NamedTuple, Self

import torch

from fewbits.kernels.base.packing import pack
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import GROUP_PARTS, Encoded
from fewbits.numeric.formats import Format


class View(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def contiguous(cls, shape: tuple[int, ...]) -> Self:
        strides = (math.prod(max(1, n) for n in shape[i + 1 :]) for i in range(len(shape)))
        return cls(shape, tuple(strides))

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def last(self) -> int:
        """Where its last element is stored."""
        steps = zip(self.size, self.stride, strict=True)
        return self.offset + sum((n - 1) * stride for n, stride in steps)

    def transposed(self) -> Self:
        """With the last two axes swapped."""
        size, stride = ((*axes[:-2], *axes[:-3:-1]) for axes in (self.size, self.stride))
        return type(self)(size, stride, self.offset)

    def is_all_of(self, encoded: Encoded) -> bool:
        return self.size == encoded.shape and self._is_in_order

    @property
    def _is_in_order(self) -> bool:
        steps = zip(self.size, self.stride, self.contiguous(self.size).stride, strict=True)
        return not self.offset and all(n <= 1 or stride == usual for n, stride, usual in steps)

    def folds(self, encoded: Encoded) -> bool:
        """Whether it is all of a matrix, with each row folded into more axes, as a kernel is."""
        rows, cols = encoded.blocks.rows, encoded.blocks.cols
        return (
            len(self.size) > len(encoded.shape) == 2
            and (self.size[0], math.prod(self.size[1:])) == (rows, cols)
            and self._is_in_order
        )

    def matrix_of(self, encoded: Encoded) -> int | None:
        """Which matrix of a stack it is, if it is one."""
        size = math.prod(self.size)
        is_one = len(encoded.shape) == 3 and self.size == encoded.shape[1:] and size > 0
        if is_one and self.offset % size == 0 and self._replace(offset=0)._is_in_order:
            return self.offset // size
        return None

    def in_units_of(self, unit: int) -> Self | None:
        """The view of runs of `unit` elements, if each of its rows is made of such runs."""
        if not self.size or unit == 0 or (self.size[-1] > 1 and self.stride[-1] != 1):
            return None
        strides = [s if n > 1 else 0 for n, s in zip(self.size[:-1], self.stride, strict=False)]
        if any(step % unit for step in (*strides, self.offset)):
            return None
        size = *self.size[:-1], -(-self.size[-1] // unit)
        return type(self)(size, (*(s // unit for s in strides), 1), self.offset // unit)

    def apply(self, base: torch.Tensor) -> torch.Tensor:
        base = base.contiguous()
        return base.as_strided(self.size, self.stride, base.storage_offset() + self.offset)


class Stored(NamedTuple):
    """All that a fewbits tensor's values depend on."""

    encoded: Encoded
    view: View
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.size

    @property
    def device(self) -> torch.device:
        return self.encoded.codes.device

    def values(self) -> torch.Tensor:
        return narrow_decoded(decode(self.encoded, self.view), self.dtype, self.encoded.format)


def narrow_decoded(values: torch.Tensor, dtype: torch.dtype, format: Format) -> torch.Tensor:
    if format.is_scaled and dtype in (torch.float16, torch.bfloat16):
        # A scale that was rounded up can take the largest finite value just past itself.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def _whole_rows(encoded: Encoded, view: View) -> Encoded | None:
    rows = view.in_units_of(encoded.blocks.cols)
    if rows is None or view.size[-1] != encoded.blocks.cols:
        return None
    every_row = torch.arange(encoded.blocks.rows, device=encoded.codes.device)
    return encoded.take_rows(rows.apply(every_row).squeeze(-1))


def narrowed(encoded: Encoded, view: View) -> tuple[Encoded, View]:
    """Only the rows from the view's first element to its last, so that a small view is cheap."""
    cols = encoded.blocks.cols
    if 0 in view.size:
        return encoded, view
    first_row, end_row = view.offset // cols, view.last // cols + 1
    if end_row - first_row == encoded.blocks.rows:
        return encoded, view
    rows = torch.arange(first_row, end_row, device=encoded.codes.device)
    return encoded.take_rows(rows), view._replace(offset=view.offset - first_row * cols)


def decode(encoded: Encoded, view: View) -> torch.Tensor:
    if view.is_all_of(encoded):
        return encoded.decode()
    encoded, view = narrowed(encoded, view)
    return view.apply(encoded.decode())


def standalone(encoded: Encoded, view: View) -> Encoded | None:
    """The view's values as a tensor of their own, unless the view cuts through groups."""
    if view.is_all_of(encoded):
        return encoded
    if rows := _whole_rows(encoded, view):
        return rows
    if 0 in view.size or encoded.order is not None:
        return None
    encoded, view = narrowed(encoded, view)
    format, parts = encoded.format, encoded.packed().parts
    target = Blocks(format, view.size)

    if format.block[0] is not None:
        group = encoded.blocks.group
        groups = view.in_units_of(group)
        if encoded.blocks.spans_rows or encoded.blocks.cols % group or groups is None:
            return None
        if groups.size[-1] != target.groups or (target.groups > 1 and target.group != group):
            return None
        for part in parts.keys() & GROUP_PARTS:
            chosen = groups.apply(encoded.unpacked(part)).reshape(target.rows, target.groups)
            parts[part] = _repack(chosen, encoded, part)
    chosen = view.apply(encoded.unpacked("codes")).reshape(target.rows, target.cols)
    parts["codes"] = _repack(chosen, encoded, "codes")
    return Encoded(format, view.size, tiled_for=None, **parts)


def _repack(codes: torch.Tensor, encoded: Encoded, part: str) -> torch.Tensor:
    _, dtype = encoded.element(part)
    return pack(codes << dtype.storage_bits - dtype.bits, dtype.storage_bits)
