import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from oracles import rounded
from support import assert_identical, on_backend, relative_error
from tiny import logits, tiny_model

import fewbits as fb
from fewbits.numeric.rounding import nearest_code, value_of

SHAPES = [
    ((5,), (5,)), ((5,), (5, 3)), ((4, 5), (5,)), ((4, 5), (5, 3)), ((2, 4, 5), (5, 3)),
    ((4, 5), (2, 5, 3)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 2)), ((0, 5), (5, 3)),
    ((4, 0), (0, 3)), ((4, 5), (5, 0)), ((0, 4, 5), (1, 5, 3)),
]  # fmt: skip


@pytest.mark.parametrize(("a", "b"), SHAPES)
@pytest.mark.parametrize(
    ("compute", "accumulate"),
    [(None, None), ("int8", None), ("tf32", "a100"), (None, "fp16"), ("fp8:g2", "h100")],
)
@pytest.mark.parametrize("packed", ["", "a", "b", "ab"])
def test_shapes_are_torchs(isa, a, b, compute, accumulate, packed):
    a, b = (torch.randint(-1, 2, shape).float() for shape in (a, b))
    operands = (fb.cast(x, "e4m3") if name in packed else x for name, x in (("a", a), ("b", b)))
    torch.testing.assert_close(fb.matmul(*operands, compute, accumulate), a @ b, rtol=0, atol=0.01)


@pytest.mark.parametrize("compute", ["bf16", "tf32", "e4m3:none", "fp4:none"])
def test_an_unscaled_compute_rounds_both_operands(isa, compute):
    a, b = torch.randn(2, 6, 40).double(), fb.quantize(torch.randn(40, 7), "int8")
    dtype = fb.Format(compute).dtype
    expected = torch.from_numpy(rounded(dtype, a) @ rounded(dtype, b.numpy()))
    assert relative_error(fb.matmul(a, b, compute), expected) < 1e-12
    assert relative_error(fb.matmul(a.float(), b, compute), expected) < 1e-6


@pytest.mark.parametrize(
    "compute",
    ["int8:g32", "int4:g16:asym", "fp8:token", "fp8:tensor", "mxfp4", "nvfp4", "nf4", "fp8:4x32"],
)
def test_a_scaled_compute_groups_plain_operands_along_the_sum(isa, compute):
    a, b = torch.randn(6, 70), torch.randn(70, 9)
    x, w = fb.quantize(a, compute).double(), fb.quantize(b.T, compute).double()
    assert relative_error(fb.matmul(a, b, compute), x.dequantize() @ w.dequantize().T) < 1e-6
    stored = fb.quantize(a, "int3")
    expected = stored.dequantize().double() @ w.dequantize().T
    assert relative_error(fb.matmul(stored, b, compute), expected) < 1e-6


@pytest.mark.parametrize("compute", ["int8", "fp8", "fp4:none", "bf16"])
def test_a_nan_reaches_its_outputs_only(isa, compute):
    a, b = torch.randn(3, 64), torch.randn(64, 4)
    a[1, 5], b[40, 2] = math.nan, math.nan
    assert torch.equal(fb.matmul(a, b, compute).isnan(), (a @ b).isnan())


@pytest.mark.parametrize(("value", "expected"), [(127, 516_128), (-128, 524_288)])
@pytest.mark.parametrize("accumulate", [None, "int32", "h100"])
def test_int8_products_give_int32_and_never_saturate(isa, value, expected, accumulate):
    a = torch.full((32, 32), value, dtype=torch.int8)
    for out in fb.matmul(a, a, accumulate=accumulate), fb.linear(a, a, compute="int8"):
        assert out.dtype == torch.int32
        assert (out == expected).all()


def test_long_integer_sums_are_exact(isa):
    a, b = torch.randint(200, 256, (3, 5000)), torch.randint(4, 8, (4, 5000))
    bias = torch.tensor([1, 2, 3, 2**24 + 1])
    out = fb.linear(a.to(torch.uint8), fb.cast(b, "int4"), bias)
    assert torch.equal(out, (a @ b.T + bias).int())
    assert torch.equal(fb.matmul(a * 2**35, b.T), a * 2**35 @ b.T)


