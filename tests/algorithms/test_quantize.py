import math

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from support import FORMATS, assert_identical, assert_same_storage, relative_error

import fewbits as fb

METHODS = ["nearest", "search"]


def test_a_scale_by_hand(isa):
    q = fb.quantize([0.15625], "int8", scale=0.01)
    assert q.codes().tolist() == [16]
    assert q.dequantize().item() == pytest.approx(0.16, rel=1e-7)
    assert q.scale.item() == np.float32(0.01)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_scales_and_zero_points_by_hand_match_torch(isa):
    x, scale = torch.randn(5, 40), 2.0 ** -torch.arange(3.0, 8.0)
    zero_point = torch.tensor([0, 3, 128, 200, 255], dtype=torch.int32)
    q = fb.quantize(x, "uint8:channel:asym", scale=scale, zero_point=zero_point)
    expected = torch.fake_quantize_per_channel_affine(x, scale, zero_point, 0, 0, 255)
    assert torch.equal(q.dequantize(), expected)
    assert q.zero_point.flatten().tolist() == zero_point.tolist()


def test_int8_scales_are_those_of_q8_0(isa):
    x = torch.randn(16, 128)
    blocks = gguf.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0).reshape(16, 4, 34)
    q = fb.quantize(x, "int8:g32")
    np.testing.assert_array_equal(q.scale, blocks[..., :2].copy().view(np.float16)[..., 0])
    # gguf chooses codes before it rounds the scale, so a few differ by one.
    difference = q.codes().numpy().astype(int) - blocks[..., 2:].view(np.int8).reshape(16, 128)
    assert np.abs(difference).max() <= 1
    assert np.abs(difference).mean() < 0.03


