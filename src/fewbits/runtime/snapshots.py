"""Copies of sequences' states, from which a later prompt can resume."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import filterfalse

from fewbits.runtime.pages import Block
from fewbits.runtime.prefixes import common_length

_MOST_SNAPSHOTS = 32  # More would only fill a large machine's memory.


@dataclass(eq=False)
class Snapshot:
    scope: Hashable
    tokens: list[int]
    state: Block
    saving: int  # the tokens since its sequence's snapshot before it
    last_use: int = 0


class Snapshots:
    """Drops the one that saves the fewest tokens for its age.

    So the end of a long system prompt outlives the many short steps of an agent that follow it.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self._limit, self._kept, self._clock = limit, list[Snapshot](), 0

    def matches(self, scope: Hashable, tokens: list[int]) -> Iterator[tuple[Snapshot, int]]:
        """Yields each snapshot of the scope, with the length that it has in common with these."""
        return ((x, common_length(x.tokens, tokens)) for x in self._kept if x.scope == scope)

    def use(self, snapshot: Snapshot) -> None:
        snapshot.last_use = self._clock

    def add(self, new: Snapshot) -> None:
        for old, length in [*self.matches(new.scope, new.tokens)]:
            if length == len(old.tokens) and new.state.handle.earliest <= old.state.handle.earliest:
                new.saving += old.saving
                self._kept.remove(old)
        self._clock += 1
        self.use(new)
        self._kept.append(new)
        while len(self._kept) > _MOST_SNAPSHOTS or (
            sum(each.state.nbytes for each in self._kept[:-1]) > self._limit
        ):
            self.evict(spares_newest=True)

    def drop(self, is_useless: Callable[[Snapshot], bool]) -> bool:
        """Tells whether there was any to drop."""
        count, self._kept = len(self._kept), [*filterfalse(is_useless, self._kept)]
        return len(self._kept) < count

    def evict(self, spares_newest: bool = False) -> bool:
        """Drops one, and tells whether there was one."""
        if choices := self._kept[: len(self._kept) - spares_newest]:
            self._kept.remove(min(choices, key=lambda x: x.saving / (self._clock + 1 - x.last_use)))
        return bool(choices)
