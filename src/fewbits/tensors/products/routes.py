"""The ways to compute a product on a CPU or in plain torch. `plan.py` chooses among them.

A forward route takes x of [..., rows, n], w of [..., outputs, n] and a bias, and returns
x @ w.mT + bias in the dtype of its sums. A backward route returns gradient @ w. The keyword
arguments come from the plan. No route decodes the whole of a large packed matrix at once.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F

from fewbits.errors import InputError
from fewbits.kernels.base.exact import as_float64
from fewbits.kernels.base.hardware import multiplies_in, tf32_products, without_autocast
from fewbits.kernels.base.interface import Product
from fewbits.kernels.base.noise import new_seed
from fewbits.kernels.ops import linear as kernels
from fewbits.kernels.ops.linear import Compute, Int8Options
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import RoundedSum
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.numeric.promotion import holds
from fewbits.numeric.tensor_cores import Issued
from fewbits.tensors.core.casting import cast
from fewbits.tensors.core.encoding import encode_nearest
from fewbits.tensors.core.views import Stored
from fewbits.tensors.products.operands import (
    Bias,
    Operand,
    as_read_by,
    entering_codes,
    entering_values,
    whole,
)

Route = Callable[..., torch.Tensor]


def as_result(sums: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds a route's sums to the product's dtype, once."""
    if not dtype.is_floating_point and sums.is_floating_point():
        if not sums.isfinite().all():
            raise InputError(f"a sum overflowed, and the result's {dtype} has no infinity or NaN")
        return sums.round().long().to(dtype)
    is_rounded_twice_by_torch = dtype.itemsize == 2 and sums.dtype is torch.float64
    return cast(sums, dtype) if is_rounded_twice_by_torch else sums.to(dtype)


def _as_float32(bias: Bias) -> Bias:
    return None if bias is None else bias.float()


def cpu_int8(x: torch.Tensor, w: Stored, bias: Bias, *, options: Int8Options) -> torch.Tensor:
    """Runs the integer kernel on a tiled weight. It quantizes the activations itself."""
    return w.encoded.native.linear_int8(x.float(), _as_float32(bias), *options)


def cpu_float(x: torch.Tensor, w: Stored, bias: Bias, *, may_round: bool) -> torch.Tensor:
    """Runs the float kernel. With `may_round`, it multiplies in bfloat16 where that is faster."""
    rounding = kernels.hardware_rounding(x, w.dtype) if may_round else None
    return w.encoded.native.linear_float(x.float(), _as_float32(bias), rounding)


def cpu_emulating(x: Operand, w: Stored, bias: Bias, *, compute: Compute) -> torch.Tensor:
    """Runs the float kernel on operands that are first rounded or quantized to `compute`."""
    weight, values = as_read_by(w.encoded, compute), entering_values(x, compute).float()
    return weight.native.linear_float(values, _as_float32(bias), kernels.rounding_of(compute))


def by_decoded_slabs(x: Operand, w: Stored, bias: Bias, *, compute: Compute) -> torch.Tensor:
    """Computes what `cpu_emulating` does, for a weight that no kernel reads."""
    weight, rounding = as_read_by(w.encoded.packed(), compute), kernels.rounding_of(compute)
    with without_autocast(x.device):
        rows = entering_values(x, compute).flatten(0, -2).float()
        out = rows.new_empty(len(rows), w.shape[0])
        for outputs, values in kernels.decoded_slabs(weight, rounding):
            out[:, outputs] = rows @ values.T
    return (out if bias is None else out.add_(bias.float())).view(*x.shape[:-1], w.shape[0])


def quantize_weight(
    x: torch.Tensor, w: torch.Tensor, bias: Bias, *, compute: Format, then: Route, otherwise: Route
) -> torch.Tensor:
    """Packs a plain weight for the route `then`, unless it has a value that no code can hold."""
    if not w.isfinite().all():
        return otherwise(x, w, bias)
    return then(x, whole(encode_nearest(w, compute).tiled(), w.dtype), bias)


def dense(
    x: Operand, w: Operand, bias: Bias, *, compute: Compute, sum_dtype: torch.dtype, by_slabs: bool
) -> torch.Tensor:
    """Leaves the product to torch's matmul, for operands of any shape, view and dtype."""

    def multiply(w: Operand, bias: Bias) -> torch.Tensor:
        out = values @ entering_values(w, compute).to(sum_dtype).mT
        return out if bias is None else out + bias.to(sum_dtype)

    with without_autocast(x.device):
        values = entering_values(x, compute).to(sum_dtype)
        return _map_slabs(multiply, w, bias) if by_slabs else multiply(w, bias)


def transposed(
    x: Operand, w: Stored, bias: Bias, *, multiply: Route, dtype: torch.dtype
) -> torch.Tensor:
    """Multiplies by the transpose of a stored matrix, through the backward route `multiply`."""
    out = multiply(entering_values(x, None).to(dtype), whole(w.encoded, w.dtype))
    return out if bias is None else out + bias.to(dtype)


