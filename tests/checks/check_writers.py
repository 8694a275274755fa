"""GPTQModel and AutoAWQ pack layers with their own code, and we read the values that they do.

Neither is installed. FEWBITS_PEER_SOURCES names the folder that holds their unpacked sources.
"""

import ast
import copy
import enum
import functools
import math
import os
import typing
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
import transformers.pytorch_utils
from test_foreign import GPTQMODEL, read_layer

pytestmark = pytest.mark.filterwarnings("error:this GPTQ model")


def definitions(path, scope, *names):
    """Runs these top-level definitions of a file, or all, without its imports and annotations."""
    tree = ast.parse((Path(os.environ["FEWBITS_PEER_SOURCES"]) / path).read_text())
    kinds = ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign
    body = [node for node in tree.body if isinstance(node, kinds)]
    body = [node for node in body if not names or getattr(node, "name", None) in names]
    tree.body = ast.parse("from __future__ import annotations").body + body
    exec(compile(tree, path, "exec"), scope)


def new_scope(*stubs):
    scope = vars(typing) | {"torch": torch, "t": torch, "nn": torch.nn, "np": np, "math": math}
    return scope | {"__name__": "peer"} | {name: MagicMock() for name in stubs}


@pytest.fixture(scope="module")
def gptqmodel():
    scope = new_scope("setup_logger", "THREADPOOLCTL", "BACKEND", "DEVICE", "PLATFORM", "Lora")
    scope |= {"Enum": enum.Enum, "lru_cache": functools.lru_cache, "copy": copy, "os": os}
    scope |= {"transformers": transformers, "_ConvNd": torch.nn.modules.conv._ConvNd}
    packers = "unpack_cols", "pack_cols", "_unpack_cols_3bit", "_pack_cols_3bit"
    packers += ("_require_int32_words_for_3bit",)
    shifts = "_shift_gptq_qzeros", "_correct_gptq_v1_qzeros", "_revert_gptq_v1_qzeros_correction"
    for path, *names in [
        ("quantization/config.py", "FORMAT", "METHOD"),
        ("utils/planar_packing.py",),
        ("nn_modules/qlinear/__init__.py",),
        ("utils/model_dequant.py", *packers, *shifts),
        (
            "utils/model.py",
            *(f"convert_gptq_{way}_format_module" for way in ("v1_to_v2", "v2_to_v1")),
        ),
        ("quantization/awq/utils/packing_utils.py",),
        ("nn_modules/qlinear/torch_awq.py", "AwqTorchLinear"),
    ]:
        definitions(f"gptqmodel-7.7.0/gptqmodel/{path}", scope, *names)
    scope["BaseQuantLinear"].validate = classmethod(lambda *_, **__: (True, None))  # of kernels
    return scope


def quantized(bits, rows, cols, group, shuffled=False, sym=False):
    """A layer on a grid, its scales, zero points and groups. Its values are exact in float16."""
    index = torch.arange(cols) // (cols if group == -1 else group)
    index = index[torch.randperm(cols)] if shuffled else index
    shape, middle = (rows, int(index.max()) + 1), 1 << bits - 1
    zero = (middle - 0.5 + torch.randn(shape) * middle / 4).round().clamp(0, 2 * middle - 1)
    zero[::5, 0] = 0  # which the first layout cannot simply store less one
    zero = torch.full(shape, float(middle)) if sym else zero
    scale = 2.0 ** -torch.randint(4, 9, shape)
    layer = torch.nn.Linear(cols, rows, bias=False).requires_grad_(False)
    layer.weight.data = (torch.randint(2 * middle, (rows, cols)) - zero[:, index]) * scale[:, index]
    return layer, scale, zero, index.int()


