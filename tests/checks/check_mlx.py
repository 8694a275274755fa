"""Checks MLX checkpoints against mlx-lm itself, in both directions. `make peers` runs it."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from architectures import unfused
from mlx_lm import convert, generate, load
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from mlx_models import MODELS, WITH_TOWERS, export, model_of, with_towers
from odd_models import save
from safetensors.torch import save_file
from support import relative_error
from tiny import logits, save_tiny_model, token_ids

import fewbits as fb
from fewbits.checkpoints.foreign.mlx import BITS, GROUPS
from fewbits.checkpoints.sources import weight_bytes
from fewbits.models.export.mlx import usual_bytes
from fewbits.models.mlx.architectures import ARCHITECTURES, language_config
from fewbits.models.mlx.architectures import WITH_TOWERS as KNOWN_TOWERS
from fewbits.models.mlx.config import config_for_mlx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = token_ids(1, 48) % 250  # It is longer than the windows, and holds no image's token.
CASES = [*MODELS, *(f"towers {kind}" for kind in WITH_TOWERS)]
WIDE = {"hidden_size": 128, "intermediate_size": 128}

# mlx-lm reads these as their makers published them, which is not as transformers now saves them.
PUBLISHED = {
    "gpt2": lambda name, x: (name.removeprefix("transformer."), x),
    "gpt_oss": lambda name, x: (f"{name}.weight", x.mT) if x.ndim == 3 else (name, x),
    "gemma4_unified_text": lambda name, x: (f"language_model.{name}", x),
    "qwen3_vl_moe": lambda name, x: (name, x.mT if x.ndim == 3 else x),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), lambda name, x: (name, x)),
}


def built(name):
    model = model_of(*MODELS[name]) if name in MODELS else with_towers(name.split()[1])
    model.load_state_dict({name: x.bfloat16() for name, x in model.state_dict().items()})
    return model


def in_mlx(folder, dtype=None):
    """Returns mlx-lm's logits in float32, after checking the dtype that it would compute in."""
    model, ids = load_model(folder)[0], mx.array(IDS.numpy())
    assert dtype is None or model(ids[:, :2]).dtype == dtype
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(ids)))


def assert_same_logits(theirs, model, tolerance=2e-4):
    error = relative_error(theirs, logits(unfused(model), IDS))
    assert error < tolerance


def converted(model, folder, **options):
    """Saves a model with the keys that published configs have, and has mlx-lm quantize it."""
    source = save(model.bfloat16(), folder / "source")
    if change := PUBLISHED.get(model.config.model_type):
        state = model.state_dict().items()
        tensors = (change(k, x) for k, x in state if k not in model.all_tied_weights_keys)
        save_file({name: x.contiguous() for name, x in tensors}, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    spelled = config_for_mlx(language_config(model.config))
    if "text_config" in config:
        config["text_config"] |= spelled.get("text_config", spelled) | {
            "model_type": config["text_config"]["model_type"]
        }
        config["vocab_size"] = spelled["vocab_size"]
    else:
        config = spelled
    (source / "config.json").write_text(json.dumps(config))
    convert(str(source), folder / "theirs", quantize=True, **options)
    return folder / "theirs"


def test_every_architecture_has_a_case():
    assert {kind for kind, _ in MODELS.values()} == {*ARCHITECTURES}
    assert {*WITH_TOWERS} == {*KNOWN_TOWERS}


@pytest.mark.parametrize("name", CASES)
def test_mlx_lm_runs_ours(name, tmp_path):
    model = export(built(name), tmp_path / "ours")
    assert_same_logits(theirs := in_mlx(tmp_path / "ours", mx.bfloat16), model)
    assert_same_logits(theirs, fb.load_model(tmp_path / "ours", compute="none"))


@pytest.mark.parametrize("name", CASES)
def test_we_run_mlx_lms(name, tmp_path):
    folder = converted(built(name), tmp_path, q_group_size=32)
    assert_same_logits(in_mlx(folder), fb.load_model(folder, compute="none"))


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gpt_oss", "towers gemma3"])
def test_the_default_budget_is_no_more_than_mlx_lms_size(name, tmp_path):
    model = built(name)
    assert 0.8 < usual_bytes(model) / weight_bytes(converted(model, tmp_path)) <= 1


AFFINE = [f"uint{bits}:g{group}:offset" for bits in BITS for group in GROUPS]


@pytest.mark.parametrize("weights", [*AFFINE, "int4:g64", "int3:g32:asym", "mxfp4", "mxfp8"])
def test_mlx_lm_runs_each_format(weights, tmp_path):
    model = export(model_of("mixtral", WIDE), tmp_path / "ours", weights)
    assert_same_logits(in_mlx(tmp_path / "ours", mx.bfloat16), model)


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
def test_we_run_each_mode(mode, tmp_path):
    folder = converted(model_of("mixtral", WIDE), tmp_path, q_mode=mode)
    assert_same_logits(in_mlx(folder), fb.load_model(folder, compute="none"))


def test_we_read_experts_with_global_scales(tmp_path):
    model, config = load_model(converted(model_of("mixtral", WIDE), tmp_path).parent / "source")
    model, config = quantize_model(model, config, None, None, "nvfp4", global_scale=True)
    save_model(tmp_path, model)
    save_config(config, tmp_path / "config.json")
    # MLX multiplies by them only on a GPU, so this compares the values.
    layer = model.layers[0].block_sparse_moe.switch_mlp.down_proj
    ours = fb.load_model(tmp_path).model.layers[0].mlp.experts.down_proj.dequantize()
    for index, values in enumerate(ours):
        theirs = mx.dequantize(
            *(layer.weight[index], layer.scales[index]),
            mode="nvfp4",
            global_scale=layer.global_scale[index],
            dtype=mx.float32,
        )
        assert relative_error(values, torch.from_numpy(np.array(theirs))) < 1e-6


def test_we_run_a_mix_in_which_gate_and_up_differ(tmp_path):
    def choose(path, _):
        formats = {"gate_proj": (3, 128), "up_proj": (6, 32), "v_proj": (8, 64)}
        bits, group = formats.get(path.rpartition(".")[2], (5, 64))
        return "o_proj" not in path and {"bits": bits, "group_size": group}

    folder = converted(model_of("mixtral", WIDE), tmp_path, quant_predicate=choose)
    assert_same_logits(in_mlx(folder), fb.load_model(folder, compute="none"))


@pytest.mark.parametrize(
    ("options", "dtype"), [([], mx.bfloat16), (["--activations", "fp16"], mx.float16)]
)
def test_the_command_writes_what_mlx_lm_generates_with(run, tmp_path, options, dtype):
    save_tiny_model("source")
    status, _, err = run("quantize", "source", "--to", "mlx", "-o", "ours", *options)
    assert status == 0, err
    assert_same_logits(in_mlx(tmp_path / "ours", dtype), fb.load_model("ours", compute="none"))
    convert("source", "theirs", quantize=True)
    assert weight_bytes("ours") <= weight_bytes("theirs")
    assert generate(*load("ours"), "A tensor", max_tokens=4)


@pytest.mark.parametrize("weights", ["int4:g32", "int4:g32:asym"])
def test_an_exact_conversion_runs_in_float32(run, tmp_path, weights):
    recipe = fb.Recipe(weights, None, compute=None, kv_cache=None)
    fb.save_model(model := fb.quantize_model(built("qwen3_5_moe"), recipe, "nearest"), "ours")
    status, _, err = run("convert", "ours", "--to", "mlx", "-o", "mlx")
    assert status == 0, err
    assert_same_logits(in_mlx(tmp_path / "mlx", mx.float32), model)
