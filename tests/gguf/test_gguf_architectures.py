"""Each architecture through GGUF and back. tests/checks/check_llama_cpp.py runs the same files."""

import gguf
import pytest
from gguf_models import NAMES, float_model, outputs, quantized_for_gguf, write
from support import relative_error
from tiny import byte_tokenizer

import fewbits as fb
from fewbits.inference.adapter import describe_path
from fewbits.modules.meta_model import skeleton_like
from fewbits.workflows.targets import TARGETS

GGUF = TARGETS["gguf"]
QUICK = "gpt2", "gpt_neox", "granitemoe", "gemma3 with vision", "gpt_oss", "qwen3_5", "bert"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive) for x in NAMES]
)
def test_a_model_comes_back_from_its_file(tmp_path, name):
    model = float_model(name)
    outline = GGUF.outline(skeleton_like(model), byte_tokenizer())
    path = write(quantized_for_gguf(model), tmp_path / "m.gguf")
    again = fb.load_model(path)
    assert relative_error(outputs(again), outputs(model)) < 1e-4
    assert describe_path(again) == describe_path(model)
    assert describe_path(again).startswith("fused")

    file = gguf.GGUFReader(path)
    assert outline.header_bytes == file.data_offset
    for planned, tensor in zip(outline.tensors, file.tensors, strict=True):
        assert (planned.name, planned.shape) == (tensor.name, tuple(tensor.shape[::-1]))
        assert tensor.tensor_type.name == ("Q8_0" if planned.parameter else planned.kind.name)
