"""Where each of GGUF's block types keeps its codes and scales. One table serves both directions."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from fewbits.contents.bits import Array, move_bits, repeated
from fewbits.contents.fields import Fields
from fewbits.gguf.file import grids
from fewbits.gguf.file.places import ENTRY_BITS, Bits, Layout, at
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.parts import PartSpec, parts_of

_LOOKED_UP_BLOCKS = 2048  # Their indices and entries stay in the processor's cache.


def _six_bits(part: str, byte: int, shift: int) -> tuple[Bits, ...]:
    """Describes the eight scales or minimums of Q4_K and Q5_K. The last four are cut in two."""
    return (
        at(part, byte, 6, (4, 8)),
        at(part, 12, 4, (4, 8), shift=shift, first=4),
        at(part, byte, 2, (4, 8), shift=6, low=4, first=4),
    )


def _nibbles(byte: int, run: int = 16, runs: int = 1) -> Bits:
    """Describes runs of bytes, whose low nibbles hold the codes before those of the high ones."""
    return at("codes", byte, 4, (runs, 8 * run), (2, 4), (run, 8))


def _pairs(byte: int, low: int = 0) -> Bits:
    """Describes two bits of each of a super-block's codes."""
    return at("codes", byte, 2, (2, 256), (4, 2), (32, 8), low=low)


_SCALE, _OFFSET = at("scale", 0, 16), at("offset", 2, 16)
_Q4_K_SCALES = (
    at("super_scale", 0, 16),
    at("super_offset", 2, 16),
    *_six_bits("scale", 4, 0),
    *_six_bits("offset", 8, 4),
)
_TABLE: dict[Type, tuple[str, tuple[Bits, ...]]] = {
    Type.Q8_0: ("int8:g32", (_SCALE, at("codes", 2, 8, (32, 8)))),
    Type.Q4_0: ("int4:g32", (_SCALE, _nibbles(2))),
    Type.Q5_0: ("int5:g32", (_SCALE, at("codes", 2, 1, (32, 1), low=4), _nibbles(6))),
    Type.IQ4_NL: ("iq4:g32", (_SCALE, _nibbles(2))),
    Type.Q4_1: ("uint4:g32:offset", (_SCALE, _OFFSET, _nibbles(4))),
    Type.Q5_1: ("q5_1", (_SCALE, _OFFSET, at("codes", 4, 1, (32, 1), low=4), _nibbles(8))),
    Type.MXFP4: ("mxfp4", (at("scale", 0, 8), _nibbles(1))),
    Type.Q2_K: ("q2_k", (
        at("scale", 0, 4, (16, 8)), at("offset", 0, 4, (16, 8), shift=4), _pairs(16),
        at("super_scale", 80, 16), at("super_offset", 82, 16),
    )),
    Type.Q3_K: ("q3_k", (
        at("codes", 0, 1, (8, 1), (32, 8), low=2), _pairs(32), at("scale", 96, 4, (2, 4), (8, 8)),
        at("scale", 104, 2, (4, 2), (4, 8), low=4), at("super_scale", 108, 16),
    )),
    Type.Q4_K: ("q4_k", (*_Q4_K_SCALES, _nibbles(16, 32, 4))),
    Type.Q5_K: ("q5_k", (
        *_Q4_K_SCALES, at("codes", 16, 1, (8, 1), (32, 8), low=4), _nibbles(48, 32, 4),
    )),
    Type.Q6_K: ("q6_k", (
        _nibbles(0, 64, 2), _pairs(128, low=4),
        at("scale", 192, 8, (16, 8)), at("super_scale", 208, 16),
    )),
    Type.IQ4_XS: ("iq4_xs", (
        at("super_scale", 0, 16), at("scale", 2, 2, (8, 2), low=4), at("scale", 4, 4, (8, 4)),
        _nibbles(8, 16, 8),
    )),
}  # fmt: skip
# The types that fewbits quantizes to. They hold any codes and scales of their formats.
FORMATS: dict[Type, Format] = {kind: as_format(name) for kind, (name, _) in _TABLE.items()}
TYPES = {format: kind for kind, format in FORMATS.items()}
LAYOUTS = {kind: Layout(FORMATS[kind], bits) for kind, (_, bits) in _TABLE.items()} | grids.LAYOUTS


