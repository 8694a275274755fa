"""Runs a decoder's body as fused kernels, whenever they give what transformers' code would."""

from copy import copy
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.modeling_outputs import BaseModelOutputWithPast

from fewbits.compat.model_internals import attention_implementation
from fewbits.inference.architectures import (
    NotCoveredError,
    Storage,
    build_program,
    heads_of,
    is_stock,
    require_covered,
    rotary_of,
)
from fewbits.inference.kv_cache import (
    CACHE,
    FLOAT32,
    KVCache,
    PackedLayer,
    adopt,
    cache_format_of,
    given_cache,
)
from fewbits.inference.mutation_guard import MutationGuard
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.ops import fused
from fewbits.modules.stand_ins import Forward
from fewbits.numeric.formats import Format

ROWS_AT_ONCE = 512  # Prefill runs in chunks of this many tokens, which bounds its memory.
_POSITIONAL = "input_ids", "attention_mask", "position_ids", CACHE, "inputs_embeds", "use_cache"
_UNDERSTOOD = {*_POSITIONAL, "past_key_values", "return_dict", "cache_position"}
_OUTPUT_FLAGS = "output_attentions", "output_hidden_states"
_WINDOWS = "sliding_window", "layer_types"
_CPU = torch.device("cpu")


class FusedBody(Forward):
    """Stands in for the `forward` of a model's body. The modules themselves stay as they are."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self._guard: MutationGuard | None = None
        self._built_from: tuple[Any, ...] = ()
        self._program: fused.Program | str = ""  # A string says why there is no program.
        self._arrays: WeakKeyDictionary[Any, tuple[list[Any], fused.CacheArrays]] = (
            WeakKeyDictionary()
        )

    def __getstate__(self) -> tuple[Any]:
        return (self.module,)

    def __setstate__(self, state: tuple[Any]) -> None:
        FusedBody.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            output = self._forward(dict(zip(_POSITIONAL, args, strict=False)) | kwargs)
            if output is not None:
                return output
        return self.own(*args, **kwargs)

    def obstacle(self) -> str | None:
        """Returns why the fused blocks cannot run now, if so. It first rebuilds a stale program."""
        body, config = self.module, self.module.config
        parts = body.layers, body.norm, body.rotary_emb
        shape = config.num_hidden_layers, *(copy(getattr(config, name, None)) for name in _WINDOWS)
        built_from = cpu_backend(), *parts, *shape
        if self._guard is None or built_from != self._built_from or self._guard.sees_a_change():
            try:
                self._program = build_program(body)
            except NotCoveredError as error:
                self._program = str(error)
            self._guard, self._built_from = MutationGuard([*parts]), built_from
        if isinstance(self._program, str):
            return self._program
        if obstacle := _obstacle_in(config):
            return obstacle
        if self._guard.sees_hooks():
            return "a module has a hook"
        if torch.is_grad_enabled() and any(p.requires_grad for p in self._guard.parameters):
            return "gradients are recorded"
        if torch.is_autocast_enabled("cpu") or (body.training and body.config.attention_dropout):
            return "autocast or dropout is on"
        return None

    def takes(self, cache: Any) -> bool:
        """Tells whether the attention kernel can read and extend this cache."""
        layers, is_offloaded = getattr(cache, "layers", ()), getattr(cache, "offloading", False)
        if is_offloaded or len(layers) != self.module.config.num_hidden_layers:
            return False
        first: Any = next(iter(layers))
        are_alike = all(
            type(layer) is PackedLayer
            and (layer.length, layer.format) == (first.length, first.format)
            for layer in layers
        )
        return are_alike and _attention_reads(first.format)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        """Returns the body's output, or None for a call that transformers' code must take."""
        body, config = self.module, self.module.config
        if _has_other_arguments(inputs):
            return None
        ids, embedded = inputs.get("input_ids"), inputs.get("inputs_embeds")
        if (ids is None) == (embedded is None):
            return None
        source: Any = embedded if ids is None else ids
        if source.ndim != (3 if ids is None else 2) or 0 in source.shape:
            return None
        cache = given_cache(inputs)
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        past = 0 if cache is None else cache.get_seq_length()
        if not _are_supported(mask, positions, source.shape[:2], past) or self.obstacle():
            return None
        if torch.is_grad_enabled():
            origin = body.embed_tokens.weight if embedded is None else embedded
            if origin.requires_grad:
                return None
        if embedded is not None and (embedded.dtype != torch.float32 or not embedded.is_cpu):
            return None
        used = KVCache(config, FLOAT32) if cache is None else cache
        adopt(used, config.num_hidden_layers, FLOAT32)
        if not self.takes(used):
            return None

        hidden = body.embed_tokens(ids) if embedded is None else embedded
        # An adapter or a hook on the embeddings can also ask for gradients.
        if hidden.requires_grad and torch.is_grad_enabled():
            return None
        use_cache, as_object = (
            getattr(config, name) if inputs.get(name) is None else inputs[name]
            for name in ("use_cache", "return_dict")
        )
        if cache is None and not use_cache:
            hidden = self._run_without_cache(hidden, positions, mask)
        else:
            hidden = self.run(hidden, used, positions, mask)
        fields: dict[str, Any] = {"last_hidden_state": hidden, CACHE: used if use_cache else cache}
        output = BaseModelOutputWithPast(**fields)
        return output if as_object else output.to_tuple()

    def run(
        self,
        embedded: torch.Tensor,
        cache: Any,
        positions: torch.Tensor | None,
        mask: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the last hidden states. The caller must have checked `obstacle` and `takes`."""
        assert isinstance(self._program, fused.Program)
        (sequences, tokens, _), past = embedded.shape, cache.layers[0].length
        arrays = self._reserve(cache, sequences, tokens)
        if positions is None:
            positions = torch.arange(past, past + tokens, device=_CPU)[None]
        positions = positions.long().expand(sequences, tokens)
        mask = None if mask is None or mask.all() else mask.bool().view(torch.uint8)
        rotary = rotary_of(self.module, embedded, positions)
        step, outputs = max(1, ROWS_AT_ONCE // sequences), []
        for first in range(0, tokens, step):
            end = min(tokens, first + step)
            hidden, where = embedded, positions
            if tokens > step:  # Slicing takes time, which a decode step need not spend.
                hidden, where = embedded[:, first:end], positions[:, first:end]
            hidden = hidden.detach().to(
                torch.float32, copy=True, memory_format=torch.contiguous_format
            )
            seen = None if mask is None else mask[:, : past + end]
            self._program.run(hidden, arrays, past + first, where, seen, rotary)
            outputs.append(hidden)
        for layer in cache.layers:
            layer.length = past + tokens
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _run_without_cache(
        self, embedded: torch.Tensor, positions: torch.Tensor | None, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """Runs a few sequences at a time, so that the temporary cache stays small."""
        sequences, tokens, _ = embedded.shape
        step, outputs = max(1, ROWS_AT_ONCE // tokens), []
        for rows in (slice(first, first + step) for first in range(0, sequences, step)):
            where, seen = (
                t if t is None else t.expand(sequences, -1)[rows] for t in (positions, mask)
            )
            cache = KVCache(self.module.config, FLOAT32)
            outputs.append(self.run(embedded[rows], cache, where, seen))
        return torch.cat(outputs)

    def _reserve(self, cache: Any, sequences: int, tokens: int) -> fused.CacheArrays:
        """Makes room for more tokens, and returns the cache's memory as the core takes it."""
        layers = cache.layers
        unknown: list[Any] = [None]
        known, arrays = self._arrays.get(cache, (unknown, None))
        if all(map(is_, known, [layer.stored for layer in layers])) and arrays is not None:
            shape = known[0][0].shape
            if shape[1] == sequences and layers[0].length + tokens <= shape[3]:
                return arrays
        # Dropping these references frees each old layer as soon as its new one is made.
        self._arrays.pop(cache, None)
        del known, arrays
        _, heads, dims = heads_of(self.module)
        for layer in layers:
            layer.reserve(sequences, heads, dims, tokens, _CPU)
        stored = [layer.stored for layer in layers]
        self._arrays[cache] = stored, fused.cache_arrays(layers[0].codec.native, stored)
        return self._arrays[cache][1]


def _has_other_arguments(inputs: dict[str, Any]) -> bool:
    """Tells whether a call asks for something that the fused blocks do not provide."""
    for name, value in inputs.items():
        is_off = value is None or (value is False and name in _OUTPUT_FLAGS)
        if name not in _UNDERSTOOD and not is_off:
            return True
    return False


def _obstacle_in(config: Any) -> str | None:
    if (attention := attention_implementation(config)) not in (None, "eager", "sdpa"):
        return f"attention is by {attention}"
    if not getattr(config, "is_causal", True):
        return "attention is not causal"
    return next(
        (f"the config sets {name}" for name in _OUTPUT_FLAGS if getattr(config, name)), None
    )


def _attention_reads(cache_format: Format) -> bool:
    return (cache_format.block[1] or 0) % fused.HEAD_STEP == 0


def _are_supported(mask: Any, positions: Any, shape: tuple[int, ...], past: int) -> bool:
    """Tells whether the mask marks only padding, and each row holds just one sequence."""
    sequences, tokens = shape
    if mask is not None and (
        not isinstance(mask, torch.Tensor) or mask.shape != (sequences, past + tokens)
    ):
        return False
    if positions is None:
        return True
    if positions.shape not in ((1, tokens), (sequences, tokens)) or positions.is_floating_point():
        return False
    return mask is not None or tokens == 1 or bool((positions.diff() == 1).all())


def fuse(model: Any) -> None:
    """Installs a `FusedBody`, if the model is of a known architecture and is not patched."""
    body = model.base_model
    if is_stock(body, model.config, "Model") and "forward" not in vars(body):
        FusedBody(body).install()


def fused_body(model: Any) -> FusedBody | None:
    forward = vars(getattr(model, "base_model", model)).get("forward")
    return forward if isinstance(forward, FusedBody) else None


def structural_obstacle(model: Any, storage: Storage, cache_format: Format | None) -> str | None:
    """Returns why a model with this storage can never run fused, or None if it can.

    It needs no values, so the memory estimate can ask it about a model on the meta device.
    """
    body = getattr(model, "base_model", model)
    if not is_stock(body, getattr(model, "config", None), "Model"):
        return "fused blocks are for the Llama family"
    try:
        require_covered(body, storage)
    except NotCoveredError as error:
        return str(error)
    if cache_format and not _attention_reads(cache_format):
        return f"the cache's groups are no multiple of {fused.HEAD_STEP}"
    return _obstacle_in(body.config)


def path_name(obstacle: str | None) -> str:
    return f"general path: {obstacle}" if obstacle else "fused blocks"


def describe_path(model: Any) -> str:
    """Says whether a model runs fused when no gradients are recorded, and if not, why."""
    if obstacle := structural_obstacle(model, Storage(), cache_format_of(model)):
        return path_name(obstacle)
    body = fused_body(model)
    with torch.no_grad():
        return path_name(body.obstacle() if body else "the model's forward is replaced")
