"""Runs fused layers inside transformers' own forward pass.

transformers makes the embeddings, masks and rotary tables, and runs any layer that is not fused.
In place of each layer of a run of fused ones it calls a proxy. The proxies note their arguments and
pass the hidden states on unchanged, and the last one runs the whole run in the core.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import EncoderDecoderCache

from fewbits.inference.fusion.attention import CacheKey, ContextKey
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.ragged import LENGTHS, ragged
from fewbits.inference.fusion.reader import Steps
from fewbits.inference.fusion.recurrent import IS_REAL
from fewbits.inference.kv_cache import Call, cache_in, with_cache
from fewbits.inference.packed_attention import context_of, strided
from fewbits.inference.packed_layer import FLOAT32, PackedLayer, attach
from fewbits.inference.recurrent_cache import attach_state, note_tokens
from fewbits.modules.replacements import with_attributes
from fewbits.runtime.batch import Batch, Context, Recurrence, Span
from fewbits.runtime.program import Core
from fewbits.runtime.steps import Array, Attend, Host, Lookup, Project, Recurrent, Step
from fewbits.runtime.store import MOST_ROWS

_CPU = torch.device("cpu")
Scratch = dict[object, PackedLayer]  # the layers that hold the keys of a call without a cache
Layers = dict[CacheKey, PackedLayer]
States = dict[Any, torch.Tensor]  # of the recurrent steps, for all sequences


class Padding(NamedTuple):
    """A mask that marks only padding, to which the core adds the causal mask and the window."""

    visible: Array | None  # [sequences, 1, keys]


class _NeedsMasksError(Exception):
    """Some layers have to run in transformers after all."""


def is_readable(x: Any) -> bool:
    """Tells whether the core can read these activations, and no gradient has to pass them."""
    if type(x) is not torch.Tensor or x.dtype is not torch.float32 or not x.is_cpu:
        return False
    return not (x.requires_grad and torch.is_grad_enabled()) and x.numel() > 0


class Run:
    """Neighbouring fused layers, with any steps that come before and after them."""

    def __init__(
        self,
        coverage: Coverage,
        core: Core,
        indices: list[int],
        before: Sequence[Step] = (),
        after: Sequence[Step] = (),
    ) -> None:
        self.indices, self._architecture = indices, coverage.architecture
        self._first = coverage.layers[indices[0]]
        self._shares_keys = coverage.first_sharing < len(coverage.layers)
        self.argument_names = [*inspect.signature(self._first.forward).parameters]
        steps = sum((coverage.fused[index] for index in indices), Steps())
        self._inputs, self._has_hosts = steps.inputs, bool(steps.hosts)
        self._needs_positions = any(isinstance(step, Lookup) for step in steps.main)
        self._given = [coverage.hidden, *{each.out.buffer for each in steps.inputs}]
        self._recurrent = [step for step in steps.main if isinstance(step, Recurrent)]
        self._given += [IS_REAL] * bool(self._recurrent)
        self._program = core.compile([*before, *steps.main, *after], self._given)
        # The first step that uses each cache layer, and each context with its layer's position.
        self._attention: dict[Any, Attend] = {}
        self._contexts: dict[Any, tuple[Attend, int]] = {}
        for position, index in enumerate(indices):
            for step in coverage.fused[index].main:
                if isinstance(step, Attend):
                    self._attention.setdefault(step.layer, step)
                    self._contexts.setdefault(step.context, (step, position))
        self.is_causal = all(step.is_causal for step in self._attention.values())
        # The layers whose arguments it reads. Later ones get the same masks and rotary tables.
        last = max(position for _, position in self._contexts.values()) if self._contexts else 0
        self.calls_read = len(indices) if steps.inputs or steps.hosts else last + 1
        self._cross = None
        if steps.on_encoder_states:
            first = steps.on_encoder_states[0]
            assert isinstance(first, Project)
            self._cross = core.compile(steps.on_encoder_states, [first.source])
        is_tied = self._has_hosts or self._cross or self._recurrent or self._shares_keys
        self.skips_padding = not (is_tied or self._inputs)

    def cache_layers(self, call: Call, scratch: Scratch) -> tuple[Layers, States] | None:
        """Returns the layers and states that the run reads, or None if it cannot take the call."""
        hidden = call["hidden_states"]
        if not is_readable(hidden) or hidden.ndim != 3:
            return None
        states: Any = call.get("encoder_hidden_states")
        if self._cross and not (is_readable(states) and len(states) == len(hidden)):
            return None
        cache, layers = cache_in(call), {}
        for key, step in self._attention.items():
            if cache is None:
                # A layer's keys are needed no longer than it runs, so most can share their memory.
                name = key if self._shares_keys or key.is_cross else step.heads
                layer: PackedLayer | None = scratch.get(name) or PackedLayer(FLOAT32)
                scratch[name], layer.joined = layer, key.rotated  # type: ignore[assignment, union-attr]
            elif isinstance(cache, EncoderDecoderCache):
                own = cache.cross_attention_cache if key.is_cross else cache.self_attention_cache
                layer = attach(own, step)
            else:
                layer = None if key.is_cross else attach(cache, step)
            if layer is None:
                return None
            layers[key] = layer
        recurrent = () if cache is None else self._recurrent
        found: Any = {step.layer: attach_state(cache, step, len(hidden)) for step in recurrent}
        return None if any(x is None for x in found.values()) else (layers, found)

    def returned(self, hidden: torch.Tensor, call: Call) -> Any:
        """Returns the hidden states in the form that a layer returns them."""
        if not (path := self._architecture.position_bias):
            return hidden
        attention = self._first.get_submodule(path)
        if call.get("position_bias") is None and attention.has_relative_attention_bias:
            cache, tokens = cache_in(call), hidden.shape[1]
            past = 0 if cache is None else cache.get_seq_length()
            call["position_bias"] = attention.compute_bias(tokens, past + tokens, _CPU, past)
        return hidden, call.get("position_bias"), call.get("encoder_decoder_position_bias")

    def run(
        self, calls: list[Call], layers: Layers, states: States, padding: Padding | None
    ) -> torch.Tensor:
        given: torch.Tensor = calls[0]["hidden_states"]
        hidden = given.detach().clone(memory_format=torch.contiguous_format)
        sequences, tokens, _ = hidden.shape
        is_kept = cache_in(calls[0]) is not None or self._shares_keys
        # A pass takes a few sequences, or a part of one. A module in torch needs the whole batch.
        together = sequences if self._has_hosts else min(sequences, max(1, MOST_ROWS // tokens))
        at_once = min(tokens, MOST_ROWS) if padding and is_kept and not self._has_hosts else tokens
        # Without a cache, each few sequences in turn use the same slots.
        real = LENGTHS.get() if self.skips_padding and not is_kept else None
        assert not real or (len(real), max(real)) == (sequences, tokens)
        held = sequences if is_kept or self._cross or real else together
        if self._cross:
            self._fill_cross_cache(calls[0], layers)
        appended = {layers[k]: a for k, a in self._attention.items() if a.keys is not None}
        for layer, attention in appended.items():
            layer.reserve((held, *attention.heads[1:]), tokens, at_once, _CPU)

        arrays = [
            hidden.numpy(),
            *(np.empty((sequences, tokens, x.width), np.float32) for x in self._given[1:]),
        ]
        for index, name, out in self._inputs:
            values = calls[index - self.indices[0]][name].detach().numpy()
            array = arrays[self._given.index(out.buffer)]
            array[..., out.column : out.column + values.shape[-1]] = values
        if self._recurrent:
            arrays[-1][..., 0] = self._is_real(calls, tokens, padding)
        contexts = {}
        for key, (attention, position) in self._contexts.items():
            layer = layers[attention.layer]  # type: ignore[index]
            lengths = [layer.length + tokens * (layer in appended)] * sequences
            contexts[key] = self._context(key, calls[position], lengths, padding)
        run_host = partial(self._run_host, calls, sequences)
        whole = _batch(layers, contexts, sequences, tokens, run_host)
        held_states = {key: state.numpy() for key, state in states.items()}
        by_sequence = ({key: x[i] for key, x in held_states.items()} for i in range(sequences))
        whole = whole._replace(recurrences=[Recurrence(each, {}) for each in by_sequence])
        if self._needs_positions:
            positions = calls[0]["position_ids"].expand(sequences, -1)
            whole = whole._replace(positions=positions.long().numpy())
        if real:
            is_causal = any(step.is_causal for step in self._attention.values())
            for is_real, batch in ragged(whole, real, is_causal):
                self._program.run([packed := arrays[0][is_real]], batch)
                arrays[0][is_real] = packed
            return hidden
        for first in range(0, sequences, together):
            some = slice(first, min(sequences, first + together))
            for start in range(0, tokens, at_once):
                rows = some, slice(start, min(tokens, start + at_once))
                self._program.run([x[rows] for x in arrays], _part(whole, *rows, held == sequences))
        for layer in appended if is_kept else ():
            layer.length += tokens
        for step in self._recurrent if states else ():
            note_tokens(cache_in(calls[0]), step, tokens)
        return hidden

    def _is_real(self, calls: list[Call], tokens: int, padding: Padding | None) -> Any:
        """Returns the mask of the recurrent layers. As in transformers, a single token has none."""
        if padding:
            return 1 if padding.visible is None or tokens == 1 else padding.visible[:, 0, -tokens:]
        key: Any = self._recurrent[0].layer
        mask = calls[key.layer - self.indices[0]].get("attention_mask")
        return 1 if mask is None else mask.numpy()

    def _run_host(
        self, calls: list[Call], sequences: int, step: Host, x: Array, out: Array
    ) -> None:
        given = torch.from_numpy(x).unflatten(0, (sequences, -1))
        result = step.module.within(given, calls[step.module.layer - self.indices[0]])
        torch.from_numpy(out).copy_(result.detach().flatten(0, -2))

    def _fill_cross_cache(self, call: Call, layers: Layers) -> None:
        cache, crossed = cache_in(call), {key: x for key, x in layers.items() if key.is_cross}
        if cache is not None and all(cache.is_updated.get(key.layer) for key in crossed):
            return
        states = call["encoder_hidden_states"].detach().contiguous()
        sequences, tokens, _ = states.shape
        for key, layer in crossed.items():
            layer.reset()
            layer.reserve((sequences, *self._attention[key].heads[1:]), tokens, tokens, _CPU)
            layer.length = tokens
        contexts = dict.fromkeys(self._contexts, Context([tokens] * sequences))
        assert self._cross is not None
        self._cross.run([states.numpy()], _batch(crossed, contexts, sequences, tokens, None))
        if cache is not None:
            cache.is_updated.update({key.layer: True for key in crossed})

    def _context(
        self, key: ContextKey, call: Call, lengths: list[int], padding: Padding | None
    ) -> Context:
        if key.is_cross:
            return context_of(lengths, call.get("encoder_attention_mask"))
        mask = call.get("attention_mask")
        context = Context(lengths, padding.visible) if padding else context_of(lengths, mask)
        if (bias := strided(call.get("position_bias"))) is not None:
            bias = bias if context.bias is None else np.ascontiguousarray(bias + context.bias)
            context = context._replace(bias=bias)
        if (table := call.get("position_embeddings")) is not None:
            is_complex = isinstance(table, torch.Tensor)
            parts = (table.real, table.imag) if is_complex else table
            cos, sin = (each.detach().float().contiguous().numpy() for each in parts)
            repeats = 2 if self._architecture.repeats_rotary and not is_complex else 1
            context = context._replace(rotary=(cos, sin, cos.shape[-1] // repeats))
        return context


def _batch(layers: Layers, contexts: Any, sequences: int, tokens: int, run_host: Any) -> Batch:
    """Describes a rectangle of tokens, whose cache layers are rings with a slot for each row."""
    spans = [Span(tokens, tokens == 1, 0, slot) for slot in range(sequences)]
    places: Any = {key: (index, 0) for index, key in enumerate(layers)}
    tables: list[Any] = [(None, [x.native]) for x in layers.values()]
    return Batch(spans, tables, places, contexts, run_host=run_host)


def _part(whole: Batch, rows: slice, tokens: slice, has_own_slots: bool) -> Batch:
    """Returns the batch of some sequences and tokens. Only padding may be cut along the tokens."""
    count, later = rows.stop - rows.start, whole.spans[0].tokens - tokens.stop
    positions = None if whole.positions is None else whole.positions[rows, tokens].flatten()
    if count == len(whole.spans) and not (tokens.start or later):
        return whole._replace(positions=positions)

    def cut(x: Array) -> Array:
        return x if x is None or len(x) == 1 else x[rows]

    def context(of: Context) -> Context:
        mask = cut(of.mask)[..., :-later] if later and of.mask is not None else cut(of.mask)
        rotary: Any = of.rotary and (*(cut(x)[:, tokens] for x in of.rotary[:2]), of.rotary[2])
        lengths = [n - later for n in of.lengths[rows]]
        return Context(lengths, mask, of.is_mask_complete, cut(of.bias), rotary)

    spans = whole.spans[rows if has_own_slots else slice(count)]
    return whole._replace(
        spans=[span._replace(tokens=tokens.stop - tokens.start) for span in spans],
        contexts={key: context(each) for key, each in whole.contexts.items()},
        positions=positions,
        recurrences=whole.recurrences[rows],
    )


class _RunInProgress:
    """What one forward pass knows so far of the calls to a run's layers."""

    def __init__(self, run: Run, count: int, scratch: Scratch, padding: Padding | None) -> None:
        self.run, self.calls, self._scratch, self._padding = run, list[Call](), scratch, padding
        self._layers: tuple[Layers, States] | None = None
        self._count = count  # of the calls that will come

    def call(self, position: int, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, call = self.run, dict(zip(self.run.argument_names, args, strict=False)) | kwargs
        if position == 0:
            self._layers = run.cache_layers(call, self._scratch)
        if self._layers is None:
            if self._padding:
                raise _NeedsMasksError
            return layer(*args, **kwargs)
        self.calls.append(call)
        passed_on = run.returned(call["hidden_states"], call)
        if len(self.calls) < self._count:
            return passed_on
        calls, self.calls = self.calls, []
        return run.returned(run.run(calls, *self._layers, self._padding), call)


class _Proxy(partial[Any]):
    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[1], name)  # Some bodies ask a layer which mask it wants.


