"""GGUF's block types against the gguf package's own decoder."""

import gguf
import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.gguf.file import blocks
from fewbits.gguf.file.layouts import FORMATS, unpack_blocks

Type = gguf.GGMLQuantizationType
each_type = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)


def random_blocks(kind, rows=6, cols=768):
    """Returns rows of random blocks, without those that decode to NaN or infinity."""
    (block, size), rng = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(kind)
    drawn = rng.integers(0, 256, (4 * rows * cols // block, size), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(drawn, kind)).all(1)
    if kind == Type.MXFP4:
        is_finite &= (drawn[:, 0] > 1) & (drawn[:, 0] < 250)
    return drawn[is_finite][: rows * cols // block].reshape(rows, -1)


@each_type
def test_any_bytes_are_read_at_their_size_and_written_back_to_the_bit(kind):
    stored = random_blocks(kind)
    packed = assemble(unpack_blocks(kind, stored))
    assert np.array_equal(packed.dequantize().numpy(), gguf.dequantize(stored, kind))
    assert packed.nbytes == stored.nbytes
    for layout in fb.packed, fb.tiled:
        written_kind, written = blocks.write(take_apart(packed.to(layout)))
        assert written_kind == kind
        assert np.array_equal(written, stored)


@each_type
@pytest.mark.parametrize("method", ["nearest", "search"])
def test_ggml_decodes_what_was_quantized(kind, method):
    x = torch.randn(5, 512, generator=torch.Generator().manual_seed(0)) * 0.02
    x[1], x[2], x[3, :256] = 0, x[2].abs() + 0.1, x[3, :256] * 1e-3
    packed = fb.quantize(x, FORMATS[kind], method)
    written_kind, written = blocks.write(take_apart(packed))
    assert written_kind == kind
    assert np.array_equal(gguf.dequantize(written, kind), packed.dequantize().numpy())
