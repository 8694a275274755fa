"""Plain activations times a packed weight, which is the product that a model makes most often.

The weight is tiled in place and remembers its plans, so that a call spends little time in Python.
"""

import math
from functools import partial
from typing import Any

import torch

from fewbits.compat.torch_tensors import in_forward_mode, in_transform
from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for, cpu_backend
from fewbits.kernels.base.tracing import is_traced
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.tensors.core.inputs import as_plain
from fewbits.tensors.core.tensor import Cell, Tensor, without_override
from fewbits.tensors.core.transformed import is_transformed
from fewbits.tensors.core.views import Stored, View
from fewbits.tensors.core.weights import is_whole
from fewbits.tensors.products import on_gpu
from fewbits.tensors.products.operands import Bias, OperandType
from fewbits.tensors.products.plan import LinearPlan, plan_linear, plan_of
from fewbits.tensors.products.product import needs_graph, product, with_gradients


def quick_linear(x: Any, w: Any, bias: Any, arithmetic: Arithmetic) -> torch.Tensor | None:
    """Repeats a float32 product on a CPU with the kernel that its plan bound to the weight.

    Returns None for any other call. Reading a weight pushes the interpreter out of the processor's
    cache, which makes each step here slow, so there are as few as possible.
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
    if encoded.tiled_for != cpu_backend().name or in_transform() or in_forward_mode():
        return None
    out: torch.Tensor = kernel(x, bias)
    return out


def packed_linear(x: torch.Tensor, w: Tensor, bias: Bias, arithmetic: Arithmetic) -> torch.Tensor:
    """Returns x @ w.T + bias in the dtype of `x`, with gradients."""
    if is_transformed(x):
        return transformed_linear(x, w, bias, arithmetic, x.dtype)
    flat = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if arithmetic is PLAIN and needs_graph(x, w, bias):
        # torch differentiates mm and addmm to any order, and saves only the packed weight. Both
        # they and their gradients come back to `multiply`.
        transposed = w.t()
        transposed._arithmetic = PLAIN  # type: ignore[attr-defined]
        out = flat.mm(transposed) if bias is None else torch.addmm(bias, flat, transposed)
    else:
        forward = partial(multiply, view=w._view, arithmetic=arithmetic)
        out = with_gradients(forward, flat, w, bias, arithmetic.compute)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def transformed_linear(
    x: torch.Tensor, w: torch.Tensor, bias: Bias, arithmetic: Arithmetic, dtype: torch.dtype
) -> torch.Tensor:
    """Returns x @ w.mT + bias under torch.func or in forward mode, which no kernel can follow."""
    if arithmetic is not PLAIN:
        raise InputError(
            "torch.func cannot follow compute= or accumulate=, which a quantized model has unless "
            "its Recipe says compute=None; cast or quantize the operands, and multiply those"
        )
    out = as_plain(x).to(dtype) @ as_plain(w).to(dtype).mT
    return out if bias is None else out + bias.to(dtype)


def multiply(
    x: torch.Tensor, w: Tensor, bias: Bias, view: View, arithmetic: Arithmetic
) -> torch.Tensor:
    """Multiplies the matrix x by the transpose of a view of w's storage, without gradients."""
    weight = Stored(w._cell.encoded, view, w._dtype)
    matrix = _tiled_matrix(w._cell, weight)
    if matrix and not is_traced(x) and not x.is_meta:
        return _remembered_plan(x, matrix, arithmetic).run(x, matrix, bias)
    bias = None if bias is None else bias.detach()
    return product(x.detach(), matrix or weight, bias, arithmetic, x.dtype)


def _tiled_matrix(cell: Cell, weight: Stored) -> Stored | None:
    """Returns a whole matrix, or a run of its rows, in the kernels' layout; else None."""
    encoded, view, dtype = weight
    if is_traced(encoded.codes):
        return None
    rows = None
    if not (view.is_all_of(encoded) or (rows := view.matrix_of(encoded))):
        return None
    tiled = encoded.tiled()
    if tiled is not encoded and cell.encoded is encoded and cell.is_own:
        cell.encoded = tiled  # This frees the packed bytes, so that only one copy is held.
    if rows is None:
        return weight if tiled is encoded else Stored(tiled, view, dtype)
    return Stored(tiled.matrix(rows), view._replace(offset=0), dtype)


def _remembered_plan(x: torch.Tensor, matrix: Stored, arithmetic: Arithmetic) -> LinearPlan:
    """Keeps a plan with the weight, under a key that is quicker to hash than a format."""
    # The matrix has just been tiled for the back end in use, so its layout names that back end.
    backend, remembered = matrix.encoded.tiled_for or backend_for(x), matrix.encoded.kernels
    key = arithmetic, backend, x.dtype, matrix.dtype, x.numel() == 0
    plan: LinearPlan | None = remembered.get(key)
    if plan is None:
        weight = OperandType.of_matrix(matrix.encoded, matrix.dtype)
        plan = plan_linear(weight, arithmetic, x.device, OperandType.of_activations(x))
        remembered[key] = plan
        if x.dtype == matrix.dtype == torch.float32:
            remembered[arithmetic] = plan.bind(matrix.encoded)  # for `quick_linear`
    return plan


def has_gpu_kernel(w: torch.Tensor) -> bool:
    """Tells whether a Triton kernel multiplies by this matrix, or by each of this stack."""
    if not (isinstance(w, Tensor) and is_whole(w)) or (w.format.residual and w.ndim > 2):
        return False
    return plan_of(w).forward.is_gpu_packed


def by_experts(x: torch.Tensor, w: Tensor, bias: Bias, experts: torch.Tensor) -> torch.Tensor:
    """Multiplies each row by the matrix that `experts` names, in a stack with a GPU kernel."""
    stack = Stored(w._cell.encoded, w._view, w._dtype)
    return on_gpu.of_packed(
        x, stack, bias, compute=w._arithmetic.compute, dtype=x.dtype, experts=experts
    )


def is_bias(bias: object, size: int) -> bool:
    return isinstance(bias, torch.Tensor) and not isinstance(bias, Tensor) and bias.shape == (size,)