class FusedLayers:
    """A body whose fused layers run inside transformers' own forward pass."""

    def __init__(self, coverage: Coverage, core: Core) -> None:
        self.coverage = coverage
        self._runs_after = lru_cache(
            lambda cuts: [Run(coverage, core, x) for x in _runs(coverage, cuts)]
        )
        runs = self._runs_after(0)
        is_whole = sum(len(run.indices) for run in runs) == len(coverage.layers)
        self.skips_padding = is_whole and all(run.skips_padding for run in runs)
        is_stateful = any(isinstance(x, Host) and x.is_stateful for x in coverage.steps.main)
        is_decoder = coverage.architecture.decoder and all(run.is_causal for run in runs)
        self._needs_no_masks = is_whole and is_decoder and not is_stateful
        self._no_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=_CPU)

    def forward(self, inputs: Call) -> Any:
        """Calls the body. Where it can, it spares transformers the masks, which are quadratic."""
        is_alone = inputs.get("encoder_hidden_states") is None
        if self._needs_no_masks and is_alone and (padding := padding_in(inputs)):
            inputs = with_cache(inputs, self.coverage.body, FLOAT32)
            with suppress(_NeedsMasksError):
                return self._forward(inputs | {"attention_mask": self._no_mask}, padding)
        return self._forward(inputs, None)

    def _forward(self, inputs: Call, padding: Padding | None) -> Any:
        scratch, layers = Scratch(), [*self.coverage.layers]
        runs = self._runs_after(len(inputs.get("deepstack_visual_embeds") or ()))
        if padding and len(runs) == 1:  # No layer can fall back, so the body may stop early.
            del layers[runs[0].calls_read :]
        passes = [
            _RunInProgress(run, min(len(run.indices), len(layers)), scratch, padding)
            for run in runs
        ]
        for each in passes:
            for position, index in enumerate(each.run.indices[: len(layers)]):
                layers[index] = _Proxy(each.call, position, layers[index])
        body = with_replaced(self.coverage.body, self.coverage.architecture.layers, layers)
        output = type(body).forward(body, **inputs)
        if any(each.calls for each in passes):
            raise RuntimeError(f"{type(body).__name__} skipped a layer that fewbits had fused")
        return output


