"""x @ w.mT + bias under any arithmetic, without gradients."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F

from fewbits.errors import InputError
from fewbits.kernels.backends import is_on_gpu
from fewbits.kernels.base.exact import as_float64
from fewbits.kernels.base.hardware import multiplies_in, tf32_products
from fewbits.kernels.base.interface import Product
from fewbits.kernels.base.tracing import one_node
from fewbits.kernels.ops import linear as kernels
from fewbits.kernels.ops.accumulators import emulator_name, sum_products
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.numeric.dtypes import DType
from fewbits.numeric.names import as_dtype
from fewbits.numeric.promotion import holds
from fewbits.numeric.tensor_cores import Issued
from fewbits.tensors.core import views
from fewbits.tensors.core.casting import cast
from fewbits.tensors.core.encoding import encode_nearest
from fewbits.tensors.core.views import Stored
from fewbits.tensors.products import on_gpu
from fewbits.tensors.products.operands import (
    as_read_by,
    entering_codes,
    entering_type,
    entering_values,
    whole,
)

Operand = Stored | torch.Tensor
Bias = torch.Tensor | None


def _empty_result(
    x: Operand, w: Operand, bias: Bias, _: Arithmetic, dtype: torch.dtype
) -> torch.Tensor:
    batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    return torch.empty(*batch, x.shape[-2], w.shape[-2], dtype=dtype, device=x.device)


@one_node(_empty_result)
def product(
    x: Operand, w: Operand, bias: Bias, arithmetic: Arithmetic, dtype: torch.dtype
) -> torch.Tensor:
    """x is [..., rows, n] and w is [..., outputs, n]. A packed matrix w is never decoded whole."""
    if x.device.type == "meta":
        return _empty_result(x, w, bias, arithmetic, dtype)
    is_whole = isinstance(w, Stored) and w.view.is_all_of(w.encoded)
    if (
        is_whole
        and isinstance(w, Stored)
        and isinstance(x, torch.Tensor)
        and w.encoded.order is not None
    ):
        # As in the kernels, groups of activations follow the stored columns.
        x, w = x[..., w.encoded.order], w._replace(encoded=w.encoded.in_stored_order)
    compute = arithmetic.compute
    types = entering_type(x, compute), entering_type(w, compute)
    accumulator = arithmetic.accumulator_for(*types)
    if accumulator is None:
        is_as_stored = not rounds_weight(w, compute, dtype)
        if is_as_stored and (out := on_gpu.linear(x, w, bias, compute, dtype)) is not None:
            return out
        with torch.autocast(x.device.type, enabled=False):
            out = _in_any_order(x, w, bias, compute, dtype)
    else:
        emulate = _emulator(x, compute, accumulator, arithmetic.sums_codes(*types))
        out = _by_slabs(w, bias, emulate)
    return _as_result(out, dtype)


@one_node(lambda gradient, w, _: gradient.new_empty(*gradient.shape[:-1], w.shape[-1]))
def back_through(gradient: torch.Tensor, w: Operand, compute: kernels.Compute) -> torch.Tensor:
    """gradient @ w, for the matrix w as it entered a product under `compute`."""
    rows, shape = gradient.flatten(0, -2), (*gradient.shape[:-1], w.shape[1])
    if isinstance(w, Stored) and (out := on_gpu.back_through(rows, w, compute)) is not None:
        return out.view(shape)
    with torch.autocast(gradient.device.type, enabled=False):
        if not (isinstance(w, Stored) and w.view.is_all_of(w.encoded)):
            return gradient @ entering_values(w, compute).to(gradient.dtype)
        rounding = kernels.rounding_of(compute) if compute else kernels.own_rounding(rows, w.dtype)
        out = kernels.combine_rows(rows, as_read_by(w.encoded, compute), rounding)
        return out.view(shape).to(gradient.dtype)


def mixed_product(
    x: torch.Tensor,
    x_format: kernels.Compute,
    w: torch.Tensor,
    w_format: kernels.Compute,
    bias: Bias,
) -> torch.Tensor:
    """x @ w.T + bias for plain matrices, each of which enters in its own format; in x's dtype."""
    if (out := on_gpu.of_plain(x, x_format, w, w_format, bias, x.dtype)) is not None:
        return out
    is_direct = not (x_format or w_format) and multiplies_in(x.device, as_dtype(x.dtype))
    wide = x.dtype if is_direct else torch.promote_types(x.dtype, torch.float32)
    is_tf32 = x.is_cuda and all(f and f.dtype == dtypes.tf32 for f in (x_format, w_format))
    with (
        torch.autocast(x.device.type, enabled=False),
        tf32_products() if is_tf32 else nullcontext(),
    ):
        left, right = _as_entered(x, x_format).to(wide), _as_entered(w, w_format).to(wide)
        return F.linear(left, right, None if bias is None else bias.to(wide)).to(x.dtype)


