"""Running many passes through a model side by side, each as far as the same module.

The model's own `forward` runs each pass, in a greenlet, so no architecture has to be known. A block
is needed only once for all passes, and a layer's inputs from all of them are at hand together.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet
from torch import nn

from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Lockstep:
    """Iterating yields each module of `stops` that passes have reached, with their calls by index.

    Where passes take different ways, the module that the model defines first is served first. All
    ranks yield the same modules.
    """

    def __init__(
        self,
        original: FloatModel,
        passes: Sequence[Callable[[], object]],
        stops: set[nn.Module],
        ranks: Ranks,
    ) -> None:
        self.stops = stops  # may shrink along the way
        self._original, self._ranks = original, ranks
        self._greenlets = [greenlet(partial(self._run, each)) for each in passes]
        self._modules = [*original.model.modules()]
        self._waiting: dict[int, tuple[int, Call]] = {}
        self.current = 0  # the pass that is running

    @staticmethod
    def _run(work: Callable[[], object]) -> None:
        work()

    def _pause(self, place: int, is_block: bool, module: nn.Module, *call: Any) -> None:
        if is_block or module in self.stops:
            self._waiting[self.current] = place, Call(*call)
            getcurrent().parent.switch()  # type: ignore[union-attr]

    def _resume(self, index: int) -> None:
        self.current = index
        self._waiting.pop(index, None)
        self._greenlets[index].switch()

    @contextmanager
    def started(self) -> Iterator[Iterator[tuple[nn.Module, dict[int, Call]]]]:
        blocks = set(self._original.blocks)
        with self._original.running(), ExitStack() as hooks:
            for place, module in enumerate(self._modules):
                if module in blocks or module in self.stops:
                    pause = partial(self._pause, place, module in blocks)
                    hooks.enter_context(
                        module.register_forward_pre_hook(pause, prepend=True, with_kwargs=True)
                    )
            try:
                yield self._advance()
            finally:
                self._waiting.clear()
                for self.current, unfinished in enumerate(self._greenlets):  # noqa: B020
                    unfinished.throw()

    def _advance(self) -> Iterator[tuple[nn.Module, dict[int, Call]]]:
        indices, end = [*range(len(self._greenlets))], len(self._modules)
        while True:
            for index in indices:
                self._resume(index)
            nearest = min((place for place, _ in self._waiting.values()), default=end)
            nearest = min(self._ranks.gather(nearest))
            if nearest == end:
                return
            indices = sorted(i for i, (place, _) in self._waiting.items() if place == nearest)
            calls = {index: self._waiting[index][1] for index in indices}
            yield self._modules[nearest], calls
            calls.clear()  # or every pass would keep this layer's inputs through the next


def run_all(original: FloatModel, passes: Sequence[Callable[[], object]]) -> None:
    """Reads each block of a streamed original once."""
    if not original.is_streamed:
        with original.running():
            for work in passes:
                work()
        return
    with Lockstep(original, passes, set(), Ranks()).started() as steps:
        for _ in steps:
            pass
