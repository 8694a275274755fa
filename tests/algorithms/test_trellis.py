"""The trellis formats, against a decoder written from docs/saved-format.md and against theory."""

import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from support import on_backend, relative_error

import fewbits as fb
from fewbits.algorithms.feedback import basis_for
from fewbits.algorithms.hessians import HessianFactor
from fewbits.algorithms.row_feedback import RowFeedback, output_hessian
from fewbits.algorithms.trellis_feedback import element_variances, error_share, search_with_feedback
from fewbits.kernels.ops.trellis import search_trellis
from fewbits.tensors.core.trellis import rotation_for
from fewbits.tensors.products.plan import plan_of

TRELLISES = ["tcq2", "tcq3", "tcq4", "tcq5"]
TCQ3 = fb.Format("tcq3")
# Signal to noise in dB on a Gaussian: Lloyd and Max's best scalar codebook.
SCALAR = {"tcq2": 9.30, "tcq3": 14.62, "tcq4": 20.22, "tcq5": 26.01}
every_trellis = pytest.mark.parametrize("format", TRELLISES)


def levels_by_hand(codes, dtype, stride=8):
    half, values = 2 ** (dtype.bits - 1), []
    for j, code in enumerate(codes):
        p0, p2, p3, p5 = (
            codes[j - stride * d] // half if j >= stride * d else 0 for d in (0, 2, 3, 5)
        )
        values.append((-1) ** p3 * dtype.levels[2 * (code % half) + (p0 + p2 + p5) % 2])
    return values


