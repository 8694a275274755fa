"""`quantize` along any axes and in any rounding mode, and `from_codes`, which is its inverse."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from oracles import MODES, rounded
from safetensors import safe_open
from support import FORMATS, assert_identical, assert_same_storage, on_backend
from torch.ao.quantization import PerChannelMinMaxObserver

import fewbits as fb
from fewbits.utils.versions import VERSION_KEY

AXES = [0, 1, -2, (1, 2, 3), (0, 2, 3), (3, 0), (0, 1, 2, 3)]


@pytest.mark.parametrize("channel", [0, 1])
@pytest.mark.parametrize("kernel", [3, 1])
def test_a_scale_for_each_channel_is_that_of_torchs_observer(channel, kernel):
    w = torch.randn(64, 32, kernel, kernel)
    q = fb.quantize(w, "uint8:channel:asym", axis=[i for i in range(4) if i != channel])
    observer = PerChannelMinMaxObserver(channel)
    observer(w)
    scale, zero_point = observer.calculate_qparams()
    assert q.scale.shape == tuple(n if i == channel else 1 for i, n in enumerate(w.shape))
    torch.testing.assert_close(q.scale.flatten(), scale)
    assert torch.equal(q.zero_point.flatten().long(), zero_point.long())
    expected = torch.fake_quantize_per_channel_affine(w, scale, zero_point.int(), channel, 0, 255)
    assert (q.dequantize() - expected).abs().gt(1e-5).float().mean() < 1e-3  # It multiplies by 1/s.
    assert q.nbytes == w.numel() + 5 * len(scale)


@pytest.mark.parametrize("axis", range(3))
def test_groups_run_along_the_axis(axis):
    x = torch.randn(8, 12, 4)
    q = fb.quantize(x, "int8:g4:scale=fp32", axis=axis)
    scale = x.unflatten(axis, (-1, 4)).abs().amax(axis + 1) / 127
    assert torch.equal(q.scale, scale)
    assert torch.equal(q.codes(), (x / scale.repeat_interleave(4, axis)).round().char())
    assert torch.equal(fb.quantize(x, "int8:g4", scale=scale, axis=axis).codes(), q.codes())


@pytest.mark.parametrize("axis", AXES, ids=str)
def test_it_stays_packed_along_any_axes(axis, tmp_path):
    x = torch.randn(6, 5, 4, 3)
    q = fb.quantize(x, "int4:g4:asym", axis=axis)
    fb.save_tensors({"q": q}, tmp_path / "q")
    torch.save(q, pickled := io.BytesIO())
    pickled.seek(0)
    written, assigned = (fb.quantize(-x, "int4:g4:asym", axis=axis) for _ in range(2))
    assigned.data = x
    for twin in (
        q.clone(), copy.deepcopy(q), q.double().float(), q.to(fb.tiled), written.copy_(q), assigned,
        fb.load_tensors(tmp_path / "q")["q"], torch.load(pickled),
        fb.Tensor.from_codes(q.codes(), q.format, q.scale, q.zero_point, axis=axis),
    ):  # fmt: skip
        assert_same_storage(twin, q)
        assert torch.equal(twin.dequantize(), q.dequantize())
    assert (q - x).abs().max() < 0.3


def test_a_release_that_knows_no_strides_refuses_such_a_file(tmp_path):
    for axis, version in ((1, 2), "1"), (0, "3"):
        q = fb.quantize(torch.randn(4, 4, 4), "int8", axis=axis)
        fb.save_tensors({"q": q}, tmp_path / version)
        assert safe_open(tmp_path / version, "pt").metadata()[VERSION_KEY] == version


@pytest.mark.parametrize("mode", MODES)
def test_codes_are_rounded_as_gfloat_rounds(isa, mode):
    x = torch.randn(4, 64)
    q = fb.quantize(x, "mxfp4", rounding=mode)
    scale = fb.quantize(x, "mxfp4").scale.repeat_interleave(32, 1)
    assert np.array_equal((q / scale).numpy(), rounded(fb.float4_e2m1fn, x / scale, mode))


@pytest.mark.parametrize("format", ["int4:g32", "uint3:channel:asym", "nf4", "q4_k", "e4m3:none"])
def test_stochastic_rounding_is_unbiased_and_the_same_on_each_back_end(format):
    x = torch.randn(64).expand(2000, 64)

    def draw():
        generator = torch.Generator().manual_seed(1)
        return fb.quantize(x, format, rounding="stochastic", generator=generator)

    def errors(q):
        return (q.dequantize().mean(0) - x[0]).abs()

    assert errors(draw()).median() < errors(fb.quantize(x, format)).median() / 10
    with on_backend("reference"):
        expected = draw()
    assert_same_storage(draw(), expected)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "fp4", "bf16", "int4"])
def test_rounding_to_odd_takes_the_neighbour_with_an_odd_code(isa, dtype):
    dtype = fb.as_dtype(dtype)
    x = torch.cat([torch.randn(500) * 3, torch.tensor([0, 1, -2, 1e-30, 3.4e38, -3.4e38])]).double()
    if dtype == fb.int4:
        odd = x.trunc() + x.sign() * ((x.trunc() % 2 == 0) & (x != x.trunc()))
        expected = odd.clamp(-8, 7)
    else:
        down, up = (torch.tensor(rounded(dtype, x, mode, True)) for mode in ("down", "up"))
        is_odd = torch.tensor([v / dtype.spacing(v) % 2 == 1 for v in down.tolist()])
        expected = down.where(is_odd, up)
    for source in x, x.float():
        assert fb.cast(source, dtype, "to_odd").tolist() == expected.tolist()
    assert fb.cast([0.1, 0.6], fb.codebook_dtype([0, 0.5, 1]), "to_odd").tolist() == [0.5, 0.5]
    assert fb.cast([2.5, 2.0, -4.5], "int32", "to_odd").tolist() == [3, 2, -5]


@pytest.mark.parametrize("format", FORMATS)
def test_from_codes_is_the_inverse(format):
    q = fb.quantize(torch.randn(2, 18, 70), format)
    made = fb.Tensor.from_codes(q.codes(), format, q.scale, q.zero_point, offset=q.offset)
    assert_identical(made.dequantize(), q.dequantize())
    assert made.format == q.format or q.format.has_super_blocks


def test_from_codes_takes_those_of_torchs_quantizer():
    x = torch.randn(5, 9)
    codes = (x / 0.03).round().add(100).clamp(0, 255).byte()
    q = fb.Tensor.from_codes(codes.numpy(), "uint8:tensor:asym", 0.03, 100)
    torch.testing.assert_close(
        q.dequantize(), torch.fake_quantize_per_tensor_affine(x, 0.03, 100, 0, 255)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.quantize([[1.0]], "int4", axis=2), "axis=2"),
        (lambda: fb.quantize([[1.0]], "int4", axis=(0, -2)), "different axes"),
        (lambda: fb.quantize([[1.0]], "int4", axis="rows"), "axis is an integer"),
        (lambda: fb.quantize([1.0], "int4", rounding="odd"), "to_odd"),
        (lambda: fb.quantize([1.0], "int4", rounding="stochastic", generator=1), "Generator"),
        (lambda: fb.quantize([65510.0], "fp16", rounding="up"), "overflow"),
        (lambda: fb.quantize(torch.ones(64), "tcq2", rounding="up"), "whole rows"),
        (lambda: fb.Tensor.from_codes([8], "int4", 1), "from -8 to 7"),
        (lambda: fb.Tensor.from_codes([1.5], "int4", 1), "integers"),
        (lambda: fb.Tensor.from_codes([1], "int4"), "needs scale="),
        (lambda: fb.Tensor.from_codes([1], "int4", 1, 0), "takes no zero_point="),
        (lambda: fb.Tensor.from_codes([1], "int4", math.inf), "finite"),
        (lambda: fb.Tensor.from_codes([1], "int4", [1, 2]), "shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
