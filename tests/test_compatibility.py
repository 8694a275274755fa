"""What earlier releases saved must open. Never regenerate these files: add a folder instead."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import relative_error
from tiny import logits

import fewbits as fb
from fewbits.numeric.versions import VERSION

FIXTURES = Path(__file__).parent / "fixtures"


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
    assert torch.equal(pickled.dequantize(), expected["tensors/int4:g128:asym"])


def test_model(isa, folder):
    expected, model = load_file(folder / "expected.safetensors"), fb.load_model(folder / "model")
    # Another processor may round an activation to the neighbouring int8 code.
    assert relative_error(logits(model, expected["ids"]), expected["logits"]) < 5e-3


def test_recipe(folder):
    assert fb.Recipe.load(folder / "recipe.toml").overrides["*.k_proj"] == fb.Format(
        "int4:g16:asym"
    )


def test_optimizer_state(isa, folder):
    saved = torch.load(folder / "optimizer.pt", weights_only=True)
    parameters = [torch.nn.Parameter(torch.zeros_like(each)) for each in saved["after"]]
    optimizer = fb.training.AdamW([{"params": parameters[i : i + 2]} for i in range(0, 8, 2)])
    optimizer.load_state_dict(saved["optimizer"])
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    torch.testing.assert_close([p.detach() for p in parameters], saved["after"], rtol=1e-5, atol=0)
