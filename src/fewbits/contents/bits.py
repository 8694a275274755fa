"""Rearranges bits by a list of moves, which is how every other program's packing is read.

A position counts bits from the lowest of a record's first byte. A packed row is a stream of fields,
lowest bits first, padded with zeros to a whole byte.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fewbits.numeric.parts import ceil_div

Array = np.ndarray[Any, np.dtype[Any]]


def moves_of(sources: Array, targets: Array, width: int) -> Array:
    """Lists the moves of `width` bits from each position of `sources` to that of `targets`."""
    return np.stack(np.broadcast_arrays(sources, targets, width), -1, dtype=np.int64).reshape(-1, 3)


def repeated(value: int, bits: int, count: int) -> Array:
    """Returns the packed row whose `count` fields all hold `value`."""
    field = (value >> np.arange(bits) & 1).astype(np.uint8)
    return np.packbits(np.tile(field, count), bitorder="little")


def move_bits(records: Array, moves: Iterable[Array], flip: Array) -> Array:
    """Returns a row of bytes for each record, which is `flip` XOR the bits that were moved there.

    records: A row for each record. One whose rows run down the columns of a stored matrix, as a
        transpose does, is read where it lies.
    """
    from fewbits.kernels.base import bit_moves  # It loads torch, which listing a file never needs.

    if records.flags.c_contiguous or not records.T.flags.c_contiguous:
        source = np.ascontiguousarray(records).view(np.uint8)[None]
    else:
        source = records.T[..., None].view(np.uint8)
    return bit_moves.run(source, np.vstack([np.empty((0, 3), np.int64), *moves]), flip)


def gathered(records: Array, starts: Array, bits: int, flip: int = 0) -> Array:
    """Returns packed rows of the fields at `starts` in each record, each XOR `flip`."""
    moves = moves_of(starts, np.arange(len(starts)) * bits, bits)
    return move_bits(records, [moves], repeated(flip, bits, len(starts)))


def unpack_stream(words: Array, bits: int, count: int) -> Array:
    """Returns the first `count` fields of each packed row, one in each byte."""
    index = np.arange(count)
    return move_bits(words, [moves_of(index * bits, index * 8, bits)], np.zeros(count, np.uint8))


def pack_stream(fields: Array, bits: int, word_bytes: int = 1) -> Array:
    """Packs the low `bits` bits of each element, and pads the rows to whole words."""
    index, size = np.arange(fields.shape[1]), 8 * fields.itemsize
    row = np.zeros(ceil_div(len(index) * bits, 8 * word_bytes) * word_bytes, np.uint8)
    return move_bits(fields, [moves_of(index * size, index * bits, bits)], row)
