"""Finds the packed layer that a fused attention step reads, in whatever cache a call brings."""

from typing import Any

from transformers.cache_utils import DynamicCache

from fewbits.inference.kv_cache import ATTENTION_LAYERS
from fewbits.inference.packed_attention import is_readable
from fewbits.inference.packed_layer import FLOAT32, PackedLayer
from fewbits.kernels.ops.steps import Attend


def attach(cache: Any, index: int, step: Attend) -> PackedLayer | None:
    """Returns a cache's layer, packing it first if it is empty; or None if no kernel reads it."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return None
    layers: list[Any] = cache.layers
    while len(layers) <= index and cache.layer_class_to_replicate:
        layers.append(cache.layer_class_to_replicate())
    layer: Any = layers[index] if index < len(layers) else None
    if type(layer) in ATTENTION_LAYERS and not layer.get_seq_length():
        layer = layers[index] = PackedLayer.replacing(layer, FLOAT32)
    if type(layer) is not PackedLayer or not is_readable(layer.format):
        return None
    if layer.sliding_window not in (None, step.window):
        # A config can name a window that its architecture ignores.
        if layer.length:
            return None
        layer.sliding_window = None
    return layer
