"""Checks the MX, NVFP4 and FP8 arithmetic of training against torchao's. `make peers` runs it."""

import copy

import pytest
import torch
from support import relative_error
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore:.*emulated exactly")
ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}


def theirs(x, format):
    x = x.detach().contiguous()
    if format == "nvfp4":
        outer = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize(torch.float32)
    return MXTensor.to_mx(x, ELEMENTS[format], 32).dequantize(torch.float32)


def results(layer, x, gradient):
    x = x.clone().requires_grad_()
    out = layer(x)
    return out.detach(), *torch.autograd.grad(out, (x, *layer.parameters()), gradient)


@pytest.mark.parametrize("format", [*ELEMENTS, "nvfp4"])
def test_groups_along_either_axis(format):
    x = torch.randn(64, 96) * torch.logspace(-1, 1, 96)
    for ours, expected in (
        (fb.quantize(x, format), theirs(x, format)),
        (fb.quantize(x, format, axis=0), theirs(x.T, format).T),
    ):
        torch.testing.assert_close(ours.dequantize(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", [*ELEMENTS, "nvfp4"])
def test_the_three_products(format):
    layer, x, g = nn.Linear(96, 32, bias=False), torch.randn(64, 96), torch.randn(64, 32)
    pairs = (x, layer.weight), (g, layer.weight.T), (g.T, x.T)
    expected = [theirs(a, format) @ theirs(b, format).T for a, b in pairs]
    roles = dict.fromkeys(("activations", "weights", "gradients"), format)
    ours = results(fb.training.prepare(layer, compute=roles), x, g)
    assert max(map(relative_error, ours, expected)) < 1e-6


def test_float8_training():
    model, x, g = nn.Sequential(nn.Linear(96, 32, False)), torch.randn(64, 96), torch.randn(64, 32)
    peer = convert_to_float8_training(copy.deepcopy(model), config=Float8LinearConfig(emulate=True))
    ours = results(fb.training.prepare(model, compute="fp8:tensor"), x, g)
    assert max(map(relative_error, ours, results(peer, x, g))) < 1e-6