class _Lookup(NamedTuple):
    """A lookup as moves: from a block to its indices, and from their entries to the part."""

    to_indices: list[Array]
    table: Array
    from_entries: list[Array]
    zeros: Array  # as many bytes as a block's indices take, or its entries


class _Part(NamedTuple):
    """One block of a packed part is `flip` XOR the bits that the moves and the lookups give."""

    moves: list[Array]
    lookups: list[_Lookup]
    flip: Array


def _flipped_bits(layout: Layout, spec: PartSpec) -> int:
    """Returns the bits of an element in which GGUF's differs from ours."""
    # GGUF adds half the range to integers below 8 bits, and subtracts minimums where we add them.
    is_offset_binary = isinstance(spec.dtype, IntDType) and spec.dtype.signed and spec.bits < 8
    if is_offset_binary or spec.name == "super_offset":
        return 1 << spec.bits - 1
    return int(layout.has_odd_scales and spec.name == "scale")


@cache
def _parts(kind: Type) -> dict[str, _Part]:
    layout, cols, parts = LAYOUTS[kind], GGML_QUANT_SIZES[kind][0], {}
    for name, spec in parts_of(layout.format).items():
        lookups = [
            _Lookup(
                [bits.moves(ENTRY_BITS) for bits in index],
                table(),
                [bits.moves(spec.bits) for bits in places],
                repeated(0, ENTRY_BITS, len(index[0].starts)),
            )
            for index, table, places in layout.lookups
            if places[0].part == name
        ]
        moves = [bits.moves(spec.bits) for bits in layout.bits if bits.part == name]
        flip = repeated(_flipped_bits(layout, spec), spec.bits, spec.row_length((cols,)))
        parts[name] = _Part(moves, lookups, flip)
    return parts


def unpack_blocks(kind: Type, stored: Array) -> Fields:
    """Reads rows of blocks, given as bytes, into packed parts. Axes before the last are rows."""
    (cols, size), rows = GGML_QUANT_SIZES[kind], stored.size // stored.shape[-1]
    blocks = stored.reshape(-1, size)
    parts: Any = {
        name: _read(blocks, part).reshape(rows, -1) for name, part in _parts(kind).items()
    }
    width = stored.shape[-1] // size * cols
    return Fields(LAYOUTS[kind].format, **parts, packed=(*parts,), packed_cols=width)


def _read(blocks: Array, part: _Part) -> Array:
    packed, zeros = move_bits(blocks, part.moves, part.flip), np.zeros_like(part.flip)
    for lookup in part.lookups:
        for some in _pieces(len(blocks)):
            indices = move_bits(blocks[some], lookup.to_indices, lookup.zeros).view(np.uint16)
            packed[some] ^= move_bits(lookup.table.take(indices), lookup.from_entries, zeros)
    return packed


def _pieces(blocks: int) -> Iterator[slice]:
    return (slice(i, i + _LOOKED_UP_BLOCKS) for i in range(0, blocks, _LOOKED_UP_BLOCKS))


def pack_blocks(kind: Type, fields: Fields) -> Array | None:
    """Returns rows of blocks for fields of this type's format, or None if it cannot hold them."""
    cols, size = GGML_QUANT_SIZES[kind]
    if fields.shape[1] % cols:
        return None
    blocks = np.zeros((fields.shape[0] * fields.shape[1] // cols, size), np.uint8)
    zeros, packed = np.zeros(size, np.uint8), {}
    for name, part in _parts(kind).items():
        packed[name] = fields.bytes_of(name).reshape(len(blocks), -1)
        blocks |= move_bits(packed[name] ^ part.flip, _reversed(part.moves), zeros)
        for lookup in part.lookups:
            # An entry that the table lacks gets index 0. Of several indices, ggml writes the first.
            entries, firsts = np.unique(lookup.table, return_index=True)
            inverse = np.zeros(1 << ENTRY_BITS, np.uint16)
            inverse[entries] = firsts
            wanted = move_bits(packed[name], _reversed(lookup.from_entries), lookup.zeros)
            blocks |= move_bits(
                inverse[wanted.view(np.uint16)], _reversed(lookup.to_indices), zeros
            )
    is_exact = kind in FORMATS or all(
        np.array_equal(_read(blocks, part), packed[name]) for name, part in _parts(kind).items()
    )
    return blocks.reshape(fields.shape[0], -1) if is_exact else None


def _reversed(moves: list[Array]) -> list[Array]:
    return [each[:, [1, 0, 2]] for each in moves]
