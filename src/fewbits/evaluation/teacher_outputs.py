"""The original model's outputs, to compare a quantized model with, in bounded memory."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fewbits.execution.batches import chunks, inference, run, token_ids
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import run_passes
from fewbits.execution.multimodal import has_images, image_vectors
from fewbits.modules.replacements import replaced_forward

# An output, and whether it is the decoder's hidden states, to which the head is yet to be applied.
_Output = tuple[Any, bool]


class _ReachedHeadError(Exception):
    """Ends a forward pass before the head computes logits. Its argument is the decoder's output."""


class TeacherOutputs:
    """An iterable over the original model's output for each batch.

    A streamed model runs a chunk of batches at a time. Logits are many times the size of the last
    hidden states, so only those are kept, and the head is applied as each output is asked for. With
    a `folder` they are cached there too, so that a second iteration runs only the head.
    """

    def __init__(self, original: FloatModel, batches: list[object], folder: Path | None) -> None:
        self.original, self.batches, self._folder = original, batches, folder
        # By the id of each batch that has been run: what the tower made of its images, if any.
        self.image_vectors: dict[int, list[torch.Tensor]] = {}
        model = original.model
        decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
        has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        keeps_outputs = original.is_streamed or folder is not None
        defers_head = keeps_outputs and not has_encoder and decoder is not model
        self._decoder: nn.Module | None = decoder if defers_head else None
        self._cached_types: dict[int, list[Any]] = {}  # the outputs' classes, by cached chunk

    def __iter__(self) -> Iterator[Any]:
        runs_in_chunks = self.original.is_streamed or self._decoder is not None
        parts = chunks(self.batches) if runs_in_chunks else [[batch] for batch in self.batches]
        for index, chunk in enumerate(parts):
            is_cached = index in self._cached_types
            outputs = self._load(index) if is_cached else self._compute(index, chunk)
            for batch in chunk:
                yield self._apply_head(batch, *outputs.pop(0))

    def _compute(self, index: int, chunk: list[object]) -> list[_Output]:
        outputs: list[_Output] = [(None, False)] * len(chunk)

        def forward(position: int) -> None:
            model, batch = self.original.model, chunk[position]
            try:
                with image_vectors(model, batch) as self.image_vectors[id(batch)]:
                    outputs[position] = run(model, batch), False
            except _ReachedHeadError as reached:
                outputs[position] = reached.args[0], True

        with nullcontext() if self._decoder is None else self._decoder.register_forward_hook(_stop):
            run_passes(self.original, [partial(forward, i) for i in range(len(chunk))])
        if self._folder and all(needs_head for _, needs_head in outputs):
            self._cached_types[index] = [type(output) for output, _ in outputs]
            tensors = [{k: v for k, v in out.items() if torch.is_tensor(v)} for out, _ in outputs]
            torch.save(tensors, self._folder / f"{index}.pt")
        return outputs

    def _load(self, index: int) -> list[_Output]:
        assert self._folder
        saved = torch.load(self._folder / f"{index}.pt", weights_only=True)
        types = self._cached_types[index]
        return [(kind(**fields), True) for kind, fields in zip(types, saved, strict=True)]

    def _apply_head(self, batch: object, output: Any, needs_head: bool) -> Any:
        """Runs the model with its decoder stubbed out, so that it scales or caps its own logits."""
        if not needs_head:
            return output
        assert self._decoder is not None
        model = self.original.model
        with inference(model), replaced_forward(self._decoder, lambda *_, **__: output):
            # Given the images, the model would run its tower again.
            return run(model, {"input_ids": token_ids(batch)} if has_images(batch) else batch)


def _stop(decoder: nn.Module, args: object, output: object) -> None:
    if isinstance(output, Mapping) and "last_hidden_state" in output:
        raise _ReachedHeadError(output)
