"""GGUF's block types against the gguf package's own decoder."""

import gguf
import numpy as np
import pytest
import strangers
import torch
from support import relative_error

import fewbits as fb
from fewbits.checkpoints.assembly import assemble, take_apart
from fewbits.gguf.file import blocks, grids
from fewbits.gguf.file.layouts import FORMATS, unpack_blocks
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.tensors.products.operands import OperandType
from fewbits.tensors.products.plan import plan_linear

Type = gguf.GGMLQuantizationType
INT8 = as_arithmetic("int8:g32")
each_type = pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
each_grid = pytest.mark.parametrize("kind", grids.LAYOUTS, ids=lambda kind: kind.name)


def random_blocks(kind, rows=6, cols=768):
    """Returns rows of random blocks, without those that decode to NaN or infinity."""
    (block, size), rng = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(kind)
    drawn = rng.integers(0, 256, (4 * rows * cols // block, size), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(drawn, kind)).all(1)
    if kind == Type.MXFP4:
        is_finite &= (drawn[:, 0] > 1) & (drawn[:, 0] < 250)
    if kind == Type.NVFP4:  # Its scales are unsigned.
        drawn[:, :4] &= 0x7F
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


@each_grid
def test_grids_are_held_exactly_in_under_five_bits_and_written_back(kind):
    stored = random_blocks(kind, rows=70, cols=8192)  # This is more than one piece of blocks.
    values, packed = gguf.dequantize(stored, kind), assemble(unpack_blocks(kind, stored))
    ours = packed.dequantize().numpy()
    assert np.array_equal(ours, values)
    assert kind == Type.NVFP4 or ours.tobytes() == values.tobytes()  # gguf has no -0 in FP4.
    assert 8 * packed.nbytes / packed.numel() < 5
    written_kind, written = blocks.write(take_apart(packed.to(fb.tiled)))
    assert written_kind == kind
    # These two have several bytes for some values.
    assert kind in (Type.TQ1_0, Type.NVFP4) or np.array_equal(written, stored)
    assert np.array_equal(gguf.dequantize(written, kind), values)

    if (quant := getattr(gguf.quants, kind.name)).grid is not None:
        entries, size = quant.grid_shape
        magnitudes = packed.codes().numpy().reshape(-1, size).astype(np.int64) >> 1
        assert len(np.unique(magnitudes @ 8 ** np.arange(size))) == entries


@each_grid
def test_the_integer_kernel_rounds_no_grid(kind):
    stored = strangers.random_blocks(kind, 19, 512)
    weight = assemble(unpack_blocks(kind, stored))
    x = torch.randint(-127, 128, (3, 512), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::32] = 127  # Every group's scale is then 1, and the activations are exact.
    assert plan_linear(
        OperandType(torch.float32, weight.format), INT8, x.device
    ).forward.int8_options
    wanted = x.double() @ torch.tensor(gguf.dequantize(stored, kind)).double().T
    assert relative_error(fb.linear(x, weight, compute="int8:g32").double(), wanted) < 1e-6


def test_values_off_the_grid_are_not_written_as_it():
    format = grids.LAYOUTS[Type.IQ2_XXS].format
    packed = fb.quantize(torch.randn(4, 256, generator=torch.Generator().manual_seed(0)), format)
    assert blocks.write(take_apart(packed)) is None


@pytest.mark.parametrize("bits", [0x7C00, 0xFC00, 0x7E00, 0xFFFF])
def test_a_scale_that_is_not_finite_is_refused(bits):
    stored = random_blocks(Type.IQ3_S)
    stored.view(np.uint16)[3, 0] = bits
    with pytest.raises(ValueError, match="NaN or infinite"):
        assemble(unpack_blocks(Type.IQ3_S, stored))


@each_type
@pytest.mark.parametrize("method", ["nearest", "search"])
def test_ggml_decodes_what_was_quantized(kind, method):
    x = torch.randn(5, 512, generator=torch.Generator().manual_seed(0)) * 0.02
    x[1], x[2], x[3, :256] = 0, x[2].abs() + 0.1, x[3, :256] * 1e-3
    packed = fb.quantize(x, FORMATS[kind], method)
    written_kind, written = blocks.write(take_apart(packed))
    assert written_kind == kind
    assert np.array_equal(gguf.dequantize(written, kind), packed.dequantize().numpy())
