"""The table of parts, and the code that loops over it."""

import copy

import gguf
import numpy as np
import pytest
import torch
from support import FORMATS

import fewbits as fb
from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.kernels.base.packing import pack
from fewbits.kernels.storage import encoded
from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.storage.transform import InputTransform
from fewbits.numeric import parts
from fewbits.numeric.parts import ScaleLevel
from fewbits.tensors.core.weights import from_storage, storage_of


@pytest.mark.parametrize("shape", [(), (0, 5), (5, 0), (70,), (5, 70), (3, 17, 40)], ids=str)
def test_the_table_predicts_what_quantize_stores(shape):
    def layout(stored):
        return [(name, part.shape, part.dtype) for name, part in stored.parts.items()]

    for format in FORMATS:
        stored = storage_of(fb.quantize(torch.randn(shape), format))
        assert layout(stored) == layout(Encoded.empty(stored.format, shape, "meta")), format


@pytest.mark.parametrize("format", ["int4:g32:asym", "nvfp4", "mxfp6", "e4m3:16x32", "int8:tensor"])
def test_plain_arrays_give_back_the_same_bytes(format):
    q = fb.quantize(torch.randn(20, 70), format)
    again = storage_of(assemble(take_apart(q)))
    torch.testing.assert_close(again.parts, storage_of(q).parts, rtol=0, atol=0)


def test_transforming_the_input_equals_undoing_the_transform_on_the_weight():
    transform = InputTransform(torch.randperm(8).int())
    x, stored = torch.randn(2, 3, 8), torch.randn(5, 8)
    torch.testing.assert_close(transform.apply(x) @ stored.T, x @ transform.undo(stored).T)


@pytest.fixture
def two_levels(monkeypatch):
    """Gives a format the two levels of GGUF's Q4_K, by changing only the table."""
    levels = (
        ScaleLevel((1, 32), fb.uint6, "scale", "offset"),
        ScaleLevel((1, 256), fb.float16, "outer_scale", "outer_offset"),
    )
    monkeypatch.setattr(parts, "PART_NAMES", (*parts.PART_NAMES, "outer_offset"))
    monkeypatch.setattr(parts, "_table", parts._table.__wrapped__)
    monkeypatch.setattr(encoded, "_specs_of", encoded._specs_of.__wrapped__)
    for module in parts, encoded:
        monkeypatch.setattr(module, "scale_levels", lambda format: levels)
    return fb.Format("uint4:g32:offset")


def test_a_new_level_of_scales_needs_only_entries(two_levels, tmp_path):
    codes, (scale, offset) = torch.randint(16, (6, 512)), torch.randint(64, (2, 6, 16))
    outer_scale, outer_offset = torch.randn(2, 6, 2).half()
    stored = {
        "codes": pack(codes, 4),
        "scale": pack(scale, 6),
        "offset": pack(offset, 6),
        "outer_scale": outer_scale.view(torch.uint8),
        "outer_offset": outer_offset.view(torch.uint8),
    }
    q = from_storage(Encoded(two_levels, (6, 512), parts=stored))

    def per_column(inner, outer):
        return inner.repeat_interleave(32, 1) * outer.float().repeat_interleave(256, 1)

    values = codes * per_column(scale, outer_scale) + per_column(offset, outer_offset)
    fb.save_tensors({"q": q}, tmp_path / "t")
    for same in q, q.to(fb.tiled), copy.deepcopy(q), fb.load_tensors(tmp_path / "t")["q"]:
        assert torch.equal(same.dequantize(), values)
    for index, stays_packed in (np.s_[2:5], True), (np.s_[:, 256:], True), (np.s_[:, 32:96], False):
        assert torch.equal(q[index].clone() + 0, values[index])
        assert isinstance(q[index].clone(), fb.Tensor) == stays_packed
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]
    assert q.nbytes == q.to("meta").nbytes == q.numel() // block * block_bytes
