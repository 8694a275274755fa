"""llama.cpp's own quantizer picks the types that we predict. `make llama-cpp` runs this.

Run as a script, this prints its answers for tests/gguf/file_type_bytes.json.
"""

import ctypes
import json
import math
import random
import re
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest
from outlines import REAL_SHAPES, outline

from fewbits.gguf.file.file_types import file_bytes, tensor_types
from fewbits.numeric.file_types import FILE_TYPES

RECORDED = Path(__file__).parents[1] / "gguf/file_type_bytes.json"
ODD_NAMES = [
    *("attn_kv_b", "attn_qkv_gate", "attn_q_a", "attn_gate", "attn_k_norm", "attn_rel_b", "hc_x"),
    *("ssm_in", "ssm_conv1d", "shortconv.conv", "altup_router", "laurel_l", "indexer.k_proj"),
    *("time_mix_w1", "time_mix_decay_w2", "time_mix_key", "indexer.proj", "ffn_gate_tid2eid"),
]
LOG = []


@llama_cpp.llama_log_callback
def keep_log(level, text, data):
    LOG.append(text.decode(errors="replace"))


def stored_bytes(shape, kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * block_bytes


def write_zeros(outlined, path):
    """Writes a sparse file of zeros, and returns the outline with the size of its header."""
    writer = gguf.GGUFWriter(path, outlined.values["general.architecture"])
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    for key, value in outlined.values.items():
        if key != "general.architecture":
            adders[type(value)](key, value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    total = 0
    for name, shape, kind, _ in outlined.tensors:
        size = stored_bytes(shape, kind)
        shape = shape[1:] if shape[0] == 1 else shape  # The quantizer would drop that axis.
        writer.add_tensor_info(name, shape, np.dtype("float32"), size, raw_dtype=kind)
        total += writer.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = writer.ggml_pad(path.stat().st_size, 32)
    with path.open("r+b") as file:
        file.truncate(header + total)
    return outlined._replace(header_bytes=header)


def quantize(outlined, file_type, wide, path=None):
    """Runs the quantizer with an importance matrix of ones. Without a `path` it is a dry run."""
    sizes = {t.name: math.prod(t.shape[:-2]) * t.shape[-1] if path else 1 for t in outlined.tensors}
    ones = np.ones(max(sizes.values()), np.float32)
    pointer = ones.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    entries = [(name.encode(), pointer, size) for name, size in sizes.items()]
    options = llama_cpp.llama_model_quantize_default_params()
    options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    options.nthread, options.dry_run = 1, path is None
    LOG.clear()
    llama_cpp.llama_log_set(keep_log, None)
    failed = llama_cpp.llama_model_quantize(bytes(wide), bytes(path or wide) + b".out", options)
    assert not failed, "".join(LOG[-5:])


def their_types(outlined, file_type, wide):
    quantize(outlined, file_type, wide)
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), .*?(?:\((\w+)\))?$", "".join(LOG), re.M)
    return {name: gguf.GGMLQuantizationType[(new or old).upper()] for name, old, new in lines}


def made_up(seed):
    pick = random.Random(seed).choice
    architecture = pick(["llama", "llama", "qwen2", "olmo", "falcon", "gpt2", "qwen2moe"])
    may_have_experts = architecture in ("llama", "qwen2moe")
    return outline(
        architecture,
        layers=pick([1, 2, 7, 8, 9, 16, 17, 26, 33, 80, 80]),
        width=pick([256, 256, 256, 96, 80]),
        inner=pick([256, 256, 512, 160, 72]),
        heads=8,
        keys=pick([8, 4, 2, 1]),
        vocabulary=100,
        tied=pick([False, True]),
        fused=pick([False, False, True]),
        gated=pick([False, True]),
        experts=pick([0, 2, 4, 8, 8, 9]) if may_have_experts else 0,
        shared=pick([0, 256]),
        dense_layers=pick([0, 0, 1]),
        rows=3,
        more=[pick(ODD_NAMES) for _ in range(pick([0, 3]))],
    )


@pytest.mark.parametrize("case", [*REAL_SHAPES, *range(100)])
def test_types(tmp_path, case):
    outlined = REAL_SHAPES[case] if case in REAL_SHAPES else made_up(case)
    write_zeros(outlined, wide := tmp_path / "wide.gguf")
    for file_type in FILE_TYPES:
        assert tensor_types(file_type, outlined) == their_types(outlined, file_type, wide), (
            file_type
        )
    wide.unlink()


@pytest.mark.parametrize("seed", range(6))
def test_the_size_of_the_file(tmp_path, seed):
    outlined = write_zeros(made_up(seed), wide := tmp_path / "wide.gguf")
    for file_type in FILE_TYPES:
        quantize(outlined, file_type, wide, tmp_path / "file")
        assert file_bytes(file_type, outlined) == (tmp_path / "file.out").stat().st_size, file_type


def their_answers():
    """Returns the bytes of each real model's tensors, with their padding, in each file type."""
    answers = {}
    for model, outlined in REAL_SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_zeros(outlined, wide := Path(scratch, "wide.gguf"))
            for file_type in FILE_TYPES:
                types = their_types(outlined, file_type, wide)
                sizes = (stored_bytes(each.shape, types[each.name]) for each in outlined.tensors)
                total = sum(gguf.GGUFWriter.ggml_pad(size, 32) for size in sizes)
                answers.setdefault(model, {})[file_type] = total
    return answers


def test_the_recorded_answers_are_theirs():
    assert json.loads(RECORDED.read_text()) == their_answers()


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in their_answers().items())
    print("{\n" + ",\n".join(rows) + "\n}")