def decode_file(path, format):
    with safe_open(path, "pt") as file:
        packed, scale, columns = (file.get_tensor(f"w{x}") for x in ("", ".scale", ".column_scale"))
    dtype, cols, rows = fb.as_dtype(format), len(columns), []
    for row in packed[..., 0]:
        stream = int.from_bytes(bytes(row.tolist()), "little")
        codes = [stream >> dtype.bits * j & 2**dtype.bits - 1 for j in range(cols)]
        rows.append(levels_by_hand(codes, dtype))
    size = math.gcd(cols, 128)
    matrix = torch.zeros(cols, cols, dtype=torch.float64)
    for block, i, k in itertools.product(range(cols // size), range(size), range(size)):
        matrix[block * size + k, i * (cols // size) + block] = (-1) ** (i & k).bit_count()
    return ((torch.tensor(rows) * scale.double()) @ matrix * columns.double()).float()


@every_trellis
@pytest.mark.parametrize("cols", [32, 192, 256])
def test_a_file_holds_what_the_docs_say(native_isa, format, cols, tmp_path):
    q = fb.quantize(torch.randn(19, cols) * torch.rand(cols), format)
    fb.save_tensors({"w": q}, path := tmp_path / "w.safetensors")
    expected = decode_file(path, format)
    assert q.nbytes == 19 * cols * q.storage_dtype.bits // 8 + 2 * (19 + cols)
    for each in q, q.to(fb.tiled), fb.load_tensors(path)["w"], pickle.loads(pickle.dumps(q)):
        assert torch.equal(each.dequantize(), expected)


@every_trellis
def test_the_error_on_a_gaussian_is_between_the_scalar_one_and_the_limit(format):
    x = torch.randn(64, 2048)
    decibels = -20 * math.log10(relative_error(fb.quantize(x, format).dequantize(), x))
    assert SCALAR[format] + 1.3 < decibels < 6.03 * fb.as_dtype(format).bits


def test_a_huge_weight_is_not_clipped():
    """SmolLM2-1.7B has one of 80 standard deviations in a down_proj, on which its logits depend."""
    weight = torch.randn(2048, 8192, generator=torch.Generator().manual_seed(0))
    weight[0, 5] = 80
    rotation, format = rotation_for(weight), fb.Format("tcq4")
    stored = search_with_feedback([(weight[:16], None)], (16, 8192), format, rotation).dequantize()
    assert stored[0, 5] == pytest.approx(80, rel=0.02)
    assert relative_error(stored[1:], weight[1:16]) < 0.085


def test_outliers_and_uneven_rows_and_columns_cost_little():
    x = torch.distributions.StudentT(4).sample((256, 512)) * torch.randn(256, 1).exp()
    x *= torch.randn(512).exp()
    assert relative_error(fb.quantize(x, "tcq4").dequantize(), x) < 0.085


@every_trellis
def test_every_back_end_finds_the_same_codes(native_isa, format):
    x = torch.randn(19, 480)
    with on_backend("reference"):
        expected = fb.quantize(x, format)
    assert torch.equal(fb.quantize(x, format).codes(), expected.codes())


def test_the_search_finds_the_best_of_all_paths(isa):
    dtype, steps = fb.as_dtype("tcq2"), 8
    every = itertools.product(range(4), repeat=steps)
    paths = torch.tensor([levels_by_hand(codes, dtype, 1) for codes in every]).float()
    values, costs = torch.randn(steps, 20) * 32, torch.rand(steps) + 0.1
    codes, errors = search_trellis(values, values, dtype, costs, None)
    levels = torch.tensor([levels_by_hand(row, dtype, 1) for row in codes.T.tolist()])
    assert torch.equal(errors, values - levels.T)
    least = ((paths[:, None] - values.T).square() @ costs).amin(0)
    torch.testing.assert_close(costs @ errors.square(), least)


@every_trellis
@pytest.mark.parametrize("rows", [1, 3, 30])
@pytest.mark.parametrize("cols", [32, 352])
def test_products_and_lookups(isa, format, rows, cols):
    with on_backend(""):
        q = fb.quantize(torch.randn(70, cols), format)
    dense, x, bias = q.dequantize(), torch.randn(rows, cols, requires_grad=True), torch.randn(70)
    expected, gradient = F.linear(x, dense, bias).detach(), torch.randn(rows, 70)
    (y := fb.linear(x, q, bias)).backward(gradient)
    assert relative_error(y.detach(), expected) < 1e-5
    assert relative_error(x.grad, gradient @ dense) < 1e-5
    for compute in "int8:g16", "int8:g128", "int8:token", "bf16":
        assert 1e-4 < relative_error(fb.linear(x.detach(), q, bias, compute), expected) < 0.015
    ids = torch.tensor([69, 0, 1, 2, 33, 2])
    assert torch.equal(F.embedding(ids, q), dense[ids])


def test_emulated_accumulators_and_half_precision():
    q, x = fb.quantize(torch.randn(20, 96), "tcq4"), torch.randn(20, 96)
    expected = x @ q.dequantize().T
    for types in (None, "fp16"), ("int8:g32", "int32"), ("int8:g32", "h100"), ("fp16", "a100"):
        assert relative_error(fb.linear(x, q, None, *types), expected) < 0.01, types
    assert relative_error(fb.linear(x.bfloat16(), q.to(torch.bfloat16)), expected) < 0.01
    assert plan_of(q).forward.is_direct


def test_views_and_writes():
    q = fb.quantize(torch.randn(3, 16, 64), "tcq4")
    before = q.dequantize()
    assert q.scale.shape == (3, 16, 1)
    for view in lambda t: t[1], lambda t: t[:, 2:5], lambda t: t[0, :, 8:40], lambda t: t[2].T:
        assert torch.equal(view(q).dequantize(), view(before))
        x = torch.randn(2, view(before).shape[-1])
        assert relative_error(x @ view(q).mT, x @ view(before).mT) < 1e-5
    q[0, 3] = row = torch.randn(64)
    assert relative_error(q.dequantize()[0, 3], row) < 0.15
    assert torch.equal(q.dequantize()[1:], before[1:])
    assert relative_error(copy.deepcopy(q).mul_(3).dequantize(), 3 * q.dequantize()) < 0.1


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_extreme_magnitudes_and_dead_rows_and_columns(size):
    x = torch.randn(40, 64) * size
    x[3], x[:, 5] = 0, 0
    values = fb.quantize(x, "tcq4").dequantize()
    assert not values[3].any()
    assert (values.double() - x).norm() <= 0.1 * x.double().norm()
    assert fb.quantize(x[:0], "tcq4").dequantize().shape == (0, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.quantize(torch.ones(4, 40), "tcq3"), "multiple of 32, not 40; use int3:g32"),
        (lambda: fb.quantize(torch.full((4, 32), math.nan), "tcq3"), "non-finite"),
        (lambda: fb.quantize(torch.ones(4, 32), "tcq3", scale=1), "takes no scales"),
        (lambda: fb.Format("tcq4:g32"), "with no option but residual"),
        (lambda: fb.cast(torch.ones(32), "tcq4"), "use quantize"),
        (lambda: fb.Recipe(compute="tcq4"), "no compute type"),
        (lambda: fb.Recipe(accumulate="tcq4"), "cannot be summed"),
        (lambda: fb.Recipe(kv_cache="tcq4"), "for a cache"),
        (lambda: fb.quantize_model(torch.nn.Linear(40, 8), "tcq4"), "weight: tcq4 takes rows"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def correlated(samples, cols):
    return torch.randn(samples, cols) @ (
        torch.randn(cols, cols) * 0.93 ** torch.arange(cols)[:, None]
    )


def with_feedback(weight, inputs, by_rows=None):
    rotation = basis_for(weight, TCQ3)
    factor = HessianFactor.of(inputs.T @ inputs, 10**6, rotation)
    shape = tuple(weight.shape)
    return search_with_feedback([(weight, factor)], shape, TCQ3, rotation, by_rows).dequantize()


def test_feedback_lowers_the_error_of_the_outputs_alike_on_every_back_end(native_isa):
    weight, x = torch.randn(24, 512), correlated(1024, 512)
    plain = (x @ (fb.quantize(weight, TCQ3).dequantize() - weight).T).norm()
    error = (x @ (with_feedback(weight, x) - weight).T).norm()
    with on_backend("reference"):
        expected = (x @ (with_feedback(weight, x) - weight).T).norm()
    assert error < 0.25 * plain
    assert float(error / expected) == pytest.approx(1, abs=0.05)


def test_an_input_far_larger_than_the_rest_is_factored_and_served():
    weight, x = torch.randn(24, 256), torch.randn(512, 256)
    x[0, 7] = 1e6
    error = with_feedback(weight, x) - weight
    assert error[:, 7].norm() < 0.1 * error[:, 8].norm()
    assert error.norm() < 0.2 * weight.norm()


def test_a_rotated_factor_solves_as_a_plain_one_does():
    x, rows = correlated(256, 96), torch.randn(5, 96)
    plain, rotated = (HessianFactor.of(x.T @ x, 256, b) for b in (1, basis_for(rows, TCQ3)))
    assert relative_error(rotated.solve(rows), plain.solve(rows)) < 1e-3


def test_feedback_between_rows_gains_what_it_predicts_or_more():
    weight, x = torch.randn(192, 256), torch.randn(2048, 256)
    gradient = torch.cat([correlated(2048, 64).T for _ in range(3)])
    plan = RowFeedback.of(output_hessian(gradient), weight)
    without, within = (gradient.T @ (with_feedback(weight, x, p) - weight) for p in (None, plan))
    assert (within.norm() / without.norm()) ** 2 < plan.gain < 0.7
    assert RowFeedback.of(output_hessian(torch.randn(192, 2048)), weight) is None


@every_trellis
def test_a_budgets_prediction_of_the_error_is_near(format):
    weight = torch.randn(128, 256) * torch.randn(128, 1).exp() * torch.randn(256).mul(0.5).exp()
    predicted = element_variances(weight, torch.arange(128)) * error_share(fb.Format(format), 256)
    actual = (fb.quantize(weight, format).dequantize() - weight).square()
    assert (actual / predicted).mean() == pytest.approx(1, abs=0.05)