def with_replaced(module: Any, path: str, value: object) -> Any:
    """Returns a shallow copy with another value at a dotted path. Other threads see no change."""
    name, _, rest = path.partition(".")
    inner = with_replaced(getattr(module, name), rest, value) if rest else value
    return with_attributes(module, {name: inner})


def _runs(coverage: Coverage, cuts: int) -> Iterator[list[int]]:
    """Yields each run of neighbouring layers that one call into the core can take.

    cuts: the number of first layers to whose results the body adds something.
    """
    config, count = coverage.body.config, len(coverage.layers)
    if not config.is_encoder_decoder:  # An assistant lowers this setting to exit early.
        count = min(count, config.num_hidden_layers)
    # A hook, or a user's own module, must get just the arguments that its layer would give it.
    others = {i for i, each in coverage.fused.items() if not all(x.is_stock for x in each.hosts)}
    left = coverage.with_sharing(others | coverage.reasons.keys())
    # A body may drop tokens before its first layer that has no keys of its own.
    for (is_left, *_), run in groupby(
        range(count), lambda i: (i in left, i < coverage.first_sharing, min(i, cuts))
    ):
        if not is_left:
            yield [*run]


def padding_in(inputs: Call) -> Padding | None:
    """Returns the call's mask, if it marks only padding and each row holds just one sequence."""
    mask, positions, ids = map(inputs.get, ("attention_mask", "position_ids", "input_ids"))
    source, cache = inputs.get("inputs_embeds") if ids is None else ids, cache_in(inputs)
    if source is None or source.ndim < 2:
        return None
    sequences, tokens = source.shape[:2]
    if mask is None:
        is_packed = positions is not None and tokens > 1 and bool((positions.diff() != 1).any())
        return None if is_packed else Padding(None)
    keys = tokens + (0 if cache is None else int(cache.get_seq_length()))
    if not isinstance(mask, torch.Tensor) or mask.shape != (sequences, keys) or not mask.is_cpu:
        return None
    visible = mask.numpy() if mask.dtype in (torch.bool, torch.long) else mask.bool().numpy()
    return Padding(None if visible.all() else np.ascontiguousarray(visible[:, None] != 0))
