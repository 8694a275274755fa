"""A compressed-tensors export keeps to vLLM's rules. check_vllm.py asks vLLM's own code."""

import json

import pytest
import torch
import transformers
from odd_models import save, vision_model
from safetensors.torch import load_file
from support import relative_error
from tiny import byte_tokenizer, logits, tiny_model

import fewbits as fb

TO = "--to", "compressed-tensors"
FAMILIES = (
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
)


def saved(folder):
    config = json.loads((folder / "config.json").read_text())
    return load_file(folder / "model.safetensors"), config["quantization_config"]


def assert_global_scales_shared(folder):
    tensors, _ = saved(folder)
    for family in FAMILIES:
        scales = {float(tensors[f"model.layers.0.{m}.weight_global_scale"]) for m in family}
        assert len(scales) == 1


def assert_transformers_agrees(folder, kind=transformers.AutoModelForCausalLM):
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert relative_error(logits(theirs), logits(fb.load_model(folder, compute="none"))) < 1e-4


@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
def test_fused_nvfp4_layers_share_a_global_scale(quantize, tmp_path, method):
    model = tiny_model()
    model.model.layers[0].self_attn.v_proj.weight.data /= 20
    save(model, tmp_path / "uneven")
    quantize(*TO, "--weights", "nvfp4", "--method", method, "--stream", source="uneven")
    assert_global_scales_shared(tmp_path / "out")
    ours, theirs = (
        m.model.layers[0].self_attn.v_proj.weight for m in (fb.load_model("out"), model)
    )
    assert relative_error(ours.dequantize(), theirs.detach()) < 0.2


def test_convert_refuses_or_requantizes_unshared_global_scales(run, tmp_path):
    model = fb.training.prepare(tiny_model(), weights="nvfp4")  # which rounds each layer alone
    trained = logits(model)
    fb.save_model(fb.quantize_model(model), "ours")
    assert relative_error(logits(model), trained) < 1e-4
    assert "another global scale" in run("convert", "ours", *TO, "-o", "out")[2]
    assert "10 tensors were rounded" in run("convert", "ours", *TO, "-o", "out", "--requantize")[1]
    assert_global_scales_shared(tmp_path / "out")


@pytest.mark.parametrize("budget", [(), ("--size", "170kB")])
def test_the_head_stays_a_float(quantize, tmp_path, budget):
    save(tiny_model("qwen2").bfloat16(), tmp_path / "untied")
    document = quantize(*TO, "--json", "--method", "search", *budget, source="untied")
    tensors, settings = saved(tmp_path / "out")
    assert "lm_head" in settings["ignore"]
    assert tensors["lm_head.weight"].dtype == torch.bfloat16
    assert any(w["example"] == "lm_head.weight" and "vLLM" in w["reason"] for w in document["wide"])
    assert_transformers_agrees(tmp_path / "out")


def test_a_head_that_is_asked_for_is_named(quantize, tmp_path):
    save(tiny_model("qwen2"), tmp_path / "untied")
    (tmp_path / "r.toml").write_text('overrides = { lm_head = "int4:g32" }')
    quantize(*TO, "--recipe", "r.toml", "--method", "nearest", source="untied")
    tensors, settings = saved(tmp_path / "out")
    assert "lm_head.weight_packed" in tensors
    assert "lm_head" in settings["config_groups"]["group_0"]["targets"]
    assert_transformers_agrees(tmp_path / "out")


def test_convert_decodes_the_head_and_families_with_a_float(run, tmp_path):
    recipe = fb.Recipe(compute=None, overrides={"*.0.*.k_proj": None})
    model = fb.quantize_model(tiny_model("qwen2"), recipe)
    fb.save_model(model, "ours", tokenizer=byte_tokenizer())
    assert "No value changed" in run("convert", "ours", *TO, "-o", "out")[1]
    floats = {f"model.layers.0.{member}" for member in FAMILIES[0]} | {"lm_head"}
    assert {*saved(tmp_path / "out")[1]["ignore"]} == floats
    assert relative_error(logits(fb.load_model("out", compute="none")), logits(model)) < 1e-5


@pytest.mark.parametrize("budget", [(), ("--bits", 12)])
def test_a_family_in_two_formats_is_refused_before_any_work(run, tiny_folder, tmp_path, budget):
    (tmp_path / "r.toml").write_text('overrides = { "*.v_proj" = "int8:g32" }')
    status, _, err = run("quantize", tiny_folder, *TO, "--recipe", "r.toml", "-o", "out", *budget)
    assert (status, err.count("\n")) == (1, 1)
    assert "vLLM joins model.layers.0.self_attn.q_proj" in err


def test_convert_gives_a_family_one_format(run):
    fb.save_model(
        fb.quantize_model(tiny_model(), fb.Recipe(overrides={"*.v_proj": "int8"})), "ours"
    )
    assert "another format" in run("convert", "ours", *TO, "-o", "out")[2]
    assert run("convert", "ours", *TO, "-o", "out", "--requantize")[0] == 0
    assert fb.load_model("out").model.layers[0].self_attn.q_proj.weight.format == fb.Format("int8")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--weights fp8:g32", "the nearest format that it runs is float8_e4m3fn:channel"),
        ("--weights fp8:128x128", "in layers of these sizes"),
        ("--weights int4:g16", "the nearest format that it runs is int4:g32"),
        ("--weights mxfp4", "also rounds the activations"),
        ("--weights int8:channel --compute int8:g32", "use --compute int8:channel"),
        ("--weights int8:channel --compute int8:token", None),
    ],
)
def test_what_vllm_would_not_compute_is_said_first(run, tiny_folder, options, words):
    quick = "--method", "nearest", "--max-tokens", 64
    status, _, err = run("quantize", tiny_folder, *TO, "-o", "out", *quick, *options.split())
    assert status == 0
    assert words in err.partition("Quantizing")[0] if words else "warning" not in err


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
@pytest.mark.parametrize("budget", [(), ("--size", "1MB")])
def test_a_vision_tower_stays_in_floats_and_is_listed(quantize, tmp_path, kind, budget):
    save(vision_model(kind), tmp_path / "vision")
    document = quantize(*TO, "--json", "--method", "search", *budget, source="vision")
    assert any("not Conv2d" in entry["reason"] for entry in document["wide"])
    tensors, _ = saved(tmp_path / "out")
    assert not any("vision" in name and "scale" in name for name in tensors)
    assert budget or any(name.endswith("down_proj.weight_packed") for name in tensors)
    assert_transformers_agrees(tmp_path / "out", transformers.AutoModelForImageTextToText)


def test_a_model_that_stays_mostly_floats_gets_a_warning(run, tmp_path):
    save(tiny_model("qwen2", vocab_size=4000), tmp_path / "wordy")
    status, _, err = run("quantize", "wordy", *TO, "-o", "out", "--method", "nearest")
    assert (status, "81% of the weights stay floats, such as lm_head" in err) == (0, True)


@pytest.mark.parametrize("kind", ["gguf", "compressed-tensors"])
def test_a_few_ragged_layers_stay_in_floats(quantize, tmp_path, kind):
    save(tiny_model(intermediate_size=72), tmp_path / "ragged")
    options = "--to", kind, "--weights", "int4:g32", "--method", "nearest"
    document = quantize(*options, "--json", source="ragged")
    (entry,) = (each for each in document["wide"] if "whole groups of 32" in each["reason"])
    assert (entry["example"], entry["tensors"]) == ("model.layers.0.mlp.down_proj.weight", 2)
