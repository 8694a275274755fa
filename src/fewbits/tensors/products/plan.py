"""Chooses the kernels of a linear product, x @ w.T + bias, and of its input's gradient.

This is the only place that makes the choice. A product runs what its plan holds, and the report,
the memory estimate and the fused forward pass read the same plan. Planning needs no values.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import TRITON, backend_for, cpu_backend, why_no_triton
from fewbits.kernels.base.interface import Backend
from fewbits.kernels.base.torch_types import TRITON_FLOATS
from fewbits.kernels.native import has_linear
from fewbits.kernels.ops import accumulators
from fewbits.kernels.ops.linear import Compute, Int8Options, int8_options
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import PLAIN, Arithmetic, RoundedSum, as_arithmetic
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.numeric.tensor_cores import Issued
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.views import Stored
from fewbits.tensors.core.weights import arithmetic_of, storage_of
from fewbits.tensors.products import on_gpu, routes
from fewbits.tensors.products.operands import Bias, Operand, OperandType, ViewKind
from fewbits.tensors.products.routes import Route

_CPU = torch.device("cpu")
_INT32_SUMS = "int32, then float32"
_SLICES = ViewKind.SLICE, ViewKind.STRIDED_SLICE


class Kernel(NamedTuple):
    """A function that computes a product, together with what reports say about it."""

    name: str
    run: Route
    sums: str = "float32"  # the type in which products are summed
    slow_reason: str | None = None  # why it is far slower than the float32 kernel, if it is
    reads_tiles: bool = False  # whether the weight must be in the back end's tiled layout
    is_direct: bool = False  # whether one call into the C++ core does all the work
    int8_options: Int8Options | None = None  # set only for the CPU's integer kernel
    is_gpu_packed: bool = False  # whether a Triton kernel reads the packed weight


@dataclass(frozen=True)
class LinearPlan:
    """The kernels for one kind of product. `plan_linear` makes and caches these."""

    x: OperandType
    w: OperandType
    dtype: torch.dtype  # the result's
    arithmetic: Arithmetic
    device: torch.device
    backend: Backend
    has_bias: bool
    formats: tuple[Compute, Compute] | None  # in training, the compute formats of x and of w

    def run(self, x: Operand, w: Operand, bias: Bias) -> torch.Tensor:
        """Returns x @ w.mT + bias for operands of the planned types, without recording a graph."""
        kernel = self.forward
        if isinstance(w, Stored):
            if kernel.reads_tiles and w.encoded.tiled_for != self.backend.name:
                w = w._replace(encoded=w.encoded.tiled())
            if (
                (transform := w.encoded.transform) is not None
                and isinstance(x, torch.Tensor)
                and not kernel.is_direct
                and self.w.view not in _SLICES
                and w.view.is_all_of(w.encoded)
            ):
                # Groups of activations follow the stored columns, as they do inside the C++ core.
                x, w = transform.apply(x), w._replace(encoded=w.encoded.without_transform)
        out = kernel.run(x, w, bias)
        return out if out.dtype is self.dtype else routes.as_result(out, self.dtype)

    def input_gradient(self, gradient: torch.Tensor, w: Operand) -> torch.Tensor:
        """Returns gradient @ w, with the values that the matrix `w` had in the forward product."""
        return self.backward.run(gradient, w).to(gradient.dtype)

    def bind(self, weight: Encoded) -> Route | None:
        """Returns a direct kernel as a function of float32 activations and bias alone."""
        kernel = self.forward
        if kernel.int8_options:
            return partial(weight.native.linear_int8, **kernel.int8_options._asdict())
        return partial(weight.native.linear_float, round_to=None) if kernel.is_direct else None

    @property
    def fusion_obstacle(self) -> str | None:
        """The reason why the fused forward pass cannot take this product, if there is one."""
        if not self._tiles_weight:
            return f"no kernel reads {self.w.format}"
        if self.arithmetic.accumulate is not None or not self.forward.is_direct:
            return "the arithmetic is emulated"
        return None

    @property
    def code_types(self) -> tuple[DType, DType]:
        """The types in which the codes of x and of w enter the multiplier."""
        compute = self.arithmetic.compute
        return self.x.code_type(compute), self.w.code_type(compute)

    @cached_property
    def forward(self) -> Kernel:
        """The product's kernel. Raises if the arithmetic names a tensor core that cannot run it."""
        if self.formats is not None:
            run = partial(routes.training_product, formats=self.formats)
            return self._triton_plain(*self.formats) or Kernel("torch's matmul", run)
        accumulator = self.arithmetic.accumulator_for(*self.code_types)
        if accumulator is not None:
            return self._emulated(accumulator)

        w, compute = self.w, self.arithmetic.compute
        if w.format is None:
            return self._of_plain_weight()
        stands_for_16_bits = w.format.is_scaled and w.dtype.itemsize == 2
        if compute is None and stands_for_16_bits and self.dtype != w.dtype:
            return self._dense(f"the result would show the weight's rounding to {w.dtype}")
        if w.view is ViewKind.TRANSPOSED and compute is None and self._sum_dtype != torch.int64:
            return self._transposed()
        if self._sum_dtype != torch.float32:
            return self._dense(f"no kernel gives {self.dtype}")
        if w.view in (ViewKind.TRANSPOSED, ViewKind.OTHER):
            return self._dense("the weight is a batch, or a view that cuts through its groups")
        if self._suits_triton and w.view is not ViewKind.STRIDED_SLICE:
            return self._triton_packed(w.format)._replace(is_gpu_packed=True)
        return self._cpu_packed(w.format)

    @cached_property
    def backward(self) -> Kernel:
        """The kernel of the input's gradient. It reads the weight in whichever layout it has."""
        w, compute = self.w, self.arithmetic.compute
        is_packed_matrix = w.format is not None and w.view is ViewKind.MATRIX
        is_readable = (is_packed_matrix or w.view is ViewKind.SLICE) and not w.is_empty
        if is_readable and self._triton_takes(self.x):
            return Kernel(TRITON, partial(on_gpu.input_gradient, compute=compute))
        if not is_packed_matrix:
            run = partial(routes.dense_input_gradient, compute=compute)
            return self._decoding(run, "the weight is not a whole packed matrix")
        return self._cpu_backward(self.x.dtype)

    @property
    def _sum_dtype(self) -> torch.dtype:
        """The dtype of sums that may be taken in any order."""
        if self.dtype.is_floating_point:
            return torch.float64 if self.dtype == torch.float64 else torch.float32
        is_wide = max(self.x.dtype.itemsize, self.w.dtype.itemsize) > 1
        # Float64 sums 2^37 products of bytes exactly, and torch multiplies it faster than int64.
        return torch.int64 if is_wide and self.arithmetic.compute is None else torch.float64

    @property
    def _tiles_weight(self) -> bool:
        format = self.w.format
        is_readable = format is not None and has_linear(format.dtype) and not self.w.is_empty
        return is_readable and isinstance(self.backend, cpu.CpuBackend)

    def _triton_takes(self, operand: OperandType) -> bool:
        is_plain_float = operand.format is None and operand.dtype in TRITON_FLOATS
        return self.backend.name == TRITON and is_plain_float and not operand.is_empty

    @property
    def _suits_triton(self) -> bool:
        compute = self.arithmetic.compute
        is_float64 = compute is not None and compute.dtype == dtypes.float64
        return self._triton_takes(self.x) and not self.w.is_empty and not is_float64

    def _emulated(self, accumulator: RoundedSum | Issued) -> Kernel:
        sums = str(self.arithmetic.accumulate)
        if isinstance(accumulator, Issued):
            sums += f" ({accumulator.x})"
        if isinstance(self.backend, cpu.CpuBackend) and cpu.has_accumulator(accumulator):
            name, sum_products = self.backend.name, self.backend.sum_products
        else:
            name, sum_products = "reference (slow)", accumulators.sum_products
        run = partial(
            routes.emulated,
            compute=self.arithmetic.compute,
            accumulator=accumulator,
            sums_codes=self.arithmetic.sums_codes(*self.code_types),
            sum_products=sum_products,
        )
        return Kernel(f"{name} emulating {sums}", run, sums, f"sums in {sums} are emulated")

    def _decoding(self, run: Route, reason: str) -> Kernel:
        """Describes a function that decodes the weight and leaves the product to torch."""
        cause = None if self.device.type == "cpu" else why_no_triton(self.device)
        slow = f"slow; {cause}" if cause else "slow"
        name = f"{self.backend.name} decode, then torch's matmul ({slow})"
        return Kernel(name, run, as_dtype(self._sum_dtype).name, cause or reason)

    def _dense(self, reason: str) -> Kernel:
        return self._decoding(self._dense_route, reason)

    @property
    def _dense_route(self) -> Route:
        compute, by_slabs = self.arithmetic.compute, self.w.view is ViewKind.MATRIX
        return partial(routes.dense, compute=compute, sum_dtype=self._sum_dtype, by_slabs=by_slabs)

    def _of_plain_weight(self) -> Kernel:
        compute = self.arithmetic.compute
        dense = Kernel("torch's matmul", self._dense_route, as_dtype(self._sum_dtype).name)
        is_matrix = self.w.view is ViewKind.MATRIX
        if compute is None or not is_matrix or self._sum_dtype != torch.float32:
            return dense
        if kernel := self._triton_plain(compute, compute):
            return kernel
        is_int8 = compute.dtype == dtypes.int8 and self.w.dtype.is_floating_point
        if not (is_int8 and self.x.format is None and self.device.type == "cpu"):
            return dense
        packed = replace(self, w=self.w._replace(format=compute))._cpu_packed(compute)
        run = partial(routes.quantize_weight, compute=compute, then=packed.run, otherwise=dense.run)
        return Kernel(packed.name, run, packed.sums, "the weight is quantized in every call")

    def _cpu_packed(self, format: Format) -> Kernel:
        compute, isa = self.arithmetic.compute, self.backend.name
        if not self._tiles_weight:
            run = partial(routes.by_decoded_slabs, compute=compute)
            is_read = has_linear(format.dtype)
            cause = "" if is_read else ": none reads such a type of over 8 bits"
            return self._decoding(run, f"the {isa} back end has no kernel for {format}{cause}")

        is_plain_float = self.x.format is None and self.x.dtype.is_floating_point
        if is_plain_float and (options := int8_options(format, compute, self.w.cols)):
            if self.w.view is not ViewKind.MATRIX:  # as in the fused steps, for an expert
                options = options._replace(may_fold=False)
            run = partial(routes.cpu_int8, options=options)
            kernel = Kernel(f"{isa} int8", run, _INT32_SUMS, reads_tiles=True)
            return kernel._replace(is_direct=True, int8_options=options)

        is_exact = compute is None or compute.dtype == dtypes.float32
        emulating = "" if is_exact else f" emulating {compute}"
        name = f"{isa} float32{emulating}"
        if is_exact and is_plain_float:
            may_round = self.arithmetic is PLAIN and self.w.view is ViewKind.MATRIX
            run = partial(routes.cpu_float, may_round=may_round)
            return Kernel(name, run, reads_tiles=True, is_direct=True)
        reason = None
        if compute and compute.is_scaled:
            reason = (
                f"the integer kernel does not multiply {compute} by {format}: it needs int8 "
                "compute, a weight of integers or of up to 4 bits, and groups in multiples of 16"
            )
        run = partial(routes.cpu_emulating, compute=compute)
        return Kernel(name, run, slow_reason=reason, reads_tiles=True)

    def _cpu_backward(self, dtype: torch.dtype) -> Kernel:
        is_native = self.w.tiled_for is not None and dtype != torch.float64
        run = partial(routes.input_gradient, compute=self.arithmetic.compute, is_native=is_native)
        if is_native:
            return Kernel(f"{self.w.tiled_for} float32", run)
        reason = "no kernel takes float64" if dtype == torch.float64 else "the weight is not tiled"
        return self._decoding(run, reason)

    def _transposed(self) -> Kernel:
        """Chooses the kernel for x @ matrix, which has the form of an input's gradient."""
        is_gradient = (
            self.arithmetic is PLAIN
            and not self.has_bias
            and self.x.format is None
            and self.x.dtype == self.w.dtype == self.dtype
        )
        if is_gradient:
            dtype = self.dtype
            kernel = replace(self, w=self.w._replace(view=ViewKind.MATRIX)).backward
        else:
            dtype, kernel = self._sum_dtype, self._cpu_backward(self._sum_dtype)
        return kernel._replace(run=partial(routes.transposed, multiply=kernel.run, dtype=dtype))

    def _triton_packed(self, format: Format) -> Kernel:
        compute = self.arithmetic.compute
        is_scaled = compute is not None and compute.is_scaled
        unit = None
        if is_scaled:
            unit = on_gpu.kernels().mma_type_for(format, compute, self.w.cols, self.device)
        run = partial(
            on_gpu.of_packed, compute=compute, multiplies_codes=bool(unit), dtype=self.dtype
        )
        if unit:
            return _triton_coded(unit, compute, run)
        if is_scaled:
            reason = f"no tensor core takes the codes of both {compute} and {format}"
            return Kernel(f"triton float32 emulating {compute} (slow)", run, slow_reason=reason)
        return Kernel(TRITON if compute is None else f"triton {compute}", run)

    def _triton_plain(self, x_format: Compute, w_format: Compute) -> Kernel | None:
        are_taken = self._triton_takes(self.x) and self._triton_takes(self.w)
        if not (x_format and w_format and are_taken):
            return None
        if not on_gpu.kernels().can_quantize_operand(w_format):
            return None
        unit = on_gpu.kernels().mma_type_for(w_format, x_format, self.w.cols, self.device)
        run = partial(on_gpu.of_plain, formats=(x_format, w_format), dtype=self.dtype)
        return _triton_coded(unit, x_format, run) if unit else None


