"""What a plan says about a product is checked against the kernels that were seen to run."""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support import FORMATS, on_backend

import fewbits as fb
from fewbits.errors import InputError
from fewbits.kernels import cpu
from fewbits.kernels.ops import accumulators
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.tensors.core.tensor import stored
from fewbits.tensors.core.weights import set_arithmetic
from fewbits.tensors.products import plan as planner
from fewbits.tensors.products.operands import OperandType, classify
from fewbits.tensors.products.plan import has_integer_kernel, plan_linear, plan_of

CPU = torch.device("cpu")
NATIVE = next(iter(cpu.BACKENDS))
COMPUTES = [None, "fp32", "bf16", "int8:g32", "int8:token", "int8:g16", "fp8:token", "mxfp8"]
ACCUMULATORS = [None, None, None, "int32", "bf16", "h100", "e8m0"]
VIEWS = {
    "whole": ((16, 64), lambda w: w),
    "transposed": ((64, 16), lambda w: w.T),
    "rows": ((24, 64), lambda w: w[4:20]),
    "cut through groups": ((16, 96), lambda w: w[:, 3:67]),
    "expert": ((2, 16, 64), lambda w: w[1]),
}
needs_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or not find_spec("triton"), reason="this needs Triton's interpreter"
)


@contextmanager
def observed_kernels(backend):
    """Yields the set of kernels that run meanwhile, each as the start of its name in a report."""
    seen = set()

    def watch(owner, method, name_of):
        original = getattr(owner, method)

        def watched(*args, **kwargs):
            seen.add(name_of(*args, **kwargs))
            return original(*args, **kwargs)

        stack.enter_context(mock.patch.object(owner, method, watched))

    def launched(kernel, *_, MMA_TYPE=None, **__):
        is_product = kernel.fn.__name__ in ("gemv", "gemm", "dequantize", "gemm_codes")
        return f"triton {MMA_TYPE or ''}".strip() if is_product else None

    with ExitStack() as stack, on_backend(backend):
        watch(cpu.TiledWeight, "linear_int8", lambda *_, **__: f"{backend} int8")
        watch(cpu.TiledWeight, "linear_float", lambda *_, **__: f"{backend} float32")
        watch(cpu.TiledWeight, "linear_backward", lambda *_: f"{backend} float32")
        watch(cpu.CpuBackend, "sum_products", lambda self, *_: f"{self.name} emulating")
        watch(accumulators, "sum_products", lambda *_: "reference (slow) emulating")
        # The GPU back end passes what it has dequantized to torch's matmul too.
        for method in ("addmm_",) if backend == "triton" else ("__matmul__", "addmm_"):
            watch(torch.Tensor, method, lambda *_: f"{backend} decode")
        if backend == "triton":
            watch(planner.on_gpu.kernels(), "launch", launched)
            for route in "dense", "by_decoded_slabs", "dense_input_gradient":
                watch(planner.routes, route, lambda *_, **__: "triton decode")
        # A cached plan holds its functions, watched or not.
        planner._cached_plan.cache_clear()
        stack.callback(planner._cached_plan.cache_clear)
        yield seen


def assert_ran(kernel, seen):
    (name,) = seen - {None}
    assert kernel.name.startswith(name)
    if name == "triton":  # The float kernel ran, so the name must not promise a tensor core's.
        assert kernel.name.split()[1:2] not in (["int8"], ["fp8"], ["float16"])
    assert (kernel.sums == "int32, then float32") == name.endswith(" int8")
    assert kernel.slow_reason or "slow" not in kernel.name
    seen.clear()


