"""Checks the Triton kernels against the reference, on a GPU or else in Triton's interpreter."""

import math
from dataclasses import replace
from functools import partial
from typing import get_args
from unittest import mock

import architectures
import pytest
import torch
import torch.nn.functional as F
from architectures import DECODERS
from passes import logits_in_passes
from support import (
    FORMATS,
    assert_identical,
    assert_same_storage,
    on_backend,
    random_codes,
    relative_error,
)
from test_optimizer import STATES, extreme_sizes, parameters
from tiny import logits, tiny_model, token_ids
from torch.utils._python_dispatch import TorchDispatchMode

import fewbits as fb
from fewbits.inference.interpreter import _ACTIVATIONS
from fewbits.inference.runners import graph_runner
from fewbits.kernels.backends import REFERENCE, backend_for
from fewbits.kernels.base import synchronization
from fewbits.kernels.base.interface import Scaling
from fewbits.kernels.ops.trellis import search_trellis
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.rounding import ROUNDING_MODES
from fewbits.runtime.steps import Activation
from fewbits.tensors.core.tensor import Cell, wrap
from fewbits.tensors.core.weights import storage_of

pytest.importorskip("triton", reason="Triton is for Linux")
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The interpreter runs on NumPy, which warns of the overflows and NaNs that these tests intend.
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no CUDA device")
DTYPES = [
    "e4m3", "e5m2", "float8_e4m3fnuz", "e8m0", "e3m2", "fp4", "bf16", "fp16", "tf32", "fp32",
    fb.float_dtype(6, 5), fb.float_dtype(3, 1, bias=9), "int3", "uint4", "int8", "int16", "nf4",
]  # fmt: skip


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Selects the Triton back end, and records the name of each kernel that a test launches."""
    monkeypatch.setenv("FEWBITS_ISA", "" if HAS_GPU else "triton")
    from fewbits.kernels.ops import triton_attention, triton_linear, triton_norms
    from fewbits.kernels.triton import adamw, backend, launch

    names, run = [], launch.launch

    def recording(kernel, *args, **kwargs):
        names.append(kernel.fn.__name__)
        run(kernel, *args, **kwargs)

    for module in adamw, backend, launch, triton_attention, triton_linear, triton_norms:
        monkeypatch.setattr(module, "launch", recording)
    return names


@pytest.fixture(autouse=True)
def _lean_interpreter(monkeypatch):
    """Spares the interpreter work that changes no result, and takes half of its time."""
    if HAS_GPU:
        return
    from triton.runtime import interpreter

    # It looks for an overflow in each integer operation, but reports one only in debug mode.
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)

    # It swaps in its own builtins at every call of a function, though they last for the launch.
    patch_language, run, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch_language(function)

    def run_afresh(*args, **kwargs):
        modules.clear()
        return run(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_afresh)


@pytest.fixture
def few_programs(monkeypatch):
    """Enlarges the tiles in the interpreter, whose time depends on the number of programs."""
    if not HAS_GPU:
        monkeypatch.setattr("fewbits.kernels.triton.backend._TILE", 1 << 15)


def on_both(function, *operands):
    """Returns the result of `function` from the kernels and from the reference, both on the CPU."""
    actual = function(*(each.to(DEVICE) for each in operands))
    with on_backend("reference"):
        return actual.cpu(), function(*operands)


def quantized(w, format, method="nearest"):
    with on_backend("reference"):
        return fb.quantize(w, format, method)


def edge_values(dtype):
    """Returns values of both signs that are hard to round to `dtype`.

    They include every bfloat16 from 2^-24 to 2^18, which covers the ties of the narrow types. The
    rest are neighbours of those, a sample of the whole range, infinity, and NaN if `dtype` has one.
    """
    bits = torch.cat([torch.arange(103 << 7, 145 << 7), torch.arange(0, 255 << 7, 61)]) << 16
    neighbours = bits[::7] + 1, bits[1::7] - 1, bits[::5] + 4096
    values = torch.cat([bits, *neighbours]).int().view(torch.float32)
    has_nan = getattr(fb.as_dtype(dtype), "nan_code", None) is not None
    values = torch.cat([values, torch.tensor([math.inf, 3.4e38, math.nan if has_nan else 0])])
    return torch.stack([values, -values])


@pytest.mark.parametrize("rounding", ROUNDING_MODES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cast(dtype, rounding, launched, few_programs):
    can_overflow = getattr(fb.as_dtype(dtype), "nan_code", None) is not None
    for saturate in [True, False] if can_overflow else [True]:

        def cast(x, saturate=saturate):
            out = fb.cast(x, dtype, rounding, saturate, torch.Generator().manual_seed(5))
            return out.float()

        assert_identical(*on_both(cast, edge_values(dtype)))
    assert "recode" in launched or (dtype == "nf4" and rounding != "nearest_even")


@pytest.mark.parametrize(
    "source", ["e4m3", "e5m2", "float8_e5m2fnuz", "e8m0", "int5", "fp16", "bf16"]
)
def test_every_code_converts(source, few_programs):
    dtype = fb.as_dtype(source)
    codes = torch.arange(1 << 16, dtype=torch.int32).short().view(torch.uint8)[None]
    codes = codes if dtype.bits > 8 else codes[:, :640:2].contiguous()
    shape = 1, codes.numel() * 8 // dtype.bits
    x = wrap(Cell(Encoded(fb.Format(dtype, "none"), shape, {"codes": codes})))
    for target in "fp32", "e5m2":
        assert_identical(*on_both(lambda x, target=target: fb.cast(x, target).float(), x))


def test_what_a_type_cannot_express_is_an_error():
    x = torch.ones(3, 70, device=DEVICE)
    x[2, 69] = 9
    with pytest.raises(ValueError, match="outside"):
        fb.cast(x, "int4", saturate=False)
    x[2, 69] = math.nan
    for fails in (lambda: fb.cast(x, "fp4")), lambda: fb.quantize(x, "int4"):
        with pytest.raises(ValueError, match="NaN"):
            fails()


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_and_decode(format):
    for rows, cols in (19, 301), (1, 1), (2, 2100):
        x = torch.randn(rows, cols) * torch.logspace(-3, 2, rows)[:, None]
        ours, expected = on_both(lambda x: fb.quantize(x, format), x)
        with on_backend("reference"):
            assert_same_storage(ours, expected)
        assert_identical(*on_both(fb.Tensor.dequantize, expected))


@pytest.mark.parametrize("dtype", [fb.int4, fb.nf4, fb.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("group", [7, 32, 2100])
def test_residuals(dtype, group):
    def residuals(x, scale, importance):
        zero_point = torch.ones_like(scale) if dtype == fb.int4 else None
        return backend_for(x).residuals(x, dtype, Scaling(scale, zero_point, group), importance)

    operands = torch.randn(3, 2300), torch.rand(3, -(-2300 // group)) + 0.2, torch.rand(2300)
    torch.testing.assert_close(*on_both(residuals, *operands), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_linear_and_its_backward_pass(format, launched):
    q, bias = quantized(torch.randn(45, 300), format), torch.randn(45)
    for rows in 1, 19:
        assert relative_error(*on_both(fb.linear, torch.randn(rows, 300), q, bias)) < 2e-6
    assert relative_error(*on_both(torch.matmul, torch.randn(7, 45), q)) < 2e-6
    assert launched == ["gemv", "dequantize", "dequantize"]


@pytest.mark.parametrize("format", [*FORMATS, "q6_k", "tcq2", "tcq3", "tcq4", "tcq5"])
def test_every_format_on_the_tensor_cores(format, launched):
    with on_backend(""):
        q = fb.quantize(torch.randn(9, 256).half(), format).half()
        x, w = torch.randn(3, 256).half(), q.float().dequantize().double()
    assert relative_error(fb.linear(x.to(DEVICE), q.to(DEVICE)).cpu(), x.double() @ w.T) < 6e-4
    assert "gemm" in launched or not isinstance(q, fb.Tensor)


@pytest.mark.parametrize("cols", [1152, 576, 544])  # Rows of odd bits align to 16, 8 and 4 bytes.
@pytest.mark.parametrize("format", ["int2", "int4", "int7", "q6_k", "tcq3", "tcq4", "tcq5"])
def test_rows_are_read_in_loads_of_every_width(format, cols):
    with on_backend(""):
        q = fb.quantize(torch.randn(5, cols).half(), format).half()
        x, w = torch.randn(70, cols).half(), q.float().dequantize().double()
    for rows in x[:2], x:
        out = fb.linear(rows.to(DEVICE), q.to(DEVICE)).cpu()
        assert relative_error(out, rows.double() @ w.T) < 6e-4


@pytest.mark.parametrize("is_short", [False, True])
@pytest.mark.parametrize("activation", get_args(Activation))
def test_a_product_joins_its_output(activation, is_short):
    from fewbits.kernels.ops.triton_linear import Epilogue, on_tensor_cores
    from fewbits.kernels.ops.triton_weights import Weight

    q, bias = quantized(torch.randn(20, 256) / 8, "int8:channel"), torch.randn(20)
    x, before, f = torch.randn(3, 256).half(), torch.randn(3, 30), _ACTIVATIONS[activation]
    y, own = F.linear(x.float(), q.dequantize(), bias), before[:, 5:25]
    weight = Weight.of(storage_of(q.to(DEVICE)))
    results = {"store": f(y), "gate": f(own) * y, "add": own + 0.5 * y}
    for kind in results if activation == "silu" else ["store"]:
        out, expected = before.to(DEVICE, copy=True), before.clone()
        operands = x.to(DEVICE), weight, bias.to(DEVICE), out[:, 5:25], is_short
        on_tensor_cores(*operands, then=Epilogue(kind, activation, 0.5))
        expected[:, 5:25] = results[kind]
        torch.testing.assert_close(out.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_a_large_weight_is_dequantized_in_slabs(monkeypatch, launched):
    monkeypatch.setattr("fewbits.kernels.ops.triton_linear._SLAB", 1)
    q, bias = quantized(torch.randn(520, 40), "int4"), torch.randn(520)
    assert relative_error(*on_both(fb.linear, torch.randn(17, 40), q, bias)) < 2e-6
    q = quantized(torch.randn(8, 520), "int4")
    assert relative_error(*on_both(torch.matmul, torch.randn(2, 8), q)) < 2e-6
    assert launched == ["dequantize"] * 4


@pytest.mark.parametrize("format", ["q2_k", "q4_k", "q6_k", "iq4_xs", "int5:g128:scale=uint7"])
def test_both_levels_of_scales_are_read(format, launched):
    q = random_codes(format, 9, 530)
    for rows, compute in (1, None), (3, None), (3, "int8:g32"):
        x = torch.randn(rows, 530)
        assert relative_error(*on_both(partial(fb.linear, compute=compute), x, q)) < 2e-6
    assert relative_error(*on_both(torch.matmul, torch.randn(2, 9), q)) < 2e-6
    assert {"gemv", "dequantize"} <= {*launched}
    assert ("gemm_codes" in launched) == (format in ("iq4_xs", "int5:g128:scale=uint7"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["int4", "int3:g64:asym", "nf4:dq", "fp8", "mxfp4"])
def test_16_bit_activations_are_summed_in_float32(format, dtype):
    q, bias = quantized(torch.randn(70, 520).to(dtype), format), torch.randn(70).to(dtype)
    with on_backend("reference"):
        w = q.dequantize().double()
    for rows in 1, 70, 256:
        x, g = torch.randn(rows, 520).to(dtype), torch.randn(rows, 70).to(dtype)
        out, exact = on_both(F.linear, x, q, bias)[0], x.double() @ w.T + bias
        assert out.dtype == dtype
        assert relative_error(out, exact) < torch.finfo(dtype).eps / 2
        # One scale for a row multiplies the sum, so the kernel does not round those weights.
        assert (format == "fp8" and rows < 256) or (out == exact.to(dtype)).float().mean() > 0.98
    gradient, _ = on_both(torch.matmul, g, q)
    assert relative_error(gradient, g.double() @ w) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize(
    "compute", ["bf16", "fp16", "tf32", "e4m3:none", "mxfp8", "int8:g16", "int4"]
)
def test_other_computes(compute):
    q = quantized(torch.randn(20, 96), "int8")
    for rows in 1, 3:
        ours, expected = on_both(
            lambda *a: fb.linear(*a, compute=compute), torch.randn(rows, 96), q
        )
        assert relative_error(ours, expected) < 2e-6


# The FP8 limits are looser because an H100 keeps only 14 bits of a sum of FP8 products.
@pytest.mark.parametrize(
    ("compute", "limit"),
    [("int8:g32", 2e-6), ("int8:token", 2e-6), ("int8:g96", 2e-6), ("fp8:token", 5e-4),
     ("e5m2:tensor", 5e-4)],
)  # fmt: skip
@pytest.mark.parametrize(
    "format",
    ["int8:channel", "int8:g64:asym", "uint4:g32:asym", "int3:g32:dq", "iq4:g32", "mxfp4",
     "e4m3:channel", "e4m3:16x32", "e5m2:none"],
)  # fmt: skip
def test_scaled_compute_on_the_tensor_cores(format, compute, limit, launched):
    q, bias = quantized(torch.randn(45, 300), format), torch.randn(45)
    for rows in 1, 19:
        x = torch.randn(rows, 300)
        results = on_both(lambda *a: fb.linear(*a, compute=compute), x, q, bias)
        assert relative_error(*results) < limit
    assert "gemm_codes" in launched


def test_integer_compute_rounds_a_codebook():
    operands = torch.randn(3, 128), quantized(torch.randn(20, 128), "nf4")
    assert relative_error(*on_both(lambda *a: fb.linear(*a, compute="int8"), *operands)) < 2e-6


@pytest.mark.parametrize(
    ("format", "function"), [("int8:channel", "_int_mm"), ("fp8", "_scaled_mm")]
)
def test_many_rows_go_to_torchs_own_products(format, function):
    if HAS_GPU and function == "_scaled_mm" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("it is used on Hopper alone")
    x, w, bias = (torch.randn(shape).bfloat16() for shape in ((256, 64), (32, 64), 32))
    with mock.patch.object(torch, function, wraps=getattr(torch, function)) as called:
        results = on_both(lambda *a: fb.linear(*a, compute=format), x, quantized(w, format), bias)
    assert called.call_count == 1
    assert relative_error(*results) < 3e-3


@pytest.mark.parametrize("compute", [None, "int8:g32", "int8:token", "fp8:token"])
def test_zero_tiny_huge_and_non_finite_activations(compute):
    q, x = quantized(torch.randn(20, 64), "int4"), torch.randn(6, 64)
    x[0], x[1], x[2], x[3, 5], x[4, 40] = 0, x[1] * 1e-20, x[2] * 1e20, math.nan, math.inf
    out, expected = on_both(lambda *a: fb.linear(*a, compute=compute), x, q)
    assert (out[0] == 0).all()
    assert not out[3:5].isfinite().any()
    assert max(relative_error(out[row], expected[row]) for row in (1, 2, 5)) < 2e-6


@pytest.mark.parametrize(
    ("x", "w"),
    [((0, 8), (3, 8)), ((2, 8), (0, 8)), ((2, 0), (3, 0)), ((8,), (3, 8)), ((2, 3, 1), (1, 1)),
     ((130, 33), (129, 33))],
)  # fmt: skip
def test_any_shape(x, w):
    operands = torch.randn(x), quantized(torch.randn(w), "int5"), torch.randn(w[0])
    torch.testing.assert_close(*on_both(fb.linear, *operands))


def test_views_experts_offsets_and_reordered_columns():
    stack, x = quantized(torch.randn(3, 10, 64), "int4"), torch.randn(5, 64)
    plain = quantized(torch.randn(10, 64), "int4")._cell.encoded
    parts = plain.parts | {"offset": plain.scale.flip(0), "order": torch.randperm(64).int()}
    foreign = wrap(Cell(Encoded(fb.Format("int4:g32:offset"), plain.shape, parts)), torch.float32)
    for product, w in (
        (lambda x, w: F.linear(x, w[1]), stack),
        (lambda x, w: F.linear(x[:, 32:], w[2, 3:9, 32:]), stack),
        (lambda x, w: F.embedding(x.argmax(0), w[0]), stack),
        (F.linear, foreign),
        (lambda x, w: x[:, :10] @ w, foreign),
    ):
        torch.testing.assert_close(*on_both(product, x, w))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state", STATES)
def test_the_optimizers_step(state, dtype, launched):
    def trained(*values):
        params = [torch.nn.Parameter(each.detach().clone()) for each in values]
        optimizer = fb.training.AdamW(params, state=state)
        for step in range(3):
            for p in params:
                draw = torch.randn(p.shape, generator=torch.Generator().manual_seed(step))
                p.grad = (draw * extreme_sizes(step) if p.shape == (6, 300) else draw**3).to(p)
            optimizer.step()
        moments = (t for p in params for name, t in optimizer.state[p].items() if name != "step")
        return torch.cat([t.detach().float().flatten() for t in (*params, *moments)])

    assert torch.equal(*on_both(trained, *parameters(dtype)[:-1], torch.ones(6, 300, dtype=dtype)))
    assert "_adamw_step" in launched


@pytest.mark.filterwarnings("ignore:.*emulated exactly")
@pytest.mark.parametrize("compute", ["fp8", "fp8:tensor", "int8:g32", "tf32"])
def test_training_products(compute):
    def gradients(x, w, g):
        layer = fb.training.prepare(torch.nn.Linear(40, 24, False, x.device), compute=compute)
        layer.weight.data, x = w, x.clone().requires_grad_()
        out = layer(x)
        results = out.detach(), *torch.autograd.grad(out, (x, layer.weight), g)
        return torch.cat([t.flatten() for t in results])

    operands = torch.randn(33, 40), torch.randn(24, 40), torch.randn(33, 24)
    assert relative_error(*on_both(gradients, *operands)) < 5e-4


def test_a_model_runs_and_says_which_kernel():
    from fewbits.evaluation.size_breakdown import inventory

    with on_backend("reference"):
        recipe = fb.Recipe("nf4", compute=None, kv_cache="int8")
        model = fb.quantize_model(tiny_model(num_hidden_layers=1), recipe, "nearest")
        expected = logits(model, token_ids(1, 6))
    model.to(DEVICE)
    assert relative_error(logits(model, token_ids(1, 6).to(DEVICE)).cpu(), expected) < 1e-2
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {entry.kernel for entry in inventory(model)[0]} == {"triton"}


def graph_work(x, weights):
    """Runs every kind of operation that must work inside a CUDA graph."""
    products = [
        fb.linear(rows, q, compute=compute) for q, compute in weights for rows in (x, x[:1])
    ]
    packed = fb.cast(x, "int4"), fb.cast(x, "e4m3"), fb.quantize(x, "nf4:dq")
    looked_up = F.embedding(x[0].argmax()[None] % 2, weights[0][0])
    return torch.cat([each.float().flatten() for each in (*products, *packed, looked_up)])


def graph_operands():
    pairs = ("iq4", None), ("iq4", "int8"), ("fp8", "fp8"), ("int4:asym", "mxfp8")
    weights = [(quantized(torch.randn(16, 64), f).to(DEVICE), compute) for f, compute in pairs]
    return torch.randn(3, 64, device=DEVICE), weights


class ForbidSynchronization(TorchDispatchMode):
    """Fails on any operation that would make the host wait for the device, or copy to it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        assert not waits or func is torch.ops.aten.index.Tensor, func
        assert func is not torch.ops.aten.lift_fresh.default
        return func(*args, **kwargs or {})


def test_nothing_waits_for_the_device_while_a_graph_is_recorded(monkeypatch):
    x, weights = graph_operands()
    if not HAS_GPU:  # The last format reads a result back on a CPU, where that costs nothing.
        weights = weights[:-1]
    expected = graph_work(x, weights)
    monkeypatch.setattr(synchronization, "is_capturing", lambda _: True)
    with ForbidSynchronization():
        actual = graph_work(x, weights)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("format", [*FORMATS, "q6_k", "iq4_xs", "tcq4", "tcq4:residual=1/2"])
def test_rows_of_every_format_can_be_looked_up_in_a_graph(format):
    with on_backend(""):
        table = fb.quantize(torch.randn(3, 288), format).to(DEVICE)
    expected = F.embedding(ids := torch.tensor([2, 0], device=DEVICE), table)
    with ForbidSynchronization():
        actual = F.embedding(ids, table)
    assert torch.equal(actual, expected)


@needs_gpu
def test_a_cuda_graph():
    x, weights = graph_operands()
    graph_work(x, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = graph_work(x, weights)
    x.normal_()
    graph.replay()
    assert torch.equal(out, graph_work(x, weights))


def test_torch_compile(launched):
    def function(x, q):
        return fb.cast(F.linear(x, q) + fb.linear(x, q, compute="int8"), "bf16")

    x, q = torch.randn(3, 64, device=DEVICE), quantized(torch.randn(8, 64), "int4").to(DEVICE)
    torch.compiler.reset()
    options = {"mode": "reduce-overhead"} if HAS_GPU else {"backend": "aot_eager"}
    compiled = torch.compile(function, fullgraph=True, **options)
    results = [compiled(x, q).clone() for _ in range(3)]
    assert {"gemv", "gemm_codes", "recode"} <= {*launched}
    assert torch.equal(results[-1], function(x, q))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA device")
def test_the_operands_device_is_used_and_the_current_one_kept():
    q, x = quantized(torch.randn(8, 64), "nf4"), torch.randn(3, 64)
    out = fb.linear(x.to("cuda:1"), q.to("cuda:1"))
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(out.cpu(), fb.linear(x, q))
    with torch.cuda.device(1):
        assert q.to("cuda").device.index == 1


def test_which_back_end_a_cuda_tensor_gets(monkeypatch):
    from fewbits.kernels import backends

    def chosen(capability, has_triton):
        backends.why_no_triton.cache_clear()
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        if not has_triton:
            monkeypatch.setattr(backends, "_triton", lambda: None)
        tensor = mock.Mock(is_cpu=False, device=torch.device("cuda:0"))
        answer = backend_for(tensor).name, backends.why_no_triton(tensor.device)
        backends.why_no_triton.cache_clear()
        return answer

    assert chosen((8, 0), True) == ("triton", None)
    assert chosen((7, 5), True) == (REFERENCE.name, "the GPU kernels need compute capability 8.0")
    assert chosen((9, 0), False) == (REFERENCE.name, "the GPU kernels need Triton 3.6 or later")


@pytest.mark.parametrize("format", ["tcq2", "tcq3", "tcq4", "tcq5", "tcq3:residual=1/4"])
def test_trellis_codes(format, launched):
    with on_backend(""):
        q = fb.quantize(torch.randn(40, 160), format)
        dense = q.dequantize().to(DEVICE)
    q, x = q.to(DEVICE), torch.randn(5, 160, device=DEVICE)
    gradient = torch.randn(5, 40, device=DEVICE)
    assert relative_error(q.dequantize(), dense) < 1e-6
    assert relative_error(fb.linear(x[:1], q), x[:1] @ dense.T) < 1e-5
    assert relative_error(fb.linear(x, q), x @ dense.T) < 1e-5
    assert relative_error(fb.linear(x, q, compute="int8:g32"), x @ dense.T) < 0.01
    assert relative_error(gradient @ q, gradient @ dense) < 1e-5
    assert {"rotate", "gemv", "gemm_codes", "dequantize"} <= set(launched)


@pytest.mark.parametrize(("format", "has_feedback"), [("tcq2", False), ("tcq5", True)])
def test_the_trellis_search_finds_the_cores_codes(format, has_feedback, launched):
    steps, rows = (700, 200) if HAS_GPU else (68, 1)
    dtype, values, costs = fb.as_dtype(format), 20 * torch.randn(steps, rows), torch.rand(steps) + 1
    feedback = torch.randn(steps, steps) / steps**0.5 / 2 if has_feedback else None
    with on_backend(""):
        expected = search_trellis(values, values, dtype, costs, feedback)
    values, costs, feedback = (x if x is None else x.to(DEVICE) for x in (values, costs, feedback))
    codes, errors = (x.cpu() for x in search_trellis(values, values, dtype, costs, feedback))
    # Feedback is summed in another order, which can tip a close choice and so change a row.
    is_same = (codes == expected[0]).all(0)
    assert is_same.float().mean() >= (0.7 if has_feedback else 1)
    assert errors.norm() < 1.005 * expected[1].norm()
    assert torch.equal(errors[:, is_same], expected[1][:, is_same])
    assert launched == ["search"]


@pytest.mark.parametrize(
    ("name", "cache"), [("gemma2", None), ("gpt_oss", "int4:g16"), ("llama", "int8:token")]
)
def test_the_engines_decode_passes(name, cache, launched, few_programs, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr("fewbits.kernels.ops.triton_attention._SPLITS", 2)
    monkeypatch.setattr("fewbits.inference.runners.check_graph", lambda *_: None)
    monkeypatch.setattr("fewbits.inference.gpu_steps._PRODUCTS_OF_A_CALL", 0)
    # The third pass repeats the second's shape across the end of a page, and the last is mixed.
    texts, prompts, passes = token_ids(2, 99).tolist(), (94, 1), [(94, 0), (2, 0), (2, 0), (1, 1)]
    with on_backend("reference"):
        kind, changes = DECODERS[name]
        sizes = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
        sizes = sizes if "layer_types" in changes else {"num_hidden_layers": 1}
        recipe = fb.Recipe("int8", "int8", compute=None, kv_cache=cache)
        model = architectures.quantized(kind, recipe, **changes | sizes)
        expected = logits_in_passes(graph_runner(model), texts, prompts, passes)
    ours = logits_in_passes(graph_runner(model.to(DEVICE)), texts, prompts, passes)
    assert relative_error(ours[0], expected[0]) < (1e-2 if cache else 1e-4)
    assert relative_error(ours[1], expected[1]) < (1e-2 if cache else 1e-4)
    assert {"normalize", "append", "attend", "join_splits"} <= set(launched)
