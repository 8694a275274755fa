"""The three products of a linear layer in training, with each operand in its own format."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.kernels.base.hardware import multiplies_in
from fewbits.modules.as_linear import CONVOLUTIONS, AsLinear
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.tensor import Tensor, stored, without_override
from fewbits.tensors.core.transformed import refuse_transforms
from fewbits.tensors.core.weights import arithmetic_of
from fewbits.tensors.products.linear import packed_linear
from fewbits.tensors.products.product import input_gradient
from fewbits.training.operands import multiply, rounded_values
from fewbits.training.settings import Operand, Precision, ProductTypes

_MATMULS = torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__


class Products(AsLinear):
    """Redirects the matrix products inside a module that owns a weight to `_Linear`.

    by_weight: The precision of each weight by its id. A view of one gets the `usual`.
    """

    def __init__(self, usual: Precision, by_weight: dict[int, Precision]) -> None:
        super().__init__(self._multiply)
        self._usual, self._by_weight = usual, by_weight
        self._is_as_torch = all(each.is_as_torch for each in by_weight.values())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            return self._multiply(*args, **kwargs or {})
        if not kwargs and func is torch.addmm and args[0].ndim == 1:
            return self._multiply(args[1], args[2].t(), args[0])
        if not kwargs and func in _MATMULS and args[1].ndim == 2:
            return self._multiply(args[0], args[1].t())
        if not kwargs and func is torch.bmm:
            return torch.stack([self._multiply(x, w.t()) for x, w in zip(*args, strict=True)])
        # A quantized model decodes a convolution's weight for torch, so training does that too.
        weight = args[1] if len(args) > 1 else (kwargs or {}).get("weight")
        if self._is_as_torch or (func in CONVOLUTIONS and isinstance(weight, Tensor)):
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def _multiply(
        self, input: torch.Tensor, weight: torch.Tensor, bias: Any = None
    ) -> torch.Tensor:
        device, is_packed = input.device, isinstance(weight, Tensor)
        precision = self._by_weight.get(id(weight), self._usual)
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
            input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
            weight = weight if is_packed else weight.to(dtype)
        if precision.is_as_torch and not is_packed and multiplies_in(device, as_dtype(input.dtype)):
            return F.linear(input, weight, bias)
        refuse_transforms("compute")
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
        ctx.precision, types = precision, precision.forward
        if not isinstance(w, Tensor):
            return multiply(x, w, bias, precision.beyond_autocast(types))
        own = arithmetic_of(w)
        ctx.compute = types.left.format or own.compute
        if not types.rounds_plainly:
            return multiply(x, w.dequantize(), bias, _as_stored(types))
        with without_override():
            arithmetic = as_arithmetic(ctx.compute, types.accumulate or own.accumulate)
            return packed_linear(x, w, bias, arithmetic)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        (x, w), precision = ctx.saved_tensors, ctx.precision
        types, to_x, to_w = precision.beyond_autocast(precision.input_gradient), None, None
        if isinstance(w, Tensor) and (types.accumulate or types.hadamard):
            to_x = multiply(gradient, w.dequantize().T, None, _as_stored(types))
        elif isinstance(w, Tensor):
            to_x = input_gradient(rounded_values(gradient, types.left), stored(w), ctx.compute)
        elif w is not None:
            to_x = multiply(gradient, w.T, None, types)
        if x is not None:
            types = precision.beyond_autocast(precision.weight_gradient)
            to_w = multiply(gradient.T, x.T, None, types)
        return to_x, to_w, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


def _as_stored(types: ProductTypes) -> ProductTypes:
    return types._replace(right=Operand())


class RoundGradient(torch.autograd.Function):
    """Passes a parameter on unchanged, and rounds its gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, operand: Operand) -> torch.Tensor:
        ctx.operand = operand
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return rounded_values(gradient.to_dense(), ctx.operand).to(gradient.dtype), None
