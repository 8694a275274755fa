"""Each fused architecture against transformers' code, on the same packed weights."""

from unittest import mock

import pytest
import torch
import transformers
from architectures import (
    DECODERS,
    ENCODERS,
    EXACT,
    HYBRIDS,
    encoder,
    in_steps,
    perturbed,
    quantized,
    unfused,
)
from support import relative_error
from tiny import logits, token_ids, vision_language_model
from vision_models import KINDS

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.fusion.architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused")
CAUSAL = DECODERS | HYBRIDS
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4 experts"]
VISION_LANGUAGE = ["gemma3", "llava", "qwen2_vl", "qwen2_5_vl"]


def in_int8(weights="int4:g32"):
    """Leaves out folding and the int8 cache, which fused and unfused layers apply differently."""
    return fb.Recipe(weights, compute="int8:g32", kv_cache=None)


def assert_agree(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def assert_each_token_is_close(ours, expected, most):
    assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < most


def with_experts_only(model):
    """Makes attention add nothing, so that no token's error reaches another."""
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    return model.requires_grad_(False)


def build(name, recipe=EXACT, **more):
    kind, changes = CAUSAL[name]
    return quantized(kind, recipe, **changes | more)


def test_every_entry_of_the_table_is_tested():
    kinds = {kind.removesuffix("_text") for kind, _ in CAUSAL.values()} | {*VISION_LANGUAGE, *KINDS}
    kinds |= {getattr(transformers, name).__module__.split(".")[2] for name, _ in ENCODERS.values()}
    assert {folder for folder, _ in ARCHITECTURES} <= kinds


@pytest.mark.parametrize("name", CAUSAL)
def test_prompts_and_steps_agree(runs, name):
    model = build(name)
    assert describe_path(model) == "fused blocks"
    reference = unfused(model)
    for padding in 0, 11:
        expected = in_steps(reference, padding)
        assert runs.call_count == 0 or padding
        assert_agree(in_steps(model, padding), expected)
    # All the layers are one call, but for those that share keys, which are a second.
    assert runs.call_count == 8 * (1 + bool(getattr(model.config, "num_kv_shared_layers", 0)))
    with mock.patch("fewbits.inference.fusion.layer_runs.padding_in", return_value=None):
        assert_agree(in_steps(model, 11), in_steps(reference, 11))
    with torch.no_grad():
        ids = token_ids(5, 120)
        assert_agree(*(each(ids, use_cache=False).logits for each in (model, reference)))


@pytest.mark.parametrize("name", CAUSAL)
def test_with_int8_products(name):
    """Each token's error is checked: it is from one activation that rounds to the next code."""
    # Latent attention rounds other operands than transformers does, which could change a routing.
    every_expert = {"num_experts_per_tok": 12, "topk_group": 4}
    model = build(name, in_int8(), **every_expert if "kv_lora_rank" in CAUSAL[name][1] else {})
    ids = token_ids(2, 12)
    assert_each_token_is_close(logits(model, ids), logits(unfused(model), ids), 0.05)


@pytest.mark.parametrize("name", CAUSAL)
def test_the_default_compute_and_cache_stay_close_to_float_compute(name):
    """The median leaves out the tokens that a rounding sends to another expert."""
    ids, recipes = token_ids(2, 12), (fb.Recipe(), fb.Recipe(compute=None, kv_cache=None))
    ours, expected = (logits(build(name, recipe), ids) for recipe in recipes)
    assert ((ours - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.15


@pytest.mark.parametrize(
    "name",
    ["one kv head", "gemma2", "gpt_neox", "gpt_oss", "qwen3_next", "nemotron_h", "glm4_moe_lite"],
)
def test_on_each_instruction_set(native_isa, name):
    model = build(name)
    assert_agree(in_steps(model, 11), in_steps(unfused(model), 11))


@pytest.mark.parametrize("name", CAUSAL)
def test_generation_from_padded_prompts(name):
    model, ids = build(name), token_ids(3, 14)
    mask = (torch.arange(14) >= torch.tensor([[5], [0], [13]])).long()
    expected = unfused(model).generate(ids, attention_mask=mask, max_new_tokens=6)
    assert torch.equal(fb.generate(model, ids, 6, attention_mask=mask), expected)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("format", ["mxfp4", "int4:asym", "fp8", "q2_k"])
def test_experts_in_other_formats(name, format):
    model, ids = build(name, fb.Recipe(format, compute=None)), token_ids(2, 30)
    assert_each_token_is_close(logits(model, ids), logits(unfused(model), ids), 1e-4)
    model = with_experts_only(
        build(name, fb.Recipe(format) if format == "fp8" else in_int8(format))
    )
    assert_each_token_is_close(logits(model, ids), logits(unfused(model), ids), 0.03)


@pytest.mark.parametrize("compute", [None, "int8:g32"])
@pytest.mark.parametrize("format", ["q4_k", "q6_k"])
def test_experts_whose_rows_have_several_super_blocks(format, compute):
    model = build("deepseek_v3", fb.Recipe(format, compute=compute), moe_intermediate_size=528)
    for ids in token_ids(1, 1), token_ids(1, 60):
        assert (
            relative_error(logits(with_experts_only(model), ids), logits(unfused(model), ids))
            < 5e-3
        )


@pytest.mark.parametrize("tokens", [1, 3, 600])
def test_experts_give_the_same_bits_on_any_number_of_threads(tokens):
    model = with_experts_only(build("deepseek_v3", in_int8(), max_position_embeddings=1024))
    ids, results, before = token_ids(1, tokens), [], torch.get_num_threads()
    for threads in 1, 2, 3:
        torch.set_num_threads(threads)
        results.append(logits(model, ids))
    torch.set_num_threads(before)
    assert all(torch.equal(each, results[0]) for each in results)
    assert relative_error(results[0], logits(unfused(model), ids)) < 0.01


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
@torch.no_grad()
def test_a_nan_passes_through_the_router(name):
    model = build(name)
    embedded = torch.randn(2, 3, 64)
    embedded[0, 0, 0] = torch.nan
    first, second = model(inputs_embeds=embedded).logits
    assert first.isnan().all()
    assert second.isfinite().all()


def test_router_logits_come_from_transformers():
    model = build("mixtral")
    with torch.no_grad():
        assert len(model(token_ids(1, 4), output_router_logits=True).router_logits) == 2


@pytest.mark.parametrize("layer", [0, 1, 3])
def test_a_hook_among_layers_that_share_keys(layer):
    model = build(
        "gemma4", num_hidden_layers=6, layer_types=["sliding_attention", "full_attention"] * 3
    )
    model.model.layers[layer].self_attn.register_forward_hook(lambda *_: None)
    assert describe_path(model).startswith(f"fused blocks in {2 if layer == 3 else 5} of 6")
    assert_agree(in_steps(model), in_steps(unfused(model)))


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_encoders_agree(runs, name, attention):
    model, inputs = encoder(name)
    model.set_attn_implementation(attention)
    assert describe_path(model) == "fused blocks"
    # Padding that lies beyond every real token's window sees no key, which has no one result.
    is_real = inputs["attention_mask"] == 1 if name == "modernbert" else ...
    assert_agree(model(**inputs)[0][is_real], unfused(model)(**inputs)[0][is_real])
    assert runs.call_count > 0
    hidden = model(**inputs, output_hidden_states=True)
    assert len(hidden.get("hidden_states") or hidden.encoder_hidden_states) >= 3


@pytest.mark.parametrize("name", ["t5", "flan-t5", "whisper"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"use_cache": False}], ids=str)
def test_encoder_decoders_generate(runs, name, options):
    model, inputs = encoder(name)
    del inputs["decoder_input_ids"]
    options = inputs | options | {"max_new_tokens": 8, "min_new_tokens": 8}
    assert torch.equal(model.generate(**options), unfused(model).generate(**options))
    assert runs.call_count > 8


@torch.no_grad()
def test_one_encoder_output_serves_a_batch():
    model, inputs = encoder("t5")
    states = model.encoder(inputs["input_ids"][:1])
    inputs = {"encoder_outputs": states, "decoder_input_ids": token_ids(3, 4)}
    assert_agree(model(**inputs).logits, unfused(model)(**inputs).logits)


def test_keys_from_another_model_are_no_crash():
    model = build("gemma4", num_kv_shared_layers=4)
    assert "from another model" in describe_path(model)


@pytest.mark.parametrize("kind", VISION_LANGUAGE)
@torch.no_grad()
def test_the_text_decoder_of_a_vision_language_model(runs, kind):
    model = fb.quantize_model(perturbed(vision_language_model(kind)), EXACT, "nearest")
    ids, inputs = token_ids(2, 30) % 250, {}
    if kind in ("gemma3", "llava"):
        ids[:, 3 : 7 if kind == "gemma3" else 19] = 255
        inputs["pixel_values"] = torch.randn(2, 3, 16, 16)
    if kind == "gemma3":  # An image's tokens see one another in both directions.
        inputs["token_type_ids"] = (ids == 255).long()
    assert describe_path(model) == "fused blocks"
    assert_agree(*(each(ids, **inputs).logits for each in (model, unfused(model))))
    assert runs.call_count == 1
    options = inputs | {"max_new_tokens": 4, "min_new_tokens": 4}
    assert torch.equal(model.generate(ids, **options), unfused(model).generate(ids, **options))
    assert runs.call_count == 5
