"""Temporarily replacing a module's `forward` or its weight."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from fewbits.compat.introspection import parameter_table, parametrization_table
from fewbits.modules.parameters import ParameterRef, Place

Replacement = Callable[[ParameterRef, Place, torch.Tensor], torch.Tensor | None]


class Forward:
    """A callable that replaces a module's `forward`, from `install` until `remove`.

    It is an object so that the model can still be copied and pickled. A hook would not do, because
    PEFT calls `forward` directly.
    """

    displaced: Callable[..., Any] | None = None

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def own(self) -> Callable[..., Any]:
        """The `forward` that the module had before."""
        # Not a bound method: torch.compile would look that up again by its name, and find `self`.
        return self.displaced or partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own)

    def install(self) -> None:
        self.displaced = vars(self.module).get("forward")
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        _put(vars(self.module), "forward", self.displaced)


def with_attributes(module: nn.Module, attributes: dict[str, Any]) -> Any:
    """Returns a shallow copy of a module, in which some attributes hide the module's own."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), **attributes)
    return other


def _put(table: dict[str, Any], name: str, value: object) -> None:
    if value is None:
        table.pop(name, None)
    else:
        table[name] = value


@contextmanager
def _replaced(table: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before = table.get(name)
    try:
        table[name] = value
        yield
    finally:
        _put(table, name, before)


def replaced_forward(module: nn.Module, forward: object) -> AbstractContextManager[None]:
    return _replaced(vars(module), "forward", forward)


def replaced_weight(module: nn.Module, name: str, weight: object) -> AbstractContextManager[None]:
    """Replaces a weight within a block, also by a tensor that is part of an autograd graph."""
    if is_parametrized(module, name):
        return _replaced(parametrization_table(module), name, lambda: weight)
    # A pruned layer's hook keeps its weight in an ordinary attribute.
    return _replaced(
        vars(module) if name in vars(module) else parameter_table(module), name, weight
    )


@contextmanager
def replacing_weights(
    parameter_refs: Iterable[ParameterRef], choose: Replacement
) -> Iterator[None]:
    """Makes each call of these parameters' modules use the weight that `choose` returns, if any."""

    def enter(call: ExitStack, ref: ParameterRef, place: Place, *_: object) -> None:
        if (other := choose(ref, place, getattr(place.module, place.attribute))) is not None:
            call.enter_context(replaced_weight(place.module, place.attribute, other))

    def leave(call: ExitStack, *_: object) -> None:
        call.close()

    with ExitStack() as hooks:
        for ref in parameter_refs:
            for place in {(p.module, p.attribute): p for p in ref.places}.values():
                call, module = hooks.enter_context(ExitStack()), place.module
                hook = partial(enter, call, ref, place)
                hooks.enter_context(module.register_forward_pre_hook(hook))
                hooks.enter_context(module.register_forward_hook(partial(leave, call)))
        yield
