"""The straight-through estimator: rounding has no useful gradient, so it counts as identity."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from fewbits.tensors.core.transformed import is_transformed

_T = TypeVar("_T", bound=torch.Tensor)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, rounded: Callable[[torch.Tensor], _T]) -> _T:
        return rounded(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def straight_through(x: torch.Tensor, rounded: Callable[[torch.Tensor], _T]) -> _T:
    """Returns `rounded(x)`, with the gradient of `x` itself."""
    if is_transformed(x):  # The result must then be plain. Subtracting zero keeps a zero's sign.
        values = rounded(x.detach())
        return cast(_T, values - (x.detach() - x).where(x.isfinite(), 0).to(values.dtype))
    if x.requires_grad and torch.is_grad_enabled():
        return cast(_T, _StraightThrough.apply(x, rounded))  # type: ignore[no-untyped-call]
    return rounded(x.detach())
