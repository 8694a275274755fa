"""torch's own linear, matmul and embedding, where the weight is packed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.kernels import linear as kernels
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.encoded import Encoded
from fewbits.kernels.tracing import is_traced
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.tensors import on_gpu
from fewbits.tensors.backward import needs_graph, with_gradients
from fewbits.tensors.devices import require_one_device
from fewbits.tensors.inputs import as_plain
from fewbits.tensors.operands import whole
from fewbits.tensors.products import back_through, product, rounds_weight
from fewbits.tensors.tensor import FLOATS, SHORTCUTS, Tensor, without_override
from fewbits.tensors.views import Stored, View, narrow_decoded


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
    if not x.is_cpu or x.layout is not torch.strided or x.shape[-1:] != shape[1:]:
        return None
    if bias is not None and not (
        _is_bias(bias, shape[0]) and bias.dtype is x.dtype and bias.is_cpu
    ):
        return None
    if torch.is_grad_enabled():
        with without_override():
            if needs_graph(x, w, bias):
                return None
    if encoded.tiled_for != cpu_backend().name:
        return None
    out: torch.Tensor = kernel(x, bias)
    return out


def _native_kernel(weight: Encoded, arithmetic: Arithmetic) -> Callable[..., Any] | None:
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
        # mm and addmm come back to this module, and autograd keeps only the packed weight.
        transposed = w.t()
        transposed._arithmetic = PLAIN  # type: ignore[attr-defined]
        out = flat.mm(transposed) if bias is None else torch.addmm(bias, flat, transposed)
    else:
        forward = partial(_multiply, view=w._view, arithmetic=arithmetic)
        out = with_gradients(forward, flat, w, bias, arithmetic.compute)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def _multiply(
    x: torch.Tensor, w: Tensor, bias: torch.Tensor | None, view: View, arithmetic: Arithmetic
) -> torch.Tensor:
    """The matrix x times the transpose of a view of w's storage."""
    cell = w._cell
    weight = cell.encoded
    if x.is_cuda and arithmetic.accumulate is None and x.dtype == w._dtype:  # in the fewest steps
        out = on_gpu.linear(x, Stored(weight, view, x.dtype), bias, arithmetic.compute, x.dtype)
        if out is not None:
            return out
    expert = view.matrix_of(weight)
    if (expert is not None or view.is_all_of(weight)) and not is_traced(weight.codes):
        if (tiled := weight.tiled()) is not weight and cell.encoded is weight and cell.is_own:
            cell.encoded = tiled  # in place of the packed bytes, so that one copy is held
        if expert is not None:
            tiled, view = tiled.matrix(expert), view._replace(offset=0)
        if arithmetic not in tiled.kernels:
            tiled.kernels[arithmetic] = _native_kernel(tiled, arithmetic)
        weight, kernel = tiled, tiled.kernels[arithmetic]
        is_exact = not rounds_weight(Stored(weight, view, w._dtype), arithmetic.compute, x.dtype)
        if kernel and is_exact and x.dtype != torch.float64 and not is_traced(x):
            if arithmetic is PLAIN and (rounding := kernels.own_rounding(x, w._dtype)):
                kernel = partial(kernel, round_to=rounding)
            return kernel(x.float(), None if bias is None else bias.float()).to(x.dtype)  # type: ignore[no-any-return]
    is_backward = len(weight.shape) == 2 and view.transposed().is_all_of(weight)
    if is_backward and arithmetic is PLAIN and bias is None and x.dtype == w._dtype:
        return back_through(x.detach(), whole(weight, w._dtype), None)
    bias = None if bias is None else bias.detach()
    return product(x.detach(), Stored(weight, view, w._dtype), bias, arithmetic, x.dtype)


def _is_product(x: object, w: object, contracted: int) -> bool:
    """Whether plain activations meet a packed matrix that fits them. torch reports misfits."""
    return (
        isinstance(w, Tensor)
        and isinstance(x, torch.Tensor)
        and not isinstance(x, Tensor)
        and len(w._view.size) == 2
        and x.shape[-1:] == (w._view.size[contracted],)
        and x.dtype in FLOATS
        and w._dtype in FLOATS
        and x.layout == torch.strided
        and x.device == w.device
    )


