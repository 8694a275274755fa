"""The terms in which a GGUF type says where its blocks keep each bit, and what they mean."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits.contents.bits import Array, moves_of
from fewbits.numeric.formats import Format

ENTRY_BITS = 16  # the size of a table's entries, and of an index into it


class Bits(NamedTuple):
    """Some bits of consecutive elements of a part."""

    part: str
    starts: Array  # where each element's bits lie
    width: int
    low: int  # the lowest of the element's bits that these are
    first: int  # the first of the elements

    def moves(self, element_bits: int) -> Array:
        """Returns the moves that put these bits into packed elements."""
        elements = self.first + np.arange(len(self.starts))
        return moves_of(self.starts, elements * element_bits + self.low, self.width)


def at(
    part: str, byte: int, width: int, *axes: tuple[int, int], shift: int = 0, low: int = 0,
    first: int = 0,
) -> Bits:  # fmt: skip
    """Describes `width` bits of some elements, of which the first lie `shift` bits into `byte`.

    axes: The elements as nested loops, the outermost first. Each is a count, and a step in bits.
    """
    starts = np.array([8 * byte + shift])
    for count, step in axes:
        starts = (starts[:, None] + np.arange(count) * step).reshape(-1)
    return Bits(part, starts, width, low, first)


class Lookup(NamedTuple):
    """Bits of one part that a block stores as indices into a table."""

    indices: tuple[Bits, ...]
    table: Callable[[], Array]
    bits: tuple[Bits, ...]  # Their bytes are those of a block's entries, one after another.


class Layout(NamedTuple):
    """One type of block."""

    format: Format
    bits: tuple[Bits, ...]
    lookups: tuple[Lookup, ...] = ()
    has_odd_scales: bool = False  # whether the lowest bit of each scale is a 1 that is not stored
