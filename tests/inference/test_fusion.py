"""The fused blocks against transformers' own code, run on the same packed weights."""

import copy
import pickle
from dataclasses import replace
from functools import wraps
from unittest import mock

import peft
import pytest
import torch
import transformers
from architectures import EXACT, quantized, unfused
from support import relative_error
from tiny import logits, token_ids

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.fusion.reader import Reader
from fewbits.inference.kv_cache import CACHE
from fewbits.kernels.ops.cache import CacheCodec


@pytest.mark.parametrize(
    "recipe",
    [
        *(
            fb.Recipe(f)
            for f in [
                "int2",
                "int3",
                "int4",
                "int5",
                "int6:asym",
                "int7",
                "int8",
                "iq4",
                "nf4",
                "mxfp4",
                "fp8",
                "bf16",
                "nvfp4",
                "q2_k",
                "q4_k",
                "iq4_xs",
            ]
        ),
        fb.Recipe("int8:channel", compute="int8:token"),
        fb.Recipe(
            overrides={"*.k_proj": "fp8", "*.up_proj": "int8", "*.0.self_attn.v_proj": "uint4:asym"}
        ),
        fb.Recipe("q4_k", "q6_k", overrides={"*.v_proj": "q6_k", "*.0.mlp.up_proj": "q3_k"}),
        fb.Recipe("q4_k", compute="int8:g256:scale=float32", overrides={"*.gate_proj": "q5_1"}),
    ],
    ids=repr,
)
def test_every_kind_of_weight(native_isa, runs, recipe):
    model = quantized(recipe=replace(recipe, kv_cache=None))
    for ids in token_ids(1, 1), token_ids(2, 12):  # An unfused layer folds from 24 rows on.
        # An activation that rounds to the next int8 code moves the logits a little.
        assert relative_error(logits(model, ids), logits(unfused(model), ids)) < 0.01
    assert runs.call_count == 2


@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_prompt_on_any_number_of_threads(runs, threads):
    model, ids, before = (
        quantized(max_position_embeddings=1024),
        token_ids(2, 600),
        torch.get_num_threads(),
    )
    torch.set_num_threads(threads)
    with torch.no_grad():
        first = model(ids[:, :-1])
        ours = torch.cat([first.logits, model(ids[:, -1:], **{CACHE: first[CACHE]}).logits], 1)
    torch.set_num_threads(before)
    assert runs.call_count > 2
    torch.testing.assert_close(ours, logits(unfused(model), ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True},
        {"is_causal": False},
        {"cache": transformers.StaticCache},
    ],
    ids=lambda options: next(iter(options)),
)
@torch.no_grad()
def test_calls_that_are_not_covered_run_unfused(runs, options):
    def call(model):
        given = {k: v(model.config, 20) if callable(v) else v for k, v in options.items()}
        return model(token_ids(2, 12), **given).logits

    model = quantized()
    assert torch.equal(call(model), call(unfused(model)))
    assert runs.call_count == 0
    logits(model)
    assert runs.call_count == 1


def _masks():
    shown = (
        torch.rand(2, 4, 12, 12, generator=torch.Generator().manual_seed(0)) < 0.6
    ) | torch.eye(12).bool()
    return {
        "with gaps": shown[:, :1],
        "for each head": shown,
        "additive": torch.where(shown[:1, :1], 0, torch.finfo(torch.float32).min),
        "a bias": shown.float() * 3,
    }


@pytest.mark.parametrize(
    "options",
    [
        {"position_ids": torch.arange(12)[None] % 5, "use_cache": False},
        {"attention_mask": torch.tensor([[1, 0, 1] * 4, [0, 0, 1] * 4])},
        *({"attention_mask": mask} for mask in _masks().values()),
    ],
    ids=["packed sequences", "padding with gaps", *_masks()],
)
@torch.no_grad()
def test_any_mask_is_followed(native_isa, runs, options):
    model, ids = quantized(), token_ids(2, 12)
    ours, expected = (each(ids, **options).logits[:, 2:] for each in (model, unfused(model)))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    assert runs.call_count == 1


