"""Matrix products in int8, for statistics and gradients that an error of 1% does not harm.

A Hessian is damped by far more than that, and the gradients of the sensitivity pass are random
samples anyway. On a processor with VNNI, these products are several times as fast as float32 ones.
Small matrices and processors without int8 dot products gain nothing, and other devices have fast
floats, so all those multiply in floats.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fewbits.algorithms.hessians import SLICE_ELEMENTS
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.formats import as_format
from fewbits.tensors import chosen_isa, contiguous, matmul
from fewbits.tensors.core.encoding import encode_nearest
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import as_weight, from_storage

# Gradients are too small for float16 scales.
_FORMAT = as_format("int8:g32:scale=float32")
_ARITHMETIC = as_arithmetic(_FORMAT, None)
_LEAST_SIZE = 192  # of each dimension. Below it, rounding costs more than the product saves.
_WITHOUT_DOT_PRODUCTS = "avx2", "avx512bw", "portable", "reference"


def suits_int8(matrix: torch.Tensor) -> bool:
    """Tells whether products with this matrix are faster in int8."""
    is_plain = not isinstance(matrix, Tensor) and matrix.is_cpu and matrix.dtype == torch.float32
    is_large = matrix.ndim == 2 and min(matrix.shape) >= _LEAST_SIZE
    return is_plain and is_large and chosen_isa() not in _WITHOUT_DOT_PRODUCTS


def int8_weight(matrix: torch.Tensor) -> Tensor:
    """Returns a finite matrix in int8, as a weight whose products also round their input."""
    encoded = encode_nearest(contiguous(matrix), _FORMAT)
    return as_weight(from_storage(encoded, torch.float32), torch.float32, _ARITHMETIC)


def int8_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns a @ b, with both rounded to int8 along the summed axis if that is faster."""
    if not (suits_int8(a) and suits_int8(b) and b.sum().isfinite()):
        return matmul(a, b)
    step = max(_LEAST_SIZE, SLICE_ELEMENTS // len(b))
    if max(len(a), b.shape[1]) <= step:
        return torch.nn.functional.linear(contiguous(a), int8_weight(b.T))
    out, weights = a.new_empty(len(a), b.shape[1]), [*map(int8_weight, b.T.split(step))]
    for rows, results in zip(map(contiguous, a.split(step)), out.split(step), strict=True):
        for weight, result in zip(weights, results.split(step, 1), strict=True):
            result.copy_(torch.nn.functional.linear(rows, weight))
    return out


class Int8Linears(TorchFunctionMode):
    """Inside this context, linear layers and their gradients use `int8_matmul`.

    keeps_weights: Whether a weight is rounded only once while it lives. That gives no gradients.
    """

    def __init__(self, keeps_weights: bool = False) -> None:
        super().__init__()
        self._keeps_weights = keeps_weights
        self._kept: dict[int, tuple[weakref.ref[torch.Tensor], Tensor]] = {}

    def _rounded(self, weight: torch.Tensor) -> Tensor:
        self._kept = {key: each for key, each in self._kept.items() if each[0]() is not None}
        if id(weight) not in self._kept:
            self._kept[id(weight)] = weakref.ref(weight), int8_weight(weight.detach())
        return self._kept[id(weight)][1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.nn.functional.linear or kwargs or not suits_int8(args[1]):
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if args[2:] else None
        if self._keeps_weights:
            return func(x, self._rounded(weight), bias)
        out = _Int8Linear.apply(x.reshape(-1, x.shape[-1]), weight)  # type: ignore[no-untyped-call]
        return (out if bias is None else out + bias).view(*x.shape[:-1], len(weight))


def with_int8_linears(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function in that context, as a block that the backward pass repeats must be."""
    with Int8Linears():
        return function(*args, **kwargs)


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return int8_matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (of_x, of_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            int8_matmul(gradient, weight) if of_x else None,
            int8_matmul(gradient.T, x) if of_weight else None,
        )
