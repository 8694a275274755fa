"""The engine's graphs: against transformers, against the interpreter, and against themselves."""

import copy
from functools import partial

import peft
import pytest
import torch
from architectures import DECODERS, EXACT, HYBRIDS, LONGROPE, perturbed, quantized, unfused
from passes import Loop, logits_in_passes, prefilled, recorded_passes
from support import relative_error
from tiny import logits, token_ids, vision_language_model

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.inference.runners import graph_runner

pytestmark = pytest.mark.filterwarnings("error:.*fused layers")
INT8, LONG = fb.Recipe("int4:g32"), {"max_position_embeddings": 512}
CAUSAL = DECODERS | HYBRIDS
TEXTS = token_ids(3, 220).tolist()
PROMPTS = 3, 200, 97
# Prompts, single tokens and guesses share passes, across the ends of pages.
MIXED = [(3, 192, 0), (1, 8, 97), (16, 2, 5), (3, 7, 1)]
ALONE = [
    (3, 0, 0),
    (0, 192, 0),
    (0, 8, 0),
    (0, 0, 97),
    *[(1, 0, 0)] * 20,
    *[(0, 1, 0)] * 9,
    *[(0, 0, 1)] * 6,
]


def build(name, recipe=EXACT, **more):
    kind, changes = CAUSAL[name]
    return quantized(kind, recipe, **changes | LONG | more)


def in_passes(model, passes=MIXED):
    runner = graph_runner(model)
    assert runner, "there is no graph; a warning may say why"
    return logits_in_passes(runner, TEXTS, PROMPTS, passes)


def assert_rows_are_independent(model):
    assert all(map(torch.equal, in_passes(model), in_passes(model, ALONE)))


@pytest.mark.parametrize("name", [name for name in CAUSAL if name != "longrope"])
def test_the_core_and_the_interpreter_give_transformers_logits(name, monkeypatch):
    model = build(name)
    ours = in_passes(model)
    expected = [
        logits(unfused(model), torch.tensor([x[: len(y)]]))[0]
        for x, y in zip(TEXTS, ours, strict=True)
    ]
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    monkeypatch.setenv("FEWBITS_ISA", "reference")
    assert not graph_runner(model).is_on_core
    torch.testing.assert_close(in_passes(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "glm4_moe_lite"])
@pytest.mark.parametrize("cache", ["fp16", "int8", "int4"])
def test_the_core_reads_a_narrow_cache_as_the_interpreter_does(
    native_isa, name, cache, monkeypatch
):
    dense = {"mlp_layer_types": ["dense"] * 2} if name != "gemma3" else {}
    model = build(name, fb.Recipe("int8", compute=None, kv_cache=cache), **dense)
    ours, wide = torch.cat(in_passes(model)), torch.cat(in_passes(build(name, **dense)))
    monkeypatch.setenv("FEWBITS_ISA", "reference")
    assert relative_error(ours, torch.cat(in_passes(model))) < relative_error(ours, wide) / 3


@pytest.mark.parametrize("name", CAUSAL)
def test_a_row_does_not_depend_on_the_pass_in_any_architecture(name):
    assert_rows_are_independent(build(name, INT8))


@pytest.mark.parametrize(
    "format", ["int4:g32", "iq4:g32", "q4_k", "q6_k", "tcq3", "tcq3:residual=1/4", "nf4", "bf16"]
)
def test_a_row_does_not_depend_on_the_pass_in_any_format(format, native_isa):
    sizes = LONG | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    assert_rows_are_independent(quantized("llama", fb.Recipe(format, format), **sizes))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("cache", [None, "int8", "fp16"])
