"""MX, NVFP4, double quantization and NF4 against their definitions and their makers' code."""

import bitsandbytes.functional as bnb
import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from support import relative_error

import fewbits as fb


@pytest.mark.parametrize(
    ("format", "info"),
    [
        ("mxfp4", formats.format_info_mxfp4_e2m1),
        ("mxfp6", formats.format_info_mxfp6_e2m3),
        ("mxfp8", formats.format_info_mxfp8_e4m3),
        ("e5m2:g32:scale=e8m0", formats.format_info_mxfp8_e5m2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mx_matches_gfloat(isa, format, info):
    x = torch.randn(12, 32) * torch.logspace(-39, 37, 12)[:, None]
    x[0], x[6, 0] = 0, 7.9
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.double().numpy()
    ]
    np.testing.assert_array_equal(fb.quantize(x, format).numpy(), expected)


def test_nvfp4_follows_its_definition(isa):
    x = (torch.randn(8, 4, 16) * torch.rand(8, 4, 1).add(0.01)).numpy()
    outer = np.abs(x).max() / np.float32(448 * 6)
    inner = (np.abs(x).max(-1, keepdims=True) / 6 / outer).astype(ml_dtypes.float8_e4m3fn)
    scale = inner.astype(np.float32) * outer
    expected = (x / scale).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    q = fb.quantize(x.reshape(8, 64), "nvfp4")
    np.testing.assert_allclose(q.numpy(), expected.reshape(8, 64), rtol=1e-6)
    assert q.nbytes == x.size * 4.5 / 8 + 4


def test_nf4_is_bitsandbytes_own(isa):
    x = torch.randn(16, 128)
    packed, state = bnb.quantize_4bit(x, blocksize=64, quant_type="nf4")
    q = fb.quantize(x, "nf4:g64:scale=fp32")
    assert (
        q.codes().flatten().tolist() == torch.cat([packed >> 4, packed & 15], 1).flatten().tolist()
    )
    assert torch.equal(q.dequantize(), bnb.dequantize_4bit(packed, state))


def test_double_quantization_saves_bits_and_loses_little():
    x = torch.randn(64, 256)
    plain, double = fb.quantize(x, "nf4:g64"), fb.quantize(x, "nf4:g64:dq")
    assert double.nbytes == x.numel() * 4.125 / 8 + 4
    assert relative_error(double.dequantize(), x) < 1.03 * relative_error(plain.dequantize(), x)


def test_a_two_dimensional_block_has_one_scale(isa):
    x = torch.randn(2, 130, 200)
    blocks = [[part.abs().amax((1, 2)) for part in band.split(128, 2)] for band in x.split(128, 1)]
    expected = torch.stack([torch.stack(band, -1) for band in blocks], -2) / 448
    assert torch.equal(fb.quantize(x, "fp8:128x128").scale, expected)