def input_gradient(
    gradient: torch.Tensor, w: Stored, *, compute: Compute, is_native: bool
) -> torch.Tensor:
    """Returns gradient @ w for a whole packed matrix, which must be tiled if `is_native`."""
    rows, weight = gradient.flatten(0, -2), as_read_by(w.encoded, compute)
    rounding = kernels.rounding_of(compute) if compute else kernels.hardware_rounding(rows, w.dtype)
    if is_native:
        out = weight.native.linear_backward(rows, rounding)
    else:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        out = rows.new_zeros(len(rows), w.shape[1])
        with without_autocast(gradient.device):
            for outputs, values in kernels.decoded_slabs(weight, rounding):
                out.addmm_(rows[:, outputs], values.to(rows.dtype))
    return out.view(*gradient.shape[:-1], w.shape[1])


def dense_input_gradient(gradient: torch.Tensor, w: Operand, *, compute: Compute) -> torch.Tensor:
    with without_autocast(gradient.device):
        return gradient @ entering_values(w, compute).to(gradient.dtype)


def training_product(
    x: torch.Tensor, w: torch.Tensor, bias: Bias, *, formats: tuple[Compute, Compute]
) -> torch.Tensor:
    """Multiplies plain matrices by torch, after each has been rounded to its own format."""
    keeps_dtype = not any(formats) and multiplies_in(x.device, as_dtype(x.dtype))
    dtype = x.dtype if keeps_dtype else torch.promote_types(x.dtype, torch.float32)
    is_tf32 = x.is_cuda and all(format and format.dtype == dtypes.tf32 for format in formats)
    with without_autocast(x.device), tf32_products() if is_tf32 else nullcontext():
        left, right = _rounded_matrix(x, formats[0]), _rounded_matrix(w, formats[1])
        bias = None if bias is None else bias.to(dtype)
        return F.linear(left.to(dtype), right.to(dtype), bias).to(x.dtype)


def _rounded_matrix(x: torch.Tensor, format: Compute) -> torch.Tensor:
    """Returns `entering_values`, without copying a transposed matrix if no scale has an axis."""
    if format is not None and format.block[0] is None and not x.is_contiguous():
        return entering_values(x.T, format).T
    return entering_values(x, format)


def _map_slabs(multiply: Route, w: Operand, bias: Bias) -> torch.Tensor:
    """Calls multiply(w, bias), on a few rows at a time if `w` is a whole packed matrix."""
    is_matrix = len(w.shape) <= 2 and 0 not in w.shape
    if not (isinstance(w, Stored) and is_matrix and w.view.is_all_of(w.encoded)):
        return multiply(w, bias)
    parts = [
        multiply(whole(slab, w.dtype), None if bias is None else bias[rows])
        for rows, slab in kernels.slabs(w.encoded)
    ]
    return torch.cat(parts, -1)


def emulated(
    x: Operand,
    w: Operand,
    bias: Bias,
    *,
    compute: Compute,
    accumulator: RoundedSum | Issued,
    sums_codes: bool,
    sum_products: Callable[[Product, RoundedSum | Issued], torch.Tensor],
) -> torch.Tensor:
    """Sums as `accumulator` would, bit for bit. With `sums_codes`, scales apply after the sums."""
    left = entering_codes(x, compute) if sums_codes else None
    x_values = left.codes if left else entering_values(x, compute)
    x_is_wide, x_values = _is_wider_than_float32(x_values), as_float64(x_values)
    cols = x_values.shape[-1]

    def multiply(w: Operand, bias: Bias) -> torch.Tensor:
        right = entering_codes(w, compute) if sums_codes else None
        w_values = right.codes if right else entering_values(w, compute)
        batch = torch.broadcast_shapes(x_values.shape[:-2], w_values.shape[:-2])

        def stacked(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            if b.ndim == 2:
                return a.flatten(0, -2)[None], b[None]
            a, b = (t.expand(*batch, -1, -1).flatten(0, -3) for t in (a, b))
            return a, b

        # A span is the longest run of columns inside which neither operand's scale changes.
        groups = [side.group for side in (left, right) if side and side.scale is not None]
        span = math.gcd(*(group for group in groups if group < cols)) or max(cols, 1)
        scales = None
        if left and right and groups:
            scales = stacked(left.span_scales(span), right.span_scales(span))
        if bias is not None:
            bias = as_float64(bias.float() if isinstance(accumulator, Issued) else bias)
        operands = stacked(x_values, as_float64(w_values))
        is_wide = x_is_wide or _is_wider_than_float32(w_values)
        is_random = isinstance(accumulator, RoundedSum) and accumulator.rounding == "stochastic"
        seed = int(new_seed()) if is_random else 0
        out = sum_products(Product(*operands, bias, scales, span, is_wide, seed), accumulator)
        return out.view(*batch, x_values.shape[-2], w_values.shape[-2])

    return _map_slabs(multiply, w, bias)


def _is_wider_than_float32(values: torch.Tensor) -> bool:
    return not holds(dtypes.float32, as_dtype(values.dtype))
