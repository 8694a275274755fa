import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import FORMATS, on_backend, relative_error
from torch.profiler import profile

import fewbits as fb
from fewbits.kernels import cpu

INT8_FORMATS = [f for f in FORMATS if "int" in f or f in ("iq4:g32", "mxfp4", "fp4:g32")]


def exact(x, w, bias=None):
    return F.linear(x.double(), w.double(), None if bias is None else bias.double())


@pytest.mark.parametrize("format", FORMATS)
def test_float_compute(isa, format):
    q, bias = fb.quantize(torch.randn(45, 300), format), torch.randn(45)
    for rows in 1, 2, 7, 19:
        x = torch.randn(rows, 300)
        assert relative_error(fb.linear(x, q, bias), exact(x, q.dequantize(), bias)) < 1e-6


@pytest.mark.parametrize("compute", ["int8:g32", "int8:token", "int8:g96", "int8:g16"])
@pytest.mark.parametrize("format", INT8_FORMATS)
def test_int8_compute(isa, format, compute):
    q, bias = fb.quantize(torch.randn(45, 300), format, "search"), torch.randn(45)
    for rows in 1, 2, 7, 27:
        x = torch.randn(rows, 300)
        expected = exact(fb.quantize(x, compute).dequantize(), q.dequantize(), bias)
        assert relative_error(fb.linear(x, q, bias, compute), expected) < 2e-6


def test_int8_compute_rounds_a_float_codebook_to_int8(isa):
    q, x = fb.quantize(torch.randn(20, 128), "nf4"), torch.randn(3, 128)
    table = (torch.tensor(fb.nf4.values) * 127).round() / 127
    w = table[q.codes().long()] * q.scale.repeat_interleave(64, 1)
    expected = exact(fb.quantize(x, "int8").dequantize(), w)
    assert relative_error(fb.linear(x, q, compute="int8"), expected) < 1e-6


@pytest.mark.parametrize("backend", cpu.BACKENDS)
@given(
    st.sampled_from(["int4", "int8:asym", "iq4", "int3:g64", "int8:channel"]),
    st.sampled_from([None, "int8"]),
    st.tuples(st.integers(1, 14), st.integers(1, 70), st.integers(1, 200)),
)
def test_any_shape(backend, format, compute, shape):
    rows, outputs, inputs = shape
    generator = torch.Generator().manual_seed(inputs)
    x, w = torch.randn(rows + outputs, inputs, generator=generator).split([rows, outputs])
    with on_backend(backend):
        q = fb.quantize(w, format)
        expected = exact(fb.quantize(x, compute).dequantize() if compute else x, q.dequantize())
        actual = fb.linear(x, q, compute=compute)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("compute", [None, "int8"])
def test_more_rows_than_a_block(native_isa, compute):
    q, x = fb.quantize(torch.randn(20, 2048), "int4"), torch.randn(531, 2048)
    expected = exact(fb.quantize(x, compute).dequantize() if compute else x, q.dequantize())
    assert relative_error(fb.linear(x, q, compute=compute), expected) < 2e-6


@pytest.mark.parametrize("compute", ["int8:g32", "int8:g64", "int8:token"])
@pytest.mark.parametrize(("unit", "base"), [("amx", "avx512"), ("i8mm", "neon")])
def test_a_matrix_unit_matches_the_dot_products_to_the_bit(unit, base, compute):
    if unit not in cpu.BACKENDS:
        pytest.skip(f"needs a processor with {unit}")

    def product(backend, x, format):
        with on_backend(backend):
            return fb.linear(x, fb.quantize(w, format), compute=compute)

    w = torch.randn(75, 330)
    for format in INT8_FORMATS:
        for rows in 24, 33, 130:
            x = torch.randn(rows, 330)
            assert torch.equal(product(unit, x, format), product(base, x, format)), (format, rows)