@torch.no_grad()
def test_the_arguments_of_forward_are_followed(runs):
    model, ids = quantized(), token_ids(2, 5)
    embedded = model.model.embed_tokens(ids)
    kept = embedded.clone()
    assert torch.equal(model(inputs_embeds=embedded).logits, model(ids, return_dict=False)[0])
    assert torch.equal(embedded, kept)
    assert model(ids, use_cache=False).get(CACHE) is None
    assert runs.call_count == 3
    keys = (each(ids)[CACHE].layers[1].keys for each in (model, unfused(model)))
    torch.testing.assert_close(*keys)


@pytest.mark.parametrize("kind", ["llama", "stablelm"])
@torch.no_grad()
def test_a_config_that_asks_for_hidden_states_gets_each_once(kind):
    model = quantized(kind, output_hidden_states=True)
    assert [len(model(token_ids(1, 3)).hidden_states) for _ in range(3)] == [3, 3, 3]


@torch.no_grad()
def test_a_long_sequence_without_a_cache_keeps_one_layers_keys():
    model, ids = quantized(max_position_embeddings=1024, num_hidden_layers=3), token_ids(1, 600)
    expected = logits(model, ids)
    with mock.patch.object(
        CacheCodec, "empty", autospec=True, side_effect=CacheCodec.empty
    ) as made:
        torch.testing.assert_close(
            model(ids, use_cache=False).logits, expected, rtol=1e-4, atol=1e-4
        )
    assert made.call_count == 1


def test_a_mask_that_is_learned_gets_its_gradient():
    model, bias = quantized().requires_grad_(False), torch.zeros(1, 4, 5, 5, requires_grad=True)
    model(token_ids(1, 5), bias).logits.sum().backward()
    assert bias.grad.any()


def test_a_hook_costs_its_own_layer_for_as_long_as_it_is_there(runs):
    model, seen = quantized(num_hidden_layers=5), []
    expected = logits(model)
    with model.model.layers[2].mlp.register_forward_hook(lambda *_: seen.append(1)):
        torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
        assert describe_path(model) == "fused blocks, with 1 module in torch: a module has a hook"
    assert (seen, runs.call_count) == ([1], 1 + 2)  # The layers on each side are one call.
    assert describe_path(model) == "fused blocks"


def test_a_hook_on_a_layer_gets_that_layer():
    model, seen = quantized(), []
    model.model.layers[1].register_forward_hook(lambda module, *_: seen.append(module))
    logits(model)
    assert seen == [model.model.layers[1]]


def test_dropout_in_one_module_is_noticed():
    model = quantized("gpt2")
    before = logits(model)
    model.transformer.h[1].mlp.dropout.train()
    assert relative_error(logits(model), before) > 0.01
    assert "dropout is on" in describe_path(model)


def _new_release(function):
    function.__module__ = transformers.LlamaModel.__module__
    return function


LLAMA = transformers.models.llama.modeling_llama
RELEASES = {
    "an MLP": (LLAMA.LlamaMLP, "forward", lambda m, x: m.down_proj(m.up_proj(x))),
    "a norm": (LLAMA.LlamaRMSNorm, "forward", lambda m, x: (1 + m.weight) * x),
    "the rotation": (LLAMA, "rotate_half", lambda x: x.flip(-1)),
}


@pytest.mark.parametrize(("owner", "name", "function"), RELEASES.values(), ids=RELEASES)
def test_a_release_that_computes_something_else_is_followed(
    monkeypatch, runs, owner, name, function
):
    monkeypatch.setattr(owner, name, _new_release(function))
    model = quantized(recipe=fb.Recipe(kv_cache=None))
    with pytest.warns(UserWarning, match="differ from this release of transformers"):
        assert torch.equal(logits(model), logits(unfused(model)))
    assert runs.call_count == 0
    assert describe_path(model).startswith("unfused: the fused layers differ")


def test_a_release_that_changes_the_logits_is_followed(monkeypatch):
    usual = LLAMA.LlamaForCausalLM.forward

    @wraps(usual)
    def negated(*args, **kwargs):
        output = usual(*args, **kwargs)
        output.logits = -output.logits
        return output

    monkeypatch.setattr(LLAMA.LlamaForCausalLM, "forward", negated)
    model, ids = quantized(), token_ids(1, 4)
    with pytest.warns(UserWarning, match="differ from this release"):
        ours = fb.generate(model, ids, 5)
    assert torch.equal(ours, unfused(model).generate(ids, max_new_tokens=5))


