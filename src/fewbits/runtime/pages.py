"""The memory that sequences hold: pages of keys and values, and any other state."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from fewbits.kernels.cache_rows import CacheRows
from fewbits.runtime.images import Image
from fewbits.runtime.steps import Array

PAGE = 96  # tokens. Attention takes keys in blocks of 32 and of 48, which must not cross a page.
MOST_GUESSES = 15  # So many tokens may be taken back, so a sliding window keeps as many more.


class PageKind(NamedTuple):
    """The cache layers that share pages, since they have the same heads, format and window."""

    window: int | None
    layers: int
    heads: int
    nbytes: int  # of a page
    parts: int  # keys and values, or in latent attention only keys
    format: CacheRows  # of the rows

    def first_needed(self, length: int) -> int:
        """Returns the first page that the tokens after `length` may see."""
        return max(0, length + 1 - self.window - MOST_GUESSES) // PAGE if self.window else 0


class State(Protocol):
    """What a sequence keeps outside pages, such as the state of recurrent layers."""

    @property
    def earliest(self) -> int:
        """The least length to which it can be truncated."""

    @property
    def nbytes(self) -> int: ...
    def copy(self) -> Self: ...
    def truncate(self, length: int) -> None: ...


@dataclass
class Usage:
    nbytes: int = 0


class Block:
    """A page or a state. Its bytes count as used for as long as anything refers to it."""

    def __init__(
        self, usage: Usage, nbytes: int, handle: Any, arrays: Sequence[Array] = ()
    ) -> None:
        self.handle, self.arrays, self._usage, self.nbytes = handle, arrays, usage, 0
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        self._usage.nbytes += nbytes - self.nbytes
        self.nbytes = nbytes

    def __del__(self) -> None:
        self.resize(0)


@dataclass
class PageTable:
    """A sequence's pages of one kind, from page `first` on. If that is None, they are a ring."""

    first: int | None
    pages: list[Block]


@dataclass(eq=False)
class CachedSequence:
    """Tokens, with the memory of those that have been through the model."""

    tokens: list[int]
    prompt_length: int
    scope: Hashable = None  # Only sequences of one scope share memory.
    row: int = 0  # its index among the prompts of its request
    images: Sequence[Image] = ()  # Their keys stand in `tokens`.
    computed: int = 0
    tables: list[PageTable] = field(default_factory=list)
    state: Block | None = None
    shares_last_page: bool = False  # whether it must copy that page before it writes
    path: list[Any] = field(default_factory=list)  # its root and whole pages in the prefix tree
    marks: set[int] = field(default_factory=set)  # the lengths at which its state is to be copied
    last_snapshot: int = 0  # the length of the latest such copy, or of the one that it resumed from
    hidden: tuple[int, Array] | None = None  # for a prediction head: a position, and rows from it
