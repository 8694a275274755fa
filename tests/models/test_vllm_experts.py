"""Experts in a compressed-tensors export. check_vllm.py asks vLLM's own code about the same."""

import pytest
import torch
import transformers
from expert_models import MODELS, expert_model
from odd_models import save
from safetensors.torch import load_file
from support import relative_error
from tiny import logits, tiny_model

import fewbits as fb

TO = "--to", "compressed-tensors"
# transformers stores these models' experts as stacks, and so cannot load packed ones.
STACKED = "granitemoe", "granitemoehybrid", "gemma4_text", "qwen3_vl_moe"
EXHAUSTIVE = pytest.mark.exhaustive


def some_exhaustive(cases, quick):
    return [each if each in quick else pytest.param(each, marks=EXHAUSTIVE) for each in cases]


@pytest.fixture
def converted(run):
    """Quantizes a model and converts it. Returns it, the export as we load it, and stderr."""

    def converted(model, weights="int4:g32", compute=None, overrides=None):
        recipe = fb.Recipe(weights, None, compute, overrides=overrides or {})
        fb.save_model(fb.quantize_model(model, recipe, "nearest"), "ours")
        status, out, err = run("convert", "ours", *TO, "-o", "out")
        assert (status, "No value changed" in out) == (0, True), err
        return model, fb.load_model("out", compute="none"), err

    return converted


def assert_same_values(model, other):
    for name, weight in model.named_parameters():
        ours, theirs = (
            x.dequantize() if isinstance(x, fb.Tensor) else x
            for x in (weight, other.get_parameter(name))
        )
        torch.testing.assert_close(theirs, ours, rtol=3e-7, atol=0)


def transformers_error(model):
    """Returns how far transformers' own reading of the export is from the model."""
    try:
        return relative_error(logits(type(model).from_pretrained("out")), logits(model))
    except RuntimeError:
        return 1.0


@pytest.mark.parametrize("kind", some_exhaustive(MODELS, ["mixtral", "granitemoe", "qwen3_vl_moe"]))
def test_each_architecture_loads_back(converted, kind):
    model, loaded, err = converted(expert_model(kind))
    assert_same_values(model, loaded)
    stacks = [p for name, p in loaded.named_parameters() if ".experts." in name]
    assert {str(stack.format) for stack in stacks} == {"int4:g32"}
    packed = [name for name in load_file("out/model.safetensors") if name.endswith("_packed")]
    assert any(".experts.5." in name for name in packed)
    assert not any(word in name for name in packed for word in ("router", "gate.", "visual"))
    # transformers rounds the experts that it decodes to the scales' float16.
    assert (transformers_error(model) > 0.005) == ("misreads" in err) == (kind in STACKED)
    fb.save_model(loaded, "again")
    assert_same_values(model, fb.load_model("again"))


FORMATS = {
    "int3:g64": True, "int8:tensor": True, "int4:g32:asym": False, "int8:channel int8:token": False,
    "fp8:tensor fp8:token": True, "fp8:128x128 fp8:g128": False, "nvfp4": False, "mxfp4": False,
    "mxfp8": False,
}  # fmt: skip


@pytest.mark.parametrize("formats", some_exhaustive(FORMATS, ["int4:g32:asym", "nvfp4"]))
def test_each_format_keeps_its_values(converted, formats):
    model = expert_model("mixtral", hidden_size=256, intermediate_size=128, num_hidden_layers=1)
    model, loaded, err = converted(model, *formats.split())
    assert_same_values(model, loaded)
    assert ("misreads" not in err) == FORMATS[formats]
    if FORMATS[formats]:
        stack = "model.layers.0.mlp.experts.gate_up_proj"
        theirs = transformers.AutoModelForCausalLM.from_pretrained("out").get_parameter(stack)
        assert relative_error(theirs.detach(), model.get_parameter(stack).dequantize()) < 1e-3


@pytest.mark.parametrize("first", ["int8:g32", None])
def test_blocks_may_differ(converted, first):
    model, loaded, err = converted(expert_model("granitemoe"), overrides={"*.0.*.experts": first})
    assert_same_values(model, loaded)
    assert "misreads" in err


@pytest.mark.parametrize("options", [("--method", "gptq", "--stream"), ("--bits", 9)])
def test_quantize_reports_what_the_export_loses(quantize, tmp_path, options):
    save(original := expert_model("mixtral"), tmp_path / "experts")
    (tmp_path / "text.txt").write_text(text := "Experts are stored one by one. " * 4)
    options = *options, "--text", "text.txt", "--calibration-tokens", 256
    document = quantize(*TO, "--json", *options, source="experts")
    ids = transformers.AutoTokenizer.from_pretrained("out")(text).input_ids
    kl = fb.evaluate(fb.load_model("out", compute="none"), original, ids[: document["tokens"]]).kl
    assert kl == pytest.approx(document["kl"], rel=0.02)


@pytest.mark.parametrize(
    ("options", "overrides", "words"),
    [
        ("--weights fp8", {}, "experts need their inputs in FP8 too"),
        ("--weights int4:g16", {}, "experts need another format, such as int4:g32"),
        ("--weights int8:channel", {}, "experts need scales in groups"),
        ("--weights fp8:128x128 --compute fp8:g128", {}, "an inner width that divides by 128"),
        ("--bits 12", {"*.experts": "fp8"}, "experts need their inputs in FP8 too"),
        ("", {"*.experts.down_proj": "int8:g32"}, "needs them in one format"),
    ],
)
def test_what_vllm_cannot_run_is_refused_first(run, tmp_path, options, overrides, words):
    save(expert_model("mixtral"), tmp_path / "experts")
    listed = ", ".join(f'"{name}" = "{format}"' for name, format in overrides.items())
    (tmp_path / "r.toml").write_text(f"overrides = {{ {listed} }}")
    command = "quantize", "experts", *TO, "-o", "out", "--recipe", "r.toml"
    status, _, err = run(*command, *options.split())
    assert (status, err.count("\n")) == (1, 1)
    assert words in err


def test_a_layout_that_we_do_not_write_is_refused_first(run, tmp_path):
    save(tiny_model("gpt_oss", num_local_experts=4, head_dim=16), tmp_path / "experts")
    status, _, err = run("quantize", "experts", *TO, "-o", "out")
    assert (status, err.count("\n"), "the experts of gpt_oss models" in err) == (1, 1, True)


def test_convert_refuses_or_requantizes(run):
    def convert(recipe, *options):
        model = expert_model("mixtral", hidden_size=256, intermediate_size=192)
        fb.save_model(fb.quantize_model(model, recipe, "nearest"), "ours", overwrite=True)
        return run("convert", "ours", *TO, "-o", "out", *options)

    assert "inputs in FP8 too" in convert(fb.Recipe("fp8", compute=None))[2]
    assert "--requantize" in convert(fb.Recipe("int4:g128"))[2]
    assert convert(fb.Recipe("int4:g128"), "--requantize")[0] == 0
    experts = fb.load_model("out").model.layers[0].mlp.experts
    assert experts.gate_up_proj.format == experts.down_proj.format == fb.Format("int4:g64")


def test_an_encoders_pooler_and_classifier_stay_floats(converted):
    config = transformers.BertConfig(
        vocab_size=258, hidden_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    converted(transformers.BertForSequenceClassification(config).eval())
    packed = {name for name in load_file("out/model.safetensors") if name.endswith("_packed")}
    assert len(packed) == 6
    assert all(".encoder." in name for name in packed)
