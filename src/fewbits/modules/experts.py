"""Making a mixture of experts multiply by one expert's weight at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from fewbits.compat.transformers_loading import experts_setting


def run_experts_in_turn(model: nn.Module) -> list[Callable[[], None]]:
    """Selects transformers' eager experts, which loop where its default multiplies by all at once.

    Returns the calls that restore the earlier settings.
    """
    owner: Any = model
    if not any(hasattr(module, "is_concatenated") for module in model.modules()):
        return []
    if hasattr(type(model), "set_experts_implementation"):
        before, select = owner.get_experts_implementation(), owner.set_experts_implementation
    elif hasattr(model, "is_concatenated"):  # These experts were taken out of their model.
        before, select = experts_setting(owner.config)
    else:
        return [undo for child in model.children() for undo in run_experts_in_turn(child)]
    select("eager")
    return [partial(select, before)]


@contextmanager
def one_expert_at_a_time(model: nn.Module) -> Iterator[None]:
    """Applies `run_experts_in_turn` for the duration of the block."""
    with ExitStack() as stack:
        for undo in run_experts_in_turn(model):
            stack.callback(undo)
        yield
