"""vLLM's own code matches the layers of our exports and picks their schemes. This needs no GPU.

vLLM is not installed. FEWBITS_PEER_SOURCES names the folder that holds its unpacked wheel, and
whatever its matching code imports from the rest of vLLM is replaced by a mock.
"""

import ast
import json
import os
import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import transformers
from odd_models import save, vision_model
from safetensors.torch import load_file
from tiny import tiny_model

import fewbits as fb
from fewbits.checkpoints.foreign import vllm as rules

ROOT = Path(os.environ["FEWBITS_PEER_SOURCES"], "vllm/vllm/model_executor")
QUANTIZATION = ROOT / "layers/quantization"
# The class that vLLM builds for each layer of a Llama.
LAYERS = {
    "self_attn.qkv_proj": "QKVParallelLinear",
    "self_attn.o_proj": "RowParallelLinear",
    "mlp.gate_up_proj": "MergedColumnParallelLinear",
    "mlp.down_proj": "RowParallelLinear",
}


def assigned(path, name):
    """The literal values that a file gives to this name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name:
            try:
                yield ast.literal_eval(node.value)
            except ValueError:
                continue


@pytest.fixture(scope="module")
def theirs():
    scope = {"__name__": "peer", "QuantizationConfig": object, "current_platform": MagicMock()}
    scope["current_platform"].get_device_capability().to_int.return_value = 90
    scope["current_platform"].is_xpu.return_value = False
    for name in (
        "utils/config_utils",
        "compressed_tensors/utils",
        "compressed_tensors/compressed_tensors",
    ):
        tree = ast.parse((QUANTIZATION / f"{name}.py").read_text())
        for node in [*tree.body]:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
                tree.body.remove(node)
                for alias in node.names:
                    stub = scope.setdefault(alias.name, MagicMock(name=alias.name))
                    if alias.name.startswith("CompressedTensorsW"):
                        stub.get_min_capability.return_value = 80
                        stub.return_value = MagicMock(
                            kind=alias.name, get_min_capability=lambda: 80
                        )
            elif isinstance(node, ast.ClassDef) and node.name != "CompressedTensorsConfig":
                tree.body.remove(node)
        tree.body[:0] = ast.parse("from __future__ import annotations").body
        exec(compile(tree, name, "exec"), scope)
    return scope["CompressedTensorsConfig"]


def schemes(theirs, folder, prefix="model"):
    """Of the first block and the head, once each is known to agree with the stored tensors."""
    config = theirs.from_config(
        json.loads((folder / "config.json").read_text())["quantization_config"]
    )
    fused = config.packed_modules_mapping = next(
        assigned(ROOT / "models/llama.py", "packed_modules_mapping")
    )
    stored, found = load_file(folder / "model.safetensors"), {}
    head = prefix.removesuffix("model") + "lm_head"
    layers = {f"{prefix}.layers.0.{name}": kind for name, kind in LAYERS.items()}
    for name, kind in (layers | {head: "ParallelLMHead"}).items():
        scheme = config.get_scheme(type(kind, (), {})(), name)
        parent, _, last = name.rpartition(".")
        members = [f"{parent}.{each}".lstrip(".") for each in fused.get(last, [last])]
        assert {f"{member}.weight_scale" in stored for member in members} == {scheme is not None}
        scales = (stored.get(f"{member}.weight_global_scale") for member in members)
        assert len({float(scale) for scale in scales if scale is not None}) <= 1
        found[last] = scheme and scheme.kind.removeprefix("CompressedTensors")
    return found


@pytest.fixture
def export(run, tmp_path):
    def export(model, *options):
        save(model, tmp_path / "source")
        quick = "--method", "nearest", "--max-tokens", 64, "--to", "compressed-tensors"
        status, _, err = run("quantize", "source", "-o", "out", *quick, *options)
        assert status == 0, err
        return tmp_path / "out", err

    return export


def wide_model():
    return tiny_model("qwen2", hidden_size=256, intermediate_size=256, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("options", "scheme"),
    [
        ("", "WNA16"), ("--weights int3:g64", "WNA16"), ("--weights int4:g128:asym", "WNA16"),
        ("--weights int8:tensor", "WNA16"), ("--weights int8:channel", "WNA16"),
        ("--weights int8:channel --compute int8:token", "W8A8Int8"),
        ("--weights int8:tensor --compute int8:token", "W8A8Int8"),
        ("--weights fp8", "W8A16Fp8"), ("--weights fp8:tensor", "W8A16Fp8"),
        ("--weights fp8 --compute fp8:token", "W8A8Fp8"),
        ("--weights fp8:128x128 --compute fp8:g128", "W8A8Fp8"),
        ("--weights nvfp4", "W4A4Fp4"), ("--weights mxfp4", "W4A4Mxfp4"),
        ("--weights mxfp8", "W8A8Mxfp8"), ("--bits 13", "WNA16"),
    ],
)  # fmt: skip
def test_vllm_finds_the_scheme(theirs, export, options, scheme):
    folder, err = export(wide_model(), *options.split())
    found = schemes(theirs, folder)
    assert found.pop("lm_head") is None
    assert {*found.values()} == {scheme}
    assert "no kernel" not in err


@pytest.mark.parametrize("format", ["fp8:g32", "fp8:g128"])
def test_we_warn_where_vllm_finds_none(theirs, export, format):
    folder, err = export(wide_model(), "--weights", format)
    assert "no kernel" in err
    with pytest.raises((NotImplementedError, AttributeError)):  # as it falls through its schemes
        schemes(theirs, folder)


def test_overrides_reach_their_layers_and_the_head(theirs, export, tmp_path):
    overrides = {"lm_head": "int8", "*.down_proj": "fp8", "*.o_proj": None}
    fb.Recipe(embeddings=None, compute=None, overrides=overrides).save(tmp_path / "r.toml")
    found = schemes(theirs, export(wide_model(), "--recipe", "r.toml")[0])
    assert [*found.values()] == ["WNA16", None, "WNA16", "W8A16Fp8", "WNA16"]


def test_the_language_model_of_a_vision_model_is_found(theirs, export):
    found = schemes(theirs, export(vision_model())[0], "language_model.model")
    assert [*found.values()] == ["WNA16"] * 4 + [None]


def test_our_groups_are_marlins():
    (sizes,) = assigned(QUANTIZATION / "utils/marlin_utils.py", "MARLIN_SUPPORTED_GROUP_SIZES")
    assert [
        size for size in range(2, 257) if rules.has_kernel(fb.Format(f"int4:g{size}"))
    ] == sizes[1:]


def test_we_know_every_family_that_vllm_joins():
    """Of the architectures that transformers has under the same name."""
    checked = set()
    for path in (ROOT / "models").glob("*.py"):
        twin = Path(transformers.__file__).parent / f"models/{path.stem}/modeling_{path.stem}.py"
        linear = (
            re.findall(r"self\.(\w+) = \(?\s*nn\.Linear", twin.read_text()) if twin.exists() else []
        )
        for mapping in assigned(path, "packed_modules_mapping") if linear else ():
            for members in mapping.values():
                checked.add(known := tuple(member for member in members if member in linear))
                assert len({*map(rules.fused_family, known)}) <= 1, (path.name, members)
    assert ("q_proj", "k_proj", "v_proj") in checked