def test_a_row_does_not_depend_on_the_pass_on_any_threads(threads, cache):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_rows_are_independent(build("mixtral", fb.Recipe("int8", None, None, kv_cache=cache)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_row_does_not_depend_on_the_pass_in_the_interpreter(name, monkeypatch):
    monkeypatch.setenv("FEWBITS_ISA", "reference")
    assert_rows_are_independent(build(name))


def test_a_prompts_keys_do_not_depend_on_its_chunks(native_isa):
    runner = graph_runner(build("mixtral", fb.Recipe("int8", None, None)))
    cuts = [200], [1, 94, 2, 102, 1]
    whole, cut = (logits_in_passes(runner, TEXTS[:1], [200], zip(each)) for each in cuts)
    assert torch.equal(*whole, *cut)


def with_lora(recipe, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(build("llama", recipe), config).eval()


def with_hook(path, name="mistral", **more):
    def make(recipe):
        model = build(name, recipe, **more)
        halve = lambda _, __, y: (y[0] / 2, *y[1:]) if isinstance(y, tuple) else y / 2  # noqa: E731
        model.get_submodule(path).register_forward_hook(halve)
        return model

    return make


def with_float(pattern, name="llama"):
    return lambda recipe: build(
        name, fb.Recipe(recipe.weights, compute=recipe.compute, overrides={pattern: None})
    )


def vision_language(kind):
    return lambda recipe: fb.quantize_model(
        perturbed(vision_language_model(kind, **LONG)), recipe, "nearest"
    )


SPECULATING = {
    "longrope": lambda recipe: quantized("phi3", recipe, **LONGROPE | LONG),
    "gemma4": lambda recipe: build("gemma4", recipe),
    **{name: partial(build, name) for name in (*HYBRIDS, "deepseek_v3")},
    "gemma3 with vision": vision_language("gemma3"),
    "qwen2_vl": vision_language("qwen2_vl"),
    "lora": with_lora,
    "dora": lambda recipe: with_lora(recipe, use_dora=True),
    "a float layer": with_float("*.0.mlp.up_proj"),
    "float attention": with_float("*.1.self_attn.*"),
    "float experts": with_float("*.0.mlp.experts*", "mixtral"),
    "a float Conv1D": with_float("*.0.mlp.c_fc", "gpt2"),
    **{
        f"a hook on {path}": with_hook(path)
        for path in (
            "model.embed_tokens",
            "model.layers.0.mlp",
            "model.layers.1.self_attn.k_proj",
            "model.norm",
            "lm_head",
        )
    },
}
STATEFUL = {f"a hook on {x}": with_hook(x) for x in ("model.layers.0", "model.layers.1.self_attn")}
STATEFUL["a hook on a mixer"] = with_hook(
    "model.layers.0.conv",
    "lfm2",
    num_hidden_layers=3,
    layer_types=["conv", "full_attention", "conv"],
)
STATEFUL["heads of 8"] = lambda recipe: quantized("llama", recipe, head_dim=8, **LONG)


@pytest.mark.parametrize("name", SPECULATING | STATEFUL)
def test_it_batches_speculates_and_reuses_prefixes(name):
    make = (SPECULATING | STATEFUL)[name]
    prompts = [[token % 250 for token in (*TEXTS[0][:200], *text[:20])] for text in TEXTS]
    model = make(EXACT)
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "eos_token_id": 257}
    expected = [
        unfused(model).generate(torch.tensor([x]), **options)[0, 220:].tolist() for x in prompts
    ]
    loop = Loop(model, make(EXACT) if name in SPECULATING else None)
    jobs = [loop.submit(prompt, 30) for prompt in prompts]
    loop.finish()
    assert [job.result().ids for job in jobs] == expected

    model, settings = make(INT8), {"logprobs": 1, "logit_bias": {5: 4, 6: 4}}
    loop = Loop(model, "lookup")
    with recorded_passes() as passes:
        jobs = [loop.submit(prompt, 30, **settings) for prompt in prompts]
        loop.finish()
    assert [job.scores for job in jobs] == [
        Loop(model).reply(x, 30, **settings).scores for x in prompts
    ]
    assert max(map(len, passes)) == 3
    assert (max(map(max, passes)) > 1) == (name in SPECULATING)
    assert prefilled(passes) <= 220 + 2 * 28


@pytest.mark.parametrize("name", ["lora", "a float layer"])
def test_adapters_and_float_layers_run_in_the_core(native_isa, name):
    model = SPECULATING[name](EXACT)
    assert describe_path(model) == "fused blocks"
    for tokens in 1, 5, 230:
        ids = token_ids(2, tokens)
        torch.testing.assert_close(
            logits(model, ids), logits(unfused(model), ids), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize(
    ("kind", "changes"), [("phi3", LONGROPE), DECODERS["dynamic rope"]], ids=["longrope", "dynamic"]
)
@pytest.mark.parametrize("length", [20, 50])
def test_a_reply_passes_the_limit_of_its_rotary_embedding(kind, changes, length):
    model, prompt = quantized(kind, **changes), TEXTS[0][:length]
    expected = unfused(model).generate(torch.tensor([prompt]), max_new_tokens=40, min_new_tokens=40)
    loop = Loop(model, copy.deepcopy(model))
    loop.reply(prompt[:15], 1)
    assert prompt + loop.reply(prompt, 40).ids == expected[0].tolist()
    cache = fb.KVCache(model.config, "fp32")
    assert torch.equal(fb.generate(model, prompt, 40, min_new_tokens=40, cache=cache), expected)


def test_a_change_to_an_adapter_takes_effect():
    model, ids = with_lora(EXACT), token_ids(1, 9)
    loop = Loop(model)

    def assert_is_followed():
        expected = unfused(model).generate(ids, max_new_tokens=6, min_new_tokens=6)
        assert torch.equal(fb.generate(model, ids, 6, min_new_tokens=6), expected)
        assert loop.reply(ids[0].tolist(), 6).ids == expected[0, 9:].tolist()
        assert relative_error(logits(model), logits(unfused(model))) < 1e-4
        return expected[0].tolist()

    first = assert_is_followed()
    with model.disable_adapter():
        assert assert_is_followed() != first
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 3)
    assert assert_is_followed() != first