def test_the_result_has_the_promoted_dtype():
    x = torch.ones(2, 2)
    for a, b, dtype in (
        (x.half(), x.bfloat16(), torch.float32),
        (x.half(), x.half(), torch.float16),
        (fb.cast(x, "e4m3"), x.to(torch.float8_e5m2), torch.float32),
        (fb.cast(x, "int4"), x.bfloat16(), torch.bfloat16),
        (fb.cast(x, "int4"), fb.cast(x, "uint2"), torch.int32),
        (x.numpy().astype(float), x.tolist(), torch.float64),
    ):
        assert_identical(fb.matmul(a, b), torch.full((2, 2), 2, dtype=dtype))


def summed_with_fractions(x, w, bias, dtype):
    def nearest(exact):
        return Fraction(value_of(dtype, nearest_code(dtype, exact)))

    def dot(row, weights, start):
        total = nearest(Fraction(start))
        for a, b in zip(row, weights, strict=True):
            total = nearest(total + Fraction(a) * Fraction(b))
        return float(total)

    columns = [*zip(w.tolist(), bias.tolist(), strict=True)]
    return [[dot(row, *column) for column in columns] for row in x.tolist()]


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    ["fp16", "bf16", "tf32", "fp64", "e4m3", "e5m2", "fp4", "float14_e6m7", "int4", "int32", "nf4"],
)
def test_an_emulated_sum_is_rounded_after_each_exact_product(isa, name, source):
    x, w, bias = (torch.randn(shape, dtype=source) for shape in [(2, 70), (3, 70), (3,)])
    expected = torch.tensor(summed_with_fractions(x, w, bias, fb.as_dtype(name)), dtype=source)
    assert torch.equal(fb.linear(x, w, bias, accumulate=name), expected)


@pytest.mark.parametrize("source", [torch.float32, torch.float64])
def test_a_tiny_term_breaks_a_tie(isa, source):
    x, w = torch.tensor([[1 + 2**-8]], dtype=source), torch.ones(2, 1, dtype=source)
    bias = torch.tensor([2.0**-100, -(2.0**-100)], dtype=source)
    assert fb.linear(x, w, bias, accumulate="bf16").tolist() == [[1 + 2**-7, 1]]


def test_a_float16_sum_matches_numpy(isa):
    x = torch.rand(3000).half()
    total = np.add.accumulate(x.numpy())[-1]
    assert fb.matmul(x, torch.ones(3000).half(), accumulate="fp16").item() == total


def test_overflow_is_as_in_cast(isa):
    x, ones = torch.tensor([6e4, 6e4, -6e4]), torch.ones(3)
    assert fb.matmul(x, ones, accumulate="fp16").item() == math.inf
    assert fb.matmul(x, ones, accumulate="e4m3").item() == -448
    bytes_ = torch.full((4,), 127, dtype=torch.int8)
    assert fb.matmul(bytes_, bytes_, accumulate="int16").item() == 32767
    with pytest.raises(ValueError, match="overflowed"):
        fb.matmul(bytes_.repeat(2), bytes_.repeat(2), accumulate="fp16")


def test_an_integer_accumulator_sums_the_codes_of_each_group(isa):
    a, b = torch.randn(3, 64), torch.randn(64, 5)
    for compute, accumulate in ("int8:token", "int32"), ("int4:g32:asym", "int16"):
        exact = fb.matmul(a, b, compute)
        assert relative_error(fb.matmul(a, b, compute, accumulate), exact) < 1e-6
    assert relative_error(fb.matmul(a, b, "int8", "int8"), a @ b) > 0.5


def recorded(folder, letter, base):
    (path,) = folder.glob(f"{letter}_*fp32.txt" if base == 2 else f"{letter}_*")
    words = [[int(word, base) for word in line.split()] for line in path.read_text().splitlines()]
    return torch.from_numpy(np.array(words, dtype=np.uint32).view(np.float32))


