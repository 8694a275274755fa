"""A quantized matrix as plain arrays, which every foreign layout is read into and written from."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fewbits.kernels.storage.numpy_types import numpy_dtype as numpy_dtype
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import multiply_out, scale_levels

Array = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True)
class Fields:
    """Holds the parts that `numeric/parts.py` lists for a format, unpacked and under their names.

    An element's value is `(value of code - zero point) * scale + offset`, where the scale and the
    offset are each the product of their levels.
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

    @classmethod
    def of_floats(cls, values: Array) -> Self:
        """Holds a float32 matrix, which no packed format can."""
        return cls(Format("float32"), values.view(np.int32), np.empty((len(values), 0)))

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
            codes, zero = (to_signed(each, dtype.bits) for each in (codes, zero))
        format = replace(self.format, dtype=IntDType(dtype.bits), asymmetric=bool(zero.any()))
        return replace(self, format=format, codes=codes, zero_point=zero if zero.any() else None)


def to_signed(fields: Array, bits: int) -> Array:
    """Converts from offset binary, where a field holds the value plus half the range."""
    return (fields.astype(np.uint8) - np.uint8(1 << bits - 1)).view(np.int8)


def to_unsigned(values: Array, bits: int) -> Array:
    return values.astype(np.int8).view(np.uint8) + np.uint8(1 << bits - 1)


def split_bytes(packed: Array, bits: int, axis: int) -> Array:
    """Splits each byte into its fields, lowest first, along a new axis."""
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis)


def unpack_stream(words: Array, bits: int, count: int) -> Array:
    """Returns the first `count` fields of each row, which holds them lowest bits first."""
    rows = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return split_bytes(rows, bits, -1).reshape(len(rows), -1)[:, :count]
    stream = np.unpackbits(rows, 1, count * bits, "little").reshape(len(rows), count, bits)
    return np.packbits(stream, -1, "little")[..., 0]


def pack_stream(fields: Array, bits: int) -> Array:
    """Packs each row's fields into int32 words, lowest bits first."""
    stream = np.unpackbits(fields[..., None], -1, bits, "little").reshape(len(fields), -1)
    rows = np.packbits(stream, 1, "little")
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))).view(np.int32)


def is_exact_in(values: Array, dtype: str) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(numpy_dtype(dtype)).astype(values.dtype) == values).all())
