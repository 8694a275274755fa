"""A quantized matrix as plain arrays, which every foreign layout is read into and written from."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format

Array = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True)
class Fields:
    """value = (value of code - zero point) * (scale * outer scale) + offset"""

    format: Format
    codes: Array  # [rows, cols]: an integer's value, a codebook's index or a float's bits
    scale: Array  # [block rows, groups], as are the next two
    zero_point: Array | None = None
    offset: Array | None = None
    outer_scale: float | None = None
    order: Array | None = None  # the matrix's column that each column of `codes` stands for

    def signed(self) -> Self:
        """The same values in signed codes, without zero points if those are then all zero."""
        dtype, codes, zero = self.format.dtype, self.codes, self.zero_point
        if zero is None:
            return self
        if dtype.min == 0:
            codes, zero = (to_signed(each, dtype.bits) for each in (codes, zero))
        format = replace(self.format, dtype=IntDType(dtype.bits), asymmetric=bool(zero.any()))
        return replace(self, format=format, codes=codes, zero_point=zero if zero.any() else None)


def to_signed(fields: Array, bits: int) -> Array:
    """From offset binary, where a field holds the value plus half the range."""
    return (fields.astype(np.uint8) - np.uint8(1 << bits - 1)).view(np.int8)


def to_unsigned(values: Array, bits: int) -> Array:
    return values.astype(np.int8).view(np.uint8) + np.uint8(1 << bits - 1)


def split_bytes(packed: Array, bits: int, axis: int) -> Array:
    """Each byte's fields, lowest first, along a new axis."""
    return np.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis)


def unpack_stream(words: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each row, which is a stream of them, lowest bits first."""
    rows = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return split_bytes(rows, bits, -1).reshape(len(rows), -1)[:, :count]
    stream = np.unpackbits(rows, 1, count * bits, "little").reshape(len(rows), count, bits)
    return np.packbits(stream, -1, "little")[..., 0]


def pack_stream(fields: Array, bits: int) -> Array:
    """The reverse, in int32 words."""
    stream = np.unpackbits(fields[..., None], -1, bits, "little").reshape(len(fields), -1)
    rows = np.packbits(stream, 1, "little")
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))).view(np.int32)


def is_exact_in(values: Array, dtype: str) -> bool:
    with np.errstate(over="ignore"):
        return bool((values.astype(numpy_dtype(dtype)).astype(values.dtype) == values).all())


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # which can take a second to import, and `inspect` has no need of it

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype
