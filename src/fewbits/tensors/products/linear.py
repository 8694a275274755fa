"""Plain activations times a packed weight: the product that a model makes most."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.base.tracing import is_traced
from fewbits.kernels.ops import linear as kernels
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.tensors.core.tensor import Cell, Tensor, without_override
from fewbits.tensors.core.views import Stored, View
from fewbits.tensors.products import on_gpu
from fewbits.tensors.products.backward import needs_graph, with_gradients
from fewbits.tensors.products.general import back_through, product, rounds_weight
from fewbits.tensors.products.operands import whole

Kernel = Callable[..., torch.Tensor]


def quick_linear(x: Any, w: Any, bias: Any, arithmetic: Arithmetic) -> torch.Tensor | None:
    """The usual call, in the fewest steps; None for any other.

    Each weight pushes the interpreter out of the cache, so every step here is slow.
    """
    if type(w) is not Tensor or type(x) is not torch.Tensor or x.dtype is not torch.float32:
        return None
    encoded = w._cell.encoded
    kernel, shape = encoded.kernels.get(arithmetic), encoded.shape
    if kernel is None or w._view != (shape, (shape[1], 1), 0) or w._dtype is not torch.float32:
        return None
    if not x.is_cpu or x.layout is not torch.strided or x.is_nested or x.shape[-1:] != shape[1:]:
        return None
    if bias is not None and not (is_bias(bias, shape[0]) and bias.dtype is x.dtype and bias.is_cpu):
        return None
    if torch.is_grad_enabled():
        with without_override():
            if needs_graph(x, w, bias):
                return None
    if encoded.tiled_for != cpu_backend().name:
        return None
    out: torch.Tensor = kernel(x, bias)
    return out


def _native_kernel(weight: Encoded, arithmetic: Arithmetic) -> Kernel | None:
    if weight.tiled_for is None or arithmetic.accumulate is not None:
        return None
    if options := kernels.int8_options(weight, arithmetic.compute):
        return partial(weight.native.linear_int8, group=options[0], float16_scales=options[1])
    return None if arithmetic.compute else partial(weight.native.linear_float, round_to=None)


def packed_linear(
    x: torch.Tensor, w: Tensor, bias: torch.Tensor | None, arithmetic: Arithmetic
) -> torch.Tensor:
    """In the dtype of `x`."""
    flat = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if arithmetic is PLAIN and needs_graph(x, w, bias):
        # mm and addmm come back to `multiply`, and autograd keeps only the packed weight.
        transposed = w.t()
        transposed._arithmetic = PLAIN  # type: ignore[attr-defined]
        out = flat.mm(transposed) if bias is None else torch.addmm(bias, flat, transposed)
    else:
        forward = partial(multiply, view=w._view, arithmetic=arithmetic)
        out = with_gradients(forward, flat, w, bias, arithmetic.compute)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def multiply(
    x: torch.Tensor, w: Tensor, bias: torch.Tensor | None, view: View, arithmetic: Arithmetic
) -> torch.Tensor:
    """The matrix x times the transpose of a view of w's storage, without gradients.

    `product` serves every case. What comes before it here only reaches the same kernels sooner.
    """
    weight = Stored(w._cell.encoded, view, w._dtype)
    if x.is_cuda and arithmetic.accumulate is None and x.dtype == w._dtype:
        out = on_gpu.linear(x, weight, bias, arithmetic.compute, x.dtype)
        if out is not None:
            return out
    if tiled := _tiled(w._cell, weight):
        weight = tiled
        if kernel := _kernel_for(x, tiled, arithmetic):
            return kernel(x.float(), None if bias is None else bias.float()).to(x.dtype)
    encoded = weight.encoded
    is_backward = len(encoded.shape) == 2 and weight.view.transposed().is_all_of(encoded)
    if is_backward and arithmetic is PLAIN and bias is None and x.dtype == w._dtype:
        return back_through(x.detach(), whole(encoded, w._dtype), None)
    return product(x.detach(), weight, None if bias is None else bias.detach(), arithmetic, x.dtype)


def _tiled(cell: Cell, weight: Stored) -> Stored | None:
    """A view of a whole matrix, or of one of a stack, in the kernels' layout."""
    encoded, view, dtype = weight
    expert = view.matrix_of(encoded)
    if (expert is None and not view.is_all_of(encoded)) or is_traced(encoded.codes):
        return None
    if (tiled := encoded.tiled()) is not encoded and cell.encoded is encoded and cell.is_own:
        cell.encoded = tiled  # in place of the packed bytes, so that one copy is held
    return Stored(tiled if expert is None else tiled.matrix(expert), view._replace(offset=0), dtype)


def _kernel_for(x: torch.Tensor, weight: Stored, arithmetic: Arithmetic) -> Kernel | None:
    """The choice is kept with the weight, where `quick_linear` finds it."""
    chosen = weight.encoded.kernels
    if arithmetic not in chosen:
        chosen[arithmetic] = _native_kernel(weight.encoded, arithmetic)
    kernel: Kernel | None = chosen[arithmetic]
    if not kernel or x.dtype == torch.float64 or is_traced(x):
        return None
    if rounds_weight(weight, arithmetic.compute, x.dtype):
        return None
    rounding = kernels.own_rounding(x, weight.dtype) if arithmetic is PLAIN else None
    return partial(kernel, round_to=rounding) if rounding else kernel


def is_bias(bias: object, size: int) -> bool:
    return isinstance(bias, torch.Tensor) and not isinstance(bias, Tensor) and bias.shape == (size,)
