"""Learning from sample inputs which columns of each weight matter most."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits.models.plan import Slot

Track = Callable[[list[Any], str], Iterable[Any]]  # items and a label, to the same items


def untracked(items: list[Any], label: str) -> Iterable[Any]:
    return items


@contextmanager
def inference(*models: nn.Module) -> Iterator[None]:
    """No dropout and no gradients; afterwards every module is in the mode that it was in."""
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def run(model: nn.Module, batch: object, **options: object) -> Any:
    """Calls the model on a tensor, or on a mapping of keyword arguments."""
    like = next(model.parameters(), torch.empty(0))

    def moved(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(like.device, like.dtype if value.is_floating_point() else None)

    if isinstance(batch, Mapping):
        return model(**options | {name: moved(value) for name, value in batch.items()})
    return model(moved(batch), **options)


def column_importance(
    model: nn.Module, chosen: list[Slot], batches: list[object], track: Track
) -> dict[str, torch.Tensor]:
    """By weight name, the sum of squares of each input column.

    A weight that no input reached is left out, as are embeddings: a lookup uses all columns alike.
    """
    sums: dict[str, torch.Tensor] = {}

    def record(name: str, module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and inputs[0].numel():
            squares = inputs[0].float().square().reshape(-1, inputs[0].shape[-1]).sum(0)
            sums[name] = sums.get(name, 0) + squares

    with ExitStack() as hooks, inference(model):
        for slot in chosen:
            for place in slot.places if slot.role == "weights" else ():
                hooks.enter_context(
                    place.module.register_forward_pre_hook(partial(record, slot.name))
                )
        for batch in track(batches, "Calibrating"):
            run(model, batch)
    for name, squares in sums.items():
        if not squares.isfinite().all():
            raise ValueError(f"calibration gave {name} inputs that are not finite")
    return sums
