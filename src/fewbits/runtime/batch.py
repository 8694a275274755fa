"""A ragged batch: the new tokens of several sequences, which share one forward pass."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from fewbits.runtime.steps import Array, Host

Place = tuple[int, int]  # a cache layer's page table, and its slot in each of the pages
Places = Mapping[Hashable, Place]
Table = tuple[int | None, Sequence[Any]]  # the index of its first page or None for a ring; pages


class Span(NamedTuple):
    """Consecutive new tokens of one sequence, each of which has a row in every buffer."""

    tokens: int
    is_decode: bool  # whether its rows take the kernels for single tokens. Such spans come first.
    first_table: int = 0  # This and the slot are added to those of a layer's place.
    slot: int = 0


class Context(NamedTuple):
    """What attention needs to know about the tokens of one pass. An axis of size 1 is broadcast.

    The last column of the mask and of the bias belongs to each span's last key.
    """

    lengths: list[int]  # the keys of each span, the new ones included
    mask: Array | None = None  # booleans, [spans, tokens, keys]
    is_mask_complete: bool = False  # whether it replaces the causal mask and the window
    bias: Array | None = None  # [spans, heads, tokens, keys]
    # Cosines and sines for each row, or for the rows of any one span; and how many pairs turn.
    rotary: tuple[Array, Array, int] | None = None
    later_keys: Array | None = None  # for each row, how many after its own it sees


class Recurrence(NamedTuple):
    """One span's part in the recurrent layers, which csrc/steps.h explains.

    Without states, the span starts from zeros and keeps nothing.
    """

    states: Mapping[Hashable, Array]
    logs: Mapping[Hashable, Array]
    replayed: int = 0
    logged: int = 0


class Batch(NamedTuple):
    """Everything that steps read, other than their buffers and weights."""

    spans: list[Span]
    tables: list[Table]
    places: Places
    contexts: Mapping[Hashable, Context]
    is_invariant: bool = False  # whether a row's result must not depend on the other rows
    tokens: Array = None  # int64, one for each row
    positions: Array = None
    # Fills a host step's result, from its source or else the tokens.
    run_host: Callable[[Host, Array, Array], None] | None = None
    recurrences: Sequence[Recurrence] = ()  # one for each span
    images: Sequence[tuple[slice, Array]] = ()  # rows, with their values at each level