def check_product(backend, format, compute, accumulate, dtype, view):
    shape, take = VIEWS[view]
    arithmetic = as_arithmetic(compute, accumulate)
    with on_backend("reference"):
        packed = fb.quantize(torch.randn(shape).to(dtype), format)
    x = torch.randn(3, 64).to(torch.promote_types(dtype, packed.dtype)).requires_grad_()
    with observed_kernels(backend) as seen:
        w = take(packed.to(fb.tiled))
        plan = plan_linear(classify(stored(w))[1], arithmetic, CPU, OperandType(x.dtype))
        try:
            # The second call takes the shortcut that the first one leaves with the weight.
            for _ in range(2):
                fb.linear(x.detach(), w, None, compute, accumulate)
                assert_ran(plan.forward, seen)
        except InputError:  # A tensor core does not take every pair of formats.
            reject()
        if view == "whole":
            # This plan is made as the memory estimate makes it, without a tensor.
            described = OperandType(w.dtype, w.format, 64)
            unseen = plan_linear(described, arithmetic, CPU, OperandType(x.dtype))
            assert unseen.forward.name == plan.forward.name
            out = fb.linear(x, w, None, compute, accumulate)
            seen.clear()
            out.backward(torch.ones_like(out))
            assert_ran(plan.backward, seen)


def products(formats, accumulators, dtypes):
    choices = formats, COMPUTES, accumulators, dtypes, ["whole", "whole", *VIEWS]
    return st.tuples(*map(st.sampled_from, choices))


@pytest.mark.parametrize("backend", [*cpu.BACKENDS, "reference"])
@settings(max_examples=100)
@given(
    products([*FORMATS, "int16:g32"], ACCUMULATORS, [torch.float32, torch.bfloat16, torch.float64])
)
def test_the_planned_kernel_is_the_one_that_runs(backend, product):
    check_product(backend, *product)


@pytest.mark.exhaustive
@needs_interpreter
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@settings(max_examples=15)
@given(products(["int4", "int4:g20", "int8:asym", "nf4", "fp8"], [None], [torch.float32]))
def test_the_planned_triton_kernel_is_the_one_that_runs(product):
    check_product("triton", *product)


def test_a_weight_follows_a_change_of_instruction_set():
    w, x = fb.quantize(torch.randn(16, 64), "int4"), torch.randn(1, 64)
    set_arithmetic(w, as_arithmetic("int8:g32"))
    for backend in [*cpu.BACKENDS, "reference", NATIVE]:
        with observed_kernels(backend) as seen:
            for _ in range(2):
                F.linear(x, w)
                assert_ran(plan_of(w).forward, seen)


@pytest.mark.parametrize(
    ("format", "compute", "accumulate", "slow_reason", "fusion_obstacle"),
    [
        ("int4", "int8", None, None, None),
        ("fp8", None, None, None, None),
        ("int4", "bf16", None, None, "the arithmetic is emulated"),
        ("int4", None, "bf16", "sums in bfloat16", "the arithmetic is emulated"),
        ("int4:g20", "int8", None, "int8:g32 by int4:g20", "the arithmetic is emulated"),
        ("int16:g32", None, None, "no kernel for int16:g32", "no kernel reads int16:g32"),
    ],
)
def test_a_plan_gives_its_reasons(format, compute, accumulate, slow_reason, fusion_obstacle):
    weight = OperandType(torch.float32, fb.Format(format), 64)
    with on_backend(NATIVE):
        plan = plan_linear(weight, as_arithmetic(compute, accumulate), CPU)
    assert plan.fusion_obstacle == fusion_obstacle
    if slow_reason is None:
        assert plan.forward.slow_reason is None
    else:
        assert slow_reason in plan.forward.slow_reason


def test_automatic_compute_does_not_depend_on_the_instruction_set(isa):
    assert has_integer_kernel(fb.Format("int4:g32"))
    assert not has_integer_kernel(fb.Format("int4:g20"))


def test_wide_integers_times_a_packed_matrix_are_exact(isa):
    x, b = torch.tensor([[2**24 + 1, 2]], dtype=torch.int32), fb.cast([[1, 3], [1, 0]], "int4")
    assert fb.matmul(x, b.to(fb.tiled)).tolist() == [[2**24 + 3, 3 * 2**24 + 3]]
