"""Changing for a while how a model runs, and leaving it as it was."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits.structure.slots import Place, Slot

StandIn = Callable[[Slot, Place, torch.Tensor], torch.Tensor | None]


@contextmanager
def standing_in(slots: Iterable[Slot], choose: StandIn) -> Iterator[None]:
    """Each call of a module uses the weight that `choose` gives it, if it gives one."""
    displaced: dict[Place, Any] = {}

    def enter(slot: Slot, place: Place, *_: object) -> None:
        held: dict[str, Any] = place.module._parameters
        if (other := choose(slot, place, held[place.attribute])) is not None:
            displaced.setdefault(place, held[place.attribute])
            held[place.attribute] = other

    def leave(place: Place, *_: object) -> None:
        if place in displaced:
            place.module._parameters[place.attribute] = displaced.pop(place)

    with ExitStack() as hooks:
        for slot in slots:
            for place in {(p.module, p.attribute): p for p in slot.places}.values():
                module = place.module
                hooks.callback(leave, place)
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, slot, place)))
                hooks.enter_context(module.register_forward_hook(partial(leave, place)))
        yield


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before is not None:
            module.forward = before
