"""`matmul` and `linear`: products with a chosen compute and accumulation type."""

import torch

from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.base.tracing import traceable
from fewbits.numeric.arithmetic import Arithmetic, as_arithmetic
from fewbits.tensors.core.devices import require_one_device
from fewbits.tensors.core.inputs import as_plain, as_tensor
from fewbits.tensors.core.tensor import Tensor, stored, without_override
from fewbits.tensors.core.transformed import is_transformed
from fewbits.tensors.products.linear import packed_linear, quick_linear, transformed_linear
from fewbits.tensors.products.operands import Bias
from fewbits.tensors.products.product import product, with_gradients


@traceable
def matmul(a: object, b: object, compute: object = None, accumulate: object = None) -> torch.Tensor:
    """Returns a @ b, batched and broadcasting as torch's is.

    Args:
        compute: What the operands are rounded to. A float such as "bf16" rounds both. A scaled
            format such as "int8:g32" quantizes each plain one along the summed axis. None rounds
            nothing.
        accumulate: How products are summed. None is float32, in any order. With another dtype, the
            sum is rounded after each exact product, in index order. "a100" and "h100" sum as those
            GPUs' tensor cores do.

    The result has the promoted dtype of the operands, but is int32 for integers of up to 8 bits.
    """
    arithmetic, a, b = as_arithmetic(compute, accumulate), as_tensor(a), as_tensor(b)
    with without_override():
        if not _shapes_match(a, b):
            raise InputError(f"cannot multiply shapes {list(a.shape)} and {list(b.shape)}")
        x = a[None] if a.ndim == 1 else a
        w = b[None] if b.ndim == 1 else b.mT
        is_weight_first = isinstance(a, Tensor) and a.ndim == 2 and not isinstance(b, Tensor)
        if is_weight_first and arithmetic.accumulate is None:
            # The kernels take the packed operand second, and these sums have no fixed order.
            out = _multiply(w, x, None, arithmetic).mT.contiguous()
        else:
            out = _multiply(x, w, None, arithmetic)
        out = out.squeeze(-2) if a.ndim == 1 else out
        return out.squeeze(-1) if b.ndim == 1 else out


def _shapes_match(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(2, b.ndim)]):
        return False
    sizes = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    return all(m == n or m == 1 or n == 1 for m, n in sizes)


@traceable
def linear(
    x: object, w: object, bias: object = None, compute: object = None, accumulate: object = None
) -> torch.Tensor:
    """Returns x @ w.T + bias, reading a packed `w` as it is stored.

    See `matmul` for the other arguments. An emulated sum starts from the bias.
    """
    arithmetic = as_arithmetic(compute, accumulate)
    if (out := quick_linear(x, w, bias, arithmetic)) is not None:
        return out
    x, w, bias = as_tensor(x), as_tensor(w), None if bias is None else as_plain(bias)
    with without_override():
        if w.ndim != 2 or x.ndim == 0 or x.shape[-1] != w.shape[1]:
            raise InputError(
                f"linear needs x of shape [..., n] and w of shape [out, n], not {list(x.shape)} "
                f"and {list(w.shape)}"
            )
        if bias is not None and bias.shape != w.shape[:1]:
            raise InputError(f"the bias should have shape [{w.shape[0]}], not {list(bias.shape)}")
        out = _multiply(x[None] if x.ndim == 1 else x, w, bias, arithmetic)
        return out[0] if x.ndim == 1 else out


def _multiply(x: torch.Tensor, w: torch.Tensor, bias: Bias, arithmetic: Arithmetic) -> torch.Tensor:
    require_one_device(x, w, bias)
    is_narrow_integer = all(t.dtype.itemsize == 1 for t in (x, w))
    dtype = torch.int32 if is_narrow_integer else torch.promote_types(x.dtype, w.dtype)
    if bias is not None and bias.is_floating_point() and not dtype.is_floating_point:
        raise InputTypeError(f"integer operands give {dtype}, so the bias must be integers too")
    if is_transformed(x, w):
        return transformed_linear(x, w, bias, arithmetic, dtype)
    are_activations = not isinstance(x, Tensor) and x.dtype == dtype and dtype.is_floating_point
    if are_activations and isinstance(w, Tensor) and w.ndim == 2:
        return packed_linear(x, w, bias, arithmetic)

    def forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        bias = None if bias is None else bias.detach()
        return product(stored(x), stored(w), bias, arithmetic, dtype)

    return with_gradients(forward, x, w, bias, arithmetic.compute)
