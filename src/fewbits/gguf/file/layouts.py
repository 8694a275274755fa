"""Where each of GGUF's block types keeps its codes and scales. One table serves both directions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from fewbits.contents.fields import Array, Fields, numpy_dtype, to_signed, to_unsigned
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.parts import PartSpec, parts_of


class _Bits(NamedTuple):
    """Some bits of each of a part's elements, stored from byte `at` of a block.

    The bytes come in runs of `run`. A run's lowest `width` bits belong to `run` consecutive
    elements, its next bits to the next elements, and so on. A float needs only `part` and `at`.
    """

    part: str
    at: int
    width: int = 8
    run: int = 1
    low_bit: int = 0  # the lowest of the element's bits that are stored here
    elements: range | None = None  # None stands for all of the block's.
    shift: int = 0  # the bits of each byte that come before these

    def runs(self, count: int) -> Iterator[tuple[slice, slice, int]]:
        """Yields the elements, the bytes and the bit position of each run."""
        elements, in_a_byte = self.elements or range(count), 8 // self.width
        for index, first in enumerate(elements[:: self.run]):
            at, shift = self.at + index // in_a_byte * self.run, index % in_a_byte * self.width
            yield slice(first, first + self.run), slice(at, at + self.run), self.shift + shift


def _six_bits(part: str, at: int, shift: int) -> tuple[_Bits, ...]:
    """Describes the eight scales or minimums of Q4_K and Q5_K. The last four are cut in two."""
    return (
        _Bits(part, at, 6, 4, elements=range(4)),
        _Bits(part, 12, 4, 4, elements=range(4, 8), shift=shift),
        _Bits(part, at, 2, 4, 4, range(4, 8), shift=6),
    )


_SCALE, _OFFSET = _Bits("scale", 0), _Bits("offset", 2)
_Q4_K_SCALES = (
    _Bits("super_scale", 0),
    _Bits("super_offset", 2),
    *_six_bits("scale", 4, 0),
    *_six_bits("offset", 8, 4),
)
_TABLE: dict[Type, tuple[str, tuple[_Bits, ...]]] = {
    Type.Q8_0: ("int8:g32", (_SCALE, _Bits("codes", 2, 8, 32))),
    Type.Q4_0: ("int4:g32", (_SCALE, _Bits("codes", 2, 4, 16))),
    Type.Q5_0: ("int5:g32", (_SCALE, _Bits("codes", 2, 1, 1, 4), _Bits("codes", 6, 4, 16))),
    Type.IQ4_NL: ("iq4:g32", (_SCALE, _Bits("codes", 2, 4, 16))),
    Type.Q4_1: ("uint4:g32:offset", (_SCALE, _OFFSET, _Bits("codes", 4, 4, 16))),
    Type.Q5_1: ("q5_1", (_SCALE, _OFFSET, _Bits("codes", 4, 1, 1, 4), _Bits("codes", 8, 4, 16))),
    Type.MXFP4: ("mxfp4", (_SCALE, _Bits("codes", 1, 4, 16))),
    Type.Q2_K: ("q2_k", (
        _Bits("scale", 0, 4, 16), _Bits("offset", 0, 4, 16, shift=4), _Bits("codes", 16, 2, 32),
        _Bits("super_scale", 80), _Bits("super_offset", 82),
    )),
    Type.Q3_K: ("q3_k", (
        _Bits("codes", 0, 1, 32, 2), _Bits("codes", 32, 2, 32),
        _Bits("scale", 96, 4, 8), _Bits("scale", 104, 2, 4, 4), _Bits("super_scale", 108),
    )),
    Type.Q4_K: ("q4_k", (*_Q4_K_SCALES, _Bits("codes", 16, 4, 32))),
    Type.Q5_K: ("q5_k", (*_Q4_K_SCALES, _Bits("codes", 16, 1, 32, 4), _Bits("codes", 48, 4, 32))),
    Type.Q6_K: ("q6_k", (
        _Bits("codes", 0, 4, 64), _Bits("codes", 128, 2, 32, 4),
        _Bits("scale", 192, 8, 16), _Bits("super_scale", 208),
    )),
    Type.IQ4_XS: ("iq4_xs", (
        _Bits("super_scale", 0), _Bits("scale", 2, 2, 1, 4), _Bits("scale", 4, 4, 1),
        _Bits("codes", 8, 4, 16),
    )),
}  # fmt: skip
FORMATS: dict[Type, Format] = {kind: as_format(name) for kind, (name, _) in _TABLE.items()}
TYPES = {format: kind for kind, format in FORMATS.items()}
# GGUF subtracts its minimums, where fewbits adds offsets.
_NEGATED = "super_offset"


def _is_offset_binary(spec: PartSpec) -> bool:
    """Tells whether GGUF adds half the range to a part's elements, as it does below 8 bits."""
    return isinstance(spec.dtype, IntDType) and spec.dtype.signed and spec.bits < 8


def unpack_blocks(kind: Type, stored: Array) -> Fields:
    """Reads rows of blocks, given as bytes. Any axes before the last count as rows."""
    (cols, size), format = GGML_QUANT_SIZES[kind], FORMATS[kind]
    blocks, parts = stored.reshape(-1, size), {}
    for name, spec in parts_of(format).items():
        places = [bits for bits in _TABLE[kind][1] if bits.part == name]
        values: Array
        if spec.holds_floats:
            raw = blocks[:, places[0].at :][:, : spec.bits // 8].copy()
            values = raw.view(numpy_dtype(spec.dtype.name)).astype(np.float32)
            values = -values if name == _NEGATED else values
        else:
            codes = np.zeros((len(blocks), spec.row_length((cols,))), np.uint8)
            for bits in places:
                for elements, at, shift in bits.runs(codes.shape[1]):
                    field = blocks[:, at] >> shift & (1 << bits.width) - 1
                    codes[:, elements] |= field << bits.low_bit
            values = codes
            if _is_offset_binary(spec):
                values = to_signed(values, spec.bits)
            elif isinstance(spec.dtype, IntDType) and spec.dtype.signed:
                values = values.view(np.int8)
        parts[name] = values.reshape(stored.size // stored.shape[-1], -1)
    return Fields(format, **parts)  # type: ignore[arg-type]


def pack_blocks(fields: Fields) -> Array:
    """Returns rows of blocks as bytes, for fields in one of `FORMATS`."""
    kind = TYPES[fields.format]
    cols, size = GGML_QUANT_SIZES[kind]
    blocks = np.zeros((fields.codes.size // cols, size), np.uint8)
    for name, spec in parts_of(fields.format).items():
        places = [bits for bits in _TABLE[kind][1] if bits.part == name]
        values = getattr(fields, name).reshape(len(blocks), -1)
        if spec.holds_floats:
            values = (-values if name == _NEGATED else values).astype(numpy_dtype(spec.dtype.name))
            blocks[:, places[0].at :][:, : spec.bits // 8] = values.view(np.uint8)
            continue
        values = to_unsigned(values, spec.bits) if _is_offset_binary(spec) else values
        values = values.astype(np.uint8, copy=False)
        for bits in places:
            for elements, at, shift in bits.runs(values.shape[1]):
                field = values[:, elements] >> bits.low_bit & (1 << bits.width) - 1
                blocks[:, at] |= field << shift
    return blocks.reshape(len(fields.codes), -1)