def test_a_window_that_is_read_wrongly_shows_in_the_check(monkeypatch):
    monkeypatch.setattr(Reader, "layer_type", lambda *_: "sliding_attention")
    with pytest.warns(UserWarning, match="differ from this release"):
        assert "unfused" in describe_path(quantized(sliding_window=100))


def test_the_check_draws_no_random_numbers():
    model, state = quantized("mixtral"), torch.get_rng_state()
    assert describe_path(model) == "fused blocks"
    assert torch.equal(torch.get_rng_state(), state)


def _adapt(model):
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model
    )


CHANGES = {
    "write": lambda m: m.model.layers[0].mlp.up_proj.weight.mul_(2),
    "norm": lambda m: m.model.norm.weight.data.mul_(2),
    "new data": lambda m: setattr(m.model.norm.weight, "data", torch.randn(64)),
    "state": lambda m: m.load_state_dict(quantized(initializer_range=0.3).state_dict()),
    "new layer": lambda m: setattr(m.model.layers[1].mlp, "down_proj", torch.nn.Linear(96, 64)),
    "new forward": lambda m: setattr(m.model.layers[1].mlp, "forward", torch.zeros_like),
    "fewer layers": lambda m: m.model.layers.pop(1),
    "new list": lambda m: setattr(m.model, "layers", m.model.layers[:1]),
    "fewer by config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "activation": lambda m: setattr(m.model.layers[0].mlp.act_fn, "forward", torch.tanh),
    "epsilon": lambda m: setattr(m.model.layers[0].input_layernorm, "variance_epsilon", 1),
    "adapter": _adapt,
    "double": lambda m: m.double().model.norm.weight.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_takes_effect(change):
    model = quantized()
    before, _ = logits(model), fb.generate(model, [1], 1)
    change(model)
    assert relative_error(logits(model), before) > 0.01
    assert relative_error(logits(model), logits(unfused(model))) < 1e-5
    expected = unfused(model).generate(token_ids(1, 5), max_new_tokens=4)
    assert torch.equal(fb.generate(model, token_ids(1, 5), 4), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_on_its_own_weights(runs, duplicate):
    model = quantized()
    before, other = logits(model), duplicate(model)
    model.model.layers[0].mlp.up_proj.weight.zero_()
    assert torch.equal(logits(other), before)
    assert runs.call_count == 2


@torch.no_grad()
def test_without_a_cache_sequences_go_a_few_at_a_time(runs):
    model, ids = quantized(), token_ids(7, 120)
    mask = (torch.arange(120) >= torch.arange(7)[:, None]).long()
    ours, expected = (
        m(ids, mask, use_cache=False).logits[mask == 1] for m in (model, unfused(model))
    )
    assert runs.call_count == 2
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{"assistant_early_exit": 1}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_assisted_generation(options):
    model, ids = quantized(), token_ids(1, 4).repeat(1, 3)
    expected = unfused(model).generate(ids, max_new_tokens=10)
    assert torch.equal(model.generate(ids, max_new_tokens=10, **options), expected)
    assert torch.equal(model.generate(ids, max_new_tokens=10), expected)


def test_a_loaded_model_is_fused(tmp_path):
    fb.save_model(quantized(), tmp_path)
    assert describe_path(fb.load_model(tmp_path)) == "fused blocks"


@pytest.mark.parametrize(
    ("kind", "recipe", "changes", "reason"),
    [
        ("opt", EXACT, {}, "no fused steps"),
        ("llama", fb.Recipe(activations="bf16"), {}, "not float32"),
        ("llama", fb.Recipe(compute="bf16"), {}, "emulated"),
        ("gpt2", fb.Recipe(overrides={"*.0.mlp.c_fc": None}), {}, "not quantized"),
        ("llama", fb.Recipe(kv_cache="int4:g8"), {}, "groups"),
        ("llama", EXACT, {"head_dim": 8}, "heads of 8"),
        ("llama", EXACT, {"hidden_act": "mish"}, "the activation Mish"),
        ("mixtral", EXACT, {"intermediate_size": 40}, "matrices with 80 outputs"),
    ],
)
def test_an_unfused_module_has_its_reason(kind, recipe, changes, reason):
    model = quantized(kind, recipe, **changes)
    assert reason in describe_path(model)
    assert logits(model).isfinite().all()
