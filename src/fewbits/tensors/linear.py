"""Linear layers and embeddings on packed weights."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.kernels import linear as kernels
from fewbits.kernels.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import Arithmetic, as_arithmetic, rounded_to_int8
from fewbits.numeric.dtypes import CodebookDType, FloatDType
from fewbits.tensors import views
from fewbits.tensors.encoding import encode_nearest, encode_unscaled, quantize_operand
from fewbits.tensors.gradients import straight_through
from fewbits.tensors.inputs import as_plain, as_tensor
from fewbits.tensors.tensor import (
    FLOATS,
    SHORTCUTS,
    Cell,
    Tensor,
    narrow_decoded,
    without_override,
    wrap,
)
from fewbits.tensors.views import View


def linear(
    x: object, w: object, bias: object = None, compute: object = None, accumulate: object = None
) -> torch.Tensor:
    """x @ w.T + bias, reading a packed `w` as it is.

    compute: what enters the multiply. A scaled format such as "int8:g32" quantizes each plain
    operand; a float such as "bf16" rounds both; None rounds nothing.
    """
    arithmetic = as_arithmetic(compute, accumulate)
    x, w, bias = as_plain(x), as_tensor(w), None if bias is None else as_plain(bias)
    with without_override():
        _check_operands(x, w, bias)
        dtype = torch.promote_types(x.dtype, w.dtype)
        x = x.to(dtype)
        if not isinstance(w, Tensor):
            if arithmetic.compute is None:
                return F.linear(x, w.to(dtype), None if bias is None else bias.to(dtype))
            format = arithmetic.compute
            w = straight_through(w, lambda w: wrap(Cell(encode_nearest(w, format)), w.dtype))
        return _linear(x, w, bias, arithmetic)


def _check_operands(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> None:
    if w.ndim != 2 or x.ndim == 0 or x.shape[-1] != w.shape[1]:
        raise ValueError(
            f"linear needs x of shape [..., n] and w of shape [out, n], not {list(x.shape)} "
            f"and {list(w.shape)}"
        )
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(f"the bias should have shape [{w.shape[0]}], not {list(bias.shape)}")
    if x.device != w.device or (bias is not None and bias.device != w.device):
        raise ValueError(f"w is on {w.device}, and x and the bias must be there too")
    if x.dtype not in FLOATS:
        raise TypeError(f"linear needs floating-point activations, not {x.dtype}")


def _linear(
    x: torch.Tensor, w: Tensor, bias: torch.Tensor | None, arithmetic: Arithmetic
) -> torch.Tensor:
    flat = x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if _needs_graph(x, w, bias):
        # mm and addmm come back to this module, and autograd keeps only the packed weight.
        transposed = w.t()
        transposed._arithmetic = arithmetic  # type: ignore[attr-defined]
        out = flat.mm(transposed) if bias is None else torch.addmm(bias, flat, transposed)
    else:
        out = _multiply(flat, w._cell, w._view, bias, arithmetic)
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def _needs_graph(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
    )


def _multiply(
    x: torch.Tensor, cell: Cell, view: View, bias: torch.Tensor | None, arithmetic: Arithmetic
) -> torch.Tensor:
    """The matrix x times the transpose of a view of `cell`, in the dtype of x."""
    dtype = x.dtype
    wide = torch.float64 if dtype == torch.float64 and arithmetic.compute is None else torch.float32
    x = x if dtype == wide else x.to(wide)
    bias = bias if bias is None or bias.dtype == wide else bias.to(wide)
    weight = cell.encoded
    if view == (weight.shape, (view.size[1], 1), 0) or view.is_all_of(weight):
        tiled = weight.tiled()
        if tiled is not weight and cell.encoded is weight:
            cell.encoded = tiled  # in place of the packed bytes, so that one copy is held
        out = _multiply_rows(x, tiled, bias, arithmetic)
    elif arithmetic.compute is None and view.transposed().is_all_of(weight):
        out = kernels.combine_rows(x, weight)
        out = out if bias is None else out + bias
    else:
        rows = views.standalone(weight, view)
        rows = rows or encode_unscaled(views.decode(weight, view), dtypes.float32)
        out = _multiply_rows(x, rows.tiled(), bias, arithmetic)
    return out if dtype == wide else out.to(dtype)


def _multiply_rows(
    x: torch.Tensor, weight: Encoded, bias: torch.Tensor | None, arithmetic: Arithmetic
) -> torch.Tensor:
    compute = arithmetic.compute
    if options := kernels.int8_options(weight, compute):
        return weight.native.linear_int8(x, bias, *options)
    if compute is None or compute.dtype in (dtypes.float32, dtypes.float64):
        return kernels.linear_float(x, weight, bias, None)
    if not compute.is_scaled:
        assert isinstance(compute.dtype, FloatDType)
        x = kernels.round_operand(x, compute.dtype)
        return kernels.linear_float(x, weight, bias, compute.dtype)
    codebook = weight.format.dtype
    if arithmetic.has_integer_products and isinstance(codebook, CodebookDType):
        weight = replace(weight, format=replace(weight.format, dtype=rounded_to_int8(codebook)))
    return kernels.linear_float(quantize_operand(x, compute), weight, bias, None)


def kernel_name(w: Tensor) -> str:
    """The kernel that torch's linear runs on this weight."""
    return kernels.kernel_name(w._cell.encoded.tiled(), w._arithmetic.compute)


