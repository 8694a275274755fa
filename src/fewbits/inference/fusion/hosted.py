"""Runs fused layers inside transformers' own forward pass.

transformers makes the embeddings, masks and rotary tables, and runs any layer that is not fused.
In place of a run of fused layers it calls stand-ins. These note their arguments and pass the hidden
states on unchanged, and the last one runs the whole run in one call into the core.
"""

import inspect
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from fewbits.inference.fusion.attention import CacheKey, ContextKey
from fewbits.inference.fusion.caches import attach
from fewbits.inference.fusion.coverage import Coverage
from fewbits.inference.fusion.parts import ROWS_AT_ONCE, FusedPart, is_readable
from fewbits.inference.fusion.reader import Call, Steps
from fewbits.inference.packed_attention import context_of
from fewbits.inference.packed_layer import FLOAT32, PackedLayer
from fewbits.kernels.cpu import CpuBackend
from fewbits.kernels.ops.fused import Program
from fewbits.kernels.ops.steps import Attend, Context, Project, Rotary
from fewbits.modules.stand_ins import with_attributes

_CPU = torch.device("cpu")
_CACHE_NAMES = "cache", "past_key_values", "layer_past"
Scratch = dict[object, PackedLayer]  # the layers that hold the keys of a call without a cache


class Run:
    """Neighbouring fused layers."""

    def __init__(self, coverage: Coverage, backend: CpuBackend, indices: list[int]) -> None:
        self.indices, self._architecture = indices, coverage.architecture
        self._first, self._shares_keys = coverage.layers[indices[0]], coverage.shares_keys
        self.argument_names = [*inspect.signature(self._first.forward).parameters]
        steps = sum((coverage.fused[index] for index in indices), Steps())
        self._inputs = [*steps.inputs.values()]
        self._program = Program(backend, steps.main, [coverage.hidden, *steps.inputs])
        self._attention: dict[Any, Attend] = self._program.layers
        # Each context comes from the arguments of the first layer that uses it.
        self._context_calls: dict[Any, int] = {
            step.context: position
            for position, index in reversed([*enumerate(indices)])
            for step in coverage.fused[index].main
            if isinstance(step, Attend)
        }
        self._cross = None
        if steps.on_encoder_states:
            first = steps.on_encoder_states[0]
            assert isinstance(first, Project)
            self._cross = Program(backend, steps.on_encoder_states, [first.source])

    def cache_layers(self, call: Call, scratch: Scratch) -> dict[CacheKey, PackedLayer] | None:
        """Returns the layers that the run reads, or None if it cannot take the call."""
        hidden = call["hidden_states"]
        if not is_readable(hidden) or hidden.ndim != 3:
            return None
        states: Any = call.get("encoder_hidden_states")
        if self._cross and not (is_readable(states) and len(states) == len(hidden)):
            return None
        cache, layers = _cache_in(call), {}
        for key, step in self._attention.items():
            if cache is None:
                # A layer's keys are needed no longer than it runs, so most can share their memory.
                name = key if self._shares_keys or key.is_cross else step.heads
                layer: PackedLayer | None = scratch.get(name) or PackedLayer(FLOAT32)
                scratch[name] = layer  # type: ignore[assignment]
            elif isinstance(cache, EncoderDecoderCache):
                own = cache.cross_attention_cache if key.is_cross else cache.self_attention_cache
                layer = attach(own, key.layer, step)
            else:
                layer = None if key.is_cross else attach(cache, key.layer, step)
            if layer is None:
                return None
            layers[key] = layer
        return layers

    def returned(self, hidden: torch.Tensor, call: Call) -> Any:
        """Returns the hidden states in the form that a layer returns them."""
        if not (path := self._architecture.position_bias):
            return hidden
        attention = self._first.get_submodule(path)
        if call.get("position_bias") is None and attention.has_relative_attention_bias:
            cache, tokens = _cache_in(call), hidden.shape[1]
            past = 0 if cache is None else cache.get_seq_length()
            call["position_bias"] = attention.compute_bias(tokens, past + tokens, _CPU, past)
        return hidden, call.get("position_bias"), call.get("encoder_decoder_position_bias")

    def run(self, calls: list[Call], layers: dict[CacheKey, PackedLayer]) -> torch.Tensor:
        given: torch.Tensor = calls[0]["hidden_states"]
        hidden = given.detach().clone(memory_format=torch.contiguous_format)
        sequences, tokens, _ = hidden.shape
        is_kept = _cache_in(calls[0]) is not None or self._shares_keys
        step = min(sequences, max(1, ROWS_AT_ONCE // tokens))
        # Without a cache, each few sequences in turn use the same rows.
        held = sequences if is_kept or self._cross else step
        if self._cross:
            self._fill_cross_cache(self._cross, calls[0], layers)
        appended = {layers[k]: a for k, a in self._attention.items() if a.keys is not None}
        for layer, attention in appended.items():
            layer.reserve((held, *attention.heads[1:]), tokens, tokens, _CPU)

        arrays = [hidden]
        for index, read in self._inputs:
            arrays.append(read(calls[index - self.indices[0]]).detach().expand(sequences, -1, -1))
        natives = [layer.native for layer in layers.values()]
        contexts = []
        for key, attention in self._program.contexts.items():
            layer = layers[attention.layer]  # type: ignore[index]
            lengths = layer.lengths(sequences, tokens * (layer in appended))
            contexts.append(self._context(key, calls[self._context_calls[key]], lengths))  # type: ignore[arg-type]
        if step == sequences:
            self._program.run(sequences, tokens, arrays, natives, contexts)
        for first in range(0, sequences * (step < sequences), step):
            rows = slice(first, min(sequences, first + step))
            chunk, cut = [x[rows] for x in arrays], [each.of_sequences(rows) for each in contexts]
            self._program.run(len(chunk[0]), tokens, chunk, natives, cut, first * (held > step))
        for layer in appended if is_kept else ():
            layer.length += tokens
        return hidden

    def _fill_cross_cache(
        self, program: Program, call: Call, layers: dict[CacheKey, PackedLayer]
    ) -> None:
        cache, keys = _cache_in(call), [key for key in layers if key.is_cross]
        if cache is not None and all(cache.is_updated.get(key.layer) for key in keys):
            return
        states = call["encoder_hidden_states"].detach()
        sequences, tokens, _ = states.shape
        for key in keys:
            layers[key].reset()
            layers[key].reserve((sequences, *self._attention[key].heads[1:]), tokens, tokens, _CPU)
            layers[key].length = tokens
        natives, context = [layers[key].native for key in keys], Context([tokens] * sequences)
        program.run(sequences, tokens, [states], natives, [context] * len(program.contexts))
        if cache is not None:
            cache.is_updated.update({key.layer: True for key in keys})

    def _context(self, key: ContextKey, call: Call, lengths: list[int]) -> Context:
        if key.is_cross:
            return context_of(lengths, call.get("encoder_attention_mask"))
        context = context_of(lengths, call.get("attention_mask"))
        if (bias := call.get("position_bias")) is not None:
            total = bias if context.bias is None else bias + context.bias
            context = context._replace(bias=total.detach())
        if (table := call.get("position_embeddings")) is not None:
            cos, sin = (each.detach().float().contiguous() for each in table)
            pairs = cos.shape[-1] // (2 if self._architecture.repeats_rotary else 1)
            context = context._replace(rotary=Rotary(cos, sin, pairs))
        return context


def _cache_in(call: Call) -> Any:
    return next((call[name] for name in _CACHE_NAMES if call.get(name) is not None), None)


class _RunInProgress:
    """What one forward pass knows so far of the calls to a run's layers."""

    def __init__(self, run: Run, scratch: Scratch) -> None:
        self.run, self.calls, self._scratch = run, list[Call](), scratch
        self._layers: dict[CacheKey, PackedLayer] | None = None

    def call(self, position: int, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, call = self.run, dict(zip(self.run.argument_names, args, strict=False)) | kwargs
        if position == 0:
            self._layers = run.cache_layers(call, self._scratch)
        if self._layers is None:
            return layer(*args, **kwargs)
        self.calls.append(call)
        passed_on = run.returned(call["hidden_states"], call)
        if len(self.calls) < len(run.indices):
            return passed_on
        calls, self.calls = self.calls, []
        return run.returned(run.run(calls, self._layers), call)


class _StandIn(partial[Any]):
    def __getattr__(self, name: str) -> Any:
        return getattr(self.args[1], name)  # Some bodies ask a layer which mask it wants.


def fused_parts(coverage: Coverage, backend: CpuBackend) -> dict[int, dict[str, FusedPart]]:
    """Returns stand-ins for the MLPs and experts of each layer that is not fused as a whole."""
    buffers = coverage.hidden, coverage.result
    return {
        index: {
            part.path: FusedPart(
                getattr(coverage.layers[index], part.path),
                backend,
                steps.main,
                *buffers,
                part.returns,
            )
            for part, steps in parts
        }
        for index, parts in coverage.parts.items()
    }


class HostedLayers:
    """A body whose fused layers run inside transformers' own forward pass."""

    def __init__(self, coverage: Coverage, backend: CpuBackend) -> None:
        self._body, self._name = coverage.body, coverage.architecture.layers
        self._runs = [Run(coverage, backend, indices) for indices in coverage.runs()]

    def forward(self, layers: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the body with these layers, in which the fused ones are replaced."""
        scratch = Scratch()
        passes = [_RunInProgress(run, scratch) for run in self._runs]
        for each in passes:
            for position, index in enumerate(each.run.indices):
                layers[index] = _StandIn(each.call, position, layers[index])
        body = with_attributes(self._body, {self._name: layers})
        output = type(body).forward(body, *args, **kwargs)
        if any(each.calls for each in passes):
            raise RuntimeError(f"{type(body).__name__} skipped a layer that fewbits had fused")
        return output
