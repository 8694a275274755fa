"""`cast` and `quantize` under torch.func, and beside NumPy's arrays."""

import operator
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jvp, vmap

import fewbits as fb

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:There is a performance"
)
WEIGHT = fb.quantize(torch.linspace(-1, 1, 40).view(5, 8), "nf4")
FUNCTIONS = {
    "a packed weight": lambda x: F.linear(x, WEIGHT) + x @ WEIGHT.dequantize().T,
    "cast": lambda x: fb.cast(x, "e4m3").float(),
    "to plain": lambda x: fb.cast(x, "bf16", "up").float(),
    "to": lambda x: x.to(fb.float8_e5m2).dequantize(),
    "integers": lambda x: fb.cast(4 * x, "int4", mask_clipped=True) * 0.5,
    "narrow arithmetic": lambda x: (
        fb.cast(x, "e4m3").T[1:] * fb.cast(x, "e4m3").T[0] + 0.1
    ).float(),
    "tiles": lambda x: (fb.cast(x, "e4m3").ravel().tile(2) * 1.3).float(),
    "float leaves the type": lambda x: fb.cast(x, "fp4").float() * 0.3,
    "quantize": lambda x: fb.quantize(x, "int4:g4:asym").dequantize(),
    "one scale": lambda x: fb.quantize(x, "nvfp4", axis=0).sin(),
    "search": lambda x: fb.quantize(x, "int2:tensor", "search", mask_clipped=True) * 1,
    "learned scale": lambda x: fb.quantize(x, "int3:channel", scale=x.std(1) / 3) + 0,
    "products": lambda x: F.linear(x, q := fb.quantize(x, "int3")) + fb.linear(x, q),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_each_transform_agrees_with_a_loop_over_autograd(function):
    batch, tangent = torch.randn(3, 4, 8), torch.randn(4, 8)

    def loss(x):
        return function(x).square().sum()

    def gradient(x):
        return torch.autograd.grad(loss(x := x.clone().requires_grad_()), x)[0]

    gradients = torch.stack([*map(gradient, batch)])
    values = torch.stack([*map(function, batch)])
    torch.testing.assert_close(vmap(function, 2)(batch.movedim(0, 2)), values)
    torch.testing.assert_close(grad(loss)(batch[0]), gradients[0])
    torch.testing.assert_close(vmap(grad(loss))(batch), gradients)
    torch.testing.assert_close(grad(lambda x: vmap(loss)(x).sum())(batch), gradients)
    slope = partial(
        torch.testing.assert_close, expected=(gradients[0] * tangent).sum(), rtol=0.02, atol=0.1
    )
    slope(jvp(loss, (batch[0],), (tangent,))[1])
    with forward_ad.dual_level():
        slope(forward_ad.unpack_dual(loss(forward_ad.make_dual(batch[0], tangent))).tangent)


def test_second_derivatives():
    x = torch.tensor([0.3, 1.1])
    found = hessian(lambda x: (fb.cast(x, "e4m3").float() ** 3).sum())(x)
    torch.testing.assert_close(found, torch.diag(6 * x.to(torch.float8_e4m3fn).float()))


@pytest.mark.parametrize(
    "round", [partial(fb.cast, dtype="fp4"), partial(fb.quantize, format="mxfp4")]
)
def test_vmap_chooses_the_randomness(round):
    def draw(x):
        return round(x, rounding="stochastic").float()

    x = torch.full((2, 64), 0.7)
    assert torch.equal(*vmap(draw, randomness="same")(x))
    assert not torch.equal(*vmap(draw, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(draw)(x)


def test_what_a_transform_cannot_follow_raises():
    for function, message in (
        (lambda x: fb.cast(x, "e4m3").add_(1), "cannot write"),
        (lambda x: fb.matmul(x, x, "int8"), "cannot follow compute="),
        (fb.training.prepare(torch.nn.Linear(2, 2), hadamard=2), "prepare's compute="),
        (lambda x: fb.cast(x, "int32"), "cannot carry a gradient"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=message):
            grad(lambda x, function=function: function(x).float().sum())(torch.ones(2))


@pytest.mark.parametrize("round", [fb.cast, fb.quantize])
def test_stochastic_rounding_compiles_as_one_graph_with_a_generator(round):
    def twice(x, generator):
        return [
            round(x, "fp4", rounding="stochastic", generator=generator).float() * 1 for _ in "ab"
        ]

    torch.compiler.reset()
    x, compiled = torch.rand(64), torch.compile(twice, fullgraph=True, backend="aot_eager")
    ours, eager = (torch.Generator().manual_seed(1) for _ in "ab")
    for _ in range(2):
        assert all(map(torch.equal, compiled(x, ours), twice(x, eager)))
    assert not torch.equal(*compiled(x, None))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "ge", "eq"]
)
def test_an_array_works_on_either_side(name):
    function, array = getattr(operator, name), np.array([0.3, 2, 2.2], np.float32)
    values = np.array([1, 2, 3], np.float32)
    for t in fb.cast(values, "e4m3"), fb.cast(values, "int4"), fb.quantize(values, "int8", scale=1):
        left, right = function(array, t), function(t, array)
        assert type(left) is type(right)
        np.testing.assert_allclose(left, function(array, values))
        np.testing.assert_allclose(right, function(values, array))
        if name != "matmul":
            assert torch.equal(function(np.float32(2), t), function(2.0, t))