def _triton_coded(unit: str, compute: Compute, run: Route) -> Kernel:
    name = f"triton float16 emulating {compute}" if unit == "float16" else f"triton {unit}"
    return Kernel(name, run, _INT32_SUMS if unit == "int8" else "float32")


# A model has a few dozen kinds of product. Training adds some for each number of tokens.
_cached_plan: Callable[..., LinearPlan] = lru_cache(maxsize=1024)(LinearPlan)


def plan_linear(
    weight: OperandType,
    arithmetic: Arithmetic,
    device: torch.device,
    x: OperandType | None = None,
    dtype: torch.dtype | None = None,
    *,
    has_bias: bool = False,
    formats: tuple[Compute, Compute] | None = None,
    backend: Backend | None = None,
) -> LinearPlan:
    """Returns the plan for x @ weight.T + bias.

    x: the activations' type; by default a plain tensor of the weight's dtype.
    dtype: the result's; by default that of x.
    formats: for training, a compute format for each of two plain matrices, x and the weight.
    backend: by default the one that serves `device` now, which FEWBITS_ISA can change.
    """
    x = x or OperandType(weight.dtype)
    if backend is None:
        is_cpu = device.type == "cpu"
        backend = cpu_backend() if is_cpu else backend_for(torch.empty(0, device=device))
    return _cached_plan(x, weight, dtype or x.dtype, arithmetic, device, backend, has_bias, formats)


def plan_of(weight: Tensor) -> LinearPlan:
    """Returns the plan of a layer with this packed weight."""
    stored = OperandType.of_matrix(storage_of(weight), weight.dtype)
    return plan_linear(stored, arithmetic_of(weight), weight.device)


def has_integer_kernel(format: Format) -> bool:
    """Tells whether the CPU's integer kernel multiplies weights of this format and any shape.

    The answer ignores FEWBITS_ISA, because it decides the arithmetic that a model is saved with.
    """
    weight, native = OperandType(torch.float32, format), next(iter(cpu.BACKENDS.values()))
    plan = plan_linear(weight, as_arithmetic("int8:g32"), _CPU, backend=native)
    return plan.forward.int8_options is not None