def _as_entered(x: torch.Tensor, format: kernels.Compute) -> torch.Tensor:
    """A transposed matrix is not copied, unless its scales depend on the axis."""
    is_alike_both_ways = format is not None and format.block[0] is None
    if is_alike_both_ways and not x.is_contiguous():
        return entering_values(x.T, format).T
    return entering_values(x, format)


def rounds_weight(w: Operand, compute: kernels.Compute, dtype: torch.dtype) -> bool:
    """Whether `w` stands for 16-bit floats, and the result would show their rounding."""
    is_scaled = isinstance(w, Stored) and w.encoded.format.is_scaled
    return compute is None and is_scaled and w.dtype.itemsize == 2 and dtype != w.dtype


def _as_result(out: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not dtype.is_floating_point and out.is_floating_point():
        if not out.isfinite().all():
            raise InputError(f"a sum overflowed, and the result's {dtype} has no infinity or NaN")
        return out.round().long().to(dtype)
    is_rounded_twice_by_torch = out.dtype == torch.float64 and dtype.itemsize == 2
    return cast(out, dtype) if is_rounded_twice_by_torch else out.to(dtype)


def _by_slabs(
    w: Operand, bias: Bias, multiply: Callable[[Operand, Bias], torch.Tensor]
) -> torch.Tensor:
    if (
        not isinstance(w, Stored)
        or len(w.shape) > 2
        or 0 in w.shape
        or not w.view.is_all_of(w.encoded)
    ):
        return multiply(w, bias)
    slabs = kernels.slabs(w.encoded)
    parts = [multiply(whole(s, w.dtype), None if bias is None else bias[rows]) for rows, s in slabs]
    return torch.cat(parts, -1)


def _in_any_order(
    x: Operand, w: Operand, bias: Bias, compute: kernels.Compute, dtype: torch.dtype
) -> torch.Tensor:
    if dtype.is_floating_point:
        wide = torch.float64 if dtype == torch.float64 else torch.float32
    elif compute is None and max(x.dtype.itemsize, w.dtype.itemsize) > 1:
        wide = torch.int64
    else:
        wide = torch.float64  # which sums 2^37 products of bytes exactly
    bias = None if bias is None else bias.to(wide)
    is_as_stored = not rounds_weight(w, compute, dtype)
    if wide == torch.float32 and is_as_stored and (weight := _kernel_weight(x, w, compute)):
        flat = (math.prod(x.shape[:-1]), x.shape[-1])
        options = kernels.int8_options(weight, compute)
        if options and isinstance(x, torch.Tensor) and x.is_floating_point():
            out = weight.native.linear_int8(x.reshape(flat).float(), bias, *options)
        else:
            rows = entering_values(x, compute).reshape(flat).float()
            out = kernels.linear_float(
                rows, as_read_by(weight, compute), bias, kernels.rounding_of(compute)
            )
        return out.view(*x.shape[:-1], w.shape[0])
    values = entering_values(x, compute).to(wide)
    if (
        compute is None
        and is_as_stored
        and isinstance(w, Stored)
        and w.view.transposed().is_all_of(w.encoded)
        and len(w.shape) == 2
    ):
        out = kernels.combine_rows(values.flatten(0, -2), w.encoded, None)
        out = out.view(*x.shape[:-1], w.shape[0])
        return out if bias is None else out + bias

    def multiply(w: Operand, bias: Bias) -> torch.Tensor:
        out = values @ entering_values(w, compute).to(wide).mT
        return out if bias is None else out + bias

    return _by_slabs(w, bias, multiply)


def _kernel_weight(x: Operand, w: Operand, compute: kernels.Compute) -> Encoded | None:
    """`w` as the linear kernels read it, if they can."""
    if len(w.shape) != 2:
        return None
    if isinstance(w, Stored):
        is_transposed = not w.view.is_all_of(w.encoded) and w.view.transposed().is_all_of(w.encoded)
        rows = None if is_transposed else views.standalone(w.encoded, w.view)
        return rows.tiled() if rows else None
    is_integer = compute is not None and compute.dtype == dtypes.int8 and w.is_floating_point()
    if compute and is_integer and isinstance(x, torch.Tensor) and w.is_cpu and w.isfinite().all():
        return encode_nearest(w, compute).tiled()
    return None


def _emulator(
    x: Operand, compute: kernels.Compute, accumulator: DType | Issued, sums_codes: bool
) -> Callable[[Operand, Bias], torch.Tensor]:
    left = entering_codes(x, compute) if sums_codes else None
    x_values = left.codes if left else entering_values(x, compute)
    x_is_wide, x_values = _is_wide(x_values), as_float64(x_values)

    def multiply(w: Operand, bias: Bias) -> torch.Tensor:
        right = entering_codes(w, compute) if sums_codes else None
        w_values = right.codes if right else entering_values(w, compute)
        batch = torch.broadcast_shapes(x_values.shape[:-2], w_values.shape[:-2])

        def stacked(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            if b.ndim == 2:
                return a.flatten(0, -2)[None], b[None]
            a, b = (t.expand(*batch, -1, -1).flatten(0, -3) for t in (a, b))
            return a, b

        scales, cols = None, x_values.shape[-1]
        groups = [side.group for side in (left, right) if side and side.scale is not None]
        span = math.gcd(*(group for group in groups if group < cols)) or max(cols, 1)
        if left and right and groups:
            scales = stacked(left.span_scales(span), right.span_scales(span))
        if bias is not None:
            bias = as_float64(bias.float() if isinstance(accumulator, Issued) else bias)
        operands = stacked(x_values, as_float64(w_values))
        is_wide = x_is_wide or _is_wide(w_values)
        out = sum_products(Product(*operands, bias, scales, span, is_wide), accumulator)
        return out.view(*batch, x_values.shape[-2], w_values.shape[-2])

    return multiply


def _is_wide(values: torch.Tensor) -> bool:
    return not holds(dtypes.float32, as_dtype(values.dtype))


def describe_product(w: Stored, arithmetic: Arithmetic) -> tuple[str, str]:
    """How plain activations' products with this weight are summed, and by which kernel."""
    compute, weight = arithmetic.compute, w.encoded.tiled()
    x = torch.empty(0, dtype=w.dtype)
    accumulator = arithmetic.accumulator_for(entering_type(x, compute), entering_type(w, compute))
    if accumulator is None and is_on_gpu(weight.codes):
        return on_gpu.describe(weight.format, compute, weight.blocks.cols, w.device)
    if accumulator is None:
        summed = "int32, then float32" if kernels.int8_options(weight, compute) else "float32"
        return summed, kernels.kernel_name(weight, compute)
    summed = str(arithmetic.accumulate)
    if isinstance(accumulator, Issued):
        summed += f" ({accumulator.x})"
    return summed, f"{emulator_name(weight.codes, accumulator)} emulating {summed}"
