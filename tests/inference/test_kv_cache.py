import copy
import math

import pytest
import torch
import transformers
from architectures import quantized, unfused
from support import on_backend, relative_error, takes_bytes
from tiny import logits, tiny_model, token_ids

import fewbits as fb
from fewbits.inference.kv_cache import CACHE

# Each format's bits an element in heads of 64, and the error that it may have.
FORMATS = {
    "bf16": (16, 0.003), "fp16": (16, 0.0003), "fp8": (8.5, 0.03), "int8": (8.5, 0.006),
    "int4": (4.5, 0.09), "int8:token": (8.5, 0.007), "iq4": (4.5, 0.09), "int6:g16": (7, 0.025),
}  # fmt: skip
CONFIG = transformers.LlamaConfig(num_hidden_layers=1)


def states(tokens, sequences=3):
    """With a channel of outliers, as keys have."""
    x = torch.randn(2, sequences, 2, tokens, 64)
    x[..., 5] *= 20
    return x


@pytest.mark.parametrize("format", FORMATS)
def test_size_and_error_are_the_formats(isa, format):
    cache, x, (bits, error) = fb.KVCache(CONFIG, format), states(70), FORMATS[format]
    assert isinstance(cache, transformers.Cache)
    for start, end in (0, 40), *((n, n + 1) for n in range(40, 70)):
        held = torch.stack(cache.update(*x[:, :, :, start:end], 0))
        assert 1 <= cache.nbytes / (held.numel() * bits / 8) <= 1.05
    assert relative_error(held, x) < error


def test_rotation_saves_the_four_bit_cache():
    x = states(50)
    held = torch.stack(fb.KVCache(CONFIG, "int4").update(*x, 0))
    assert relative_error(held, x) < 0.6 * relative_error(
        fb.quantize(x, "int4", "search").dequantize(), x
    )


@pytest.mark.parametrize("format", FORMATS)
def test_the_native_rows_are_the_references(native_isa, format):
    x = states(20)
    x[0, 0, 0, 0], x[0, 0, 0, 1, 3] = 0, math.nan
    ours = torch.stack(fb.KVCache(CONFIG, format).update(*x, 0))
    with on_backend("reference"):
        expected = torch.stack(fb.KVCache(CONFIG, format).update(*x, 0))
    assert (ours[0, 0, 0, 0] == 0).all()
    assert ours[0, 0, 0, 1, 3].isnan()
    assert torch.isclose(ours, expected, atol=1e-5, equal_nan=True).float().mean() > 0.99


