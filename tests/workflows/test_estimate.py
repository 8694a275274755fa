import json
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from architectures import DECODERS, HYBRIDS
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_model, token_ids, vision_language_model
from torch.utils.flop_counter import FlopCounterMode

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.kv_cache import CACHE
from fewbits.modules.meta_model import skeleton
from fewbits.runtime.program import Program
from fewbits.workflows.memory_estimate import Estimator

ODD_CONFIGS = [
    *((kind, {}) for kind in ("llama", "mistral", "qwen2", "smollm3", "gpt2", "mixtral")),
    ("qwen3", {"head_dim": 32}),
    ("llama", {"hidden_act": "gelu"}),
    ("qwen2", {"hidden_act": "swish"}),
    ("mistral", {"hidden_act": "relu"}),
    ("llama", {"head_dim": 24}),
    ("llama", {"head_dim": 592}),
    DECODERS["deepseek_v3"],
    HYBRIDS["qwen3_next"],
    ("llama", {"mlp_bias": True, "intermediate_size": 75}),
    ("llama", {"is_causal": False}),
    ("llama", {"output_hidden_states": True}),
    ("llama", {"output_attentions": True, "attn_implementation": "eager"}),
    ("llama", {"attention_dropout": 0.1, "use_cache": False}),
]
ODD_RECIPES = [
    {},
    {"weights": None},
    {"weights": "fp32"},
    {"weights": "bf16"},
    {"weights": "fp8", "compute": "fp32"},
    {"weights": "fp8", "compute": "int8:g32"},
    {"weights": "int16:channel"},
    {"weights": "int4:g20"},
    {"weights": "int4:g20", "compute": "int8:g32"},
    {"weights": "int4:g100", "compute": "int8:g100"},
    {"weights": "int8:channel", "compute": "int8:token"},
    {"compute": "int8:tensor"},
    {"compute": "int8:g32:asym"},
    {"compute": "int8:g32:scale=bf16"},
    {"compute": "bf16"},
    {"accumulate": "fp16"},
    {"accumulate": "fp32"},
    {"activations": "bf16"},
    {"kv_cache": "int4:g8"},
    {"kv_cache": "fp8"},
    {"embeddings": None},
    {"overrides": {"*.1.*": None}},
    {"overrides": {"*.0.*": "fp8"}},
]


@pytest.fixture
def estimate(run):
    def estimate(model, *options):
        """From a folder that has only the config."""
        model.config.save_pretrained("config")
        status, out, err = run("estimate", "config", "--json", *options)
        assert status == 0, err
        document, roles = json.loads(out), {}
        for share in document["roles"]:
            roles[share["role"]] = roles.get(share["role"], 0) + share["bytes"]
        return document, roles

    return estimate


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("llama", {"weights": "iq4"}),
        ("llama", {"weights": "nvfp4", "kv_cache": "int4"}),
        ("llama", {"weights": "fp8:32x32", "activations": "bf16"}),
        ("mistral", {"weights": "none", "embeddings": "none"}),
        ("qwen2", {"weights": "int3:g64:asym", "kv_cache": "fp8"}),
        ("gpt2", {"weights": "nf4"}),
        ("mixtral", {"weights": "int8", "kv_cache": "int8"}),
    ],
)
def test_weights_and_cache_are_those_of_a_real_run(estimate, kind, types):
    model = tiny_model(kind)
    options = [
        word for name, value in types.items() for word in (f"--{name.replace('_', '-')}", value)
    ]
    _, roles = estimate(model, "--context", 100, "--batch", 3, *options)
    fb.quantize_model(model, fb.Recipe(**types))
    with torch.no_grad():
        cache = model(token_ids(3, 100))[CACHE]
    parts = (getattr(layer, "stored", None) or (layer.keys, layer.values) for layer in cache.layers)
    assert roles.pop("KV cache") == sum(part.nbytes for layer in parts for part in layer)
    assert roles.pop("activations") > 0
    assert sum(roles.values()) == sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "lfm2", "glm4_moe_lite", "gemma4"])
def test_states_and_latent_caches_are_those_of_a_real_run(estimate, name):
    kind, changes = (DECODERS | HYBRIDS)[name]
    model = tiny_model(kind, **changes)
    _, roles = estimate(model, "--context", 100, "--batch", 3, "--kv-cache", "int8")
    fb.quantize_model(model, fb.Recipe(kv_cache="int8"))
    with torch.no_grad():
        layers = model(token_ids(3, 100))[CACHE].layers
    packed = (part for layer in layers for part in getattr(layer, "stored", None) or ())
    assert roles["KV cache"] == sum(part.nbytes for part in packed)
    tables = (getattr(x, name, {}) for x in layers for name in ("conv_states", "recurrent_states"))
    states = (state for table in tables for state in table.values() if state is not None)
    assert roles.get("recurrent state", 0) == sum(state.nbytes for state in states)


def assert_the_path_is_foreseen(kind, changes, types):
    model, recipe = tiny_model(kind, **changes), fb.Recipe(**types)
    estimator = Estimator(skeleton(model.config), recipe, torch.device("cpu"), None)
    fb.quantize_model(model, recipe, "nearest")
    assert estimator.path == describe_path(model)
    for call in partial(model, use_cache=True), lambda ids: fb.generate(model, ids, 1):
        with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
            with torch.no_grad():
                call(token_ids(1, 3))
            # Attention in an unfused layer names its cache layer 0.
            is_fused = any(0 not in each.args[2].places for each in run.call_args_list)
            assert is_fused == estimator.path.startswith("fused blocks")


