"""What a sequence keeps for a graph's recurrent steps, and for its stateful host steps."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from math import prod
from typing import Self

from fewbits.runtime.batch import Recurrence
from fewbits.runtime.pages import MOST_GUESSES, State
from fewbits.runtime.steps import Array, Recurrent

Shapes = Mapping[Hashable, tuple[int, ...]]


class GraphState:
    """The states hold the tokens up to `earliest`, and the logs the updates of any later ones."""

    def __init__(
        self, steps: list[Recurrent], empty: Callable[[tuple[int, ...]], Array], host: State | None
    ) -> None:
        self._shapes = {step.layer: step.state_shape for step in steps}
        self._log_shapes = {step.layer: (MOST_GUESSES, *step.entry_shape) for step in steps}
        self._empty, self.host = empty, host
        self.states: dict[Hashable, Array] = {}
        self.logs: dict[Hashable, Array] = {}
        self.earliest = self._length = 0

    @property
    def nbytes(self) -> int:
        own = 4 * sum(map(prod, (*self._shapes.values(), *self._log_shapes.values())))
        return own + (self.host.nbytes if self.host else 0)

    def advance(self, tokens: int, revocable: int) -> Recurrence:
        """Plans a pass over more tokens, after which the last `revocable` can be taken back."""
        if not self.states:
            self.states, self.logs = self._allocated()
            for state in self.states.values():
                state[...] = 0
        replayed = self._length - self.earliest
        logged = 0 if self.host else min(revocable, replayed + tokens)
        self._length += tokens
        self.earliest = self._length - logged
        return Recurrence(self.states, self.logs, replayed, logged)

    def truncate(self, length: int) -> None:
        assert self.earliest <= length <= self._length
        self._length = length

    def copy(self) -> Self:
        other, entries = copy.copy(self), self._length - self.earliest
        other.host = self.host and self.host.copy()
        other.states, other.logs = self._allocated()
        for layer, state in self.states.items():
            other.states[layer][...] = state
            other.logs[layer][:entries] = self.logs[layer][:entries]
        return other

    def _allocated(self) -> Iterator[dict[Hashable, Array]]:
        return map(self._arrays, (self._shapes, self._log_shapes))

    def _arrays(self, shapes: Shapes) -> dict[Hashable, Array]:
        """They are parts of one array, which is large enough to get huge pages."""
        whole, end = self._empty((sum(map(prod, shapes.values())),)), 0
        return {
            layer: whole[end : (end := end + prod(shape))].reshape(shape)
            for layer, shape in shapes.items()
        }
