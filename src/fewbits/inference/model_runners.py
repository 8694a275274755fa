"""Runners for a model that has no graph, which call transformers' own code."""

import inspect
from typing import Any, Self

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from transformers import DynamicCache

from fewbits.compat.model_internals import attention_implementation, has_default_cache
from fewbits.execution.batches import text_config
from fewbits.inference.fusion.graphs import has_changing_rotary
from fewbits.inference.fusion.host import CacheState
from fewbits.inference.kv_cache import CACHE, croppable_cache, repack
from fewbits.inference.settings import overrides
from fewbits.runtime.batch import Places
from fewbits.runtime.pages import PAGE
from fewbits.runtime.runner import Chunk, Runner

_ENDLESS = 2**30


def vocabulary_of(model: Any) -> int:
    head = model.get_output_embeddings()
    return int(getattr(head, "out_features", 0) or len(model.get_input_embeddings().weight))


def _as_rows(logits: list[torch.Tensor]) -> Any:
    return torch.cat(logits).float().cpu().numpy()


class ForwardRunner(Runner):
    """Calls a model with ordinary attention on each sequence, and so shares no pass."""

    alignment = PAGE

    def __init__(self, model: Any) -> None:
        self._model, self.vocabulary = model, vocabulary_of(model)
        self._names = {*inspect.signature(model.forward).parameters}

    @classmethod
    def of(cls, model: Any) -> Self | None:
        runner = cls(model)
        is_usual = {"input_ids", "attention_mask", CACHE} <= runner._names and has_default_cache(
            model
        )
        can_cut = croppable_cache(model) is not None and not has_changing_rotary(text_config(model))
        return runner if is_usual and can_cut else None

    def new_state(self) -> CacheState:
        return CacheState(croppable_cache(self._model), True)

    @torch.no_grad()
    def run(self, chunks: list[Chunk], places: Places) -> Any:
        found = []
        for sequence, tokens, wanted, is_decode in chunks:
            assert sequence.state is not None
            ids, past, logits = (
                torch.tensor([tokens], device=self._model.device),
                sequence.computed,
                [],
            )
            for piece in ids.split(1 if is_decode else len(tokens), 1):
                where = torch.arange(past, past := past + piece.shape[1], device=ids.device)[None]
                optional = {"position_ids": where, "logits_to_keep": max(1, wanted)}
                inputs = {name: x for name, x in optional.items() if name in self._names}
                inputs |= {
                    CACHE: sequence.state.handle.cache,
                    "attention_mask": ids.new_ones(1, past),
                }
                logits.append(
                    self._model(input_ids=piece, use_cache=True, return_dict=True, **inputs).logits[
                        0
                    ]
                )
            rows = torch.cat(logits)
            found.append(rows[len(rows) - wanted :])
        return _as_rows(found)


class _Paused:
    """A call of the model's `generate`, which pauses wherever tokens are to be chosen."""

    can_truncate = False

    def __init__(self, model: Any) -> None:
        self._model, self._running = model, greenlet(model.generate)
        self._cache: Any = None

    def start(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any = None) -> torch.Tensor:
        model, is_own = self._model, cache is None
        if is_own and has_default_cache(model) and not model.config.is_encoder_decoder:
            cache = self._cache = DynamicCache(config=model.config)
        inputs = {"input_ids": ids, "attention_mask": mask, "logits_processor": [_hand_over]}
        inputs |= {} if cache is None else {CACHE: cache}
        logits: torch.Tensor = self._running.switch(**overrides(model, _ENDLESS) | inputs)
        if is_own and ids.is_cpu and model.is_backend_compatible():
            repack(cache, attention_implementation(model.config))
        return logits

    def resume(self, tokens: list[int]) -> torch.Tensor:
        logits: torch.Tensor = self._running.switch(tokens)
        return logits

    @property
    def nbytes(self) -> int:
        return 0 if self._cache is None else CacheState(self._cache).nbytes

    def copy(self) -> Self:
        raise NotImplementedError("a runner that takes whole prompts shares no prefix")

    def truncate(self, length: int) -> None:
        pass

    def __del__(self) -> None:
        # As it unwinds, `generate` restores the gradient mode that it began in.
        with torch.no_grad():
            if self._running:
                self._running.throw()


def _hand_over(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    caller: Any = getcurrent().parent
    tokens = torch.tensor(caller.switch(logits), device=logits.device)
    return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)


class GenerateRunner(Runner):
    """Runs any model, through a call of its own `generate` for each sequence."""

    alignment = None

    def __init__(self, model: Any) -> None:
        self._model, self.vocabulary = model, vocabulary_of(model)

    def new_state(self) -> _Paused:
        return _Paused(self._model)

    @torch.no_grad()
    def run(self, chunks: list[Chunk], places: Places) -> Any:
        found = []
        for sequence, tokens, wanted, is_decode in chunks:
            assert sequence.state is not None
            if is_decode:
                found.append([sequence.state.handle.resume([token]) for token in tokens][-1])
                continue
            ids = torch.tensor([tokens], device=self._model.device)
            if wanted > 1:
                found.append(self._model(input_ids=ids).logits[0, -wanted:-1])
            found.append(sequence.state.handle.start(ids, torch.ones_like(ids))[: min(1, wanted)])
        return _as_rows(found)


class PaddedRunner(Runner):
    """Runs one padded batch, through one call of the model's `generate`."""

    alignment = None

    def __init__(
        self, model: Any, ids: torch.Tensor, mask: torch.Tensor, cache: Any, padding: int
    ) -> None:
        self._paused, self._inputs = _Paused(model), (ids, mask, cache)
        self.vocabulary, self._padding = vocabulary_of(model), padding

    @torch.no_grad()
    def run(self, chunks: list[Chunk], places: Places) -> Any:
        rows = [chunk.sequence.row for chunk in chunks]
        if not chunks[0].is_decode:
            return _as_rows([self._paused.start(*self._inputs)])[rows]
        tokens = np.full(len(self._inputs[0]), self._padding)
        tokens[rows] = [chunk.tokens[0] for chunk in chunks]
        return _as_rows([self._paused.resume(tokens.tolist())])[rows]
