"""What earlier releases saved must open. Never regenerate these files: add a folder instead."""

import hashlib
import json
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import relative_error
from tiny import logits

import fewbits as fb
from fewbits.numeric.recipes import has_override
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


def test_a_residual():
    saved = fb.load_tensors(FIXTURES / "version-3/more/residual.safetensors")
    assert saved["weight"].format == fb.Format("tcq4:residual=1/4")
    assert torch.equal(saved["weight"].dequantize(), saved["values"])


def test_recipe():
    folder = FIXTURES / "version-1"
    assert fb.Recipe.load(folder / "recipe.toml").overrides["*.k_proj"] == fb.Format(
        "int4:g16:asym"
    )


@pytest.mark.parametrize("place", ["version-1", "version-3/more"])
def test_optimizer_state(isa, place):
    saved = torch.load(FIXTURES / place / "optimizer.pt", weights_only=True)
    parameters = [torch.nn.Parameter(torch.zeros_like(each)) for each in saved["after"]]
    optimizer = fb.training.AdamW([{"params": parameters[i : i + 2]} for i in range(0, 8, 2)])
    optimizer.load_state_dict(saved["optimizer"])
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    torch.testing.assert_close([p.detach() for p in parameters], saved["after"], rtol=1e-5, atol=0)


def assert_has_the_recorded_weights(model, name):
    """The digests are the start of the SHA-256 of each parameter's float32 values."""
    values = {key: (p.detach().float() + 0).contiguous() for key, p in model.named_parameters()}
    digests = {
        key: hashlib.sha256(v.numpy().tobytes()).hexdigest()[:16] for key, v in values.items()
    }
    assert digests == DIGESTS[name]


@pytest.mark.parametrize("name", sorted(DIGESTS.keys() - {"whole.pt"}))
def test_shards_experts_column_orders_and_exports(name):
    # The logits of what was exported were recorded in float32.
    is_exported = name == "compressed-tensors" or name.endswith(".gguf")
    model = fb.load_model(MORE / name, compute="none" if is_exported else None)
    expected = load_file(MORE / "expected.safetensors")
    assert_has_the_recorded_weights(model, name)
    assert relative_error(logits(model, expected["ids"]), expected[name]) < 1e-2


class Stub:
    """Takes the place of a private class."""

    def __init__(self, *arguments):
        pass

    def __setstate__(self, state):
        pass


class ValueUnpickler(pickle.Unpickler):
    """Opens the values of a pickle that also has whole modules or caches, which do not last."""

    def find_class(self, module, name):
        is_value = module == "fewbits" or module.startswith("fewbits.numeric") or "Report" in name
        if is_value or not module.startswith("fewbits"):
            return super().find_class(module, name)
        return Stub


def values_in(file):
    module = SimpleNamespace(__name__="pickle", Unpickler=ValueUnpickler)
    return torch.load(file, weights_only=False, pickle_module=module)


def test_the_tensors_in_a_pickle_of_a_whole_model():
    assert_has_the_recorded_weights(values_in(MORE / "whole.pt"), "whole.pt")


def test_values_that_the_first_release_pickled():
    saved = values_in(MORE / "objects.pt")
    expected = load_file(MORE / "expected.safetensors")
    assert relative_error(saved["module"](expected["x"]).detach(), expected["module"]) < 1e-2
    assert saved["report"].tokens == 4
    assert saved["report"].reading in str(saved["report"])
    assert saved["ranges"].is_safe("fp16")
    overrides = {"*.a": "int8", "*": None}
    assert saved["recipe"] == fb.Recipe("nf4:dq", "int8", "bf16", "h100", None, None, overrides)
    values = [fb.int4, fb.bool, fb.nf4, fb.float8_e4m3fn, fb.Format("nvfp4"), fb.tiled]
    assert saved["values"] == values


def test_values_that_the_second_release_pickled():
    saved = torch.load(FIXTURES / "version-2" / "values.pt", weights_only=False)
    model = fb.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 4)), "q4_k", "nearest")
    model.load_state_dict(saved["state_dict"])
    assert torch.equal(model[0].weight.dequantize(), saved["weight"])
    assert saved["report"].tokens == 4
    assert saved["report"].reading in str(saved["report"])
    assert saved["ranges"].is_safe("fp16")
    overrides = {"*.a": "q4_k", "*": None}
    assert saved["recipe"] == fb.Recipe("tcq3", "int8", "bf16", "h100", None, None, overrides)
    assert has_override(saved["recipe"], ["x.a"])
    floats = [fb.nf4, fb.float8_e4m3fn, fb.float_dtype(3, 2), fb.as_dtype("tcq2")]
    assert saved["values"] == [fb.int4, fb.bool, *floats, fb.Format("q4_k"), fb.tiled]


def test_what_the_third_release_added():
    folder = FIXTURES / "version-3" / "more"
    saved = torch.load(folder / "values.pt", weights_only=False)
    assert saved["recipe"] == fb.Recipe("iq4", compute="int8:g32:fold", kv_cache="auto")
    for tensors in saved["tensors"], fb.load_tensors(folder / "strided.safetensors"):
        values = {name: tensor.dequantize() for name, tensor in tensors.items()}
        torch.testing.assert_close(values, saved["values"], rtol=0, atol=0)


@pytest.mark.parametrize("path", ["numeric.layouts\nStorageLayout", "models.report\nReport"])
def test_a_moved_class_is_found_before_fewbits_is_imported(path):
    pickled = f"cfewbits.{path}\n.".encode()
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({pickled})"], check=True)


def test_using_a_recipe_adds_nothing_to_its_pickle():
    recipe = fb.Recipe(accumulate="h100", kv_cache="int8", overrides={"*.a": None, "b": "int8"})
    before = pickle.dumps(recipe)
    assert has_override(recipe, ["x.a"])
    assert pickle.dumps(recipe) == before
    assert pickle.loads(before) == recipe
