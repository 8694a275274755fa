"""A transformers cache that holds keys and values in a narrow format."""

import inspect
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)
from transformers.modeling_outputs import BaseModelOutputWithPast

from fewbits.compat.model_internals import pre_hook_table, remove_pre_hooks
from fewbits.errors import InputError
from fewbits.execution.batches import text_config
from fewbits.kernels.ops.cache import CacheCodec, cache_codec
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import as_cache_format
from fewbits.tensors.core.gradients import straight_through

FLOAT32 = as_format(dtypes.float32)
# transformers is renaming this argument, and takes both names meanwhile.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
_ATTENTION_LAYERS = DynamicLayer, DynamicSlidingWindowLayer


def capacity(format: Format, tokens: int) -> int:
    """Returns the number of tokens to allocate, so that the cache is not copied at every step.

    A quantized cache is chosen to save memory, so it has at most a 32nd to spare.
    """
    return tokens + (tokens // 4 + 64 if format == FLOAT32 else tokens // 32)


class PackedLayer(CacheLayerMixin):
    """One layer's encoded keys and values, as [keys or values, sequence, head, capacity, bytes].

    It keeps every token, in a layer with a sliding window too, so that it can always be cropped.
    """

    is_sliding = False
    is_croppable = True
    codec: CacheCodec

    def __init__(self, format: Format) -> None:
        self.format, self.length = format, 0
        self.stored: tuple[torch.Tensor, torch.Tensor] | None = None  # codes and scales

    is_initialized = property(lambda self: self.stored is not None)

    def _refuse(self, _: object) -> NoReturn:
        raise AttributeError(
            "a packed layer's keys and values cannot be assigned; use the cache's crop and "
            "reorder_cache, or copy it with DynamicCache(cache) and edit that"
        )

    keys = property(lambda self: self._read(0) if self.stored else None, _refuse)
    values = property(lambda self: self._read(1) if self.stored else None, _refuse)

    def _read(self, which: int) -> torch.Tensor:
        assert self.stored is not None
        return self.codec.decode(*(part[which, :, :, : self.length] for part in self.stored))

    def reserve(
        self, sequences: int, heads: int, dims: int, tokens: int, device: torch.device
    ) -> None:
        """Makes room for `tokens` more tokens in each sequence."""
        needed = self.length + tokens
        if self.stored is not None:
            held = *self.stored[0].shape[1:3], self.codec.dims
            if held != (sequences, heads, dims):
                raise InputError(
                    f"this cache holds {held[0]} sequences with {held[1]} heads of {held[2]}, not "
                    f"{sequences} with {heads} of {dims}; use a new one"
                )
            if needed <= self.stored[0].shape[3]:
                return
        self.codec = cache_codec(self.format, dims)
        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            grown = self.codec.empty((2, sequences, heads, capacity(self.format, needed)), device)
            for new, old in zip(grown, self.stored or (), strict=False):
                new[:, :, :, : self.length] = old[:, :, :, : self.length]
        self.stored = grown

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        sequences, heads, tokens, dims = key_states.shape
        if value_states.shape != key_states.shape:
            raise InputError("a fewbits cache needs keys and values of the same shape")
        self.reserve(sequences, heads, dims, tokens, key_states.device)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.lazy_initialization(key_states, value_states)
        assert self.stored is not None
        past, self.length = self.length, self.length + key_states.shape[2]
        encoded = self.codec.encode(torch.stack([key_states, value_states]))
        for part, new in zip(self.stored, encoded, strict=True):
            part[:, :, :, past : self.length] = new

        def with_past(which: int, new: torch.Tensor) -> torch.Tensor:
            held = self._read(which).to(new.dtype)
            if not new.requires_grad:
                return held
            latest = straight_through(new, lambda _: held[:, :, past:].clone())
            return torch.cat([held[:, :, :past], latest], 2)

        return with_past(0, key_states), with_past(1, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.stored, self.length = None, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InputError("crop takes the tokens to remove as a negative number")
        self.length = max(0, self.length + int(tokens_to_remove))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.stored is not None:
            with torch.inference_mode(False):
                chosen = torch.as_tensor(indices, device=self.stored[0].device)
                codes, scales = (part[:, chosen].contiguous() for part in self.stored)
                self.stored = codes, scales

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.stored is not None:
            sequences = torch.arange(self.stored[0].shape[1])
            self.batch_select_indices(sequences.repeat_interleave(repeats))

    def offload(self) -> NoReturn:
        raise NotImplementedError("a fewbits cache cannot be offloaded")


class KVCache(DynamicCache):
    """A cache that holds keys and values in `format`: bf16, fp16, fp8, int8, int4 and the like.

    Pass it to a model, or to `generate`, as its cache. What it holds is never encoded again.
    """

    def __init__(self, config: Any, format: object = "int8:g32") -> None:
        self.format = as_cache_format(format)
        layers: list[Any] = [PackedLayer(self.format) for _ in range(cached_layers(config))]
        Cache.__init__(self, layers=layers)

    @property
    def nbytes(self) -> int:
        """The bytes held, scales and spare room included."""
        stored = (layer.stored for layer in self.layers if isinstance(layer, PackedLayer))
        return sum(part.nbytes for parts in stored for part in parts or ())

    def __repr__(self) -> str:
        return f"fewbits.KVCache(format={str(self.format)!r}, tokens={self.get_seq_length()})"


def cached_layers(config: Any) -> int:
    """Returns the number of cached layers. Raises unless all of them are plain attention."""
    layers = DynamicCache(config=config).layers
    if config.is_encoder_decoder or any(type(layer) not in _ATTENTION_LAYERS for layer in layers):
        raise InputError(
            f"a fewbits cache suits decoders with attention in every layer, not {config.model_type}"
        )
    return len(layers)


def adopt(cache: Any, layers: int, format: Format) -> None:
    """Gives packed layers to an empty cache of transformers' usual kind, as `generate` makes."""
    is_usual = type(cache) is DynamicCache and not cache.offloading and not cache.get_seq_length()
    if is_usual and all(type(layer) in _ATTENTION_LAYERS for layer in cache.layers):
        cache.layers = [PackedLayer(format) for _ in range(layers)]
        cache.layer_class_to_replicate = None


def given_cache(arguments: dict[str, Any]) -> Any:
    """Returns the cache among a forward call's arguments, under either of its names."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


class CacheHook:
    """Runs before a model's body, so that the model's own cache is in the recipe's format."""

    def __init__(self, format: Format, layers: int) -> None:
        self.format, self.layers = format, layers

    def __call__(self, body: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) > 1:
            names = inspect.signature(body.forward).parameters
            args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
        cache, wanted = given_cache(kwargs), kwargs.get("use_cache")
        if cache is not None:
            adopt(cache, self.layers, self.format)
        elif getattr(text_config(body), "use_cache", True) if wanted is None else wanted:
            kwargs = {k: v for k, v in kwargs.items() if k != "past_key_values"}
            kwargs[CACHE] = KVCache(body.config, self.format)
        return args, kwargs


def set_cache_format(model: Any, format: Format | None) -> None:
    """Makes the model cache keys and values in `format`, or in its own dtype if that is None."""
    body = model.base_model
    remove_pre_hooks(body, CacheHook)
    if format is not None:
        hook = CacheHook(format, cached_layers(model.config))
        body.register_forward_pre_hook(hook, with_kwargs=True)


def cache_format_of(model: Any) -> Format | None:
    """Returns the format that `set_cache_format` gave the model, if any."""
    body = getattr(model, "base_model", None)
    hooks = pre_hook_table(body).values() if isinstance(body, nn.Module) else ()
    return next((hook.format for hook in hooks if isinstance(hook, CacheHook)), None)
