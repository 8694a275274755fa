"""Caches that keep only a sliding window."""

import copy

import pytest
import torch
import transformers
from architectures import DECODERS, quantized, unfused
from tiny import logits, token_ids

import fewbits as fb
from fewbits.inference.kv_cache import CACHE, new_cache
from fewbits.inference.packed_layer import REWIND

WINDOW = 7


def mistral(**options):
    return quantized("mistral", sliding_window=WINDOW, max_position_embeddings=2048, **options)


def feed(model, ids, cache, cuts):
    with torch.no_grad():
        pieces = ids.tensor_split(cuts, 1)
        return torch.cat([model(piece, **{CACHE: cache}).logits for piece in pieces], 1)


@pytest.mark.parametrize("path", ["fused", "half fused", "unfused", "decoded"])
def test_a_window_is_all_that_is_kept(path):
    model, ids = mistral(), token_ids(2, 800)
    expected = logits(unfused(model), ids)
    for layer in model.model.layers[: {"half fused": 1, "unfused": 2}.get(path, 0)]:
        layer.self_attn.register_forward_hook(lambda *_: None)
    cache = new_cache(model.config, "fp32")
    cuts = [3, 600, *range(601, 690), 790, 799]
    ours = feed(unfused(model) if path == "decoded" else model, ids, cache, cuts)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    layers, sequences, heads, dims = 2, 2, 2, 16
    assert cache.nbytes == 2 * layers * sequences * heads * (WINDOW - 1 + REWIND) * dims * 4


@torch.no_grad()
def test_only_the_sliding_layers_of_a_models_own_cache_shrink():
    kind, changes = DECODERS["gemma3"]
    model = quantized(kind, **changes, max_position_embeddings=1024)
    cache = model(token_ids(1, 1), **{CACHE: model(token_ids(1, 900))[CACHE]})[CACHE]
    sliding, full = (layer.stored[0].shape[3] for layer in cache.layers)
    assert (sliding, full >= 901) == (9 - 1 + REWIND, True)


def test_a_sliding_cache_is_cropped_a_little_but_not_far():
    model, ids = mistral(), token_ids(2, 200)
    cache = new_cache(model.config, "fp32")
    expected = feed(model, ids, cache, [*range(100, 200)])
    cache.crop(-REWIND)
    with pytest.raises(ValueError, match="keeps every token"):
        cache.crop(-1)
    for each in transformers.DynamicCache(cache), copy.deepcopy(cache), cache:
        again = feed(model, ids[:, -REWIND:], each, [1])
        torch.testing.assert_close(again, expected[:, -REWIND:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["by default", "recording"])
def test_a_cache_can_keep_every_token(how):
    model, ids = mistral(), token_ids(1, 300)
    cache = (new_cache if how == "recording" else fb.KVCache)(model.config, "fp32")
    if how == "recording":
        cache.activate_past_recording()
    expected = feed(model, ids, cache, [290, 291])
    cache.crop(-280)
    torch.testing.assert_close(feed(model, ids[:, 20:30], cache, []), expected[:, 20:30])
