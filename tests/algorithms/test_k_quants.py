"""Rounding to formats with two levels of scales, or with offsets."""

import itertools
import math

import pytest
import torch
from support import assert_same_storage, on_backend, relative_error

import fewbits as fb
from fewbits.tensors import Grids, search_grids

# The bits a weight of ggml's block structures.
BITS = {
    "q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625, "iq4_xs": 4.25,
    "q5_1": 6,
}  # fmt: skip
each_format = pytest.mark.parametrize("format", BITS)


@each_format
def test_the_size_is_that_of_ggmls_blocks(format):
    assert 8 * fb.quantize(torch.randn(4, 512), format).nbytes == BITS[format] * 4 * 512


@each_format
def test_the_search_loses_less_than_nearest_in_every_row(format):
    x = torch.randn(6, 512) * torch.logspace(-2, 1, 6)[:, None]
    importance = torch.rand(512) ** 4
    nearest, searched = (
        fb.quantize(x, format),
        fb.quantize(x, format, "search", importance=importance),
    )
    errors = [((q.dequantize() - x).square() * importance).sum(1) for q in (nearest, searched)]
    assert (errors[1] < errors[0]).all()
    # An ideal code of b bits leaves 2^-b of a Gaussian's norm.
    error = relative_error(fb.quantize(x, format, "search").dequantize(), x)
    assert 2 ** -BITS[format] < error < 2.4 * 2 ** -BITS[format]


@each_format
@pytest.mark.parametrize("method", ["nearest", "search"])
@pytest.mark.parametrize("cols", [1, 40, 300])
def test_rows_that_end_within_a_block(format, method, cols):
    x = torch.randn(3, cols)
    x[1] = 0
    values = fb.quantize(x, format, method).dequantize()
    assert relative_error(values, x) < 4 * 2 ** -BITS[format]
    assert not values[1].any()


@each_format
def test_nearest_gives_the_same_codes_on_every_back_end(native_isa, format):
    x = torch.randn(5, 300)
    with on_backend("reference"):
        expected = fb.quantize(x, format)
    assert_same_storage(fb.quantize(x, format), expected)


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_scales_beyond_float16_are_widened(magnitude):
    x = torch.randn(2, 256) * magnitude
    packed = fb.quantize(x, "q4_k")
    assert packed.format == fb.Format("uint4:g32:offset:scale=float32")
    assert relative_error(packed.dequantize(), x) < 0.1


@each_format
def test_a_saved_tensor_comes_back(tmp_path, format):
    packed = fb.quantize(torch.randn(3, 300), format, "search")
    fb.save_tensors({"w": packed}, tmp_path / "w.safetensors")
    assert_same_storage(fb.load_tensors(tmp_path / "w.safetensors")["w"], packed)


def by_hand(x, levels, scale, offset, costs, feedback):
    """Rounds one row of one group under one grid, and returns its cost and values."""
    errors, values = {}, {}
    for j in reversed(range(len(x))):
        wanted = x[j] + sum(feedback[j][k] * error for k, error in errors.items())
        values[j] = min((level * scale + offset for level in levels), key=lambda v: abs(v - wanted))
        errors[j] = wanted - values[j]
    return sum(costs[j] * errors[j] ** 2 for j in errors), [values[j] for j in range(len(x))]


@pytest.mark.parametrize(
    ("dtype", "levels"), [(fb.int3, range(-4, 4)), (fb.uint2, range(4)), (fb.iq4, fb.iq4.values)]
)
def test_the_grid_search_against_a_plain_loop(isa, dtype, levels):
    groups, cols, rows, candidates = 2, 8, 19, 5
    x, costs = torch.randn(groups, cols, rows), torch.rand(groups, cols)
    feedback = torch.randn(groups, cols, cols) / 4
    scale = (torch.rand(groups, candidates, rows) + 0.5) * 4 / (max(levels) - min(levels))
    offset = None if min(levels) < 0 else -2 * torch.rand_like(scale)
    rounded, best = search_grids(x, dtype, Grids(scale, offset), costs, feedback)
    for g, r in itertools.product(range(groups), range(rows)):
        column, known = x[g, :, r].tolist(), (costs[g].tolist(), feedback[g].tolist())
        grids = [
            (float(scale[g, c, r]), 0 if offset is None else float(offset[g, c, r]))
            for c in range(candidates)
        ]
        (_, values), grid = min((by_hand(column, levels, *each, *known), each) for each in grids)
        assert math.isclose(best.scale[g, r], grid[0])
        torch.testing.assert_close(rounded[g, :, r], torch.tensor(values))


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ("int4:g24:scale=int6", "groups of 16, 32, 64 or 128"),
        ("int4:g32:asym:scale=int6", "neither asym nor dq"),
        ("int4:g32:offset:scale=uint6", "unsigned codes"),
        ("e4m3:g32:scale=int6", "integers of up to 8 bits"),
        ("int4:g32:scale=int3", "integer of 4 to 8 bits"),
        ("uint4:channel:offset", "groups of 2 to 128"),
    ],
)
def test_what_cannot_be_stored_is_refused(format, cause):
    with pytest.raises(ValueError, match=cause):
        fb.quantize(torch.randn(2, 256), format)
