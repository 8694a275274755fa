"""The straight-through estimator: rounding has no useful gradient, so it counts as identity."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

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
    if x.requires_grad and torch.is_grad_enabled():
        return cast(_T, _StraightThrough.apply(x, rounded))  # type: ignore[no-untyped-call]
    return rounded(x.detach())
