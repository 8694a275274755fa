"""Calibration and the default recipe, on models with recurrent layers or latent attention."""

import copy
import json
from unittest import mock

import pytest
import torch
from tiny import byte_tokenizer, logits, tiny_model, token_ids
from torch import nn

import fewbits as fb
from fewbits.modules.parameters import ParameterRef

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}  # fmt: skip
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 3, "shared_expert_intermediate_size": 32}
_SHORT_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_GRANITE = {
    "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16,
    "mamba_chunk_size": 16, "shared_intermediate_size": 32, "num_local_experts": 3,
}  # fmt: skip
_NEMOTRON = _ROUTED | {
    "layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4,
    "head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2,
    "chunk_size": 16, "n_routed_experts": 3, "moe_shared_expert_intermediate_size": 32,
}  # fmt: skip
_LATENT = _ROUTED | {
    "num_key_value_heads": 4, "n_routed_experts": 3, "n_group": 1, "topk_group": 1,
    "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32,
    "v_head_dim": 16,
}  # fmt: skip
MODELS = {
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _QWEN_EXPERTS),
    "lfm2": ("lfm2", _SHORT_CONVOLUTION),
    "lfm2_moe": (
        "lfm2_moe", _SHORT_CONVOLUTION | _ROUTED | {"num_experts": 3, "num_dense_layers": 1}
    ),
    "granite4": ("granitemoehybrid", _GRANITE),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "latent experts": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 32}),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"first_k_dense_replace": 1}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
}  # fmt: skip


def hybrid(name):
    kind, changes = MODELS[name]
    return tiny_model(kind, **changes)


def saved(name, folder):
    hybrid(name).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def packed(model):
    return {k: str(x.format) for k, x in model.named_parameters() if isinstance(x, fb.Tensor)}


@pytest.mark.parametrize("name", MODELS)
def test_gptq_reaches_every_weight_and_loses_less_than_search(name):
    original, ids = hybrid(name), token_ids(20, 64)
    models = [
        fb.quantize_model(copy.deepcopy(original), "int4", method, calibration)
        for method, calibration in (("gptq", ids[:16]), ("search", None))
    ]
    by_gptq, by_search = (fb.evaluate(model, original, ids[16:]) for model in models)
    assert by_gptq.coverage == 1
    assert by_gptq.kl < by_search.kl


@pytest.mark.parametrize("name", ["qwen3_next", "latent experts"])
def test_a_budget_is_met_with_distillation_on_the_models_own_text(run, tmp_path, name):
    options = "--bits", 6, "--distill", "--calibration-tokens", 256, "--max-tokens", 64, "--json"
    status, out, err = run("quantize", saved(name, tmp_path / "in"), "-o", "out", *options)
    assert status == 0, err
    assert "warning" not in err
    document = json.loads(out)
    assert document["bits_per_weight"] <= 6
    assert document["distillation"]["after"] <= document["distillation"]["before"]
    names = packed(fb.load_model("out"))
    assert not any(each.endswith(("conv1d.weight", "conv.weight")) for each in names)


@pytest.mark.parametrize(
    "options", ["", "--stream", "--to gguf", "--to compressed-tensors", "--to float"]
)
def test_the_report_says_why_a_depthwise_convolution_stays_a_float(quantize, tmp_path, options):
    source, output = saved("qwen3_5", tmp_path / "in"), "out.gguf" if "gguf" in options else "out"
    document = quantize(
        "--json", "--method", "search", *options.split(), source=source, output=output
    )
    name = "model.layers.0.linear_attn.conv1d.weight"
    (entry,) = (entry for entry in document["wide"] if entry["example"] == name)
    assert "depthwise convolution" in entry["reason"]
    original, loaded = fb.load_model(source), fb.load_model(output)
    assert torch.equal(loaded.get_parameter(name), original.get_parameter(name))


_WIDE = {
    "qwen3_5": {"in_proj_a", "in_proj_b", "out_proj"},
    "qwen3_next": {"in_proj_ba", "out_proj"},
    "lfm2": {"conv.out_proj"},
    "granite4": {"out_proj"},
    "nemotron_h": {"out_proj"},
    "deepseek_v3": set(),
}


def _wide_layers(model):
    names = (name for name, format in packed(model).items() if format == "int8:g32")
    within = (name.split(".", 3)[3].removesuffix(".weight") for name in names if ".layers." in name)
    return {
        name if name.startswith(("conv", "self_attn")) else name.split(".")[1] for name in within
    }


@pytest.mark.parametrize("name", _WIDE)
def test_the_default_keeps_the_output_and_gates_of_a_recurrent_layer_at_8_bits(name):
    assert _wide_layers(fb.quantize_model(hybrid(name))) == _WIDE[name]
    assert not _wide_layers(fb.quantize_model(hybrid(name), "int4"))


@pytest.mark.parametrize(("options", "is_wide"), [("", True), ("--weights iq4", False)])
def test_the_command_does_too_unless_the_weights_are_named(quantize, tmp_path, options, is_wide):
    source = saved("qwen3_5", tmp_path / "in")
    quantize("--json", "--method", "search", *options.split(), source=source, output="out")
    assert _wide_layers(fb.load_model("out")) == (_WIDE["qwen3_5"] if is_wide else set())


def test_only_an_override_packs_a_depthwise_convolution():
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.Conv2d(8, 16, 3, groups=8), nn.Conv2d(16, 8, 3, groups=2)
    )
    assert [*packed(fb.quantize_model(copy.deepcopy(model), "int4"))] == ["0.weight", "2.weight"]
    recipe = fb.Recipe(overrides={"1": "int8:channel"})
    assert packed(fb.quantize_model(model, recipe))["1.weight"] == "int8:channel"


def test_a_model_that_was_saved_with_packed_convolutions_opens_as_it_is(tmp_path):
    with mock.patch.object(
        ParameterRef, "exemption", return_value=None
    ):  # as earlier releases had it
        model = fb.quantize_model(hybrid("granite4"), "int4")
        fb.save_model(model, tmp_path / "old")
    loaded = fb.load_model(tmp_path / "old")
    assert packed(loaded) == packed(model)
    assert packed(loaded)["model.layers.0.mamba.conv1d.weight"] == "int4:g32"
    assert torch.equal(logits(loaded), logits(model))
