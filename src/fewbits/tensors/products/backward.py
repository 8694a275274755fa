"""A product's gradients: those of the exact product of the operands as they entered."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits.kernels.base.tracing import one_node
from fewbits.numeric.formats import Format
from fewbits.tensors.core.tensor import stored
from fewbits.tensors.core.views import Stored
from fewbits.tensors.products.general import back_through
from fewbits.tensors.products.operands import entering_values


def needs_graph(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
    )


def with_gradients(
    forward: Callable[..., torch.Tensor],
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    compute: Format | None,
) -> torch.Tensor:
    """forward(x, w, bias), which gives x @ w.mT + bias under `compute`."""
    if needs_graph(x, w, bias):
        return _Product.apply(x, w, bias, forward, compute)  # type: ignore[no-any-return, no-untyped-call]
    return forward(x, w, bias)


@one_node(lambda x, compute, dtype: torch.empty(x.shape, dtype=dtype, device=x.device))
def _entered(x: Stored | torch.Tensor, compute: Format | None, dtype: torch.dtype) -> torch.Tensor:
    values = entering_values(x, compute)
    return values.to(dtype, copy=values is x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, w: Any, bias: Any, forward: Any, compute: Format | None) -> Any:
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
            to_x = back_through(gradient, stored(w), ctx.compute)
        elif w is not None:
            to_x = (gradient @ entered(w)).sum_to_size(x_shape)
        if x is not None and len(w_shape) == 2:
            to_w = gradient.flatten(0, -2).T @ entered(x).flatten(0, -2)
        elif x is not None:
            to_w = (gradient.mT @ entered(x)).sum_to_size(w_shape)
        to_bias = gradient.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return to_x, to_w, to_bias, None, None
