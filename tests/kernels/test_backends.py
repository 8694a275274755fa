"""Compares the compiled kernels with the reference in plain torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FORMATS, assert_identical, assert_same_storage, on_backend

import fewbits as fb
from fewbits.kernels import _core, cpu
from fewbits.kernels.backends import REFERENCE
from fewbits.kernels.base.interface import Scaling


def quantized_on(backend, x, format):
    with on_backend(backend):
        q = fb.quantize(x, format)
        return q, q.dequantize()


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_and_decode(native_isa, format):
    x = torch.randn(37, 1100) * torch.logspace(-3, 2, 37)[:, None]
    (ours, decoded), (expected, values) = (
        quantized_on(b, x, format) for b in (native_isa, "reference")
    )
    assert_same_storage(ours, expected)
    assert_identical(decoded, values)


@pytest.mark.parametrize("backend", cpu.BACKENDS)
@given(st.sampled_from(FORMATS), st.integers(1, 40), st.integers(1, 140), st.integers(-30, 3))
def test_any_shape_and_magnitude(backend, format, rows, cols, exponent):
    x = torch.randn(rows, cols, generator=torch.Generator().manual_seed(cols)) * 10.0**exponent
    (ours, decoded), (expected, values) = (
        quantized_on(b, x, format) for b in (backend, "reference")
    )
    assert_same_storage(ours, expected)
    with on_backend(backend):
        assert_identical(ours.to(fb.tiled).dequantize(), values)
    assert_identical(decoded, values)


@pytest.mark.parametrize("backend", cpu.BACKENDS)
@pytest.mark.parametrize("dtype", [fb.int4, fb.nf4, fb.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("group", [7, 32, 700])
def test_residuals(backend, dtype, group):
    x, importance = torch.randn(5, 1300), torch.rand(1300)
    scaling = Scaling(torch.rand(5, -(-1300 // group)) + 0.2, None, group)
    torch.testing.assert_close(
        cpu.BACKENDS[backend].residuals(x, dtype, scaling, importance),
        REFERENCE.residuals(x, dtype, scaling, importance),
        rtol=1e-4,
        atol=1e-4,
    )


def test_the_thread_count_changes_nothing():
    w, x, before = torch.randn(300, 700), torch.randn(9, 700), torch.get_num_threads()
    results = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        q = fb.quantize(w, "int4", "search")
        results.append(torch.cat([fb.linear(x, q), fb.linear(x, q, compute="int8")]))
    torch.set_num_threads(before)
    assert torch.equal(*results)


def test_an_unknown_instruction_set_is_an_error():
    with on_backend("sse9"), pytest.raises(ValueError, match=r"FEWBITS_ISA.*portable"):
        fb.quantize(torch.ones(4), "int4")


def test_the_core_checks_sizes():
    kernels, element = _core.supported_kernels()[0], _core.integer_element(4, True)
    packed, out = torch.zeros(2, 3, dtype=torch.uint8).numpy(), torch.zeros(2, 64).numpy()
    with pytest.raises(ValueError, match="do not match"):
        kernels.decode(packed, element, None, None, 1, out, 1)
