"""A quantized matrix as plain arrays, which every foreign layout is read into and written from."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fewbits.contents.bits import Array as Array
from fewbits.contents.bits import pack_stream, unpack_stream
from fewbits.kernels.storage.numpy_types import numpy_dtype as numpy_dtype
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import multiply_out, parts_of, scale_levels


@dataclass(frozen=True)
class Fields:
    """Holds the parts that `numeric/parts.py` lists for a format, under their names.

    An element's value is `(value of code - zero point) * scale + offset`, where the scale and the
    offset are each the product of their levels. A reader may leave parts in the packed layout,
    since unpacking them would take most of a load's time. Their rows can still be moved.
    """

    format: Format
    codes: Array  # [rows, cols]: an integer's value, a codebook's index or a float's bits
    scale: Array  # [block rows, groups], which is also the shape of zero points and offsets
    zero_point: Array | None = None
    offset: Array | None = None
    outer_scale: float | None = None
    order: Array | None = None  # the matrix's column that each column of `codes` stands for
    super_scale: Array | None = None  # [rows, super-blocks], as `super_offset` is
    super_offset: Array | None = None
    packed: tuple[str, ...] = ()  # the parts that are rows of bytes in the packed layout
    packed_cols: int = 0  # the matrix's columns, if any part is packed

    @classmethod
    def of_floats(cls, values: Array) -> Self:
        """Holds a matrix of floats of 16 or 32 bits, which has no scales."""
        codes = values.view(f"i{values.itemsize}")
        return cls(Format(values.dtype.name), codes, np.empty((len(values), 0)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.packed_cols if self.packed else self.codes.shape[1]

    def bytes_of(self, name: str) -> Array:
        """Returns a part in the packed layout. Floats are rounded to its dtype."""
        values, spec = getattr(self, name), parts_of(self.format)[name]
        if name not in self.packed:
            if spec.holds_floats:
                values = values.astype(numpy_dtype(spec.dtype.name), copy=False)
            if spec.bits != 8 * values.itemsize:
                return pack_stream(values, spec.bits)
        return np.ascontiguousarray(values).view(np.uint8)

    def unpacked(self) -> Self:
        """Returns the same values with an element of an array for each element of each part."""
        parts: Any = {}
        for name in self.packed:
            values, spec = getattr(self, name), parts_of(self.format)[name]
            if spec.holds_floats:
                parts[name] = values.view(numpy_dtype(spec.dtype.name)).astype(np.float32)
                continue
            parts[name] = unpack_stream(values, spec.bits, spec.row_length(self.shape))
            if isinstance(spec.dtype, IntDType) and spec.dtype.signed:
                parts[name] = to_signed(parts[name] ^ 1 << spec.bits - 1, spec.bits)
        return replace(self, **parts, packed=(), packed_cols=0)

    @property
    def arrays(self) -> dict[str, Array]:
        """The parts that have rows, by name."""
        return {k: x for k, x in vars(self).items() if isinstance(x, np.ndarray) and x.ndim > 1}

    def scales(self) -> Array:
        """Returns each block's scale in float32, with all levels multiplied out."""
        levels = (getattr(self, level.scale) for level in scale_levels(self.format))
        return multiply_out(self.format, [np.asarray(values, np.float32) for values in levels])

    def by_rows(self) -> Self:
        """Returns the same values with separate scales for each row, so that rows can be moved."""
        if self.outer_scale is not None:
            format = Format(self.format, scale_dtype="float32", double_quant=False)
            return replace(self, format=format, scale=self.scales(), outer_scale=None).by_rows()
        (height, group), rows = self.format.block, len(self.codes)
        index = np.arange(rows) // (height or rows)
        spread: Any = {name: part[index] for name, part in self.arrays.items() if name != "codes"}
        format = replace(self.format, granularity=f"g{group}" if group else "channel")
        return replace(self, format=format, **spread)

    def signed(self) -> Self:
        """Returns the same values in signed codes, without zero points if those are then all 0."""
        dtype, codes, zero = self.format.dtype, self.codes, self.zero_point
        if zero is None:
            return self
        if dtype.min == 0:
            assert not self.packed
            codes, zero = (to_signed(each, dtype.bits) for each in (codes, zero))
        format = replace(self.format, dtype=IntDType(dtype.bits), asymmetric=bool(zero.any()))
        return replace(self, format=format, codes=codes, zero_point=zero if zero.any() else None)


def to_signed(fields: Array, bits: int) -> Array:
    """Converts from offset binary, where a field holds the value plus half the range."""
    return (fields.astype(np.uint8) - np.uint8(1 << bits - 1)).view(np.int8)


def to_unsigned(values: Array, bits: int) -> Array:
    return values.astype(np.int8).view(np.uint8) + np.uint8(1 << bits - 1)


def is_exact_in(values: Array, dtype: str) -> bool:
    if values.dtype == numpy_dtype(dtype):
        return True
    with np.errstate(over="ignore"):
        return bool((values.astype(numpy_dtype(dtype)).astype(values.dtype) == values).all())
