"""Implements torch's linear, matmul and embedding for a packed weight.

Each function returns NotImplemented for operands that it leaves to torch, which decodes them.
"""

from typing import Any

import torch
import torch.nn.functional as F

from fewbits.kernels.base.torch_types import FLOATS
from fewbits.kernels.base.tracing import is_traced
from fewbits.numeric.arithmetic import PLAIN
from fewbits.tensors.core.devices import require_one_device
from fewbits.tensors.core.inputs import as_plain
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor
from fewbits.tensors.core.views import narrow_decoded
from fewbits.tensors.products.linear import is_bias, multiply, packed_linear, quick_linear


def _is_product(x: object, w: object, contracted: int) -> bool:
    """Tells whether x is plain activations that fit the axis `contracted` of a packed matrix."""
    return (
        isinstance(w, Tensor)
        and isinstance(x, torch.Tensor)
        and not isinstance(x, Tensor)
        and len(w._view.size) == 2
        and not x.is_nested
        and x.shape[-1:] == (w._view.size[contracted],)
        and x.dtype in FLOATS
        and w._dtype in FLOATS
        and x.layout == torch.strided
        and x.device == w.device
    )


def mm(x: torch.Tensor, w: Any) -> Any:
    if not _is_product(x, w, 0):
        return NotImplemented
    return multiply(x.detach(), w, None, w._view.transposed(), w._arithmetic)


def bmm(x: torch.Tensor, w: Any) -> Any:
    """Multiplies by a stack of experts one matrix at a time, so that the stack is not decoded."""
    if not isinstance(w, Tensor) or is_traced(w._codes) or len(x) != len(w) or len(w) == 0:
        return NotImplemented
    if not w._view.transposed().is_all_of(w._cell.encoded) or not _is_product(x[0], w[0], 0):
        return NotImplemented
    return torch.stack([mm(rows, matrix) for rows, matrix in zip(x, w, strict=True)])


def addmm(bias: torch.Tensor, x: torch.Tensor, w: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not _is_product(x, w, 0):
        return NotImplemented
    if beta == 1 and alpha == 1 and is_bias(bias, w._view.size[1]):
        return multiply(x.detach(), w, bias.detach(), w._view.transposed(), w._arithmetic)
    scaled = alpha * mm(x, w)
    return scaled if beta == 0 else scaled.add_(as_plain(bias), alpha=beta)


def embedding(w: Any, ids: torch.Tensor, *options: object) -> Any:
    """Decodes only the rows that `ids` name."""
    if not isinstance(w, Tensor) or isinstance(ids, Tensor):
        return NotImplemented
    encoded = w._cell.encoded
    if w.ndim != 2 or not w._view.is_all_of(encoded) or ids.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    has_values = not is_traced(encoded.codes) and not is_traced(ids)
    is_native = encoded.tiled_for and ids.is_cpu and has_values
    values = encoded.native.look_up(ids) if is_native else encoded.take_rows(ids).decode()
    return narrow_decoded(values, w._dtype, encoded.format)


def _embedding_shortcut(input: Any, weight: Any, *, max_norm: object = None, **_: object) -> Any:
    is_usual = max_norm is None and not (torch.is_grad_enabled() and weight.requires_grad)
    return embedding(weight, input) if is_usual else NotImplemented


def _linear(x: Any, w: Any, bias: Any) -> Any:
    """Returns x @ w.T + bias in the weight's arithmetic. Autocast sets only the result's dtype."""
    if isinstance(x, Tensor) and isinstance(w, Tensor) and w._arithmetic is not PLAIN:
        x = x.dequantize()
    require_one_device(x, w, bias)
    if not _is_product(x, w, 1) or (bias is not None and not is_bias(bias, w._view.size[0])):
        return NotImplemented
    device = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        return packed_linear(x, w, bias, w._arithmetic)
    dtype = torch.get_autocast_dtype(device)
    x = x if x.dtype == w._dtype else x.float()
    with torch.autocast(device, enabled=False):
        return packed_linear(x, w, bias, w._arithmetic).to(dtype)


def _linear_shortcut(input: Any, weight: Any, bias: Any = None, *, out: None = None) -> Any:
    if type(weight) is Tensor and not torch.is_autocast_enabled("cpu"):
        result = quick_linear(input, weight, bias, weight._arithmetic)
        if result is not None:
            return result
    return _linear(input, weight, bias)


def _matmul_shortcut(input: Any, other: Any, **options: object) -> Any:
    # torch would expand the weight, and so decode it, for a batch that is not contiguous.
    if options or not isinstance(other, Tensor) or other.ndim != 2:
        return NotImplemented
    return _linear(input, other.t(), None)


def _addmm_shortcut(*operands: Any, **options: object) -> Any:
    if options or len(operands) != 3 or not isinstance(operands[2], Tensor):
        return NotImplemented
    bias, x, w = operands
    return _linear(x, w.t(), bias) if x.ndim == w.ndim == 2 else NotImplemented


SHORTCUTS[torch.addmm] = _addmm_shortcut
SHORTCUTS[F.embedding] = _embedding_shortcut
SHORTCUTS[F.linear] = _linear_shortcut
for _function in torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__:
    SHORTCUTS[_function] = _matmul_shortcut