@pytest.mark.parametrize(
    "case",
    [
        "A100/fp16",
        "A100/bf16",
        "A100/tf32",
        "H100/fp16",
        "H100/bf16",
        "H100/tf32",
        "H100/E4M3",
        "H100/E5M2",
    ],
)
def test_recorded_tensor_cores_match_bit_for_bit(isa, test_data, case):
    folder, (gpu, name) = test_data / "tensor-cores" / case, case.split("/")
    a, b = (recorded(folder, letter, 16) for letter in "ab")
    c, d = (recorded(folder, letter, 2)[:, 0] for letter in "cd")
    bias = torch.zeros_like(c) if name.startswith("E") else c  # FP8 was recorded from zero
    parts = zip(a.split(50), b.split(50), bias.split(50), strict=True)
    ours = torch.cat([fb.linear(*part, f"{name}:none", gpu).diagonal() for part in parts])
    assert len(d) == 1000
    assert torch.equal(ours.view(torch.int32), d.view(torch.int32))


@pytest.mark.parametrize(
    ("compute", "accumulate"),
    [("fp16", "a100"), ("tf32", "a100"), ("bf16", "h100"), ("e5m2:none", "h100"),
     ("fp8:g64", "h100"), ("mxfp4", "h100"), (None, "fp16"), ("int8", "bf16"), ("int8", "int16")],
)  # fmt: skip
@pytest.mark.parametrize("size", [1e-21, 1e-5, 1, 1e19])
def test_native_sums_equal_the_reference(native_isa, compute, accumulate, size):
    x, w = (
        torch.randn(rows, 150) * torch.randn(rows, 150).mul(2).exp() * size for rows in (70, 37)
    )
    x[0], x[1, 3], x[2, 100], w[5, 7], w[6] = 0, math.inf, math.nan, -math.inf, 0
    bias = torch.randn(37) * min(size**2, 1e30)
    ours = fb.linear(x, w, bias, compute, accumulate)
    with on_backend("reference"):
        expected = fb.linear(x, w, bias, compute, accumulate)
    if accumulate == "int16":
        ours, expected = ours.nan_to_num(), expected.nan_to_num()
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


def test_a_tensor_core_chains_its_blocks(isa):
    x, w = torch.randn(1, 48), torch.randn(20, 48)
    total = torch.zeros(20)
    for a, b in zip(x.split(16, 1), w.split(16, 1), strict=True):
        total = fb.linear(a, b, total, "fp16", "h100")[0]
    assert torch.equal(fb.linear(x, w, None, "fp16", "h100")[0], total)


@pytest.mark.parametrize("format", ["fp8:channel", "fp8:tensor", "fp8:32x32"])
def test_a_tensor_core_takes_codes_and_scales_its_sums(isa, format):
    a, b = fb.quantize(torch.randn(4, 32), "fp8:token"), fb.quantize(torch.randn(6, 32), format)
    codes = (q.codes().view(torch.float8_e4m3fn) for q in (a, b.T))
    expected = fb.matmul(*codes, accumulate="h100") * a.scale * b.scale.flatten()
    assert torch.equal(fb.matmul(a, b.T, accumulate="h100"), expected)


@pytest.mark.parametrize("format", ["int4:g32:asym", "int8:g32", "iq4", "mxfp4", "bf16"])
def test_a_tensor_core_takes_other_weights_as_stored(isa, format):
    x, w = torch.randn(4, 100), fb.quantize(torch.randn(6, 100), format)
    ours = fb.linear(x, w, compute="fp8:token", accumulate="h100")
    assert relative_error(ours, fb.linear(x, w, compute="fp8:token")) < 5e-4


def test_a_tensor_core_takes_blocks_in_either_direction(isa):
    a, b = torch.randn(4, 100), fb.quantize(torch.randn(100, 50), "fp8:32x16")
    assert relative_error(fb.matmul(a, b, "fp8:g32", "h100"), fb.matmul(a, b, "fp8:g32")) < 5e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accumulate": "h100"}, "set compute"),
        ({"accumulate": "a100", "compute": "fp8"}, "no 8-bit float"),
        ({"accumulate": "h200"}, "did you mean 'h100'"),
        ({"accumulate": "int8:g32"}, "has scaling"),
        ({"accumulate": "bool"}, "cannot be summed"),
        ({"compute": "int8:none"}, "compute is a float"),
        ({"b": torch.ones(3, 2)}, r"shapes \[2, 2\] and \[3, 2\]"),
        ({"a": torch.ones(2, 2, 2), "b": torch.ones(3, 2, 2)}, "cannot multiply"),
        ({"b": torch.ones(2, 2, device="meta")}, "cpu and meta"),
        (
            {"b": fb.quantize(torch.ones(2, 2), "fp8"), "compute": "fp8", "accumulate": "h100"},
            "transpose",
        ),
    ],
)
def test_wrong_arguments_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        fb.matmul(**{"a": torch.ones(2, 2), "b": torch.ones(2, 2)} | options)


