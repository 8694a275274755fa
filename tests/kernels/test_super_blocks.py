"""The linear kernels on integer scales under a second level, and on groups of 16."""

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import on_backend, random_codes, relative_error

import fewbits as fb
from fewbits.checkpoints.assembly import assemble
from fewbits.gguf.file.layouts import unpack_blocks
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.storage.encoded import tiled_bytes
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.tensors.core.weights import set_arithmetic, storage_of
from fewbits.tensors.products.plan import has_integer_kernel, plan_of

# Where each type's float16 scales lie in a block.
FLOAT16_BYTES = {
    "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,),
    "IQ4_XS": (0,), "Q5_1": (0, 2),
}  # fmt: skip
Q8_K = "int8:g256:scale=float32"
FORMATS = [
    "q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs", "int8:g16:scale=int5", "int7:g64:scale=uint8",
    "uint3:g128:offset:scale=uint7", "uint8:g64:offset:scale=int4",
]  # fmt: skip


def ggml_weight(name, rows=64, cols=768):
    """Returns a weight of random blocks, and its values as the gguf package decodes them.

    The first rows repeat one byte each, which gives the extreme codes and scales.
    """
    kind, rng = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, cols // block, size), np.uint8)
    blocks[:4] = np.array([0, 0xFF, 0x80, 0x7F], np.uint8)[:, None, None]
    for at in FLOAT16_BYTES[name]:
        halves = rng.normal(size=(rows, cols // block, 1)).astype(np.float16)
        halves[4], halves[5], halves[6] = 65504, 2.0**-24, 0
        blocks[..., at : at + 2] = halves.view(np.uint8)
    stored = blocks.reshape(rows, -1)
    return assemble(unpack_blocks(kind, stored)), torch.tensor(gguf.dequantize(stored, kind))


def assert_product(x, q, values, compute):
    """Checks each output by itself, so that a row of large scales hides no other."""
    with on_backend("reference"):
        entering = (fb.quantize(x, compute).dequantize() if compute else x).double()
    error = fb.linear(x, q, compute=compute) - entering @ values.double().T
    assert (error.abs() <= 2e-6 * entering.abs() @ values.abs().double().T).all()


@pytest.mark.parametrize("name", FLOAT16_BYTES)
def test_products_with_what_ggml_decodes(native_isa, name):
    q, values = ggml_weight(name)
    for rows in 1, 2, 7, 29:
        x = torch.randn(rows, 768)
        x[0, :256], x[-1, 256:512] = 127, -127
        for compute in None, "int8:g32", Q8_K, "int8:token", "int8:g16":
            assert_product(x, q, values, compute)
    tiled, chosen, gradient = q.to(fb.tiled), torch.tensor([63, 1, 4, 5, 32]), torch.randn(9, 57)
    assert torch.equal(F.embedding(chosen, tiled), values[chosen])
    gradient = F.pad(gradient, (7, 0))  # This leaves out the row whose scales would hide the rest.
    assert relative_error(gradient @ tiled, gradient.double() @ values.double()) < 1e-6


@pytest.mark.parametrize("name", FLOAT16_BYTES)
def test_a_tiled_weight_has_the_size_of_its_blocks(native_isa, name):
    q, _ = ggml_weight(name)
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    tiled = storage_of(q.to(fb.tiled))
    assert tiled.tiled_for == native_isa
    assert tiled.nbytes == tiled_bytes(storage_of(q), cpu_backend()) == q.numel() // block * size


@pytest.mark.parametrize("format", FORMATS)
def test_rows_that_end_anywhere(native_isa, format):
    for cols in 7, 16, 40, 130, 272, 1100:
        q = random_codes(format, 37, cols)
        with on_backend("reference"):
            values = q.dequantize()
        tiled = q.to(fb.tiled)
        for name, part in storage_of(tiled).packed().parts.items():
            assert torch.equal(part, storage_of(q).parts[name])
        assert torch.equal(F.embedding(torch.arange(37), tiled), values)
        for rows, compute in (1, None), (1, "int8:g32"), (5, Q8_K), (25, "int8:g32"):
            assert_product(torch.randn(rows, cols), tiled, values, compute)
        gradient = torch.randn(3, 37)
        assert relative_error(gradient @ tiled, gradient.double() @ values.double()) < 1e-6


@pytest.mark.parametrize("format", ["q2_k", "q4_k", "q6_k", "int7:g64:scale=uint8"])
def test_each_matrix_of_a_stack(native_isa, format):
    stack, x = random_codes(format, 3, 32, 600), torch.randn(2, 600)
    values, tiled = stack.dequantize(), stack.to(fb.tiled)
    for index in range(3):
        assert_product(x, tiled[index], values[index], "int8:g32")


@pytest.mark.parametrize("compute", ["int8:g32", Q8_K])
@pytest.mark.parametrize("format", [*FORMATS, "q5_k", "q5_1", "nvfp4", "int4:g16:asym", "nf4:g48"])
def test_the_integer_kernel_is_chosen(native_isa, format, compute):
    q = fb.quantize(torch.randn(4, 512), format)
    set_arithmetic(q, as_arithmetic(compute))
    assert plan_of(q).forward.name == f"{native_isa} int8"
    assert has_integer_kernel(q.format)


@pytest.mark.parametrize("compute", [None, "int8:g32", "int8:g48"])
@pytest.mark.parametrize("format", ["nvfp4", "int4:g16:asym", "uint5:g16:offset", "iq4:g48"])
def test_groups_of_16_with_float_scales(native_isa, format, compute):
    for rows, cols in (1, 48), (1, 300), (3, 40), (27, 300):
        q = fb.quantize(torch.randn(70, cols), format)
        assert_product(torch.randn(rows, cols), q, q.dequantize(), compute)


def test_sums_of_codes_refuse_offsets():
    with pytest.raises(ValueError, match="offsets"):
        fb.linear(torch.ones(1, 256), random_codes("q4_k", 2, 256), None, "int8:g32", "int16")


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("rows", [1, 4, 25])
def test_sums_of_half_a_chunk_never_saturate(native_isa, bits, rows):
    largest = 2**bits - 1
    q = fb.quantize(torch.full((32, 48), float(largest)), f"uint{bits}:g16", scale=1)
    x = torch.tensor([127.0, -127, 127]).repeat_interleave(16).expand(rows, -1)
    assert (fb.linear(x, q, compute="int8:g32") == 16 * 127 * largest).all()


@pytest.mark.parametrize(
    ("format", "compute", "accumulate", "limit"),
    [
        ("q4_k", "bf16", None, 1e-2),
        ("q2_k", "fp8:token", None, 5e-2),
        ("q4_k", None, "float64", 1e-6),
        ("q5_k", "fp16", "a100", 1e-3),
        ("q6_k", "int8:g32", "int32", 1e-2),
        ("iq4_xs", "int8:g32", "h100", 1e-2),
    ],
)
def test_the_slower_routes_multiply_out_both_levels(isa, format, compute, accumulate, limit):
    q, x = random_codes(format, 5, 600), torch.randn(2, 600)
    expected = x.double() @ q.dequantize().double().T
    for weight in q, q.to(fb.tiled):
        assert relative_error(fb.linear(x, weight, None, compute, accumulate), expected) < limit
