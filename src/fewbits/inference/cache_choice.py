"""Chooses the format of each layer of the KV cache, for a recipe that leaves that to fewbits."""

from collections import Counter
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.execution.batches import inference, is_assistant, is_causal
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.kv_cache import CACHE, CacheFormats, cache_layers, new_cache
from fewbits.inference.packed_layer import FLOAT32, PackedLayer
from fewbits.modules.parameters import parameter_refs
from fewbits.modules.plan import settle_arithmetic
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.runtime.steps import HEAD_STEP

_INT8, _FLOAT16 = as_format("int8:token"), as_format("fp16")
_MOST_BITS_FOR_INT8 = 5  # Wider weights lose so little that an int8 cache would add over 5% to it.
# The formats from the fastest on, each with the largest outliers that it takes.
_LADDER = {_INT8: 6.0, _FLOAT16: 24.0}
_TRIAL_TOKENS = 16


def usual_format(model: Any, recipe: Recipe, device: torch.device) -> Format | None:
    """Returns the format for layers whose keys have no large outliers. It reads no weights."""
    if not isinstance(recipe.kv_cache, str):
        return recipe.kv_cache
    compute = settle_arithmetic(recipe, recipe.weights, device).compute
    is_rounded = compute is not None and compute.dtype == dtypes.int8 and not recipe.accumulate
    is_usual = device.type == "cpu" and recipe.activations in (None, dtypes.float32)
    if not (is_rounded and is_usual and _has_fused_attention(model)):
        return None
    sizes = Counter[bool]()
    for ref in parameter_refs(model) if recipe.weights else ():
        if ref.role == "weights":
            format = ref.format_in(recipe)
            is_narrow = bool(format and format.dtype.bits <= _MOST_BITS_FOR_INT8)
            sizes[is_narrow] += ref.parameter.numel()
    return None if not sizes else _INT8 if sizes[True] >= sizes[False] else _FLOAT16


def _has_fused_attention(model: Any) -> bool:
    """Any other model might decode a packed cache at every step, which is slower than floats."""
    if not is_causal(model) or is_assistant(model) or not architecture_of(model.get_decoder()):
        return False
    try:
        return bool(cache_layers(model.config))
    except InputError:
        return False


def formats_for(model: Any, recipe: Recipe) -> CacheFormats | None:
    """Returns the recipe's format. For "auto", it runs the model on a few tokens."""
    if (usual := usual_format(model, recipe, model.device)) is None:
        return None
    if recipe.kv_cache != "auto":
        return CacheFormats(usual)
    decoder = model.get_decoder()
    if any(not parameter.is_cpu for parameter in decoder.parameters()):
        return None
    # These ids lie between the special tokens at the two ends of a vocabulary.
    size, cache = len(model.get_input_embeddings().weight), new_cache(model.config, FLOAT32)
    ids = torch.linspace(0.01 * size, 0.5 * size, _TRIAL_TOKENS, device="cpu").long()
    try:
        with inference(decoder), torch.autocast("cpu", enabled=False):
            decoder(input_ids=ids[None], use_cache=True, **{CACHE: cache})
    except InputError:  # No packed cache takes its heads.
        return None
    ladder, wider = [*_LADDER.items()][[*_LADDER].index(usual) :], dict[int, Format]()
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, PackedLayer) and layer.length:
            if layer.codec.dims % HEAD_STEP:  # Its attention runs in torch.
                return None
            outliers = _outliers(layer)
            format = next((each for each, most in ladder if outliers <= most), FLOAT32)
            wider |= {index: format} if format != usual else {}
    return CacheFormats(usual, wider, True)


def _outliers(layer: PackedLayer) -> float:
    """Returns the size of a layer's keys, over the spread of a typical dimension among tokens.

    The first sets the step of a format, and the second is what tells one key from another. The
    ratio is about 3 in most layers. The first token is left out, since it is often unlike the rest.
    """
    parts = range(1 + bool(layer.joined))
    keys = torch.cat([layer.decode(part, layer.length) for part in parts], -1)[0, :, 1:]
    ratios = keys.square().mean((1, 2)) / keys.var(1).median(-1).values.clamp(min=1e-30)
    return float(ratios.mean().sqrt())