@pytest.mark.parametrize(("a", "b"), SHAPES[:8])
def test_gradients_are_those_of_the_rounded_operands(a, b):
    a, b = torch.randn(a, requires_grad=True), torch.randn(b, requires_grad=True)
    ours = torch.autograd.grad(fb.matmul(a, b, "bf16", "a100").sum(), (a, b))
    exact = fb.cast(a, "bf16").float().detach(), fb.cast(b, "bf16").float().detach()
    exact = [each.requires_grad_() for each in exact]
    torch.testing.assert_close(ours, torch.autograd.grad((exact[0] @ exact[1]).sum(), exact))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("recipe", "error"),
    [
        (fb.Recipe("fp32", "fp32", compute="tf32"), 5e-3),
        (fb.Recipe("fp32", "fp32", accumulate="fp16"), 2e-2),
        (fb.Recipe("bf16", accumulate="a100"), 5e-2),
        (fb.Recipe("fp8", compute="fp8:token", accumulate="h100"), 0.3),
        (fb.Recipe(compute="fp8:token", accumulate="h100"), 0.5),
        *((fb.Recipe(weights), 0.6) for weights in ["mxfp4", "nvfp4", "fp8:32x32", "nf4:dq"]),
    ],
    ids=repr,
)
def test_on_a_whole_model(tmp_path, kind, recipe, error):
    model = fb.quantize_model(tiny_model(kind), recipe)
    assert 1e-5 < relative_error(logits(model), logits(tiny_model(kind))) < error
    fb.save_model(model, tmp_path)
    assert torch.equal(logits(fb.load_model(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (fb.Recipe(None, compute="tf32"), "set weights"),
        (fb.Recipe("nf4", compute="fp8", accumulate="h100"), "no instruction"),
        (fb.Recipe("fp8", accumulate="int16"), "need integer"),
    ],
    ids=repr,
)
def test_arithmetic_that_a_model_cannot_have_is_refused(recipe, cause):
    with pytest.raises(ValueError, match=cause):
        fb.quantize_model(tiny_model(), recipe)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_autocast_changes_no_arithmetic(kind):
    a, b = torch.randn(4, 64), torch.randn(64, 8)
    model = fb.quantize_model(tiny_model(kind), fb.Recipe("fp32", "fp32", compute="fp4:none"))
    with torch.autocast("cpu"):
        product, output = fb.matmul(a, b, "fp32"), logits(model)
    assert torch.equal(product, fb.matmul(a, b, "fp32"))
    assert relative_error(output, logits(tiny_model(kind))) > 0.5


def test_a_weight_enters_as_the_dtype_that_it_stands_for(isa):
    x, q = torch.randn(4, 64), fb.quantize(torch.randn(8, 64).bfloat16(), "int8")
    for _ in "first", "again":
        assert relative_error(fb.linear(x, q), x @ q.dequantize().float().T) < 1e-6


def test_a_packed_weights_gradient_uses_the_rounded_activations():
    x, w = torch.randn(4, 64), torch.randn(8, 64, requires_grad=True)
    fb.linear(x, fb.quantize(w, "int8"), compute="int2:token").sum().backward()
    torch.testing.assert_close(w.grad[0], fb.quantize(x, "int2:token").dequantize().sum(0))


def test_a_second_derivative_is_refused():
    y = torch.randn(3, 3, requires_grad=True)
    (first,) = torch.autograd.grad(fb.matmul(y, y.T, "bf16").square().sum(), y, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        first.sum().backward()


def test_int64_sums_are_exact():
    n = torch.tensor([[2**30 + 1]])
    assert fb.matmul(n, n, accumulate="int64").item() == (2**30 + 1) ** 2