def _is_product(x: object, w: object, contracted: int) -> bool:
    """Whether plain activations meet a packed matrix that fits them. torch reports misfits."""
    return (
        isinstance(w, Tensor)
        and isinstance(x, torch.Tensor)
        and not isinstance(x, Tensor)
        and len(w._view.size) == 2
        and x.shape[-1:] == (w._view.size[contracted],)
        and x.dtype in FLOATS
        and x.layout == torch.strided
        and x.device == w.device
    )


def _is_bias(bias: object, size: int) -> bool:
    return isinstance(bias, torch.Tensor) and not isinstance(bias, Tensor) and bias.shape == (size,)


def mm(x: torch.Tensor, w: Any) -> Any:
    if not _is_product(x, w, 0):
        return NotImplemented
    return _multiply(x.detach(), w._cell, w._view.transposed(), None, w._arithmetic)


def addmm(bias: torch.Tensor, x: torch.Tensor, w: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _is_product(x, w, 0):
        return NotImplemented
    if beta == 1 and alpha == 1 and _is_bias(bias, w._view.size[1]):
        return _multiply(x.detach(), w._cell, w._view.transposed(), bias.detach(), w._arithmetic)
    product = alpha * mm(x, w)
    return product if beta == 0 else product.add_(as_plain(bias), alpha=beta)


def embedding(w: Any, ids: torch.Tensor, *options: object) -> Any:
    """Decodes only the rows that `ids` name."""
    if not isinstance(w, Tensor) or isinstance(ids, Tensor):
        return NotImplemented
    encoded = w._cell.encoded
    if w.ndim != 2 or not w._view.is_all_of(encoded) or ids.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    return narrow_decoded(encoded.take_rows(ids).decode(), w._dtype, encoded.format)


def _linear_shortcut(input: Any, weight: Any, bias: Any = None) -> Any:
    if not _is_product(input, weight, 1) or torch.is_autocast_enabled(input.device.type):
        return NotImplemented
    if bias is not None and not _is_bias(bias, weight._view.size[0]):
        return NotImplemented
    return _linear(input, weight, bias, weight._arithmetic)


def _matmul_shortcut(input: Any, other: Any, **options: object) -> Any:
    # torch would expand the weight, and so decode it, for a batch that is not contiguous.
    if options or not _is_product(input, other, 0):
        return NotImplemented
    return _linear(input, other.t(), None, other._arithmetic)


SHORTCUTS[F.linear] = _linear_shortcut
for _function in torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__:
    SHORTCUTS[_function] = _matmul_shortcut
