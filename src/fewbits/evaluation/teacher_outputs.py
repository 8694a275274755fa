"""What the original gives for some inputs, a bounded chunk at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewbits.execution.batches import chunks, inference, run
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import run_all
from fewbits.modules.stand_ins import replaced_forward

Kept = tuple[Any, bool]  # an output, and whether it is only that of the layers below the head


class _ReachedHeadError(Exception):
    """Ends a pass before its logits are made."""


class Reference:
    """Logits are many times the size of the last hidden states, so only those are kept.

    With a `folder` they are kept there, and a second reading does not run the layers again.
    """

    def __init__(self, original: FloatModel, batches: list[object], folder: Path | None) -> None:
        self.original, self.batches, self._folder = original, batches, folder
        model = original.model
        body = model.get_decoder() if hasattr(model, "get_decoder") else model
        is_one_stack = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        keeps = original.is_streamed or folder is not None
        self._body: nn.Module | None = (
            body if keeps and is_one_stack and body is not model else None
        )
        self._classes: dict[int, list[tuple[Any, bool]]] = {}

    def __iter__(self) -> Iterator[Any]:
        """One output for each batch."""
        is_worth_a_chunk = self.original.is_streamed or self._body is not None
        parts = chunks(self.batches) if is_worth_a_chunk else [[b] for b in self.batches]
        for index, chunk in enumerate(parts):
            kept = self._read(index) if index in self._classes else self._compute(index, chunk)
            for batch in chunk:
                yield self._finish(batch, *kept.pop(0))

    def _compute(self, index: int, chunk: list[object]) -> list[Kept]:
        kept: list[Kept] = [(None, False)] * len(chunk)

        def one(position: int) -> None:
            try:
                kept[position] = run(self.original.model, chunk[position]), False
            except _ReachedHeadError as reached:
                kept[position] = reached.args[0], True

        with _stopping_after(self._body):
            run_all(self.original, [partial(one, position) for position in range(len(chunk))])
        if self._folder and all(is_partial for _, is_partial in kept):
            self._classes[index] = [(type(output), is_partial) for output, is_partial in kept]
            torch.save([_tensors(output) for output, _ in kept], self._folder / f"{index}.pt")
        return kept

    def _read(self, index: int) -> list[Kept]:
        assert self._folder
        saved = torch.load(self._folder / f"{index}.pt", weights_only=True)
        classes = self._classes[index]
        return [(kind(**fields), part) for (kind, part), fields in zip(classes, saved, strict=True)]

    def _finish(self, batch: object, output: Any, is_partial: bool) -> Any:
        """The model's own code applies the head, with whatever scaling or capping follows it."""
        if not is_partial:
            return output
        assert self._body is not None
        with inference(self.original.model), replaced_forward(self._body, lambda *_, **__: output):
            return run(self.original.model, batch)


def _tensors(output: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}


@contextmanager
def _stopping_after(body: nn.Module | None) -> Iterator[None]:
    def stop(module: nn.Module, args: object, output: object) -> None:
        if isinstance(output, Mapping) and "last_hidden_state" in output:
            raise _ReachedHeadError(output)

    if body is None:
        yield
        return
    with body.register_forward_hook(stop):
        yield
