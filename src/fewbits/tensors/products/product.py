"""Plans and runs the product of any two operands, and differentiates it.

Under torch.compile each product is one graph node, which is planned when it runs. A compiled graph
therefore holds no choice of kernel.
"""

from collections.abc import Callable
from typing import Any

import torch

from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.tracing import opaque_node
from fewbits.kernels.ops.linear import Compute
from fewbits.numeric.arithmetic import PLAIN, Arithmetic, as_arithmetic
from fewbits.tensors.core.tensor import stored
from fewbits.tensors.products.operands import Bias, Operand, OperandType, classify, entering_values
from fewbits.tensors.products.plan import plan_linear


def _empty_result(
    x: Operand, w: Operand, bias: Bias, _: Arithmetic, dtype: torch.dtype
) -> torch.Tensor:
    batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    return torch.empty(*batch, x.shape[-2], w.shape[-2], dtype=dtype, device=x.device)


@opaque_node(_empty_result)
def product(
    x: Operand, w: Operand, bias: Bias, arithmetic: Arithmetic, dtype: torch.dtype
) -> torch.Tensor:
    """Returns x @ w.mT + bias in `dtype`, for x of [..., rows, n] and w of [..., outputs, n]."""
    if x.device.type == "meta":
        return _empty_result(x, w, bias, arithmetic, dtype)
    w, w_type = classify(w)
    x_type = OperandType.of_activations(x)
    plan = plan_linear(w_type, arithmetic, x.device, x_type, dtype, has_bias=bias is not None)
    return plan.run(x, w, bias)


def training_product(
    x: torch.Tensor, x_format: Compute, w: torch.Tensor, w_format: Compute, bias: Bias
) -> torch.Tensor:
    """Returns x @ w.T + bias in x's dtype, for plain matrices that each enter in a format."""
    w_type, x_type, formats = classify(w)[1], OperandType.of_activations(x), (x_format, w_format)
    plan = plan_linear(w_type, PLAIN, x.device, x_type, formats=formats, backend=backend_for(x))
    return plan.run(x, w, bias)


@opaque_node(lambda gradient, w, _: gradient.new_empty(*gradient.shape[:-1], w.shape[-1]))
def input_gradient(gradient: torch.Tensor, w: Operand, compute: Compute) -> torch.Tensor:
    """Returns gradient @ w, for the matrix `w` as it entered a product under `compute`."""
    w, w_type = classify(w)
    x_type = OperandType.of_activations(gradient)
    plan = plan_linear(w_type, as_arithmetic(compute), gradient.device, x_type)
    return plan.input_gradient(gradient, w)


def needs_graph(x: torch.Tensor, w: torch.Tensor, bias: Bias) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
    )


def with_gradients(
    forward: Callable[..., torch.Tensor],
    x: torch.Tensor,
    w: torch.Tensor,
    bias: Bias,
    compute: Compute,
) -> torch.Tensor:
    """Calls forward(x, w, bias), which gives x @ w.mT + bias, and makes it differentiable.

    The gradients are those of the exact product of the operands as `compute` rounded them.
    """
    if needs_graph(x, w, bias):
        return _Product.apply(x, w, bias, forward, compute)  # type: ignore[no-any-return, no-untyped-call]
    return forward(x, w, bias)


@opaque_node(lambda x, compute, dtype: torch.empty(x.shape, dtype=dtype, device=x.device))
def _entered(x: Operand, compute: Compute, dtype: torch.dtype) -> torch.Tensor:
    values = entering_values(x, compute)
    return values.to(dtype, copy=values is x)  # A graph node may not return its own input.


class _Product(torch.autograd.Function):
    """Saves each operand as it is stored, and only if the other one needs a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, bias: Any, forward: Any, compute: Compute) -> Any:
        out = forward(x, w, bias)
        wants_x, wants_w = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if wants_w else None, w if wants_x else None)
        ctx.compute, ctx.shapes = compute, (x.shape, w.shape)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        (x, w), (x_shape, w_shape) = ctx.saved_tensors, ctx.shapes

        def entered(operand: torch.Tensor) -> torch.Tensor:
            return _entered(stored(operand), ctx.compute, gradient.dtype)

        to_x = to_w = None
        if w is not None and len(w_shape) == 2:
            to_x = input_gradient(gradient, stored(w), ctx.compute)
        elif w is not None:
            to_x = (gradient @ entered(w)).sum_to_size(x_shape)
        if x is not None and len(w_shape) == 2:
            to_w = gradient.flatten(0, -2).T @ entered(x).flatten(0, -2)
        elif x is not None:
            to_w = (gradient.mT @ entered(x)).sum_to_size(w_shape)
        to_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return to_x, to_w, to_bias, None, None
