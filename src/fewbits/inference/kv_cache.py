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
    """With room to grow. A narrow cache has at most a 32nd to spare."""
    return tokens + (tokens // 4 + 64 if format == FLOAT32 else tokens // 32)


class PackedLayer(CacheLayerMixin):
    """One layer's rows, as [keys or values, sequence, head, capacity, bytes].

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
        """Makes room for more tokens."""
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
        with torch.inference_mode(False):  # so that it can be written to in any mode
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

        def all_of(which: int, new: torch.Tensor) -> torch.Tensor:
            held = self._read(which).to(new.dtype)
            if not new.requires_grad:
                return held
            return torch.cat(
                [held[:, :, :past], straight_through(new, lambda _: held[:, :, past:].clone())], 2
            )

        return all_of(0, key_states), all_of(1, value_states)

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
                self.stored = (
                    self.stored[0][:, chosen].contiguous(),
                    self.stored[1][:, chosen].contiguous(),
                )

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.stored is not None:
            self.batch_select_indices(
                torch.arange(self.stored[0].shape[1]).repeat_interleave(repeats)
            )

    def offload(self) -> NoReturn:
        raise NotImplementedError("a fewbits cache cannot be offloaded")


class KVCache(DynamicCache):
    """Keys and values in `format`: bf16, fp16, fp8, int8, int4 and the like.

    Pass it to a model, or to `generate`, as its cache. What it holds is never encoded again.
    """

    def __init__(self, config: Any, format: object = "int8:g32") -> None:
        self.format = as_cache_format(format)
        Cache.__init__(
            self, layers=[PackedLayer(self.format) for _ in range(cached_layers(config))]
        )

    @property
    def nbytes(self) -> int:
        """The bytes held, scales and spare room included."""
        stored = (layer.stored for layer in self.layers if isinstance(layer, PackedLayer))
        return sum(part.nbytes for parts in stored for part in parts or ())

    def __repr__(self) -> str:
        return f"fewbits.KVCache(format={str(self.format)!r}, tokens={self.get_seq_length()})"


def cached_layers(config: Any) -> int:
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
    return (
        arguments.get("cache")
        if arguments.get("cache") is not None
        else arguments.get("past_key_values")
    )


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
    body = model.base_model
    for key in [
        key for key, hook in body._forward_pre_hooks.items() if isinstance(hook, CacheHook)
    ]:
        del body._forward_pre_hooks[key], body._forward_pre_hooks_with_kwargs[key]
    if format is not None:
        body.register_forward_pre_hook(
            CacheHook(format, cached_layers(model.config)), with_kwargs=True
        )


def cache_format_of(model: Any) -> Format | None:
    hooks = getattr(getattr(model, "base_model", None), "_forward_pre_hooks", {}).values()
    return next((hook.format for hook in hooks if isinstance(hook, CacheHook)), None)
