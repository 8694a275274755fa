"""What earlier releases saved must open. Never regenerate these files: add a folder instead."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import relative_error
from tiny import logits

import fewbits as fb
from fewbits.utils.versions import VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"
MORE = FIXTURES / "version-1" / "more"
DIGESTS = json.loads((MORE / "digests.json").read_text())


@pytest.fixture(params=range(1, VERSION + 1))
def folder(request):
    return FIXTURES / f"version-{request.param}"


def test_tensors(folder):
    expected = load_file(folder / "expected.safetensors")
    loaded = fb.load_tensors(folder / "tensors.safetensors")
    assert {f"tensors/{name}" for name in loaded} == expected.keys() - {"ids", "logits"}
    for name, tensor in loaded.items():
        assert torch.equal(tensor.dequantize(), expected[f"tensors/{name}"]), name
    pickled = torch.load(folder / "tensor.pt", weights_only=True)
    assert torch.equal(pickled.dequantize(), expected[f"tensors/{pickled.format}"])


def test_model(isa, folder):
    expected, model = load_file(folder / "expected.safetensors"), fb.load_model(folder / "model")
    # Another processor may round an activation to the neighbouring int8 code.
    assert relative_error(logits(model, expected["ids"]), expected["logits"]) < 5e-3


def test_recipe():
    folder = FIXTURES / "version-1"
    assert fb.Recipe.load(folder / "recipe.toml").overrides["*.k_proj"] == fb.Format(
        "int4:g16:asym"
    )


def test_optimizer_state(isa):
    saved = torch.load(FIXTURES / "version-1" / "optimizer.pt", weights_only=True)
    parameters = [torch.nn.Parameter(torch.zeros_like(each)) for each in saved["after"]]
    optimizer = fb.training.AdamW([{"params": parameters[i : i + 2]} for i in range(0, 8, 2)])
    optimizer.load_state_dict(saved["optimizer"])
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    torch.testing.assert_close([p.detach() for p in parameters], saved["after"], rtol=1e-5, atol=0)


def assert_is_the_recorded_model(model, name):
    """The digests are the start of the SHA-256 of each parameter's float32 values."""
    values = {key: (p.detach().float() + 0).contiguous() for key, p in model.named_parameters()}
    digests = {
        key: hashlib.sha256(v.numpy().tobytes()).hexdigest()[:16] for key, v in values.items()
    }
    assert digests == DIGESTS[name]
    expected = load_file(MORE / "expected.safetensors")
    assert relative_error(logits(model, expected["ids"]), expected[name]) < 1e-2


@pytest.mark.parametrize("name", sorted(DIGESTS.keys() - {"whole.pt"}))
def test_shards_experts_column_orders_and_exports(name):
    assert_is_the_recorded_model(fb.load_model(MORE / name), name)


@pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27),
    reason="the pickle holds modules of transformers 5.27, which older releases cannot run",
)
def test_a_pickle_of_a_whole_model(tmp_path):
    model = torch.load(MORE / "whole.pt", weights_only=False)
    assert_is_the_recorded_model(model, "whole.pt")
    assert fb.generate(model, [[1, 2]], 3, min_new_tokens=3).shape == (1, 5)
    fb.save_model(model, tmp_path)
    assert_is_the_recorded_model(fb.load_model(tmp_path), "whole.pt")


def test_pickles_of_modules_caches_reports_and_values():
    saved = torch.load(MORE / "objects.pt", weights_only=False)
    expected = load_file(MORE / "expected.safetensors")
    for name in "module", "prepared":
        assert relative_error(saved[name](expected["x"]).detach(), expected[name]) < 1e-2
    saved["prepared"](expected["x"]).sum().backward()
    saved["optimizer"].step()
    assert fb.quantize_model(saved["prepared"])[0].weight.format == fb.Format("int4")
    assert torch.equal(saved["cache"].layers[0].keys, expected["keys"])
    assert saved["report"].tokens == 4
    assert saved["ranges"].is_safe("fp16")
    overrides = {"*.a": "int8", "*": None}
    assert saved["recipe"] == fb.Recipe("nf4:dq", "int8", "bf16", "h100", overrides=overrides)
    values = [fb.int4, fb.bool, fb.nf4, fb.float8_e4m3fn, fb.Format("nvfp4"), fb.tiled]
    assert saved["values"] == values
