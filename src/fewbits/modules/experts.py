"""Having a mixture of experts multiply by one expert's weight at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def run_experts_in_turn(model: nn.Module) -> dict[Any, object]:
    """transformers otherwise multiplies by all at once. Returns each module's earlier setting."""
    before = {}
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(module, "is_concatenated") and config._experts_implementation != "eager":
            before[module] = config._experts_implementation
            config._experts_implementation_internal = "eager"
    return before


@contextmanager
def one_expert_at_a_time(model: nn.Module) -> Iterator[None]:
    before = run_experts_in_turn(model)
    try:
        yield
    finally:
        for module, setting in before.items():
            module.config._experts_implementation_internal = setting
