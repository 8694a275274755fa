"""MLX checkpoints, without MLX. tests/checks/check_mlx.py runs them in mlx-lm itself."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import rope, unfused
from mlx_models import MODELS, REFUSED, export, model_of, with_towers
from safetensors.torch import load_file, save_file
from support import relative_error
from tiny import logits, save_tiny_model, tiny_model, token_ids

import fewbits as fb
from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.checkpoints.claims import Entry, Header
from fewbits.checkpoints.foreign import mlx
from fewbits.checkpoints.sources import weight_bytes
from fewbits.errors import InputError
from fewbits.models.export.mlx import Mlx, usual_bytes
from fewbits.workflows.convert import convert

pytestmark = pytest.mark.filterwarnings("ignore:mlx-lm runs only")
IDS = token_ids(1, 12) % 250


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def float_dtypes(folder):
    tensors = load_file(Path(folder, "model.safetensors")).values()
    return {each.dtype for each in tensors if each.is_floating_point()}


def test_the_bits_are_in_mlxs_order():
    # mx.quantize gives these for the numbers 0 to 31, in 5 bits.
    words = np.array([[0x75BE77DF, 0x3A56D7C6, 0x35CF8465, 0xC74254B6, 0x00443214]], np.uint32)
    stored = {"a.weight": words, "a.scales": np.float16([[-1]]), "a.biases": np.float16([[31]])}
    header = Header({k: Entry(x.dtype.name, x.shape, x.nbytes) for k, x in stored.items()})
    (listed,) = mlx.find(header, {"bits": 4, "group_size": 64, "a": {"bits": 5, "group_size": 32}})
    weight = assemble(listed.read(stored.get))
    assert weight.dequantize().tolist() == [[*range(32)]]
    assert mlx.write(take_apart(weight))["weight"].tolist() == words.tolist()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "gpt2", "qwen3_vl"])
def test_an_export_loads_as_the_model_that_was_measured(name, tmp_path):
    model = export(model_of(*MODELS[name]) if name in MODELS else with_towers(name), tmp_path)
    loaded = fb.load_model(tmp_path, compute="none")
    assert relative_error(logits(loaded, IDS), logits(unfused(model), IDS)) < 1e-5
    assert not any("visual" in name for name in load_file(tmp_path / "model.safetensors"))


def test_the_config_has_the_keys_that_mlx_lm_reads(tmp_path):
    model = tiny_model(**rope("linear", factor=4.0))
    export(model, tmp_path, overrides={"*.1.mlp.down_proj": "mxfp4", "*.0.*.o_proj": None})
    config = config_of(tmp_path)
    assert (config["rope_theta"], config["rope_scaling"]["type"]) == (100, "linear")
    assert config["quantization"] == {
        "group_size": 32,
        "bits": 4,
        "mode": "affine",
        "model.layers.1.mlp.down_proj": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    }


def test_the_recipes_activations_choose_the_dtype(tmp_path):
    export(tiny_model(num_hidden_layers=1), tmp_path, activations="fp16")
    assert float_dtypes(tmp_path) == {torch.float16}


@pytest.mark.parametrize("name", REFUSED)
def test_what_mlx_lm_would_compute_differently_is_refused(name):
    with torch.device("meta"):
        skeleton = tiny_model(REFUSED[name][0], **REFUSED[name][1])
    with pytest.raises(InputError, match=r"mlx-lm would not run|does not know how mlx-lm"):
        Mlx().check(skeleton, None)


def test_the_command_keeps_within_mlx_lms_size_and_in_one_dtype(run, short_timings):
    save_tiny_model("source")
    options = "--effort", "quick", "--max-tokens", 128, "--json"
    status, out, err = run("quantize", "source", "--to", "mlx", "-o", "out", *options)
    assert status == 0, err
    assert json.loads(out)["bytes"] == weight_bytes("out") <= usual_bytes(tiny_model())
    assert float_dtypes("out") == {torch.bfloat16}
    assert json.loads(run("inspect", "out", "--json")[1])["kind"] == "mlx"
    assert run("convert", "out", "--to", "float", "-o", "floats")[0] == 0
    assert "quantization" not in config_of("floats")
    status, out, _ = run("convert", "out", "--to", "mlx", "-o", "again")
    assert "No value changed" in out
    assert "mlx_lm.generate --model ./again" in out
    assert float_dtypes("again") == {torch.bfloat16}


def test_a_budget_with_room_for_floats_gives_a_folder_that_loads(run, short_timings):
    save_tiny_model("source")
    options = "--size", "1GB", "--effort", "quick", "--max-tokens", 128
    status, _, err = run("quantize", "source", "--to", "mlx", "-o", "out", *options)
    assert status == 0, err
    assert not any(name.endswith(".scales") for name in load_file("out/model.safetensors"))
    actual = logits(fb.load_model("out", compute="none"), IDS)
    assert relative_error(actual, logits(fb.load_model("source"), IDS)) < 0.02


def test_convert_changes_no_value_and_says_what_that_costs(run):
    recipe = fb.Recipe("int4:g32:asym", "int8:g32", compute=None)
    fb.save_model(model := fb.quantize_model(tiny_model(), recipe, "nearest"), "ours")
    with pytest.warns(UserWarning, match="will compute in float32"):
        convert("ours", Mlx(), Path("out"), False, False)
    loaded = dict(fb.load_model("out").named_parameters())
    assert all(
        loaded[name].dequantize().equal(x.dequantize()) for name, x in model.named_parameters()
    )


def test_trellis_codes_are_not_converted_unasked(run):
    fb.save_model(fb.quantize_model(tiny_model(num_hidden_layers=1), "tcq4", "nearest"), "ours")
    status, _, err = run("convert", "ours", "--to", "mlx", "-o", "out")
    assert status
    assert not Path("out").exists()
    assert "cannot be converted exactly" in err
    assert "fewbits quantize ORIGINAL --to mlx" in err
    assert run("convert", "ours", "--to", "mlx", "-o", "out", "--requantize")[0] == 0
    assert float_dtypes("out") == {torch.bfloat16}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weights nvfp4", "cannot hold .* nearest format that it can is uint4:g32:offset"),
        ("--weights e2m1:g16:scale=e4m3", "use mxfp4"),
        ("--compute int8:g32", "does not round activations"),
    ],
)
def test_what_mlx_lacks_is_refused_before_any_work(run, options, message):
    save_tiny_model("source")
    status, _, err = run("quantize", "source", "--to", "mlx", "-o", "out", *options.split())
    assert status
    assert re.search(message, err)
    assert "estimated" not in err


@pytest.mark.parametrize(
    ("settings", "without", "message"),
    [
        ({"bits": 8}, None, "should have shape"),
        ({"bits": 2, "group_size": 64}, None, "but the config says"),
        ({"mode": ["x"]}, None, "no format with mode"),
        ({}, "model.norm.weight", "lacks its tensor model.norm.weight"),
        ({}, "model.embed_tokens.biases", "biases is missing"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, settings, without, message):
    export(tiny_model(num_hidden_layers=1), source := tmp_path / "source")
    config, tensors = config_of(source), load_file(source / "model.safetensors")
    del config["fewbits_version"]
    config["quantization"] |= settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({k: x for k, x in tensors.items() if k != without}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        fb.load_model(tmp_path)
