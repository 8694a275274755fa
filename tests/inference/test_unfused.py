"""Architectures outside the table, against transformers' code alone."""

from unittest import mock

import pytest
import torch
import transformers
from architectures import EXACT, HYBRIDS, in_steps, quantized, unfused
from support import relative_error
from tiny import byte_tokenizer, logits, token_ids

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.kv_cache import CACHE, new_cache
from fewbits.kernels.ops.cache import CacheCodec

OUTSIDE = {
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "stablelm": {"use_parallel_residual": True},
    "phi": {},
    "cohere2": {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "falcon": {},
    "gptj": {"rotary_dim": 8},
    "glm4": {"head_dim": 16},
    "olmo": {"clip_qkv": 0.5},
    "starcoder2": {"sliding_window": 9},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}


def outside(kind, recipe=EXACT):
    return quantized(kind, recipe, **OUTSIDE[kind])


def calls_of(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("kind", OUTSIDE)
def test_results_are_those_of_transformers(kind):
    model, ids = outside(kind), token_ids(2, 14)
    assert describe_path(model) == "unfused: its architecture has no fused steps"
    ours = in_steps(model, 11)
    torch.testing.assert_close(ours, in_steps(unfused(model), 11), rtol=1e-4, atol=1e-4)
    mask = (torch.arange(14) >= torch.tensor([[5], [0]])).long()
    expected = unfused(model).generate(ids, attention_mask=mask, max_new_tokens=9)
    assert torch.equal(fb.generate(model, ids, 9, attention_mask=mask), expected)
    with fb.Engine(model, byte_tokenizer()) as engine:
        job = engine.submit(ids[1].tolist(), 9).result()
    assert job.ids == expected[1, 14 : 14 + len(job.ids)].tolist()


@pytest.mark.parametrize("kind", ["opt", "cohere2", "starcoder2", "eager"])
@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.parametrize("format", ["fp16", "int8"])
@torch.no_grad()
def test_attention_reads_the_packed_cache(kind, sliding, format):
    model, ids, results = outside("opt" if kind == "eager" else kind), token_ids(2, 40), []
    if kind == "eager":
        model.set_attn_implementation("eager")
    for each in unfused(model), model:
        cache = (new_cache if sliding else fb.KVCache)(model.config, format)
        with calls_of(CacheCodec, "decode") as decode:
            steps = [
                each(piece, **{CACHE: cache}).logits for piece in ids.tensor_split([30, 31], 1)
            ]
        results.append(torch.cat(steps, 1))
    assert decode.called == (kind == "eager")
    assert relative_error(*results) < 1e-3


def test_gradients_of_queries_use_the_keys_that_they_saw():
    gradients = []
    for each in (model := outside("opt").requires_grad_(False)), unfused(model):
        bias = each.model.decoder.layers[0].self_attn.q_proj.bias.requires_grad_()
        cache, ids = fb.KVCache(model.config, "fp32"), token_ids(1, 9)
        loss = each(ids[:, :5], **{CACHE: cache}).logits.square().sum()
        each(ids[:, 5:], **{CACHE: cache})
        gradients += torch.autograd.grad(loss, bias)
    torch.testing.assert_close(*gradients)


def test_other_models_keep_transformers_attention():
    logits(outside("opt", fb.Recipe(kv_cache="int8")))
    query, key, value = torch.randn(3, 1, 2, 5, 16)
    ours, _ = transformers.AttentionInterface()["sdpa"](torch.nn.Module(), query, key, value, None)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    assert torch.equal(ours, expected.transpose(1, 2))


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_next"])
def test_a_hybrid_takes_a_narrow_cache(kind):
    model = quantized(kind, fb.Recipe("int8", compute=None, kv_cache="int8"), **HYBRIDS[kind][1])
    with torch.no_grad():
        assert str(model(token_ids(1, 5))[CACHE].layers[1].format) == "int8:g32"
    assert relative_error(in_steps(model), in_steps(unfused(model))) < 1e-3


@pytest.mark.parametrize("kind", ["olmoe", "qwen2_moe"])
def test_experts_run_in_one_call_and_follow_their_weights(kind, native_isa):
    model = quantized(kind, **OUTSIDE[kind] | {"intermediate_size": 64})
    experts = model.model.layers[0].mlp.experts
    for _ in range(2):
        with calls_of(type(experts), "forward") as loop:
            ours = logits(model)
        assert not loop.called
        torch.testing.assert_close(ours, logits(unfused(model)), rtol=1e-4, atol=1e-4)
        experts.down_proj = model.model.layers[1].mlp.experts.down_proj
