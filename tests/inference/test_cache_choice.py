"""The KV cache of a recipe that names none."""

import pytest
import torch
from support import relative_error
from tiny import logits, tiny_model, token_ids

import fewbits as fb
from fewbits.inference.kv_cache import cache_format_of
from fewbits.tensors.core.weights import arithmetic_of


def formats_of(model):
    with torch.no_grad():
        return [str(layer.format) for layer in model(token_ids(1, 5)).cache.layers]


def with_outliers(sizes):
    """A bias in the slowest rotary pair gives each layer's keys one large dimension."""
    model = tiny_model(attention_bias=True, num_hidden_layers=len(sizes))
    for layer, size in zip(model.model.layers, sizes, strict=True):
        keys = layer.self_attn.k_proj
        spread = keys.weight.norm(dim=1).mean() * layer.self_attn.head_dim**0.5
        keys.bias.data.view(-1, layer.self_attn.head_dim)[:, -1] = size * spread.item()
    return model


@pytest.mark.parametrize(
    ("recipe", "format"),
    [
        ({}, "int8:channel"),
        ({"weights": "int8"}, "float16"),
        ({"overrides": {"*_proj": "int7"}}, "float16"),
        ({"compute": None}, "float32"),
        ({"kv_cache": None}, "float32"),
        ({"kv_cache": "int4"}, "int4:g32"),
    ],
)
def test_the_format_suits_the_weights_and_is_kept_by_saving(recipe, format, tmp_path):
    model = fb.quantize_model(tiny_model(), fb.Recipe(**recipe), "nearest")
    fb.save_model(model, tmp_path / "model")
    assert {*formats_of(model)} == {*formats_of(fb.load_model(tmp_path / "model"))} == {format}
    assert {*formats_of(fb.load_model(tmp_path / "model", kv_cache="none"))} == {"float32"}


def test_another_compute_chooses_again(tmp_path):
    fb.save_model(fb.quantize_model(tiny_model(), "int4", "nearest"), tmp_path / "model")
    assert cache_format_of(fb.load_model(tmp_path / "model", compute="none")) is None


def test_layers_with_large_outliers_get_wider_formats(native_isa):
    def quantized(**recipe):
        torch.manual_seed(0)
        return fb.quantize_model(with_outliers([0, 12, 500]), fb.Recipe(**recipe), "nearest")

    model, ids = quantized(), token_ids(1, 60)
    assert formats_of(model) == ["int8:channel", "float16", "float32"]
    weights = (layer.self_attn.k_proj.weight for layer in model.model.layers)
    assert [arithmetic_of(weight).compute.fold for weight in weights] == [True, False, False]
    exact = logits(quantized(kv_cache=None), ids)
    errors = [relative_error(logits(x, ids), exact) for x in (model, quantized(kv_cache="int8"))]
    assert errors[0] < errors[1] / 3
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    assert torch.equal(fb.generate(model, ids, **options), model.generate(ids, **options))


@torch.no_grad()
def test_its_keys_can_be_edited_in_place():
    model, ids = fb.quantize_model(tiny_model(), "int4", "nearest"), token_ids(1, 9)
    caches = [model(ids[:, :8]).cache for _ in range(3)]
    assert caches[1].layers[0].values.abs().sum() > 0
    caches[2].layers[0].values.zero_()
    assert not caches[2].layers[0].values.any()
    plain, read, edited = (model(ids[:, 8:], cache=x).logits for x in caches)
    assert relative_error(read, plain) < 0.02 < relative_error(edited, plain)


def test_training_and_other_dtypes_keep_floats():
    model = fb.quantize_model(tiny_model(), "int4", "nearest").train()
    ids = token_ids(1, 9)
    assert torch.equal(model(ids).logits, model(ids, use_cache=False).logits)
    assert cache_format_of(model.eval().bfloat16()) is None


def test_attention_that_runs_in_torch_keeps_floats():
    assert cache_format_of(fb.quantize_model(tiny_model(head_dim=24), "int4", "nearest")) is None


@pytest.mark.parametrize("format", ["auto", "none", "int8"])
def test_gradients_reach_every_recorded_call_through_the_cache(format):
    def gradient(model):
        with torch.no_grad():
            rows = model.get_input_embeddings()(ids)
            cache = model(ids[:, :8]).cache
        middle = rows[:, 8:18].clone().requires_grad_()
        model(inputs_embeds=middle, cache=cache)
        cache.crop(-2)
        model(inputs_embeds=rows[:, 16:], cache=cache).logits.square().sum().backward()
        return middle.grad

    ids, recipe = token_ids(1, 24), fb.Recipe(kv_cache=format)
    model = fb.quantize_model(tiny_model(), recipe, "nearest")
    ours = gradient(model)
    assert relative_error(ours, gradient(model.dequantize())) < 0.1
    assert not ours[:, 8:].any()


def test_the_loss_is_measured_through_it():
    original, inputs = tiny_model(), token_ids(2, 30)
    model = fb.quantize_model(tiny_model(), "int4", "nearest")
    p, q = (logits(each, inputs).double().log_softmax(-1) for each in (original, model))
    with torch.no_grad():
        without = model(inputs, use_cache=False).logits.double().log_softmax(-1)
    through, around = (float((p.exp() * (p - x)).sum(-1).mean()) for x in (q, without))
    assert abs((kl := fb.evaluate(model, original, inputs).kl) - through) < abs(kl - around) / 10
