"""llama.cpp's mixtures, against answers that tests/checks/check_file_types.py recorded from it."""

import json
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from outlines import REAL_SHAPES

from fewbits.errors import InputError
from fewbits.gguf.file.file_types import (
    is_quantized_by_llama_cpp,
    mixture_bytes,
    mixture_types,
)
from fewbits.gguf.file.outline import OutlinedTensor
from fewbits.numeric.file_types import MIXTURES, mixture_named

RECORDED = json.loads(Path(__file__).with_name("mixture_bytes.json").read_text())
SMALL = REAL_SHAPES["SmolLM2-135M"]


@pytest.mark.parametrize("model", REAL_SHAPES)
def test_sizes_are_those_of_llama_cpp(model):
    outline = REAL_SHAPES[model]._replace(header_bytes=64)
    assert {name: mixture_bytes(name, outline) - 64 for name in MIXTURES} == RECORDED[model]


def test_rows_that_do_not_divide_by_256():
    types = mixture_types("Q4_K_M", SMALL)
    names = "token_embd", "blk.0.attn_q", "blk.0.attn_v", "blk.0.ffn_down", "blk.3.ffn_down"
    kinds = [Type.Q8_0, Type.Q5_0, Type.Q8_0, Type.Q6_K, Type.Q4_K]
    assert [types[f"{name}.weight"] for name in names] == kinds


def test_names():
    assert [*map(mixture_named, ["q4_k", "iq4_XS", "90MB"])] == ["Q4_K_M", "IQ4_XS", None]
    assert mixture_types("q3_k", SMALL) == mixture_types("Q3_K_M", SMALL)
    with pytest.raises(InputError, match=r"no mixture 'Q7'.*Q4_K_M"):
        mixture_bytes("Q7", SMALL)
    with pytest.raises(InputError, match="number of layers"):
        mixture_bytes("Q4_0", SMALL._replace(values={}))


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
