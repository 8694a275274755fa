"""A transformers cache that holds keys and values in a narrow format."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from fewbits.compat.model_internals import pre_hook_table, remove_pre_hooks
from fewbits.errors import InputError
from fewbits.execution.batches import text_config
from fewbits.inference.packed_layer import ATTENTION_LAYERS, FLOAT32, PackedLayer
from fewbits.kernels.ops.cache import LONGEST_HEAD
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import as_cache_format
from fewbits.runtime.steps import HEAD_STEP

# transformers is renaming this argument, and takes both names meanwhile.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
CACHE_NAMES = "cache", "past_key_values", "layer_past", "cache_params"
Call = dict[str, Any]  # the arguments with which a model calls its body or one of its layers


class CacheFormats(NamedTuple):
    """The formats of the caches that a model makes."""

    usual: Format
    wider: Mapping[int, Format] = {}  # by layer, for those whose keys have large outliers
    is_automatic: bool = False  # whether fewbits chose them, and so gives way to floats at need

    def layer(self, index: int, like: Any = None) -> PackedLayer:
        """Returns an empty layer, with the window of one of transformers' own."""
        layer = PackedLayer.replacing(like, self.wider.get(index, self.usual))
        layer.is_automatic = self.is_automatic
        return layer

    def __str__(self) -> str:
        wider = " or ".join(dict.fromkeys(map(str, self.wider.values())))
        others = f", but {wider} in {len(self.wider)} of its layers" if wider else ""
        return str(self.usual).replace("channel", "token") + others


class KVCache(DynamicCache):
    """A cache that holds keys and values in `format`: bf16, fp16, fp8, int8, int4 and the like.

    Pass it to a model, or to `generate`, as its cache. What it holds is never encoded again.
    It keeps every token, in a layer with a sliding window too, so that it can always be cropped.
    """

    def __init__(self, config: Any, format: object = "int8:g32") -> None:
        self.format = as_cache_format(format)
        layers = cache_layers(config)
        packed = [PackedLayer(self.format) if type(x) in ATTENTION_LAYERS else x for x in layers]
        Cache.__init__(self, layers=packed)

    @property
    def nbytes(self) -> int:
        """The bytes held, scales and spare room included."""
        stored = (layer.stored for layer in self.layers if isinstance(layer, PackedLayer))
        return sum(part.nbytes for parts in stored for part in parts or ())

    def __repr__(self) -> str:
        return f"fewbits.KVCache(format={str(self.format)!r}, tokens={self.get_seq_length()})"


def new_cache(config: Any, formats: object) -> KVCache:
    """Returns the cache that a model makes for itself, whose sliding layers keep only a window."""
    if not isinstance(formats, CacheFormats):
        formats = CacheFormats(as_cache_format(formats))
    cache = object.__new__(KVCache)
    cache.format = formats.usual
    Cache.__init__(cache, layers=_packed(DynamicCache(config=config).layers, formats))
    return cache


def cache_layers(config: Any) -> list[Any]:
    """Returns the layers of transformers' own cache. Raises unless some can be packed."""
    layers: list[Any] = DynamicCache(config=config).layers
    if config.is_encoder_decoder or not {*map(type, layers)} & {*ATTENTION_LAYERS}:
        raise InputError(
            f"a fewbits cache suits decoders with ordinary attention, not {config.model_type}"
        )
    return layers


def croppable_cache(model: Any) -> KVCache | None:
    """Returns an empty cache in the model's format that can be cut to any length, or None."""
    try:
        cache = KVCache(model.config, model.dtype)
    except InputError:
        return None
    if formats := cache_format_of(model):
        cache.format = formats.usual
        cache.layers = [
            formats.layer(i) if type(x) is PackedLayer else x for i, x in enumerate(cache.layers)
        ]
    return cache if all(type(x) is PackedLayer for x in cache.layers) else None


