"""Turns texts into embeddings with an encoder, as its sentence-transformers config says to."""

from typing import Any

import torch

from fewbits.checkpoints.companions import companion_files
from fewbits.checkpoints.sources import located
from fewbits.errors import InputError
from fewbits.evaluation.pooling import pooled, pooling_of
from fewbits.execution.batches import check_inputs, longest_context, run
from fewbits.inference.requests import TooLongError


class Embedder:
    def __init__(self, model: Any, tokenizer: Any, context: int | None) -> None:
        files = companion_files(located(model.name_or_path)) if model.name_or_path else {}
        if dense := next((name for name in files if "_Dense/" in name), None):
            raise InputError(f"fewbits cannot apply this model's {dense.partition('/')[0]} layer")
        longest = min(
            longest_context(model) or tokenizer.model_max_length, tokenizer.model_max_length
        )
        if context and context > longest:
            raise InputError(f"this model takes {longest} tokens at once; lower the context")
        self._model, self._tokenizer, self.context = model.eval(), tokenizer, context or longest
        self._pooling = pooling_of(model)

    def token_ids(self, given: str | list[int]) -> list[int]:
        """Returns an input's checked ids. One that is too long is refused, never cut."""
        if not given:
            raise InputError("an input is empty")
        ids = self._tokenizer(given, verbose=False).input_ids if isinstance(given, str) else given
        if len(ids) > self.context:
            raise TooLongError(
                f"an input has {len(ids)} tokens, but the context holds {self.context}"
            )
        check_inputs(self._model, [torch.tensor([ids])])
        return [*ids]

    def embed(self, ids: list[int]) -> torch.Tensor:
        """Returns a float32 vector of length 1. Each input runs alone, so no other affects it."""
        with torch.no_grad():
            states = run(self._model, torch.tensor([ids])).last_hidden_state[0].float().cpu()
        vector = torch.cat([pooled(states, mode) for mode in self._pooling])
        if not vector.isfinite().all():
            raise InputError("the model's outputs are not finite; try wider activations or compute")
        return torch.nn.functional.normalize(vector, dim=0)
