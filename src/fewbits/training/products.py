"""The three products of a linear layer in training, with each operand in its own format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fewbits.kernels.base.hardware import multiplies_in
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.tensor import Tensor, stored, without_override
from fewbits.tensors.core.weights import arithmetic_of
from fewbits.tensors.products.linear import packed_linear
from fewbits.tensors.products.operands import entering_values
from fewbits.tensors.products.product import input_gradient, training_product

# Gradients span more binades than activations, so FP8 training gives them the wider exponent.
_WIDER_RANGE = {
    dtypes.float8_e4m3fn: dtypes.float8_e5m2,
    dtypes.float8_e4m3fnuz: dtypes.float8_e5m2fnuz,
}
_MATMULS = torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__


@dataclass(frozen=True)
class Precision:
    """The formats that the user asked for, and what they mean for each operand."""

    compute: Format | None
    gradients: Format | None

    @property
    def autocast(self) -> torch.dtype | None:
        """The dtype that autocast runs in, if `compute` is float16 or bfloat16."""
        compute = self.compute
        is_half = compute is not None and not compute.is_scaled and compute.dtype.bits == 16
        return TORCH_DTYPES.get(compute.dtype) if compute and is_half else None

    @property
    def operands(self) -> Format | None:
        """The format that activations and weights are rounded to, beyond what autocast does."""
        is_exact = self.compute is None or self.compute.dtype == dtypes.float32
        return None if is_exact or self.autocast else self.compute

    @property
    def gradient_operands(self) -> Format | None:
        """The format in which an output's gradient enters the two backward products."""
        if self.gradients or self.operands is None:
            return self.gradients
        dtype: Any = self.operands.dtype
        return replace(self.operands, dtype=_WIDER_RANGE.get(dtype, dtype))


class Products(TorchFunctionMode):
    """Redirects the matrix products inside a module that owns a weight to `_Linear`."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            return self._linear(*args, **kwargs or {})
        if not kwargs and func is torch.addmm and args[0].ndim == 1:
            return self._linear(args[1], args[2].t(), args[0])
        if not kwargs and func in _MATMULS and args[1].ndim == 2:
            return self._linear(args[0], args[1].t())
        if not kwargs and func is torch.bmm:
            return torch.stack([self._linear(x, w.t()) for x, w in zip(*args, strict=True)])
        return func(*args, **kwargs or {})

    def _linear(self, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        precision, device, is_packed = self._precision, input.device, isinstance(weight, Tensor)
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
            input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
            weight = weight if is_packed else weight.to(dtype)
        is_as_torch = not (is_packed or precision.gradient_operands)
        if is_as_torch and multiplies_in(device, as_dtype(input.dtype)):
            return F.linear(input, weight, bias)
        rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
        out: torch.Tensor = _Linear.apply(rows, weight, bias, precision)  # type: ignore[no-untyped-call]
        return out.view(*input.shape[:-1], out.shape[1])


class _Linear(torch.autograd.Function):
    """A linear layer whose three products each quantize their operands along the summed axis.

    A packed weight is not quantized again: it enters as it is stored.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, bias: Any, precision: Precision) -> torch.Tensor:
        wants_x, wants_w = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if wants_w else None, w if wants_x else None)
        ctx.precision, ctx.compute = precision, precision.operands
        if not isinstance(w, Tensor):
            return training_product(x, ctx.compute, w, ctx.compute, bias)
        own = arithmetic_of(w)
        ctx.compute = precision.compute or own.compute
        with without_override():
            return packed_linear(x, w, bias, as_arithmetic(ctx.compute, own.accumulate))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        (x, w), precision = ctx.saved_tensors, ctx.precision
        format = precision.gradient_operands
        to_x = to_w = None
        if isinstance(w, Tensor):
            to_x = input_gradient(entering_values(gradient, format), stored(w), ctx.compute)
        elif w is not None:
            to_x = training_product(gradient, format, w.T, precision.operands, None)
        if x is not None:
            to_w = training_product(gradient.T, format, x.T, precision.operands, None)
        return to_x, to_w, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class RoundGradient(torch.autograd.Function):
    """Passes a parameter on unchanged, and rounds its gradient to a format."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, format: Format) -> torch.Tensor:
        ctx.format = format
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return entering_values(gradient.to_dense(), ctx.format).to(gradient.dtype), None