def test_iq4_decodes_as_gguf_does(isa):
    q = fb.quantize(torch.randn(8, 32), "iq4", "search")
    codes = q.codes().numpy()
    blocks = np.hstack([q.scale.half().numpy().view(np.uint8), codes[:, :16] | codes[:, 16:] << 4])
    np.testing.assert_array_equal(
        q.dequantize(), gguf.dequantize(blocks, gguf.GGMLQuantizationType.IQ4_NL)
    )


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_codes_match_ml_dtypes(isa, name):
    x = torch.randn(9, 70) * torch.logspace(-4, 4, 9)[:, None]
    q = fb.quantize(x, name)
    assert torch.equal(q.scale, x.abs().amax(1, keepdim=True) / fb.as_dtype(name).max)
    expected = (x / q.scale).numpy().astype(getattr(ml_dtypes, name))
    np.testing.assert_array_equal(q.codes(), expected.view(np.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_floats_match_torch(isa, dtype):
    x = torch.randn(7, 33) * torch.logspace(-9, 3, 7)[:, None]
    q = fb.quantize(x, dtype)
    assert_identical(q.dequantize(), x.to(dtype).float())
    assert q.nbytes == 2 * x.numel()


@pytest.mark.parametrize("format", ["int4:g32", "int4:g32:asym", "int8:channel", "int3:g20"])
def test_nearest_is_within_half_a_step(isa, format):
    x = torch.randn(12, 160) + 0.3
    q = fb.quantize(x, format)
    step = q.scale.repeat_interleave(160 // q.scale.shape[1], 1)
    assert ((q.dequantize() - x).abs() <= step * 0.5001).all()


@pytest.mark.parametrize("format", ["nf4", "iq4", "fp4", "e3m2"])
def test_each_code_is_the_nearest_one(isa, format):
    x = torch.randn(6, 128)
    q = fb.quantize(x, format)
    scale = q.scale.repeat_interleave(128 // q.scale.shape[1], 1)
    grid = torch.tensor(q.storage_dtype.values) * scale[..., None]
    least = (grid - x[..., None]).abs().amin(-1)
    torch.testing.assert_close((q.dequantize() - x).abs(), least, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        ("int4:g32", 4.5),
        ("int8:g32", 8.5),
        ("int4:g128:asym", 4 + 20 / 128),
        ("nf4", 4.25),
        ("fp8", 8 + 32 / 256),
        ("mxfp4", 4.25),
        ("mxfp6", 6.25),
        *((f"int{bits}:none", bits) for bits in range(2, 9)),
    ],
)
def test_nbytes_is_the_real_size(format, bits):
    assert fb.quantize(torch.randn(64, 256), format).nbytes * 8 == bits * 64 * 256


@pytest.mark.parametrize("format", [f for f in FORMATS if fb.Format(f).is_scaled])
def test_search_is_never_worse_than_nearest(format):
    x = torch.randn(32, 200) * torch.randn(32, 200).exp()
    errors = [(fb.quantize(x, format, m).dequantize() - x).square().sum() for m in METHODS]
    assert errors[1] <= errors[0] * 1.00001


def test_search_comes_near_a_brute_force_scan(isa):
    x = torch.randn(200, 32)
    scales = x.abs().amax(1)[:, None, None] / torch.linspace(-10, 10, 1000)[:, None]
    trials = (x[:, None] / scales).round().clamp(-8, 7) * scales
    best = (trials - x[:, None]).square().sum(-1).amin(1).sum()
    q = fb.quantize(x, "int4:g32", "search")
    assert (q.dequantize() - x).square().sum() < best * 1.01
    assert (q.scale < 0).any()


def test_importance_moves_the_error_to_other_columns():
    x, importance = torch.randn(200, 64), torch.ones(64)
    importance[:4] = 1000
    plain = fb.quantize(x, "int4", "search").dequantize()
    weighted = fb.quantize(x, "int4", "search", importance=importance).dequantize()
    assert relative_error(weighted[:, :4], x[:, :4]) < 0.8 * relative_error(plain[:, :4], x[:, :4])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format", FORMATS)
def test_a_zero_row_stays_zero_and_touches_no_other(isa, format, method):
    x = torch.randn(3, 70)
    x[1] = 0
    q = fb.quantize(x, format, method)
    assert (q.dequantize()[1] == 0).all()
    assert q.dequantize().isfinite().all()
    if q.format.block[0] == 1:
        assert torch.equal(q.dequantize()[::2], fb.quantize(x[::2], format, method).dequantize())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format", ["int8", "int4:asym", "nf4", "iq4", "fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("size", [1e-45, 1e-38, 1e-10, 1e6, 3e38])
def test_tiny_and_huge_groups(isa, format, method, size):
    x = torch.full((32,), size) * torch.linspace(-1, 1, 32)
    decoded = fb.quantize(x, format, method).dequantize()
    assert decoded.isfinite().all()
    assert (decoded.double() - x).abs().max() <= x.max() * (1 if size < 1e-30 else 0.3)


def test_scales_that_do_not_fit_are_widened_and_the_format_says_so():
    q = fb.quantize(torch.linspace(-1e6, 1e6, 32), "int4:g32")
    assert str(q.format) == "int4:g32:scale=float32"


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("format", ["int4", "fp8", "bf16"])
def test_non_finite_values_are_refused(isa, format, bad):
    with pytest.raises(ValueError, match="non-finite"):
        fb.quantize([[1.0, bad]], format)


def test_overflow_of_an_unscaled_float_is_refused():
    with pytest.raises(ValueError, match="overflow float16"):
        fb.quantize([1e5], "fp16")


@pytest.mark.parametrize("method", METHODS)
def test_the_input_dtype_changes_no_code(method):
    x = torch.randn(4, 64).bfloat16()
    narrow, wide = fb.quantize(x, "int4", method), fb.quantize(x.float(), "int4", method)
    assert (narrow.dtype, narrow.dequantize().dtype) == (torch.bfloat16, torch.bfloat16)
    assert_same_storage(narrow.to(torch.float32), wide)


@pytest.mark.parametrize("view", [lambda x: x[::2], lambda x: x.T, lambda x: x[:1].expand(3, -1)])
def test_strides_change_no_code(isa, view):
    x = view(torch.randn(64, 128))
    assert_same_storage(fb.quantize(x, "int4"), fb.quantize(x.contiguous(), "int4"))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("format", ["int4:g128", "int5:tensor:asym", "nf4:dq", "fp8:2x3", "bf16"])
@pytest.mark.parametrize("shape", [(2, 130), (3, 5), (0,), (0, 4), (4, 0), (), (7,), (2, 3, 4, 5)])
def test_ragged_shapes(isa, format, shape, method):
    x = torch.randn(shape)
    q = fb.quantize(x, format, method)
    assert q.shape == q.dequantize().shape == q.codes().shape == shape
    torch.testing.assert_close(q.dequantize(), x, rtol=0, atol=0.6)


@pytest.mark.parametrize("format", ["q4_k", "q5_1"])
@pytest.mark.parametrize("shape", [(3, 0), (0, 256)])
def test_an_empty_matrix_has_no_scales_to_search(format, shape):
    assert fb.quantize(torch.randn(shape), format, "search").dequantize().shape == shape


@pytest.mark.parametrize("x", [torch.arange(4), torch.ones(4, dtype=torch.bool), [1, 2]])
def test_indices_and_masks_are_refused(x):
    with pytest.raises(TypeError, match="labels"):
        fb.quantize(x, "int8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "best"}, "unknown method"),
        ({"scale": 0.0}, "finite"),
        ({"scale": [1.0, 2.0, 3.0]}, "shape"),
        ({"zero_point": 1}, "needs scale"),
        ({"scale": 1, "zero_point": 99}, "from -8 to 7"),
        ({"scale": 1, "method": "search"}, "nearest"),
        ({"method": "search", "importance": [1.0]}, "32 columns"),
    ],
)
def test_wrong_arguments_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        fb.quantize(torch.ones(2, 32), "int4", **options)


def test_gradients_pass_straight_through():
    x, weights = torch.randn(3, 32, requires_grad=True), torch.randn(3, 32)
    (fb.quantize(x, "int4") * weights).sum().backward()
    assert torch.equal(x.grad, weights)
