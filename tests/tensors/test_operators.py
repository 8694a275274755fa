"""Arithmetic, comparisons and joins of unscaled tensors."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from oracles import finite_values, rounded
from support import assert_identical

import fewbits as fb
from fewbits.numeric.rounding import nearest_code

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.mark.parametrize("op", ARITHMETIC)
@pytest.mark.parametrize(
    ("a", "b", "result"),
    [("e4m3", "e4m3", "e4m3"), ("e5m2", "e5m2", "e5m2"), ("fp4", "fp4", "fp4"),
     ("e4m3", "e5m2", "fp16"), ("e2m3", "e3m2", "e4m3"), ("e8m0", "e4m3", "bf16")],
)  # fmt: skip
def test_every_pair_of_values_is_correctly_rounded(op, a, b, result):
    x, y = finite_values(fb.as_dtype(a))[:, None], finite_values(fb.as_dtype(b))
    y = y[y != 0] if op is operator.truediv and result == "fp4" else y
    actual = op(fb.cast(x, a), fb.cast(y, b))
    assert fb.as_dtype(actual) == fb.as_dtype(result)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(rounded(fb.as_dtype(result), op(x, y)))
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", ARITHMETIC)
@pytest.mark.parametrize("name", ["e4m3", "tf32"])
def test_a_python_number_is_not_rounded_first(op, name):
    dtype, t = fb.as_dtype(name), fb.cast(torch.randn(60).abs() + 0.1, name)
    inverse = {operator.add: operator.sub, operator.mul: operator.truediv}.get(op)
    tie = 1 + dtype.eps / 2
    near_ties = [inverse(tie, v) if inverse else op(v, tie) for v in t.tolist()[:15]]
    for number in 1000, 0.1, 2**-60, *near_ties:
        for actual, exact in (
            (op(t, number), [op(Fraction(v), Fraction(number)) for v in t.tolist()]),
            (op(number, t), [op(Fraction(number), Fraction(v)) for v in t.tolist()]),
        ):
            assert actual.storage_dtype == dtype
            assert actual.tolist() == [dtype.value_of(nearest_code(dtype, e)) for e in exact]


@pytest.mark.parametrize("op", ARITHMETIC[:3])
@pytest.mark.parametrize("name", ["int4", "uint4", "int2"])
def test_integers_wrap_as_in_ml_dtypes(op, name):
    dtype = fb.as_dtype(name)
    x = fb.cast(torch.arange(dtype.min, dtype.max + 1), name)
    actual = op(x[:, None], x).numpy()
    assert actual.dtype.name == name
    np.testing.assert_array_equal(actual, op(x.numpy()[:, None], x.numpy()))


def test_results_follow_promotion():
    e4m3, int4 = fb.cast([1.5, -2.0], "e4m3"), fb.cast([7, -8], "int4")
    for actual, dtype, values in (
        (e4m3 + 10, "e4m3", [12, 8]),
        (e4m3 * torch.tensor(2.0, dtype=torch.float64), "e4m3", [3, -4]),
        (torch.ones(2) - e4m3, "fp32", [-0.5, 3]),
        (e4m3 + torch.ones(2).bfloat16(), "bf16", [2.5, -1]),
        (e4m3 + torch.tensor([1.0, 1.0]).to(torch.float8_e5m2), "fp16", [2.5, -1]),
        (e4m3 * torch.tensor([100, 1000]), "e4m3", [144, -448]),
        (e4m3 * torch.tensor([True, False]), "e4m3", [1.5, 0]),
        (torch.add(e4m3, e4m3, alpha=3), "e4m3", [6, -8]),
        (torch.rsub(e4m3, 1, alpha=2), "e4m3", [-2, 5]),
        (e4m3 * np.float32(2), "e4m3", [3, -4]),
        (-e4m3, "e4m3", [-1.5, 2]),
        (abs(int4), "int4", [7, -8]),
        (int4 + 1, "int4", [-8, -7]),
        (int4 + fb.cast([15, 0], "uint4"), "int5", [-10, -8]),
        (int4 * torch.tensor([2, 2], dtype=torch.int8), "int8", [14, -16]),
        (int4 / 2, "fp32", [3.5, -4]),
        (int4 + 0.5, "fp32", [7.5, -7.5]),
        (fb.cast([1.0, 0.0], "nf4") + 1, "fp32", [2, 1]),
        (e4m3 + fb.quantize(torch.full((2,), 127.0).half(), "int8"), "fp16", [128.5, 125]),
        (torch.cat([e4m3, e4m3[:1]]), "e4m3", [1.5, -2, 1.5]),
        (torch.cat([e4m3, fb.cast([1024], "e5m2")]), "fp16", [1.5, -2, 1024]),
        (torch.cat([int4, fb.cast([15], "uint4")], dim=0), "int5", [7, -8, 15]),
        (torch.cat([e4m3, torch.tensor([17])]), "e4m3", [1.5, -2, 16]),
        (torch.stack([e4m3[0], torch.tensor(0.1).double()]), "fp64", [1.5, np.float32(0.1)]),
        (torch.where(e4m3 > 0, e4m3, 0.3), "e4m3", [1.5, 0.3125]),
        (torch.maximum(e4m3, int4), "e4m3", [7, -2]),
        (e4m3[[1, 1, 0]], "e4m3", [-2, -2, 1.5]),
        (int4[int4 > 0], "int4", [7]),
    ):
        assert (fb.as_dtype(actual), actual.tolist()) == (fb.as_dtype(dtype), values)


@pytest.mark.parametrize("op", COMPARISONS)
def test_comparisons(op):
    x, y = (
        finite_values(fb.float8_e4m3fn)[:, None],
        np.append(finite_values(fb.float8_e5m2), np.nan),
    )
    np.testing.assert_array_equal(op(fb.cast(x, "e4m3"), fb.cast(y, "e5m2")), op(x, y))
    t = fb.cast([0.1, 448], "e4m3")
    assert op(t, 1000).tolist() == [op(0, 1)] * 2
    assert op(fb.cast([7], "int4"), 263).item() == op(7, 263)
    assert op(fb.cast([6], "fp4"), math.nan).item() == op(6, math.nan)


NUMBERS = [
    0.4, 0.5, 1e-4, 1e-300, 0.5 + 2**-50, 7, 263, -249, True, 2**60, 2**60 + 1, 2**60 - 1, 10**400,
    -(10**30), math.inf, math.nan,
]  # fmt: skip


@pytest.mark.parametrize("op", COMPARISONS)
@pytest.mark.parametrize("name", ["e2m1", "e4m3", "e5m2", "e8m0", "tf32", "int4", "uint4", "nf4"])
def test_a_number_is_compared_exactly_in_every_form(op, name):
    """Python compares floats and integers exactly."""
    t, function = fb.cast([0, 0.5, 7, 2.0**60, math.inf], name), getattr(torch, op.__name__)
    for number in NUMBERS:
        expected, forms = [op(value, number) for value in t.tolist()], [number]
        if isinstance(number, float) or abs(number) < 2**63:
            array = np.array(number)
            forms += [array[()], torch.from_numpy(array), torch.from_numpy(array)[None]]
        for other in forms:
            assert op(t, other).tolist() == function(t, other=other).tolist() == expected
            assert op(other, t).tolist() == [op(number, value) for value in t.tolist()]
            assert op(t[1], other).item() == expected[1]


def test_other_comparisons_are_exact_too():
    t, n, near = fb.cast([0.5, 1.0], "e2m1"), fb.cast([7], "int4"), 0.5 + 2**-40
    wide = torch.tensor([near, 1.0], dtype=torch.float64)
    assert (0.5 in t, 0.4 in t, near in t, 263 in n) == (True, False, False, False)
    assert torch.isin(t, wide).tolist() == torch.isclose(t, wide, 0, 0).tolist() == [False, True]
    assert torch.isin(t, near).tolist() == [False, False]
    assert (torch.isin(near, t).item(), torch.isin(263, n).item()) == (False, False)
    assert (torch.allclose(t, wide), t.allclose(wide, rtol=0, atol=0)) == (True, False)
    assert (t.equal(wide), t.equal(t.half())) == (False, True)
    assert torch.searchsorted(t, near).item() == torch.bucketize(near, t).item() == 1
    assert (t.clone().less_(near).tolist(), n.eq_(263).tolist()) == ([1, 0], [0])


def test_in_place_operators_round_once_and_wrap():
    t = fb.cast([1.0, 448.0], "e4m3")
    alias = t[:]
    t += torch.tensor([2**-4 + 2**-26, 100])
    assert (t.storage_dtype, alias.tolist()) == (fb.float8_e4m3fn, [1.125, 448])
    n = fb.cast([7, 1], "int4")
    n[:1] += 1
    assert n.mul_(3).tolist() == [-8, 3]
    with pytest.raises(RuntimeError, match="cannot be written"):
        n /= 2


def test_zero_by_zero_without_nan_is_an_error():
    zero = fb.cast([0.0], "fp4")
    with pytest.raises(ValueError, match="no NaN"):
        zero / zero


def test_conversion_and_reductions():
    t = fb.cast([[448.0, 448.0], [0.5, 1.0]], "e4m3")
    assert_identical(t.to(torch.float16), torch.tensor([[448, 448], [0.5, 1]]).half())
    assert type(t.float()) is type(t.half()) is torch.Tensor
    assert t.sum(1).tolist() == [896, 1.5]
    assert fb.cast([7] * 100, "int4").sum().item() == 700
    assert (float(t[1, 0]), f"{t[1, 0]:.2f}", bool(t[1, 0])) == (0.5, "0.50", True)


@pytest.mark.parametrize("other", [0.3, fb.cast([3.0], "e4m3"), torch.tensor([3.0])], ids=type)
@pytest.mark.parametrize("op", ARITHMETIC)
def test_gradients(op, other):
    x = torch.tensor([0.5, -2.0], requires_grad=True)
    plain = other.dequantize() if isinstance(other, fb.Tensor) else other
    (ours,) = torch.autograd.grad(op(other, fb.cast(x, "e4m3")).sum(), x)
    torch.testing.assert_close(ours, torch.autograd.grad(op(plain, x).sum(), x)[0])


def test_writes_follow_the_storage_dtype():
    def written(values, dtype, write):
        t = fb.cast(values, dtype)
        write(t)
        return t.tolist()

    just_over_a_tie = 1 + 2**-4 + 2**-40
    assert written([0.0], "e4m3", lambda t: t.__setitem__(0, just_over_a_tie)) == [1.125]
    assert written([0.0], "e4m3", lambda t: t.fill_(just_over_a_tie)) == [1.125]
    assert written([1, 2], "int4", lambda t: t.copy_(torch.tensor([200, -200]))) == [7, -8]
    assert written([-8], "int4", torch.Tensor.neg_) == [-8]
    assert written([7, 0], "uint4", torch.Tensor.bitwise_not_) == [8, 15]
    assert (~fb.cast([7, 0], "uint4")).tolist() == [8, 15]


def test_every_way_to_convert_gives_a_plain_tensor():
    t, n = fb.cast([1.0], "e4m3"), fb.cast([1], "int4")
    assert {type(each) for each in (t.type(torch.float32), n.char(), n.byte())} == {torch.Tensor}
    assert np.exp(t) == pytest.approx(math.e, rel=0.05)
    assert torch.add(t, t, out=torch.empty(0)).tolist() == [2]


def test_out_holds_what_the_call_gives_without_it():
    n = fb.cast([-8, 3], "int4")
    for function in torch.abs, torch.neg, lambda t, **out: torch.add(t, 7, **out):
        assert function(n, out=torch.empty(0, dtype=torch.int8)).tolist() == function(n).tolist()
    with pytest.raises(RuntimeError, match="cannot be written"):
        torch.div(n, 2, out=torch.empty(2, dtype=torch.int8))


def test_masked_elements_count_for_nothing():
    t, mask = fb.cast([-6.0, 1.0], "fp4"), torch.tensor([True, False])
    assert torch.masked.softmax(t, 0, mask=mask).tolist() == [1, 0]
    assert torch.where(mask, t, -math.inf).tolist() == [-6, -6]


def test_elements_make_a_tensor():
    t, n = fb.cast([1.5, -2.0], "e4m3"), fb.cast([7, -8], "int4")
    assert torch.tensor([t[1], t[0]]).tolist() == [-2, 1.5]
    assert torch.tensor([n[1], n[0]]).tolist() == [-8, 7]


def test_numpy_does_not_sum_a_product_of_narrow_integers_in_8_bits():
    a, b = fb.cast([[7] * 8], "int4"), fb.cast([[7]] * 8, "int4")
    for result in np.matmul(a, b), np.matmul(a, b.numpy()), np.matmul(a[0], b[:, 0]):
        assert (result.dtype, result.item()) == (np.int32, 392)
    assert np.matmul(a, np.full((8, 1), 0.5)).item() == 28
    assert np.add(a, a).itemsize == 1
