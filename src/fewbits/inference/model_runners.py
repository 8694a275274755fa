"""Runners for a model that has no graph, which call transformers' own code."""

import inspect
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from greenlet import getcurrent, greenlet
from transformers import DynamicCache

from fewbits.compat.model_internals import (
    attention_implementation,
    has_default_cache,
    has_usual_generation,
)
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


class _Calls:
    """Calls a model as its `generate` would, if that passes it nothing unusual."""

    def __init__(self, model: Any) -> None:
        self._model, self._names = model, {*inspect.signature(model.forward).parameters}
        self.is_possible = {"input_ids", "attention_mask", CACHE} <= self._names

    def logits(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any, kept: int) -> torch.Tensor:
        where = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        optional = {"position_ids": where, "logits_to_keep": kept}
        inputs = {name: x for name, x in optional.items() if name in self._names}
        inputs |= {"input_ids": ids, "attention_mask": mask, CACHE: cache}
        logits: torch.Tensor = self._model(use_cache=True, return_dict=True, **inputs).logits
        return logits

    def start(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any = None) -> torch.Tensor:
        self._mask = mask
        self._cache = DynamicCache(config=self._model.config) if cache is None else cache
        logits = self.logits(ids[:, self._cache.get_seq_length() :], mask, self._cache, 1)
        if cache is None:
            _pack(self._model, self._cache)
        return logits[:, -1]

    def resume(self, tokens: list[int]) -> torch.Tensor:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self.logits(self._mask.new_tensor(tokens)[:, None], self._mask, self._cache, 1)[:, 0]


def _pack(model: Any, cache: Any) -> None:
    """Lets the core's attention read a cache that transformers has filled."""
    if model.device.type == "cpu" and model.is_backend_compatible():
        repack(cache, attention_implementation(model.config))


class ForwardRunner(Runner):
    """Calls a model with ordinary attention on each sequence, and so shares no pass."""

    alignment = PAGE

    def __init__(self, model: Any) -> None:
        self._model, self._calls, self.vocabulary = model, _Calls(model), vocabulary_of(model)

    @classmethod
    def of(cls, model: Any) -> Self | None:
        runner = cls(model)
        is_usual = runner._calls.is_possible and has_default_cache(model)
        can_cut = croppable_cache(model) is not None and not has_changing_rotary(text_config(model))
        return runner if is_usual and can_cut else None

    def new_state(self) -> CacheState:
        return CacheState(croppable_cache(self._model))

    @torch.no_grad()
    def run(self, chunks: list[Chunk], places: Places) -> Any:
        found = []
        for sequence, tokens, wanted, is_decode, _ in chunks:
            assert sequence.state is not None
            ids = torch.tensor([tokens], device=self._model.device)
            cache = sequence.state.handle.cache
            past, logits = sequence.computed, []
            for piece in ids.split(1 if is_decode else len(tokens), 1):
                mask = ids.new_ones(1, past := past + piece.shape[1])
                logits.append(self._calls.logits(piece, mask, cache, max(1, wanted))[0])
            rows = torch.cat(logits)
            found.append(rows[len(rows) - wanted :])
        return _as_rows(found)


class _Paused:
    """A call of the model's `generate`, which pauses wherever tokens are to be chosen."""

    earliest = _ENDLESS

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
        if is_own:
            _pack(model, cache)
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
        for sequence, tokens, wanted, is_decode, _ in chunks:
            assert sequence.state is not None
            if is_decode:
                found += [sequence.state.handle.resume([token]) for token in tokens][-wanted:]
                continue
            ids = torch.tensor([tokens], device=self._model.device)
            if wanted > 1:
                found.append(self._model(input_ids=ids).logits[0, -wanted:-1])
            found.append(sequence.state.handle.start(ids, torch.ones_like(ids))[: min(1, wanted)])
        return _as_rows(found)


class PaddedRunner(Runner):
    """Runs one padded batch, through the model's `generate` if calling the model will not do."""

    alignment = None

    def __init__(
        self, model: Any, ids: torch.Tensor, mask: torch.Tensor, cache: Any, padding: int
    ) -> None:
        calls, self._inputs = _Calls(model), (ids, mask, cache)
        is_usual = calls.is_possible and has_usual_generation(model)
        self._paused = calls if is_usual and not model.config.is_encoder_decoder else _Paused(model)
        self.vocabulary, self._padding = vocabulary_of(model), padding

    @torch.no_grad()
    def run(self, chunks: list[Chunk], places: Places) -> Any:
        rows = [chunk.sequence.row for chunk in chunks]
        if not chunks[0].is_decode:
            return _as_rows([self._paused.start(*self._inputs)])[rows]
        tokens = np.full(len(self._inputs[0]), self._padding)
        tokens[rows] = [chunk.tokens[0] for chunk in chunks]
        return _as_rows([self._paused.resume(tokens.tolist())])[rows]