def _is_bias(bias: object, size: int) -> bool:
    return isinstance(bias, torch.Tensor) and not isinstance(bias, Tensor) and bias.shape == (size,)


def mm(x: torch.Tensor, w: Any) -> Any:
    if not _is_product(x, w, 0):
        return NotImplemented
    return _multiply(x.detach(), w, None, w._view.transposed(), w._arithmetic)


def bmm(x: torch.Tensor, w: Any) -> Any:
    """With a whole stack of experts, which is never decoded at once."""
    if not isinstance(w, Tensor) or is_traced(w._codes) or len(x) != len(w) or len(w) == 0:
        return NotImplemented
    if not w._view.transposed().is_all_of(w._cell.encoded) or not _is_product(x[0], w[0], 0):
        return NotImplemented
    return torch.stack([mm(rows, matrix) for rows, matrix in zip(x, w, strict=True)])


def addmm(bias: torch.Tensor, x: torch.Tensor, w: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _is_product(x, w, 0):
        return NotImplemented
    if beta == 1 and alpha == 1 and _is_bias(bias, w._view.size[1]):
        return _multiply(x.detach(), w, bias.detach(), w._view.transposed(), w._arithmetic)
    scaled = alpha * mm(x, w)
    return scaled if beta == 0 else scaled.add_(as_plain(bias), alpha=beta)


def embedding(w: Any, ids: torch.Tensor, *options: object) -> Any:
    """Decodes only the rows that `ids` name."""
    if not isinstance(w, Tensor) or isinstance(ids, Tensor):
        return NotImplemented
    encoded = w._cell.encoded
    if w.ndim != 2 or not w._view.is_all_of(encoded) or ids.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    is_native = (
        encoded.tiled_for and ids.is_cpu and not is_traced(encoded.codes) and not is_traced(ids)
    )
    values = encoded.native.look_up(ids) if is_native else encoded.take_rows(ids).decode()
    return narrow_decoded(values, w._dtype, encoded.format)


def _embedding_shortcut(input: Any, weight: Any, *, max_norm: object = None, **_: object) -> Any:
    is_usual = max_norm is None and not (torch.is_grad_enabled() and weight.requires_grad)
    return embedding(weight, input) if is_usual else NotImplemented


def _as_torch_would(x: Any, w: Any, bias: Any) -> Any:
    """x @ w.T + bias, under the weight's own arithmetic. Autocast sets only the result's dtype."""
    if isinstance(x, Tensor) and isinstance(w, Tensor) and w._arithmetic is not PLAIN:
        x = x.dequantize()
    require_one_device(x, w, bias)
    if not _is_product(x, w, 1) or (bias is not None and not _is_bias(bias, w._view.size[0])):
        return NotImplemented
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        return packed_linear(x, w, bias, w._arithmetic)
    dtype = torch.get_autocast_dtype(device)
    with torch.autocast(device, enabled=False):
        return packed_linear(x if x.dtype == w._dtype else x.float(), w, bias, w._arithmetic).to(
            dtype
        )


def _linear_shortcut(input: Any, weight: Any, bias: Any = None) -> Any:
    if type(weight) is Tensor and not torch.is_autocast_enabled("cpu"):
        out = quick_linear(input, weight, bias, weight._arithmetic)
        if out is not None:
            return out
    return _as_torch_would(input, weight, bias)


def _matmul_shortcut(input: Any, other: Any, **options: object) -> Any:
    # torch would expand the weight, and so decode it, for a batch that is not contiguous.
    if options or not isinstance(other, Tensor) or other.ndim != 2:
        return NotImplemented
    return _as_torch_would(input, other.t(), None)


def _addmm_shortcut(*operands: Any, **options: object) -> Any:
    if options or len(operands) != 3 or not isinstance(operands[2], Tensor):
        return NotImplemented
    bias, x, w = operands
    return _as_torch_would(x, w.t(), bias) if x.ndim == w.ndim == 2 else NotImplemented


SHORTCUTS[torch.addmm] = _addmm_shortcut
SHORTCUTS[F.embedding] = _embedding_shortcut
SHORTCUTS[F.linear] = _linear_shortcut
for _function in torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__:
    SHORTCUTS[_function] = _matmul_shortcut
