"""The fused blocks against transformers' own code, run on the same packed weights."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import torch
import transformers
from support import relative_error
from tiny import logits, tiny_model, token_ids

import fewbits as fb
from fewbits.inference.fused_forward import describe_path
from fewbits.inference.kv_cache import CACHE
from fewbits.kernels.ops.fused import Program

EXACT = fb.Recipe("int8", compute=None)
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
HALF_SLIDING = SLIDING | {"layer_types": ["full_attention", "sliding_attention"]}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}}


ARCHITECTURES = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 75}),
    "one kv head": ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
    "no sharing": ("llama", {"num_key_value_heads": 4, "head_dim": 128}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", HALF_SLIDING),
    "qwen3": ("qwen3", HALF_SLIDING | {"head_dim": 32}),
    "smollm3": ("smollm3", HALF_SLIDING | {"no_rope_layers": [1, 0]}),
    "linear rope": ("llama", rope("linear")),
    "dynamic rope": ("llama", rope("dynamic") | {"max_position_embeddings": 40}),
    "yarn": ("llama", rope("yarn", original_max_position_embeddings=32)),
    "llama3 rope": (
        "llama",
        rope(
            "llama3", original_max_position_embeddings=32, low_freq_factor=1.0, high_freq_factor=4.0
        ),
    ),
}


def quantized(kind="llama", recipe=EXACT, **changes):
    model = tiny_model(kind, **changes)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return fb.quantize_model(model, recipe, "nearest")


def unfused(model):
    other = copy.deepcopy(model)
    del other.model.forward
    return other


@pytest.fixture
def runs():
    """Counts the passes through the fused blocks."""
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        yield run


@pytest.mark.parametrize(("kind", "changes"), ARCHITECTURES.values(), ids=ARCHITECTURES)
@pytest.mark.parametrize("padding", [0, 11])
@torch.no_grad()
def test_prompts_and_steps_agree(native_isa, runs, kind, changes, padding):
    model, ids = quantized(kind, **changes), token_ids(3, 100)
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    results = []
    for each in model, unfused(model):
        cache, steps = transformers.DynamicCache(config=model.config), []
        for start, end in (0, 70), (70, 71), (71, 72), (72, 100):
            steps.append(
                each(ids[:, start:end], mask[:, :end], positions[:, start:end], cache).logits
            )
        results.append(torch.cat(steps, 1))
    assert runs.call_count == 4
    assert results[0].isfinite().all()
    torch.testing.assert_close(*(each[mask == 1] for each in results), rtol=1e-4, atol=1e-4)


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
            ]
        ),
        fb.Recipe("int8:channel", compute="int8:token"),
        fb.Recipe(
            overrides={"*.k_proj": "fp8", "*.up_proj": "int8", "*.0.self_attn.v_proj": "uint4:asym"}
        ),
    ],
    ids=repr,
)
def test_every_kind_of_weight(native_isa, runs, recipe):
    model = quantized(recipe=recipe)
    for ids in token_ids(1, 1), token_ids(2, 9):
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
        {"position_ids": torch.arange(12)[None] % 5, "use_cache": False},
        {"attention_mask": torch.ones(2, 1, 12, 12, dtype=torch.bool)},
        {"output_hidden_states": True},
        {"is_causal": False},
        {"cache": transformers.StaticCache},
    ],
    ids=lambda options: next(iter(options)),
)
@torch.no_grad()
def test_calls_that_are_not_covered_take_the_general_path(runs, options):
    def call(model):
        given = {k: v(model.config, 20) if callable(v) else v for k, v in options.items()}
        return model(token_ids(2, 12), **given).logits

    model = quantized()
    assert torch.equal(call(model), call(unfused(model)))
    assert runs.call_count == 0
    logits(model)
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


def test_gradients_take_the_general_path(runs):
    model = quantized()
    model(token_ids(1, 5)).logits.sum().backward()
    assert model.model.layers[0].input_layernorm.weight.grad.any()
    assert runs.call_count == 0
    model.requires_grad_(False)(token_ids(1, 5))
    assert runs.call_count == 1


def test_a_hook_is_called_for_as_long_as_it_is_there():
    model, seen = quantized(), []
    logits(model)
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(1)):
        logits(model)
        assert (seen, describe_path(model)) == ([1], "general path: a module has a hook")
    assert describe_path(model) == "fused blocks"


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
    "adapter": _adapt,
    "double": lambda m: m.double().model.norm.weight.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_takes_effect(change):
    model = quantized()
    before = logits(model)
    change(model)
    assert relative_error(logits(model), before) > 0.01
    assert relative_error(logits(model), logits(unfused(model))) < 1e-5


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
        ("gpt2", EXACT, {}, "Llama family"),
        ("llama", fb.Recipe(activations="bf16"), {}, "not float32"),
        ("llama", fb.Recipe(compute="bf16"), {}, "emulated"),
        ("llama", fb.Recipe(overrides={"*.0.mlp.up_proj": None}), {}, "not quantized"),
        ("llama", fb.Recipe(kv_cache="int4:g8"), {}, "groups"),
        ("llama", EXACT, {"head_dim": 8}, "heads of 8"),
        ("llama", EXACT, {"hidden_act": "gelu"}, "differs"),
    ],
)
def test_the_general_path_gives_its_reason(kind, recipe, changes, reason):
    model = quantized(kind, recipe, **changes)
    assert reason in describe_path(model)
    assert logits(model).isfinite().all()