@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.parametrize(
    ("x", "w"),
    [((0, 8), (3, 8)), ((2, 8), (0, 8)), ((2, 0), (3, 0)), ((8,), (3, 8)), ((2, 3, 8), (5, 8))],
)
def test_empty_and_batched(isa, x, w, compute):
    x, q, bias = torch.randn(x), fb.quantize(torch.randn(w), "int8"), torch.randn(w[0])
    expected = F.linear(x, q.dequantize(), bias)
    torch.testing.assert_close(fb.linear(x, q, bias, compute), expected, rtol=0, atol=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_unscaled_compute_rounds_both_operands(isa, dtype):
    q, x = fb.quantize(torch.randn(20, 96), "int8"), torch.randn(3, 96)
    expected = exact(x.to(dtype), q.dequantize().to(dtype))
    assert relative_error(fb.linear(x, q, compute=dtype), expected) < 1e-6


def test_a_scaled_compute_quantizes_a_plain_weight(isa):
    x, w = torch.randn(3, 96), torch.randn(20, 96)
    expected = exact(*(fb.quantize(each, "fp8:token").dequantize() for each in (x, w)))
    assert relative_error(fb.linear(x, w, compute="fp8:token"), expected) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_result_has_the_promoted_dtype(dtype):
    q, x = fb.quantize(torch.randn(8, 32).to(dtype), "int4"), torch.randn(2, 32)
    assert fb.linear(x.to(dtype), q).dtype == dtype
    assert fb.linear(x, q).dtype == torch.promote_types(dtype, torch.float32)


@pytest.mark.parametrize("compute", [None, "int8:g32", "int8:token", "fp8:token"])
@pytest.mark.parametrize("format", ["int4", "int8:asym", "nf4"])
def test_zero_tiny_huge_and_non_finite_activations(isa, format, compute):
    q, x = fb.quantize(torch.randn(20, 64), format), torch.randn(6, 64)
    x[0], x[1], x[2], x[3, 5], x[4, 40] = 0, x[1] * 1e-20, x[2] * 1e20, math.nan, math.inf
    out = fb.linear(x, q, compute=compute)
    assert (out[0] == 0).all()
    assert out[3].isnan().all()
    assert not out[4].isfinite().any()
    for row in 1, 2, 5:
        assert relative_error(out[row], exact(x[row], q.dequantize())) < 0.08


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("weight_sign", [1, -1])
@pytest.mark.parametrize("x", [127.0, -127.0])
def test_integer_sums_never_saturate(isa, bits, weight_sign, x):
    extreme = 2 ** (bits - 1) - 1 if weight_sign > 0 else -(2 ** (bits - 1))
    q = fb.quantize(torch.full((32, 256), float(extreme)), f"int{bits}:channel", scale=1)
    out = fb.linear(torch.full((25, 256), x), q, compute="int8:token")
    assert (out == 256 * extreme * x).all()


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "float8_e5m2fnuz", "e2m3", "fp4"])
def test_every_finite_code_multiplies_exactly(isa, name):
    values = torch.tensor(fb.as_dtype(name).values)
    values = values[values.isfinite()]
    q = fb.quantize(values[:, None], f"{name}:none")
    for rows in 1, 3:
        assert torch.equal(fb.linear(torch.ones(rows, 1), q)[0], values)


@pytest.mark.parametrize("compute", [None, "int8", "bf16"])
@pytest.mark.parametrize("format", ["int4", "nf4", "fp8", "bf16"])
def test_no_float_copy_of_the_weight_is_made(native_isa, format, compute):
    q, x = fb.quantize(torch.randn(512, 256), format), torch.randn(2, 256)
    with profile(profile_memory=True) as run:
        fb.linear(x, q, compute=compute)
    assert 0 < max(event.self_cpu_memory_usage for event in run.events()) < 4 * q.numel()


def test_gradients_equal_those_of_the_decoded_weight(isa):
    q = fb.quantize(torch.randn(20, 64), "int4")
    x, bias = torch.randn(2, 3, 64, requires_grad=True), torch.randn(20, requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(F.linear(x, w, bias).square().sum(), (x, bias))
        for w in (q, q.dequantize())
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_the_backward_kernel(native_isa, format):
    q = fb.quantize(torch.randn(150, 75), format).to(fb.tiled)
    for rows in 1, 7, 270:
        x = torch.randn(rows, 150)
        assert relative_error(x @ q, x.double() @ q.dequantize().double()) < 1e-6


@pytest.mark.parametrize("format", ["nf4", "int8:g20:asym", "fp8", "bf16"])
@pytest.mark.parametrize("rows", [1, 17, 270])
def test_bfloat16_products_forward_and_backward(native_isa, format, rows):
    q, x = fb.quantize(torch.randn(151, 259), format), torch.randn(rows, 259)
    w = q.dequantize().bfloat16()
    assert relative_error(fb.linear(x, q, compute="bf16"), exact(x.bfloat16(), w)) < 1e-6
    if q.format.is_scaled:
        x, g = x.bfloat16().requires_grad_(), torch.randn(rows, 151).bfloat16()
        out = F.linear(x, q.to(torch.bfloat16))
        out.backward(g)
        assert relative_error(out.detach(), exact(x.detach(), w)) < 4e-3
        assert relative_error(x.grad, exact(g, w.T)) < 4e-3


def test_torch_products_take_a_packed_weight():
    q, x, bias = fb.quantize(torch.randn(20, 64), "int4"), torch.randn(3, 64), torch.randn(20)
    for product in (
        lambda w: x @ w.T,
        lambda w: torch.addmm(bias, x, w.T, alpha=2, beta=3),
        lambda w: w @ x.T,
        lambda w: x[:, :20] @ w,
        lambda w: F.linear(x[:, :32], w[4:9, 32:]),
        lambda w: F.linear(x[:, :30], w[:, 3:33]),
        lambda w: torch.einsum("bi,oi->bo", x, w),
        lambda w: F.embedding(torch.tensor([[3, 0, 19]]), w),
    ):
        torch.testing.assert_close(product(q), product(q.dequantize()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("index", [20, -1])
def test_an_embedding_index_out_of_range_is_an_error(isa, index):
    q = fb.quantize(torch.randn(20, 64), "int8").to(fb.tiled)
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([index]), q)


def test_wrong_operands_name_the_cause():
    q = fb.quantize(torch.randn(20, 64), "int4")
    with pytest.raises(ValueError, match=r"\[3, 63\] and \[20, 64\]"):
        fb.linear(torch.ones(3, 63), q)
    with pytest.raises(ValueError, match="bias"):
        fb.linear(torch.ones(3, 64), q, torch.ones(19))
