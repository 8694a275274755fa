"""llama.cpp's file types, against answers that tests/checks/check_file_types.py recorded."""

import json
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from outlines import REAL_SHAPES

from fewbits.errors import InputError
from fewbits.gguf.file.file_types import (
    file_bytes,
    is_quantized_by_llama_cpp,
    tensor_types,
)
from fewbits.gguf.file.outline import OutlinedTensor
from fewbits.numeric.file_types import FILE_TYPES, file_type_named

RECORDED = json.loads(Path(__file__).with_name("file_type_bytes.json").read_text())
SMALL = REAL_SHAPES["SmolLM2-135M"]


@pytest.mark.parametrize("model", REAL_SHAPES)
def test_sizes_are_those_of_llama_cpp(model):
    outline = REAL_SHAPES[model]._replace(header_bytes=64)
    assert {name: file_bytes(name, outline) - 64 for name in FILE_TYPES} == RECORDED[model]


def test_rows_that_do_not_divide_by_256():
    types = tensor_types("Q4_K_M", SMALL)
    names = "token_embd", "blk.0.attn_q", "blk.0.attn_v", "blk.0.ffn_down", "blk.3.ffn_down"
    kinds = [Type.Q8_0, Type.Q5_0, Type.Q8_0, Type.Q6_K, Type.Q4_K]
    assert [types[f"{name}.weight"] for name in names] == kinds


def test_names():
    assert [*map(file_type_named, ["q4_k", "iq4_XS", "90MB"])] == ["Q4_K_M", "IQ4_XS", None]
    assert tensor_types("q3_k", SMALL) == tensor_types("Q3_K_M", SMALL)
    with pytest.raises(InputError, match=r"no file type 'Q7'.*Q4_K_M"):
        file_bytes("Q7", SMALL)
    with pytest.raises(InputError, match="number of layers"):
        file_bytes("Q4_0", SMALL._replace(values={}))


@pytest.mark.parametrize(
    ("name", "shape", "is_quantized"),
    [
        ("blk.0.ffn_up_exps.weight", (4, 1, 256), True),
        ("blk.0.ffn_up_exps.bias", (4, 256), False),
        ("blk.0.ffn_gate_inp.weight", (4, 256), False),
        ("blk.0.ffn_gate_inp_shexp.weight", (1, 256), False),
        ("blk.0.attn_q_norm.weight", (8, 256), False),
        ("token_types.weight", (2, 256), False),
    ],
)
def test_what_is_quantized(name, shape, is_quantized):
    assert is_quantized_by_llama_cpp(OutlinedTensor(name, shape, Type.F32, None)) == is_quantized
