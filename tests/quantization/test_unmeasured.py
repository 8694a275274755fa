"""Weights that the inputs never run keep 8 bits, and reports say what they cover."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, tiny_model, token_ids, vision_language_model
from torch import nn

import fewbits as fb

UNRUN = ["model.vision_tower", "model.multi_modal_projector"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    vision_language_model("llava").bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def bits(module):
    return {p.format.dtype.bits for p in module.parameters() if isinstance(p, fb.Tensor)}


@pytest.mark.parametrize(
    "options", ["", "--bits 6.5 --stream", "--weights int3 --method nearest", "--effort quick"]
)
def test_a_vision_tower_keeps_8_bits(quantize, folder, options):
    document = quantize("--json", "--calibration-tokens", 32, *options.split(), source=folder)
    model = fb.load_model("out").model
    assert bits(model.vision_tower) == bits(model.multi_modal_projector) == {8}
    assert min(bits(model.language_model.layers)) < 8
    assert document["at_8_bits"] == document["unmeasured"] == UNRUN
    assert 0.5 < document["coverage"] < 0.95
    assert "never ran model.vision_tower" in document["reading"]


def test_estimate_and_compare_agree_with_quantize(quantize, run, folder):
    assert "At 8 bits" in quantize("--method", "nearest", source=folder)
    planned, saved = (json.loads(run("estimate", x, "--json")[1])["bytes"] for x in (folder, "out"))
    assert planned == saved
    options = "--method", "nearest", "--max-tokens", 64, "--json"
    rows = json.loads(run("compare", folder, "iq4", "out", *options)[1])["rows"]
    assert rows[0]["bytes"] == rows[1]["bytes"]


def test_an_override_is_obeyed(quantize, folder, tmp_path):
    (tmp_path / "r.toml").write_text('[overrides]\n"*vision_tower.*.fc1" = "int4"')
    quantize("--recipe", "r.toml", "--method", "nearest", source=folder)
    mlp = next(m for n, m in fb.load_model("out").model.vision_tower.named_modules() if "mlp" in n)
    assert (bits(mlp.fc1), bits(mlp.fc2)) == ({4}, {8})


@pytest.mark.parametrize(("calibrates", "tower"), [(True, 4), (False, 8)])
def test_images_must_both_calibrate_and_measure(quantize, folder, tmp_path, calibrates, tower):
    ids = torch.cat([torch.full((4, 16), 255), token_ids(4, 4) % 200], 1)
    for name in "inputs", "calibration":
        tensors = {"input_ids": ids, "pixel_values": torch.randn(4, 3, 16, 16)}
        save_file(tensors, tmp_path / f"{name}.safetensors")
    options = ("--calibration", "calibration.safetensors") * calibrates
    options += "--inputs", "inputs.safetensors", "--calibration-tokens", 32, "--json"
    assert quantize("--weights", "iq4", *options, source=folder)["unmeasured"] == []
    assert bits(fb.load_model("out").model.multi_modal_projector) == {tower}


class Branches(nn.Module):
    """Reads one layer's weight without calling the layer, and only the dtype of another's."""

    def __init__(self):
        super().__init__()
        self.called, self.read, self.idle = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return nn.functional.linear(self.called(x.to(self.idle.weight.dtype)), self.read.weight)


@pytest.mark.filterwarnings("ignore:calibration never reached")
def test_python_protects_by_default_and_obeys_a_recipe():
    original, x = Branches(), torch.randn(64, 64)
    model = fb.quantize_model(copy.deepcopy(original), calibration=x)
    assert [bits(each) for each in model.children()] == [{4}, {4}, {8}]
    report = fb.evaluate(model, original, x)
    assert (report.unmeasured, report.coverage) == (("idle",), pytest.approx(2 / 3))
    assert bits(fb.quantize_model(copy.deepcopy(original), "int4", calibration=x)) == {4}
    assert bits(fb.quantize_model(vision_language_model()).model.vision_tower) == {8}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_text_covers_all_of_a_language_model(kind):
    model = fb.quantize_model(tiny_model(kind))
    report = fb.evaluate(model, tiny_model(kind), token_ids(2))
    assert (report.coverage, report.unmeasured) == (1, ())
    assert not model.config.quantization_config.recipe["overrides"]


def test_carried_tensors_are_counted_and_listed(quantize, run, tiny_folder, tmp_path):
    source = shutil.copytree(tiny_folder, tmp_path / "model")
    heads = {"mtp.fc.weight": torch.randn(256, 256), "mtp.norm.weight": torch.ones(64)}
    tensors = load_file(file := source / "model.safetensors")
    save_file(tensors | {k: x.bfloat16() for k, x in heads.items()}, file, {"format": "pt"})
    options = "--method", "nearest", "--calibration-tokens", 32, "--json"
    document = quantize("--bits", 8.5, *options, source=source)
    count = sum(each.numel() for each in (tensors | heads).values())
    assert (document["carried"], document["original_bytes"]) == ([*heads], 2 * count)
    assert 8 < document["bits_per_weight"] == 8 * document["bytes"] / count <= 8.5
    (row,) = (each for each in document["roles"] if each["role"] == "carried")
    assert row["bytes"] == 256 * 256 * 8.5 / 8
    for model in source, "out":
        shares = json.loads(run("estimate", model, "--json")[1])["roles"]
        assert sum(x["bytes"] for x in shares if x["role"] == "carried") == row["bytes"] + 128
