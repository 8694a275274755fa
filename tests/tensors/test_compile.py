"""Packed tensors under torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_storage
from tiny import logits, tiny_model

import fewbits as fb

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


FUNCTIONS = {
    "cast": lambda x, q: fb.cast(x, "e4m3", "up"),
    "cast to a dtype object": lambda x, q: fb.cast(x, fb.int4).float() * 2,
    "cast to plain": lambda x, q: fb.cast(x.double(), "bf16"),
    "to": lambda x, q: x.to(fb.float8_e5m2),
    "arithmetic": lambda x, q: (fb.cast(x, "e4m3") + fb.cast(x * 2, "e4m3")) * 0.3,
    "comparison": lambda x, q: torch.cat([fb.cast(x, "fp4"), fb.cast(x, "e3m2")]) > 0.7,
    "quantize": lambda x, q: fb.quantize(x, "int4:g32:asym", "search"),
    "dequantize": lambda x, q: q.dequantize() + fb.quantize(x, "nvfp4").dequantize().sum(),
    "given scale": lambda x, q: fb.quantize(x, "int8", scale=0.05),
    "views": lambda x, q: q.T[3:9].sum(1) + q[2, :6],
    "codes": lambda x, q: q.codes() * q.scale.sum(),
    "linear": lambda x, q: F.linear(x, q).relu(),
    "at": lambda x, q: x @ q.T,
    "embedding": lambda x, q: F.embedding(x.argmax(0), q),
    "our linear": lambda x, q: fb.linear(x, q, compute="int8:g32"),
    "our matmul": lambda x, q: fb.matmul(x, x.T, compute="fp8:token", accumulate="h100"),
}


@pytest.mark.parametrize("layout", [fb.packed, fb.tiled])
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_compiled_function_equals_the_eager_one(function, layout):
    x, q = torch.randn(3, 64), fb.quantize(torch.randn(8, 64), "int4").to(layout)
    actual, expected = compiled(function)(x, q), function(x, q)
    assert type(actual) is type(expected)
    if isinstance(expected, fb.Tensor):
        assert_same_storage(actual, expected)
    else:
        assert torch.equal(actual, expected)


@pytest.mark.exhaustive
def test_inductor():
    def function(x, q):
        return fb.cast(F.linear(fb.cast(x, "e4m3") * 0.3 + x, q), "fp4").float() + q[:3, :8]

    x, q = torch.randn(3, 64), fb.quantize(torch.randn(8, 64) / 8, "nf4")
    torch.testing.assert_close(compiled(function, "inductor")(x, q), function(x, q))


def test_shapes_and_dtypes_may_vary():
    q = fb.quantize(torch.randn(8, 64), "int4").to(fb.tiled)

    def function(x, dtype):
        return F.linear(fb.cast(x, dtype).float(), q)

    fast = compiled(function)
    for rows in range(2, 14):
        x, dtype = torch.randn(rows, 64), (fb.float8_e4m3fn, fb.float4_e2m1fn)[rows % 2]
        assert torch.equal(fast(x, dtype), function(x, dtype))


@pytest.mark.parametrize("name", ["cast", "to", "arithmetic", "quantize", "linear", "our matmul"])
def test_gradients(name):
    x, q = torch.randn(3, 64, requires_grad=True), fb.quantize(torch.randn(8, 64), "int4")

    def loss(x):
        return FUNCTIONS[name](x, q).square().sum()

    ours, expected = (torch.autograd.grad(function(x), x) for function in (compiled(loss), loss))
    torch.testing.assert_close(ours, expected)


def test_stochastic_rounding_draws_anew():
    draw, x = compiled(lambda x: fb.cast(x, "int4", "stochastic").float()), torch.full((99,), 0.5)
    assert not torch.equal(draw(x), draw(x))


def test_errors_survive():
    with pytest.raises(ValueError, match="no NaN"):
        compiled(lambda x: fb.cast(x, "fp4"))(torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="scale=float32"):
        compiled(lambda x: fb.quantize(x, "int4"))(torch.tensor([1e9]))
    with pytest.raises(Exception, match="cannot write"):
        compiled(lambda q: q.mul_(2))(fb.quantize(torch.ones(4), "int4"))


def test_a_quantized_model():
    model = fb.quantize_model(tiny_model(num_hidden_layers=1), fb.Recipe(kv_cache=None))
    torch.testing.assert_close(logits(compiled(model)), logits(model), rtol=1e-3, atol=1e-3)