@pytest.mark.parametrize("format", FORMATS)
def test_edits_move_values_without_rounding_them_again(format):
    cache, order = fb.KVCache(CONFIG, format), torch.tensor([2, 0, 0])
    before, _ = cache.update(*states(30), 0)
    snapshot = copy.deepcopy(cache)
    cache.reorder_cache(order)
    cache.crop(-12)
    cache.batch_repeat_interleave(2)
    after, _ = cache.update(*states(50, 6) * 100, 0)
    assert cache.get_seq_length() == 68
    assert torch.equal(after[:, :, :18], before[order, :, :18].repeat_interleave(2, 0))
    assert torch.equal(snapshot.layers[0].keys, before)
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dims", [16, 48, 64])
@torch.no_grad()
def test_attention_reads_what_the_cache_holds(native_isa, format, dims):
    model, ids = quantized(head_dim=dims, num_hidden_layers=1), token_ids(2, 70)
    results = []
    for each in model, unfused(model):
        cache = fb.KVCache(model.config, format)
        parts = ids[:, :60], ids[:, 60:61], ids[:, 61:]
        results.append(torch.cat([each(part, **{CACHE: cache}).logits for part in parts], 1))
    # A value on the edge between two codes may go either way. Integer products round the queries
    # and the weights too, which adds less error than the cache has.
    share = 1 if format == "int8:token" and takes_bytes(native_isa) else 0.1
    assert relative_error(*results) < share * relative_error(results[1], logits(model, ids))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_beam_search(kind):
    model, ids = quantized(kind), token_ids(2, 6)
    options = {"max_new_tokens": 8, "num_beams": 3, "attention_mask": torch.ones_like(ids)}
    expected = model.generate(ids, use_cache=False, **options)
    assert torch.equal(model.generate(ids, **options), expected)
    assert torch.equal(
        model.generate(ids, **{CACHE: fb.KVCache(model.config, "fp16")}, **options), expected
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_recipes_cache_is_used_saved_and_evaluated(kind, tmp_path):
    original, ids = tiny_model(kind), token_ids(40)
    wide, narrow = (
        fb.quantize_model(
            tiny_model(kind, use_cache=False), fb.Recipe("fp16", "fp16", kv_cache=format)
        )
        for format in (None, "int4")
    )
    loss = fb.evaluate(narrow, original, ids).kl
    assert loss > 100 * fb.evaluate(wide, original, ids).kl
    fb.save_model(narrow, tmp_path)
    loaded = fb.load_model(tmp_path)
    assert fb.evaluate(loaded, original, ids).kl == loss
    assert fb.evaluate(fb.load_model(tmp_path, kv_cache="none"), original, ids).kl < loss / 100
    output = loaded.generate(
        ids[None], max_new_tokens=2, use_cache=True, return_dict_in_generate=True
    )
    assert str(output[CACHE].layers[0].format) == "int4:g32"


def test_gradients_pass_through_the_cache():
    model = quantized(recipe=fb.Recipe(kv_cache="int8"))
    keys = model(token_ids(1, 5))[CACHE].layers[0].keys
    x = states(4).requires_grad_()
    sum(fb.KVCache(CONFIG).update(*x, 0)).sum().backward()
    assert (x.grad == 1).all()
    assert not keys.requires_grad


@torch.no_grad()
def test_a_cache_by_position_and_a_plain_copy_carry_on():
    model, ids = quantized(recipe=fb.Recipe("int8", compute=None, kv_cache="fp32")), token_ids(1, 6)
    cache = model(ids[:, :5])[CACHE]
    with pytest.raises(AttributeError, match="DynamicCache"):
        fb.KVCache(model.config, "fp16").layers[0].keys = None
    for each in transformers.DynamicCache(cache), cache:
        torch.testing.assert_close(
            model.model(ids[:, 5:], None, None, each)[0], model.model(ids)[0][:, 5:]
        )


@torch.no_grad()
def test_a_float32_cache_is_edited_as_transformers_own_is():
    results, ids = [], token_ids(2, 9)
    for each in (model := quantized("gpt2")), unfused(model):
        cache = each(ids[:, :8])[CACHE]
        cache.layers[0].values[:, :, 3] = 5
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]
        results.append(each(ids[:, 8:], **{CACHE: cache}).logits)
    torch.testing.assert_close(*results)


def test_generate_gives_an_empty_cache_the_recipes_format():
    model, cache = quantized(recipe=fb.Recipe(kv_cache="int4")), transformers.DynamicCache()
    fb.generate(model, token_ids(1, 3), 2, cache=cache)
    assert [str(layer.format) for layer in cache.layers] == ["int4:g32"] * 2


def test_mistakes_name_the_cause():
    for format, cause in (
        ("int8:tensor", "each token"),
        ("int4:asym", "zero points"),
        ("mxfp4", "wide scales"),
    ):
        with pytest.raises(ValueError, match=cause):
            fb.KVCache(CONFIG, format)
    with pytest.raises(ValueError, match="t5"):
        fb.KVCache(transformers.T5Config())
    with pytest.raises(ValueError, match="model that generates"):
        fb.quantize_model(torch.nn.Linear(4, 4), fb.Recipe(kv_cache="int8"))
    model = quantized()
    with torch.no_grad(), pytest.raises(ValueError, match="holds 2 sequences"):
        model(token_ids(3, 1), **{CACHE: model(token_ids(2, 4))[CACHE]})
