"""Running many forward passes through a model in step, one layer at a time.

Why: GPTQ needs a layer's inputs from every calibration sample before it can quantize that layer,
and later layers must then see the quantized layer's outputs. A streamed model likewise should load
each block once for all samples. The usual way is to capture the first block's arguments and call
the blocks in a loop, but that has to know how each architecture passes masks, positions and hidden
states from block to block. Here the model's own `forward` does that.

How: each pass runs in a greenlet, which is a call stack that can be suspended and resumed within
one thread. A forward pre-hook on each module of interest records the call's arguments and switches
to the scheduler, leaving the pass suspended in the middle of `forward` with its activations alive.
Once all passes are suspended or finished, the scheduler yields the earliest module at which any is
waiting. The caller may read those calls and change the module's weights. On the next iteration,
the passes that waited there run on to their next pause:

    with runner.started() as steps:
        for module, calls in steps:
            ...  # `module` has not run yet, and calls[i] holds the arguments of pass i

Greenlets and not threads, because only one runs at a time and in a fixed order, so results are
reproducible and need no locks. They also share torch's thread-local state, such as `no_grad`, and
an exception in a pass is raised in the caller's loop. The cost is that the activations of all
passes are in memory at once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet
from torch import nn

from fewbits.execution.distributed import Ranks
from fewbits.execution.float_model import FloatModel
from fewbits.execution.multimodal import tower_modules
from fewbits.kernels.base.memory import release_free_memory


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LayerwiseRunner:
    """Runs `passes`, each of which calls the model, and pauses them before chosen modules.

    Passes pause before every block, and before each module in `pause_before`, a set that the caller
    may shrink during the run. If passes wait at different modules, as after routing to experts, the
    one that the model defines first goes first. All ranks yield the same sequence of modules, so
    the caller can use collectives at each.

    runs_on: Sees each call of a module in `pause_before`. If it returns True, that pass does not
        pause there, and so holds none of the block's inner activations while the others run.
    """

    def __init__(
        self,
        original: FloatModel,
        passes: Sequence[Callable[[], object]],
        pause_before: set[nn.Module],
        ranks: Ranks,
        runs_on: Callable[[nn.Module, Call], bool] = lambda *_: False,
    ) -> None:
        self._original, self._pause_before, self._ranks = original, pause_before, ranks
        self._greenlets, self._runs_on = [greenlet(each) for each in passes], runs_on
        # Text must wait at the decoder for the images, wherever the model defines its towers.
        towers = tower_modules(original.model)
        self._modules = sorted(original.model.modules(), key=lambda module: module not in towers)
        self._paused: dict[int, tuple[int, Call]] = {}  # by pass: a position in _modules, a call
        self.current_pass = 0  # the index of the pass that is running

    @contextmanager
    def started(self) -> Iterator[Iterator[tuple[nn.Module, dict[int, Call]]]]:
        """Gives an iterator over each module at which passes pause, with their calls by pass index.

        On exit, unfinished passes are unwound and the hooks are removed.
        """
        blocks = set(self._original.blocks)
        with self._original.running(), ExitStack() as hooks:
            for position, module in enumerate(self._modules):
                if module in blocks or module in self._pause_before:
                    # The pause comes before other hooks, such as the one that loads a block.
                    pause = partial(self._pause, position, module in blocks)
                    hooks.enter_context(
                        module.register_forward_pre_hook(pause, prepend=True, with_kwargs=True)
                    )
            try:
                yield self._schedule()
            finally:
                self._paused.clear()
                for index, each in enumerate(self._greenlets):
                    self.current_pass = index
                    each.throw()

    def _pause(self, position: int, is_block: bool, module: nn.Module, *call: Any) -> None:
        """The pre-hook, which runs in a pass's greenlet and returns once the pass is resumed."""
        waits = module in self._pause_before and not self._runs_on(module, Call(*call))
        if is_block or waits:
            self._paused[self.current_pass] = position, Call(*call)
            getcurrent().parent.switch()  # type: ignore[union-attr]

    def _schedule(self) -> Iterator[tuple[nn.Module, dict[int, Call]]]:
        ready, end = [*range(len(self._greenlets))], len(self._modules)
        while True:
            for index in ready:
                self.current_pass = index
                self._paused.pop(index, None)
                self._greenlets[index].switch()
                # What a pass frees lies between what the others hold, and would add half again.
                release_free_memory()
            earliest = min((position for position, _ in self._paused.values()), default=end)
            earliest = min(self._ranks.all_gather(earliest))
            if earliest == end:
                return
            ready = sorted(i for i, (position, _) in self._paused.items() if position == earliest)
            calls = {index: self._paused[index][1] for index in ready}
            yield self._modules[earliest], calls
            calls.clear()  # The caller's reference would keep these inputs alive for another layer.


def run_passes(original: FloatModel, passes: Sequence[Callable[[], object]]) -> None:
    """Runs the passes to their ends: in step if the model is streamed, to load each block once."""
    if not original.is_streamed:
        with original.running():
            for work in passes:
                work()
        return
    with LayerwiseRunner(original, passes, set(), Ranks()).started() as steps:
        for _ in steps:
            pass
