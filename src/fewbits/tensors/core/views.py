"""Views of stored values. A view has torch's sizes, strides and offset, counted in elements."""

import math
from typing import NamedTuple, Self

import torch

from fewbits.kernels.base.packing import pack
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import PartSpec, group_size


class View(NamedTuple):
    """Selects elements of a stored tensor, as `torch.as_strided` does."""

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
        """The position of the view's last element in the storage."""
        steps = zip(self.size, self.stride, strict=True)
        return self.offset + sum((n - 1) * stride for n, stride in steps)

    def transposed(self) -> Self:
        """Returns the view with its last two axes swapped."""
        size, stride = ((*axes[:-2], *axes[:-3:-1]) for axes in (self.size, self.stride))
        return type(self)(size, stride, self.offset)

    def is_all_of(self, encoded: Encoded) -> bool:
        """Tells whether the view is the whole stored tensor, in its shape and order."""
        return self.size == encoded.shape and self.is_in_order

    @property
    def is_in_order(self) -> bool:
        steps = zip(self.size, self.stride, self.contiguous(self.size).stride, strict=True)
        return not self.offset and all(n <= 1 or stride == usual for n, stride, usual in steps)

    def folds(self, encoded: Encoded) -> bool:
        """Tells whether the view is the whole storage, with its rows unflattened or its axes moved.

        A convolution's weight is such a view, as is any result of `quantize` with `axis`. The
        storage as it is, and its transpose, do not count.
        """
        if self.is_all_of(encoded) or self.transposed().is_all_of(encoded):
            return False
        order, leading = self.order, tuple(n for n in encoded.shape[:-1] if n != 1)
        upright = View(tuple(self.size[i] for i in order), tuple(self.stride[i] for i in order))
        return (
            len(self.size) >= len(encoded.shape)
            and upright.size[: len(leading)] == leading
            and math.prod(self.size) == math.prod(encoded.shape)
            and upright._replace(offset=self.offset).is_in_order
        )

    @property
    def order(self) -> list[int]:
        """The axes whose size is not 1, from the outermost in the storage to the innermost."""
        axes = (axis for axis, size in enumerate(self.size) if size != 1)
        return sorted(axes, key=lambda axis: -self.stride[axis])

    def arranged(self, per_block: torch.Tensor, encoded: Encoded) -> torch.Tensor:
        """Gives a folded view's axes to values in the storage's shape of scales.

        The groups run along the outermost of the axes that make up a stored row.
        """
        if not per_block.ndim or not per_block.numel():
            return per_block
        leading = zip(per_block.shape[:-1], encoded.shape[:-1], strict=True)
        counts = [count for count, size in leading if size != 1] + [per_block.shape[-1]]
        sizes = dict(zip(self.order, counts, strict=False))
        values = per_block.reshape([*sizes.values()]).permute([*map([*sizes].index, sorted(sizes))])
        return values.reshape([sizes.get(axis, 1) for axis in range(len(self.size))])

    def matrix_of(self, encoded: Encoded) -> range | None:
        """Returns the stored rows of a view that is a run of them, as an expert's matrix is."""
        cols = encoded.blocks.cols
        is_matrix = len(self.size) == 2 and self.size[1] == cols and 0 not in self.size
        if is_matrix and self.offset % cols == 0 and self._replace(offset=0).is_in_order:
            return range(self.offset // cols, self.offset // cols + self.size[0])
        return None

    def in_units_of(self, unit: int) -> Self | None:
        """Counts the view in runs of `unit` elements. Returns None unless each row starts one."""
        if not self.size or unit == 0 or (self.size[-1] > 1 and self.stride[-1] != 1):
            return None
        strides = [s if n > 1 else 0 for n, s in zip(self.size[:-1], self.stride, strict=False)]
        if any(step % unit for step in (*strides, self.offset)):
            return None
        size = *self.size[:-1], -(-self.size[-1] // unit)
        return type(self)(size, (*(s // unit for s in strides), 1), self.offset // unit)

    def apply(self, base: torch.Tensor) -> torch.Tensor:
        """Takes this view of a plain tensor that has an element for each stored one."""
        base = base.contiguous()
        return base.as_strided(self.size, self.stride, base.storage_offset() + self.offset)


class Stored(NamedTuple):
    """Holds everything that determines a packed tensor's values, without being a torch tensor."""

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
    """Converts decoded float32 values to the dtype that the tensor stands for."""
    if format.is_scaled and dtype in (torch.float16, torch.bfloat16):
        # A scale that was rounded up can take the largest finite value just past itself.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def _whole_rows(encoded: Encoded, view: View) -> Encoded | None:
    """Returns the rows that a view selects, or None if it selects anything but whole rows."""
    rows = view.in_units_of(encoded.blocks.cols)
    if rows is None or view.size[-1] != encoded.blocks.cols:
        return None
    every_row = torch.arange(encoded.blocks.rows, device=encoded.codes.device)
    return encoded.take_rows(rows.apply(every_row).squeeze(-1))


def narrowed(encoded: Encoded, view: View) -> tuple[Encoded, View]:
    """Drops the rows before and after a view, so that a small view is cheap to decode."""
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
    """Returns storage of just the view's values, or None if the view cuts through groups."""
    if view.is_all_of(encoded):
        return encoded
    if rows := _whole_rows(encoded, view):
        return rows
    if 0 in view.size or encoded.transform is not None:
        return None
    encoded, view = narrowed(encoded, view)
    part_views = {"codes": view}
    for name, spec in encoded.specs.items():
        # A part that serves the whole tensor serves any view of it.
        if name != "codes" and spec.block[0] is not None:
            groups = _view_of_groups(spec, encoded.blocks.cols, view)
            if groups is None:
                return None
            part_views[name] = groups
    parts = {name: _repacked(encoded, name, each) for name, each in part_views.items()}
    return Encoded(encoded.format, view.size, parts=encoded.parts | parts)


def _view_of_groups(spec: PartSpec, cols: int, view: View) -> View | None:
    """Returns the view of a part that matches `view` of the codes, or None if groups are cut."""
    group = group_size(spec.block, cols)
    groups = view.in_units_of(group)
    if not spec.runs_along_rows or cols % group or groups is None:
        return None
    count = spec.row_length(view.size)
    has_same_groups = count <= 1 or group_size(spec.block, view.size[-1]) == group
    return groups if groups.size[-1] == count and has_same_groups else None


def _repacked(encoded: Encoded, part: str, view: View) -> torch.Tensor:
    """Returns a view of a part's elements as packed rows."""
    spec = encoded.specs[part]
    chosen = view.apply(encoded.unpacked(part))
    rows = chosen.reshape(math.prod(view.size[:-1]), -1)
    return pack(rows << spec.bits - spec.dtype.bits, spec.bits)
