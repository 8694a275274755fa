"""No gradient is dropped in silence."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fewbits as fb

MASK = torch.tensor([True, False, True])
USES = {
    "times a float": lambda t: t * 0.5,
    "integer arithmetic": lambda t: (t * 2 - 1) * 0.5,
    "with itself": lambda t: t + t,
    "division": lambda t: t / 4,
    "negation": lambda t: -t,
    "abs": abs,
    "float": lambda t: t.float(),
    "half": lambda t: t.to(torch.float16),
    "dequantize": lambda t: t.dequantize() if isinstance(t, fb.Tensor) else t,
    "view": lambda t: t[1:].sum(),
    "index": lambda t: t[[0, 0, 2]].sum(),
    "cat": lambda t: torch.cat([t, t]).sum(),
    "where": lambda t: torch.where(MASK, t, 0),
    "maximum": lambda t: torch.maximum(t, t.flip(0)),
    "@": lambda t: t @ t,
    "linear": lambda t: F.linear(torch.ones(3), t[None]),
    "our matmul": lambda t: fb.matmul(t, t),
    "another cast": lambda t: fb.cast(t, "e4m3") * 3,
    "sin": torch.sin,
}
CASTS = {
    "int4": lambda w: fb.cast(w, "int4"),
    "int8": lambda w: fb.cast(w, "int8"),
    "int16": lambda w: w.to(fb.int16),
    "unscaled": lambda w: fb.quantize(w, "int4:none"),
    "codebook": lambda w: fb.cast(w, fb.codebook_dtype([-2, 0, 1, 3])),
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_gradients_pass_through_a_cast(cast, use):
    w = torch.tensor([1.2, -1.9, 2.7], requires_grad=True)
    rounded = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
    actual, expected = use(cast(w)).float() + w, use(rounded) + rounded
    torch.testing.assert_close(actual - w, expected - rounded)
    torch.testing.assert_close(
        *map(torch.autograd.grad, (actual.sum(), expected.sum()), (w, rounded))
    )


def test_integers_with_a_gradient_are_still_integers():
    w = torch.tensor([7.2, -300.0], requires_grad=True)
    t = fb.cast(w, "int4")
    assert (t.storage_dtype, t.dtype, (t + 1).tolist()) == (fb.int4, torch.float32, [-8, -7])
    assert (fb.cast(w, "int8") - 1).tolist() == [6, 127]
    with torch.no_grad():
        assert fb.cast(w, "int4").dtype == fb.cast(w, "int8").dtype == torch.int8


@pytest.mark.parametrize(
    "drop",
    [
        lambda w: fb.cast(w, "int32"),
        lambda w: fb.cast(w, "bool"),
        lambda w: fb.cast(w, "int4") * torch.tensor([2]),
        lambda w: fb.cast([0], "int4").copy_(w),
        lambda w: fb.cast([0], "int4").add_(fb.cast(w, "int4")),
    ],
)
def test_what_cannot_carry_a_gradient_raises(drop):
    w = torch.ones(1, requires_grad=True)
    with pytest.raises((ValueError, RuntimeError), match=r"gradient.*detach"):
        drop(w)
    assert drop(w.detach()).item() in (1, 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_scales_and_zero_points_get_the_gradients_of_torchs_fake_quantization(compiled):
    x, weights = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0))
    scale = torch.tensor([0.05, 0.1, 0.2, 0.3], requires_grad=True)
    zero = torch.tensor([0.0, 3, 8, 15], requires_grad=True)

    def loss(scale, zero):
        return (fb.quantize(x, "uint4:channel", scale=scale, zero_point=zero) * weights).sum()

    loss = torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss
    theirs = torch._fake_quantize_learnable_per_channel_affine(x, scale, zero, 0, 0, 15)
    torch.testing.assert_close(
        torch.autograd.grad(loss(scale, zero), (scale, zero)),
        torch.autograd.grad((theirs * weights).sum(), (scale, zero)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("format", ["int4:g32", "nf4:g20", "fp8:tensor", "int8:2x16"])
def test_a_scale_is_learned(format):
    x = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    best = fb.quantize(x.detach(), format).scale
    exponent = (best / 8).log().requires_grad_()
    optimizer, losses = torch.optim.Adam([exponent], 0.1), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append((fb.quantize(x, format, scale=exponent.exp()) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10


def test_the_scales_of_given_codes_get_gradients():
    codes, weights = torch.randint(16, (8, 3)), torch.randn(8, 3)
    scale, zero = torch.rand(2, 3, requires_grad=True), torch.ones(2, 3, requires_grad=True)
    ours = fb.Tensor.from_codes(codes, "uint4:g4:asym", scale, zero, axis=0)
    expected = (codes - zero.repeat_interleave(4, 0)) * scale.repeat_interleave(4, 0)
    gradients = (torch.autograd.grad((x * weights).sum(), (scale, zero)) for x in (ours, expected))
    torch.testing.assert_close(*gradients)


def test_a_value_that_directed_rounding_clips_gets_no_gradient():
    x = torch.tensor([6.4, 7.4], requires_grad=True)
    fb.cast(x, "int4", "up", mask_clipped=True).sum().backward()
    assert x.grad.tolist() == [1, 0]


def test_a_clipped_value_gets_no_gradient_as_in_torchs_fake_quantization():
    x, weights = torch.randn(2, 6, 4, 5).unbind()
    x, scale = x.requires_grad_(), torch.tensor([0.05, 0.1, 0.2, 0.3], requires_grad=True)

    def gradients(out, *inputs):
        return torch.autograd.grad((out * weights).sum(), inputs)

    theirs = torch._fake_quantize_learnable_per_channel_affine(x, scale, torch.zeros(4), 1, -8, 7)
    expected = gradients(theirs, x, scale)
    quantize = partial(fb.quantize, x, "int4:channel", axis=(0, 2))
    torch.testing.assert_close(gradients(quantize(scale=scale), x, scale), expected)
    assert torch.equal(
        *gradients(quantize(scale=scale.detach(), mask_clipped=True), x), expected[0]
    )
    assert torch.equal(*gradients(quantize(scale=scale.detach()), x), weights)
    assert torch.equal(*gradients(quantize(scale=scale, mask_clipped=False), x), weights)
    masked = fb.cast(x * 8, "int4", mask_clipped=True) / 8
    theirs = torch.fake_quantize_per_tensor_affine(x, 1 / 8, 0, -8, 7)
    assert torch.equal(*gradients(masked, x), *gradients(theirs, x))
