"""Making a mixture of experts multiply by one expert's weight at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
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


class _UnboundStack(torch.Tensor):
    """A stack whose experts were taken apart once. Other operations give plain tensors."""

    __torch_function__ = nn.Parameter.__torch_function__
    experts: tuple[torch.Tensor, ...]

    def __getitem__(self, index: Any) -> torch.Tensor:
        is_scalar = (
            isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype == torch.long
        )
        if is_scalar or type(index) is int:
            return self.experts[int(index)]
        return super().__getitem__(index)


def with_one_gradient(stack: torch.Tensor) -> torch.Tensor:
    """Returns a stack of experts whose gradient is assembled once, however often it is indexed.

    Autograd makes a gradient as large as the whole stack for each expert that is indexed, which
    takes time in the square of their number.
    """
    unbound = stack.as_subclass(_UnboundStack)
    unbound.experts = stack.unbind()
    return unbound
