"""Runs the usual call of a small body without transformers' `forward`.

On a short input, the embeddings, masks and wrappers around the layers would take a fifth of the
time. Any other call goes through `forward`, which also reports what is wrong with a bad one.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import DynamicCache, EncoderDecoderCache

from fewbits.inference.fusion.architectures import Shell
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.layer_runs import FusedLayers, Run, padding_in
from fewbits.inference.fusion.ragged import LENGTHS
from fewbits.inference.fusion.reader import NotCoveredError, Reader, Steps
from fewbits.inference.fusion.sublayers import Sink, Source, copy, project
from fewbits.inference.kv_cache import CACHE, Call, cache_in
from fewbits.runtime.batch import Batch, Span
from fewbits.runtime.program import Core
from fewbits.runtime.steps import Array, Buffer, Step, Target

_ALWAYS_TAKEN = {"input_ids", "attention_mask", "return_dict", "use_cache"}
_TAKEN_BY_ENCODERS = _ALWAYS_TAKEN | {"token_type_ids"}
_TAKEN_BY_DECODERS = _ALWAYS_TAKEN | {"position_ids", "encoder_hidden_states", CACHE}


def with_shell(coverage: Coverage, core: Core) -> FusedLayers:
    """Returns a body's fused layers, together with what surrounds them if that has steps too."""
    if shell := coverage.architecture.shell:
        with suppress(NotCoveredError):
            return FusedShell(coverage, core, shell)
    return FusedLayers(coverage, core)


class FusedShell(FusedLayers):
    """Fused layers, with the embeddings, norms and pooler around them."""

    def __init__(self, coverage: Coverage, core: Core, shell: Shell) -> None:
        body, reader, hidden = coverage.body, coverage.reader, coverage.hidden
        if coverage.reasons or coverage.steps.hosts:
            raise NotCoveredError("a module runs in torch")
        for name, child in body.named_children():
            if name != coverage.architecture.layers.partition(".")[0]:
                reader.require_stock(child)
        reader.require_no_dropout(body)

        def norm(path: str | None) -> list[Step]:
            reader.steps = Steps()
            if path:
                copy(reader, Source(hidden, reader.norm(body, path)), Sink(hidden))
            return reader.steps.main

        layers = [*range(len(coverage.layers))]
        self._run = Run(coverage, core, layers, norm(shell.first_norm), norm(shell.last_norm))
        self._is_decoder = shell.types is None
        if self._run.is_causal and not self._is_decoder:
            raise NotCoveredError("an encoder is used as a decoder")
        paths = shell.tokens, shell.types, shell.positions
        self._tables = [_table(reader, core, path) for path in paths if path]
        self._padding_id = shell.padding_id and reader.get(body, shell.padding_id)
        self._pooler = None
        if shell.pooler and reader.get(body, shell.pooler):
            reader.steps, pooled = Steps(), Buffer("pooled", hidden.width)
            dense = reader.linear(body, f"{shell.pooler}.dense")
            project(reader, Source(hidden), pooled, Target(dense, activation="tanh"))
            is_tanh = type(reader.get(body, f"{shell.pooler}.activation")) is nn.Tanh
            if reader.steps.hosts or not is_tanh or dense.outputs != hidden.width:
                raise NotCoveredError("the pooler has no kernel")
            self._pooler = core.compile(reader.steps.main, [hidden, pooled])
        self._output = shell.output
        self._taken = _TAKEN_BY_DECODERS if self._is_decoder else _TAKEN_BY_ENCODERS
        self._returns_dict = body.config.return_dict
        self._uses_cache = self._is_decoder and body.config.use_cache
        super().__init__(coverage, core)

    def forward(self, inputs: Call) -> Any:
        output = self._whole({name: x for name, x in inputs.items() if x is not None})
        return super().forward(inputs) if output is None else output

    def _whole(self, call: Call) -> Any:
        """Returns the body's output, or None if the call is not a usual one."""
        ids: Any = call.get("input_ids")
        if not (call.keys() <= self._taken and call.get("return_dict", self._returns_dict)):
            return None
        if not _are_indices(ids) or not (padding := padding_in(call)):
            return None
        cache, fields = cache_in(call), dict[str, Any]()
        if self._is_decoder and call.get("use_cache", self._uses_cache):
            if cache is None:
                cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            call[CACHE] = fields[CACHE] = cache
        elif cache is not None:
            return None
        past = 0 if cache is None else cache.get_seq_length()
        call["hidden_states"] = self._embed(ids, call, past)
        if (held := self._run.cache_layers(call, {})) is None:
            return None
        hidden = self._run.run([call] * self._run.calls_read, *held, padding)
        if self._pooler:
            first = np.ascontiguousarray(hidden.numpy()[:, 0])
            pooled = np.empty_like(first)
            batch = Batch([Span(len(first), False)], [], {}, {}, is_invariant=bool(LENGTHS.get()))
            self._pooler.run([first, pooled], batch)
            fields["pooler_output"] = torch.from_numpy(pooled)
        return self._output(last_hidden_state=hidden, **fields)

    def _embed(self, ids: torch.Tensor, call: Call, past: int) -> torch.Tensor | None:
        """Returns the sum of each token's rows of the tables, or None if an index is unusual."""
        given = call.get("position_ids" if self._is_decoder else "token_type_ids")
        if given is not None and not (_are_indices(given) and given.shape == ids.shape):
            return None
        tokens = ids.numpy()
        positions = np.arange(past, past + tokens.shape[1])[None]
        if self._padding_id is not None:
            is_real = tokens != self._padding_id
            positions = is_real.cumsum(1) * is_real + self._padding_id
        if self._is_decoder:
            others = [positions if given is None else given.numpy()]
        else:
            others = [np.zeros((1, 1), np.int64) if given is None else given.numpy(), positions]
        try:
            total = self._tables[0](tokens)
            for table, index in zip(self._tables[1:], others, strict=True):
                total += table(index)
        except IndexError:
            return None
        return torch.from_numpy(total)


def _are_indices(x: Any) -> bool:
    is_plain = type(x) is torch.Tensor and x.dtype is torch.long and x.is_cpu
    return is_plain and x.ndim == 2 and x.numel() > 0


def _table(reader: Reader, core: Core, path: str) -> Callable[[Array], Array]:
    """Returns a function that looks up the rows of an embedding layer."""
    module = reader.get(reader.body, path)
    if not isinstance(module, nn.Embedding) or reader.get(module, "max_norm") is not None:
        raise NotCoveredError(f"a {type(module).__name__} replaces the embeddings")
    if not reader.storage.plan(module.weight, False):
        plain: Any = reader.floats(module.weight)
        return lambda index: torch.embedding(plain, torch.from_numpy(index)).numpy()
    packed: Any = reader.packed(module.weight, None, False)

    def look_up(index: Array) -> Array:
        rows = np.empty((*index.shape, packed.inputs), np.float32)
        packed.weight.tiled.look_up(np.ascontiguousarray(index), rows, core.threads())
        return rows

    return look_up
