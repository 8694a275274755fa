"""The products that the Triton kernels take. Each gives None for operands that they do not.

Triton is optional, so the kernels are imported only once they are known to serve.
"""

from dataclasses import replace
from typing import Any

import torch

from fewbits.kernels.backends import is_on_gpu
from fewbits.kernels.base.packing import reinterpret
from fewbits.kernels.ops.linear import Compute, rounding_of
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core import views
from fewbits.tensors.core.views import Stored
from fewbits.tensors.products.operands import as_read_by, entering_values

_FLOATS = torch.float16, torch.bfloat16, torch.float32
Bias = torch.Tensor | None


def _takes(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in _FLOATS and x.numel() > 0 and is_on_gpu(x)


def _matrix(w: Stored) -> Encoded | None:
    if len(w.shape) != 2 or 0 in w.shape:
        return None
    if w.view.is_all_of(w.encoded):
        return w.encoded
    if (expert := w.view.matrix_of(w.encoded)) is not None:
        return w.encoded.matrix(expert)
    return views.standalone(w.encoded, w.view) if w.view.stride[1] == 1 else None


def linear(
    x: Any, w: Stored | torch.Tensor, bias: Bias, compute: Compute, dtype: torch.dtype
) -> Bias:
    """x @ w.T + bias."""
    if not _takes(x) or dtype not in _FLOATS or (compute and compute.dtype == dtypes.float64):
        return None
    rows, bias = x.reshape(-1, x.shape[-1]), None if bias is None else bias.contiguous()
    if isinstance(w, torch.Tensor):
        out = of_plain(rows, compute, w, compute, bias, dtype) if w.ndim == 2 else None
    elif weight := _matrix(w):
        rows = rows if weight.order is None else rows[:, weight.order]
        out = _of_packed(rows, weight, w.dtype, bias, compute, dtype)
    else:
        return None
    return None if out is None else out.view(*x.shape[:-1], w.shape[0])


def _of_packed(
    x: torch.Tensor, weight: Encoded, stands_for: torch.dtype, bias: Bias, compute: Compute,
    dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    from fewbits.kernels.ops import triton_linear as kernels

    weight = as_read_by(weight, compute)
    if compute and compute.is_scaled:
        if len(x) > 1 and kernels.unit_for(weight.format, compute, x.shape[1], x.device):
            return kernels.linear_coded(x, weight, bias, compute, dtype)
        has_kernel = kernels.quantizes_to(compute)
        x = (
            kernels.quantize_operand(x, compute, True)[0]
            if has_kernel
            else entering_values(x, compute)
        )
    elif compute or x.dtype != stands_for:
        x = x if compute and as_dtype(x.dtype) == compute.dtype else x.float()
    return kernels.linear_float(x, weight, bias, rounding_of(compute), dtype)


def of_plain(
    x: torch.Tensor, x_format: Compute, w: torch.Tensor, w_format: Compute, bias: Bias,
    dtype: torch.dtype,
) -> Bias:  # fmt: skip
    """x @ w.T + bias, for matrices that both have to be quantized."""
    if not (x_format and w_format and _takes(x) and _takes(w)):
        return None
    from fewbits.kernels.ops import triton_linear as kernels

    if not (
        kernels.quantizes_to(w_format)
        and kernels.unit_for(w_format, x_format, x.shape[1], x.device)
    ):
        return None
    codes, scales = kernels.quantize_operand(w, w_format)
    granularity = "channel" if w_format.block[0] is None else w_format.granularity
    format = replace(w_format, granularity=granularity, scale_dtype=dtypes.float32)
    as_bytes = reinterpret(scales, torch.uint8, (len(scales), 4 * scales.shape[1]))
    weight = Encoded(format, tuple(w.shape), codes, as_bytes)
    return kernels.linear_coded(x, weight, bias, x_format, dtype)


def back_through(gradient: torch.Tensor, w: Stored, compute: Compute) -> Bias:
    """gradient @ w, for a matrix of gradients."""
    if not _takes(gradient) or not (weight := _matrix(w)):
        return None
    from fewbits.kernels.ops import triton_linear as kernels

    is_as_stored = w.dtype == gradient.dtype or (
        compute and compute.dtype == as_dtype(gradient.dtype)
    )
    rows = gradient if is_as_stored else gradient.float()
    out = kernels.combine_rows(rows, as_read_by(weight, compute), rounding_of(compute))
    return weight.in_own_order(out).to(gradient.dtype)


def describe(format: Format, compute: Compute, cols: int, device: torch.device) -> tuple[str, str]:
    """How products are summed, and the kernel's name."""
    if not (compute and compute.is_scaled):
        return "float32", "triton" if compute is None else f"triton {compute}"
    from fewbits.kernels.ops import triton_linear as kernels

    unit = kernels.unit_for(format, compute, cols, device)
    if unit is None:
        return "float32", f"triton float32 emulating {compute} (slow)"
    emulating = f" emulating {compute}" * (unit == "float16")
    return "int32, then float32" if unit == "int8" else "float32", f"triton {unit}{emulating}"
