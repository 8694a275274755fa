"""The ways to compute a product with the Triton kernels. They are called as those in routes.py."""

from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

import torch

from fewbits.kernels.base.packing import reinterpret
from fewbits.kernels.ops.linear import Compute, rounding_of
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.views import Stored
from fewbits.tensors.products.operands import Bias, as_read_by, entering_values


@cache
def kernels() -> ModuleType:
    """Imports the kernels on first use, because Triton is optional."""
    from fewbits.kernels.ops import triton_linear

    return triton_linear


def of_packed(
    x: torch.Tensor, w: Stored, bias: Bias, *, compute: Compute, dtype: torch.dtype,
    multiplies_codes: bool = False, experts: torch.Tensor | None = None,
) -> torch.Tensor:  # fmt: skip
    """Multiplies by a packed matrix; with `multiplies_codes`, as codes on the tensor cores.

    With `experts`, the weight and the bias are stacks, and it names the matrix of each row.
    """
    weight, bias = as_read_by(w.encoded, compute), None if bias is None else bias.contiguous()
    rows = x.flatten(0, -2)
    if weight.transform is not None:
        rows = weight.transform.apply(rows)
    rows = rows if multiplies_codes else _float_activations(rows, w.dtype, compute)

    def multiply(matrix: Encoded, bias: Bias) -> Any:
        if multiplies_codes:
            return kernels().linear_quantized(rows, matrix, bias, compute, dtype)
        return kernels().linear_float(rows, matrix, bias, rounding_of(compute), dtype, experts)

    out = multiply(weight.without_residual, bias)
    if weight.residual:
        out.index_add_(1, weight.residual.rows, multiply(weight.residual.matrix, None))
    result: torch.Tensor = out if x.ndim == 2 else out.view(*x.shape[:-1], w.shape[0])
    return result


def _float_activations(
    x: torch.Tensor, weight_dtype: torch.dtype, compute: Compute
) -> torch.Tensor:
    """Prepares x for the float kernel, which rounds the weight to the dtype that x then has."""
    if compute is None:
        return x if x.dtype == weight_dtype else x.float()
    if not compute.is_scaled:
        return x if as_dtype(x.dtype) == compute.dtype else x.float()
    if not kernels().can_quantize_operand(compute):
        return entering_values(x, compute)
    values: torch.Tensor = kernels().quantize_operand(x, compute, as_values=True)[0]
    return values


def of_plain(
    x: torch.Tensor, w: torch.Tensor, bias: Bias, *, formats: tuple[Format, Format],
    dtype: torch.dtype,
) -> torch.Tensor:  # fmt: skip
    """Quantizes two plain operands, each to its format, and multiplies their codes."""
    x_format, w_format = formats
    codes, scales = kernels().quantize_operand(w, w_format)
    # The kernel repeats a tensor's one scale for each row, and returns scales as float32.
    granularity = "channel" if w_format.block[0] is None else w_format.granularity
    format = replace(w_format, granularity=granularity, scale_dtype=dtypes.float32)
    scale_bytes = reinterpret(scales, torch.uint8, (len(scales), 4 * scales.shape[1]))
    weight = Encoded(format, tuple(w.shape), {"codes": codes, "scale": scale_bytes})
    bias = None if bias is None else bias.contiguous()
    out: torch.Tensor = kernels().linear_quantized(x.flatten(0, -2), weight, bias, x_format, dtype)
    return out.view(*x.shape[:-1], w.shape[0])


def input_gradient(gradient: torch.Tensor, w: Stored, *, compute: Compute) -> torch.Tensor:
    """Returns gradient @ w for a packed matrix."""
    rows = gradient.flatten(0, -2)
    # The kernel rounds the weight to the gradient's dtype, which must be asked for or harmless.
    if w.dtype != rows.dtype and not (compute and compute.dtype == as_dtype(rows.dtype)):
        rows = rows.float()
    weight, rounding = as_read_by(w.encoded, compute), rounding_of(compute)
    out: torch.Tensor = kernels().linear_backward(rows, weight.without_residual, rounding)
    if weight.residual:
        matrix, chosen = weight.residual
        out += kernels().linear_backward(rows[:, chosen], matrix, rounding)
    return w.encoded.undo_transform(out).view(*gradient.shape[:-1], w.shape[1])