def check_gptq(peer, folder, bits, layout, word=torch.int32, size=(64, 96), group=32, **options):
    layer, *grid = quantized(bits, *size, group, **options)
    sym = options.get("sym", False)
    packed = peer["PackableQuantLinear"](
        bits, group, False, sym, size[1], size[0], False, word, None, None,
        register_buffers=True, format=peer["FORMAT"](layout), enable_wf_unsqueeze=True,
    )  # fmt: skip
    packed.dequant_dtype = torch.int16
    packed.pack_original(layer, *grid)
    if layout == "gptq":
        peer["convert_gptq_v2_to_v1_format_module"](packed, packed)
    stored = copy.deepcopy(packed.state_dict())
    if layout == "gptq":
        peer["convert_gptq_v1_to_v2_format_module"](packed, bits, word)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    ours = read_layer(folder, stored, settings | GPTQMODEL | {"format": layout})[1]
    assert torch.equal(ours, packed.dequantize_weight().T.float())
    assert torch.equal(ours, layer.weight)


@pytest.mark.parametrize(
    "options", [{}, {"sym": True}, {"group": -1}, {"group": 64, "shuffled": True}]
)
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "gptq_p"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_gptq(gptqmodel, tmp_path, bits, layout, options):
    check_gptq(gptqmodel, tmp_path, bits, layout, **options)


@pytest.mark.parametrize("word", [torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptq_in_padded_words_of_each_size(gptqmodel, tmp_path, bits, layout, word):
    check_gptq(gptqmodel, tmp_path, bits, layout, word, size=(21, 99))


@pytest.mark.parametrize("sym", [False, True])
def test_three_bits_with_the_constants_of_earlier_releases(gptqmodel, tmp_path, sym):
    layer, *grid = quantized(3, 64, 96, 32, sym=sym)
    packed = gptqmodel["PackableQuantLinear"](
        3, 32, False, sym, 96, 64, False, torch.int32, None, None, register_buffers=True
    )
    packed.pack_original(layer, *grid)
    packed.pack_dtype = None  # It keeps those constants for words of any type but int32.
    gptqmodel["convert_gptq_v2_to_v1_format_module"](packed, packed)
    settings = {"quant_method": "gptq", "bits": 3, "group_size": 32, "sym": sym} | GPTQMODEL
    assert torch.equal(read_layer(tmp_path, packed.state_dict(), settings)[1], layer.weight)


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("bits", range(2, 9))
def test_awq_by_gptqmodel(gptqmodel, tmp_path, bits, sym):
    layer, *grid = quantized(bits, 40, 96, 32, sym=sym)
    packed = gptqmodel["AwqTorchLinear"](bits, 32, sym, False, 96, 40)
    packed.pack(layer, *grid)
    settings = {"quant_method": "awq", "bits": bits, "zero_point": not sym, "version": "gemm"}
    ours = read_layer(tmp_path, packed.state_dict(), settings | GPTQMODEL)[1]
    theirs = gptqmodel["dequantize_gemm"](packed.qweight, packed.qzeros, packed.scales, bits, 32)
    assert torch.equal(ours, layer.weight)
    assert torch.equal(ours, theirs.T.float())


@pytest.mark.parametrize("group", [32, 96])
def test_awq_by_autoawq(tmp_path, group):
    peer = new_scope() | {"get_best_device": lambda: "cpu"}
    definitions("autoawq-0.2.9/awq/utils/packing_utils.py", peer)
    definitions("autoawq-0.2.9/awq/modules/linear/gemm.py", peer, "WQLinear_GEMM")
    layer, scale, zero, _ = quantized(4, 64, 96, group)
    packed = peer["WQLinear_GEMM"].from_linear(layer, 4, group, False, scale.T, zero.T)
    ours = read_layer(tmp_path, packed.state_dict(), {"quant_method": "awq", "bits": 4})[1]
    theirs = peer["dequantize_gemm"](packed.qweight, packed.qzeros, packed.scales, 4, group)
    assert torch.equal(ours, layer.weight)
    assert torch.equal(ours, theirs.T.float())