def _packed(layers: list[Any], formats: CacheFormats) -> list[Any]:
    return [formats.layer(i, x) if type(x) in ATTENTION_LAYERS else x for i, x in enumerate(layers)]


def adopt(cache: Any, layers: int, formats: CacheFormats) -> None:
    """Gives packed layers to an empty cache of transformers' usual kind, as `generate` makes."""
    if type(cache) is not DynamicCache or cache.offloading:
        return
    attention: list[Any] = [layer for layer in cache.layers if type(layer) in ATTENTION_LAYERS]
    if not cache.layers:
        cache.layers = [*map(formats.layer, range(layers))]
        cache.layer_class_to_replicate = None
    elif attention and not any(layer.get_seq_length() for layer in attention):
        cache.layers = _packed(cache.layers, formats)


def repack(cache: Any, attention: str | None) -> None:
    """Moves float32 keys and values to layers that grow in place, where attention can read those.

    transformers' own layers are copied whole at every step.
    """
    for index, layer in enumerate(cache.layers if type(cache) is DynamicCache else ()):
        if type(layer) is not DynamicLayer or attention != "sdpa" or not layer.get_seq_length():
            continue
        keys, values = layer.keys, layer.values
        assert keys is not None
        assert values is not None
        has_kernel = keys.shape[3] % HEAD_STEP == 0 and keys.shape[3] <= LONGEST_HEAD
        if has_kernel and keys.shape == values.shape and keys.dtype == torch.float32:
            cache.layers[index] = PackedLayer(FLOAT32)
            cache.layers[index].update(keys, values)


def cache_in(call: Call) -> Any:
    return next((call[name] for name in CACHE_NAMES if call.get(name) is not None), None)


def with_cache(call: Call, body: Any, formats: object) -> Call:
    """Adds a packed cache to a call for which the body would make one of transformers' own."""
    if cache_in(call) is not None:
        return call
    if (wanted := call.get("use_cache")) is None:
        wanted = getattr(text_config(body), "use_cache", True)
    others = {name: x for name, x in call.items() if name != "past_key_values"}
    return others | {CACHE: new_cache(body.config, formats)} if wanted else call


def is_tracing() -> bool:
    """Tells whether torch is compiling or tracing the call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


class CacheHook:
    """Runs before a model's body, so that the model's own cache is in the recipe's format."""

    def __init__(self, formats: CacheFormats, layers: int) -> None:
        self.formats, self.layers = formats, layers

    def applies(self, body: Any) -> bool:
        """An automatic format is only for float32 on a CPU, which the model may have left."""
        weight = body.get_input_embeddings().weight if self.formats.is_automatic else None
        return weight is None or (weight.is_cpu and weight.dtype == torch.float32)

    def __call__(self, body: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        is_training = body.training and torch.is_grad_enabled()
        if self.formats.is_automatic and (is_training or is_tracing() or not self.applies(body)):
            return None
        if len(args) > 1:
            names = inspect.signature(body.forward).parameters
            args, kwargs = (), dict(zip(names, args, strict=False)) | kwargs
        adopt(cache_in(kwargs), self.layers, self.formats)
        return args, with_cache(kwargs, body, self.formats)


def set_cache_format(model: Any, formats: CacheFormats | None) -> None:
    """Makes the model cache keys and values in `formats`, or in its own dtype if that is None."""
    body = model.base_model
    remove_pre_hooks(body, CacheHook)
    if formats is not None:
        hook = CacheHook(formats, len(cache_layers(model.config)))
        body.register_forward_pre_hook(hook, with_kwargs=True)


def cache_format_of(model: Any) -> CacheFormats | None:
    """Returns the formats that `set_cache_format` gave the model, if any apply."""
    body = getattr(model, "base_model", None)
    hooks = pre_hook_table(body).values() if isinstance(body, nn.Module) else ()
    return next((x.formats for x in hooks if isinstance(x, CacheHook) and x.applies(body)), None)