@pytest.mark.parametrize(("kind", "changes"), ODD_CONFIGS, ids=str)
def test_the_path_of_a_config(kind, changes):
    assert_the_path_is_foreseen(kind, changes, {})


@pytest.mark.parametrize("types", ODD_RECIPES, ids=str)
def test_the_path_of_a_recipe(types):
    assert_the_path_is_foreseen("llama", {}, types)


# No narrow cache takes the longest heads.
@settings(max_examples=12)
@given(
    st.sampled_from([each for each in ODD_CONFIGS if each[1] != {"head_dim": 528}]),
    st.sampled_from(ODD_RECIPES),
)
def test_the_path_is_the_one_that_runs(config, types):
    assert_the_path_is_foreseen(*config, types)


def test_the_path_on_each_back_end(isa):
    assert_the_path_is_foreseen("llama", {}, {})


def test_the_path_is_shown(estimate, run):
    assert estimate(tiny_model())[0]["path"] == "fused blocks"
    assert estimate(tiny_model(), "--device", "cuda")[0]["path"].endswith("is on cuda")
    assert estimate(tiny_model(), "--lora", 4)[0]["path"].endswith("gradients are recorded")
    document, roles = estimate(
        tiny_model(hidden_act="mish"), "--context", 100, "--kv-cache", "none"
    )
    assert document["path"].startswith("fused blocks, with 2 modules in torch: the activation Mish")
    assert roles["KV cache"] == 2 * 2 * 100 * 32 * 4
    assert "in torch" in run("estimate", "config")[1]


@pytest.mark.parametrize("compute", ["auto", "int8:g32"])
def test_the_path_of_a_saved_model(run, compute):
    recipe = fb.Recipe(compute=compute, overrides={"*.up_proj": "fp8"})
    fb.save_model(fb.quantize_model(tiny_model(), recipe, "nearest"), "saved")
    path = json.loads(run("estimate", "saved", "--json")[1])["path"]
    assert path == describe_path(fb.load_model("saved"))
    assert (path == "fused blocks") == (compute == "auto")


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_a_vision_tower_takes_memory_but_no_flops(estimate, kind):
    model = vision_language_model(kind)
    document, roles = estimate(model, "--context", 16, "--weights", "int8", "--kv-cache", "int8")
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(token_ids(1, 16))
    assert document["flops_per_token"] == pytest.approx(counter.get_total_flops() / 16, rel=0.001)
    fb.quantize_model(model, fb.Recipe("int8", kv_cache="int8"), "nearest")
    assert roles.pop("KV cache") == model(token_ids(1, 16))[CACHE].nbytes
    del roles["activations"]
    assert sum(roles.values()) == sum(parameter.nbytes for parameter in model.parameters())


def test_a_saved_model_has_its_own_recipe(estimate):
    plain, _ = estimate(tiny_model(), "--weights", "int3", "--kv-cache", "int8")
    plain["quantizing"] = None  # The saved model is quantized already.
    assert estimate(fb.quantize_model(tiny_model(), fb.Recipe("int3", kv_cache="int8")))[0] == plain


@pytest.mark.parametrize("rank", [None, 4])
def test_training_holds_what_adamw_does(estimate, rank):
    model = tiny_model()
    document, roles = estimate(model, "--context", 64, *(["--lora", rank] if rank else ["--train"]))
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
        model.enable_input_require_grads()
    model.set_attn_implementation("eager")
    trained, ids = [p for p in model.parameters() if p.requires_grad], token_ids(1, 64)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    optimizer = torch.optim.AdamW(trained)
    optimizer.step()
    moments = (
        state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
    )
    assert roles["adapters" if rank else "master weights"] == sum(p.nbytes for p in trained)
    assert roles["gradients"] == sum(p.grad.nbytes for p in trained)
    assert roles["optimizer state"] == sum(moment.nbytes for moment in moments)
    assert document["flops_per_token"] == pytest.approx(counter.get_total_flops() / 64, rel=0.001)


def test_the_longest_context_fits_and_no_longer_one(estimate, run):
    model = tiny_model(max_position_embeddings=100_000)
    longest = estimate(model, "--memory", "5MB")[0]["longest_context"]
    fits, exceeds = (estimate(model, "--context", n)[0]["bytes"] for n in (longest, longest + 1))
    assert fits <= 5e6 < exceeds
    assert "not even one token fits" in run("estimate", "config", "--memory", "1kB")[1]
    assert (
        "the model's limit" in run("estimate", "config", "--memory", "1TB", "--device", "cuda")[1]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--context 1000", "lower --context"),
        ("--memory lots", "not a size"),
        ("--train --weights int4", "add --lora"),
        ("--optimizer-state int8", "add --train"),
        ("--lora 8 --kv-cache int8", "no KV cache"),
        ("--device abacus", "try cpu or cuda"),
    ],
)
def test_a_mistake_is_one_line(run, tiny_folder, options, cause):
    status, _, err = run("estimate", tiny_folder, *options.split())
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err
