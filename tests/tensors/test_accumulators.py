"""Accumulators with a rounding mode, flushed subnormals or an odd width, against plain loops."""

import numpy as np
import pytest
import torch
from oracles import MODES, rounded
from support import assert_identical, on_backend
from tiny import logits, tiny_model

import fewbits as fb
from fewbits.numeric.rounding import ROUNDING_MODES


def operands(size):
    """Their products, and sums of those with a 16-bit float, are exact in float64."""
    return (torch.randn(shape).mul(size).bfloat16().float() for shape in ((5, 70), (37, 70), 37))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("dtype", "size"), [("fp16", 0.01), ("fp16", 90), ("e4m3", 0.2), ("e5m2", 1)]
)
@pytest.mark.parametrize("flushes", [False, True])
def test_a_float_is_rounded_as_gfloat_rounds(native_isa, dtype, size, mode, flushes):
    (x, w, bias), dtype = operands(size), fb.as_dtype(dtype)

    def round(sums):
        sums = rounded(dtype, sums, mode)
        return np.where(flushes & (abs(sums) < dtype.smallest_normal), 0, sums)

    expected = round(bias.expand(5, -1).numpy())
    for a, b in zip(x.T.double().numpy(), w.T.double().numpy(), strict=True):
        expected = round(expected + np.outer(a, b))
    ours = fb.linear(x, w, bias, accumulate=f"{dtype}:{mode}" + ":FTZ" * flushes)
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("mode", ROUNDING_MODES)
@pytest.mark.parametrize("accumulate", ["fp16:ftz", "e4m3", "float32", "int11", "uint12"])
def test_the_back_ends_agree(native_isa, accumulate, mode):
    x, w, bias = operands(9)
    x[0], x[1, 3], x[2, 5] = x[0] * 1e-5, torch.inf if "int" not in accumulate else 0, 1e9

    def sums():
        torch.manual_seed(1)
        return fb.linear(x * 1.001, w, bias, accumulate=f"{accumulate}:{mode}")

    with on_backend("reference"):
        expected = sums()
    assert_identical(sums(), expected)


def test_stochastic_sums_do_not_stagnate():
    x, w = torch.ones(1, 2000), torch.ones(200, 2000)
    assert (fb.linear(x, w, accumulate="bf16") == 256).all()
    assert abs(fb.linear(x, w, accumulate="bf16:stochastic").mean() - 2000) < 30


@pytest.mark.parametrize("bits", [9, 12, 17, 24, 31])
def test_an_integer_of_any_width_saturates(isa, bits):
    a, b = torch.randint(-128, 128, (3, 90)), torch.randint(-128, 128, (90, 4))
    expected, top = torch.zeros(3, 4, dtype=torch.int64), 1 << bits - 1
    for column, row in zip(a.T, b, strict=True):
        expected = (expected + column.outer(row)).clamp(-top, top - 1)
    assert torch.equal(fb.matmul(a.char(), b.char(), accumulate=f"int{bits}").long(), expected)


@pytest.mark.parametrize(
    ("compute", "accumulate"),
    [
        ("int8:g32", "int16"),
        ("int8:g32", "int14:up"),
        ("int8:g32", "int20"),
        (None, "bf16:toward_zero:ftz"),
    ],
)
def test_a_model_keeps_its_accumulator(compute, accumulate, tmp_path):
    recipe = fb.Recipe("int4", compute=compute, accumulate=accumulate)
    model = fb.quantize_model(tiny_model(num_hidden_layers=1), recipe, "nearest")
    fb.save_model(model, tmp_path / "model")
    assert torch.equal(logits(fb.load_model(tmp_path / "model")), logits(model))
    assert fb.Recipe(**recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("accumulate", "message"),
    [("fp16:sideways", "unknown rounding"), ("int8:g32", "scaling"), ("h100:up", "that GPU"),
     ("int16:ftz", "no subnormals"), ("float64:up", "32 bits"), ("int33", "2 to 32 bits")],
)  # fmt: skip
def test_mistakes_are_named(accumulate, message):
    with pytest.raises(ValueError, match=message):
        fb.matmul([1.0], [1.0], accumulate=accumulate)
