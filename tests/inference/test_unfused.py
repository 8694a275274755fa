"""Architectures outside the table, with their shortcuts, against transformers' code alone."""

from unittest import mock

import pytest
import torch
import transformers
from architectures import EXACT, HYBRIDS, in_steps, quantized, unfused
from fewbits.inference.fusion.parts import FusedExperts, FusedPart
from support import relative_error
from tiny import logits, token_ids

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.kv_cache import CACHE, new_cache
from fewbits.kernels.cpu import TiledWeight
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
def test_shortcuts_change_no_result(kind):
    model, ids = outside(kind), token_ids(2, 14)
    assert describe_path(model) == "general path: its architecture has no fused steps"
    with calls_of(FusedPart, "__call__") as shortcuts:
        ours = in_steps(model, 11)
    assert shortcuts.called
    torch.testing.assert_close(ours, in_steps(unfused(model), 11), rtol=1e-4, atol=1e-4)
    mask = (torch.arange(14) >= torch.tensor([[5], [0]])).long()
    expected = unfused(model).generate(ids, attention_mask=mask, max_new_tokens=9)
    assert torch.equal(fb.generate(model, ids, 9, attention_mask=mask), expected)


def test_experts_run_in_the_core():
    model = outside("olmoe")
    logits(model)
    with (
        calls_of(FusedExperts, "__call__") as experts,
        calls_of(TiledWeight, "linear_float") as others,
    ):
        logits(model)
    assert experts.call_count == 2
    assert others.call_count <= 1  # Only the head is outside the body.


def test_an_mlp_with_a_clamp_of_its_own_is_left_alone(monkeypatch):
    def forward(self, x):
        return self.down_proj((self.act_fn(self.gate_proj(x)) * self.up_proj(x)).clamp(max=1e3))

    model = outside("stablelm")
    mlp = model.model.layers[0].mlp
    forward.__module__ = type(mlp).__module__
    monkeypatch.setattr(type(mlp), "forward", forward)
    model.model.layers[0].input_layernorm.weight.data *= 1e3
    assert relative_error(logits(model), logits(unfused(model))) < 1e-4


def test_an_mlp_with_the_usual_names_that_computes_something_else_is_left_alone(monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))

    model = outside("stablelm")
    forward.__module__ = type(model.model).__module__
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", forward)
    assert relative_error(logits(model), logits(unfused(model))) < 1e-5


def test_hooks_changes_and_gradients_are_followed():
    model, seen = outside("stablelm"), []
    before, layer = logits(model), model.model.layers[1]
    for module in layer.mlp.up_proj, layer.self_attn:
        module.register_forward_hook(lambda module, *_: seen.append(module))
    layer.self_attn.scaling *= 9
    layer.mlp.down_proj.weight.mul_(2)
    after = logits(model)
    assert seen == [layer.self_attn, layer.mlp.up_proj]
    assert relative_error(after, before) > 0.01
    assert relative_error(after, logits(unfused(model))) < 1e-5
    model(token_ids(1, 3)).logits.sum().backward()
    assert model.model.layers[0].input_layernorm.weight.grad.any()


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
