"""Emulates narrow accumulators and tensor cores bit for bit, in plain torch.

The C++ core does the same faster. This is its oracle, and serves every other device.
"""

import torch

from fewbits.kernels.backends import round_to
from fewbits.kernels.base.exact import exact_multiply_add
from fewbits.kernels.base.interface import Product, Rounding
from fewbits.kernels.reference import rounds_away
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import RoundedSum
from fewbits.numeric.dtypes import FloatDType, IntDType
from fewbits.numeric.rounding import saturates_by_default
from fewbits.numeric.tensor_cores import Issued

_SEED_STEP = 0x1E3779B97F4A7C15  # Stochastic rounding adds it to the seed for each product.


def sum_products(product: Product, accumulator: RoundedSum | Issued) -> torch.Tensor:
    """Returns the sums that `accumulator` gives, as float64 of [batch, rows, outputs]."""
    x, w, bias, scales = product.x, product.w, product.bias, product.scales
    zeros = x.new_zeros(len(x), x.shape[1], w.shape[1])
    if scales is None:
        start = zeros if bias is None else bias.expand_as(zeros)
        return _sum_in_order(x, w, start, accumulator, product.seed)
    total = zeros.float()
    for index, first in enumerate(range(0, x.shape[2], product.span)):
        span = slice(first, first + product.span)
        seed = product.seed + first * _SEED_STEP
        sums = _sum_in_order(x[..., span], w[..., span], zeros, accumulator, seed).float()
        total = total + sums * scales[0][:, :, None, index] * scales[1][:, None, :, index]
    return (total if bias is None else total + bias.float()).double()


def _sum_in_order(
    x: torch.Tensor,
    w: torch.Tensor,
    start: torch.Tensor,
    accumulator: RoundedSum | Issued,
    seed: int,
) -> torch.Tensor:
    """Adds the products to `start` in index order, rounding as the accumulator does."""
    x, w = x[:, :, None], w[:, None]
    if isinstance(accumulator, Issued):
        total, size = start.clone(), accumulator.instruction.block
        for first in range(0, x.shape[-1], size):
            block = slice(first, first + size)
            total = _tensor_core_step(x[..., block], w[..., block], total, accumulator)
        return total
    is_float64 = accumulator.dtype == dtypes.float64
    total = start.clone() if is_float64 else _rounded(start, accumulator, seed)
    for col in range(x.shape[-1]):
        exact, seed = exact_multiply_add(x[..., col], w[..., col], total), seed + _SEED_STEP
        total = exact.value if is_float64 else _rounded(exact.rounded_to_odd(), accumulator, seed)
    return total


def _rounded(x: torch.Tensor, accumulator: RoundedSum, seed: int) -> torch.Tensor:
    dtype = accumulator.dtype
    rounding = Rounding(accumulator.rounding, saturates_by_default(dtype), seed % 2**63)
    if isinstance(dtype, IntDType):
        below = x.abs().floor()
        away = rounds_away(x.abs() - below, (below % 2).long(), x < 0, rounding)
        return (below + away).copysign(x).clamp(float(dtype.min), float(dtype.max))
    rounded = round_to(x.flatten(0, 1).contiguous(), dtype, rounding).view(x.shape)
    if accumulator.flushes and isinstance(dtype, FloatDType):
        rounded = rounded * (rounded.abs() >= dtype.smallest_normal)
    return x.where(x.isnan(), rounded)


def _binade(x: torch.Tensor, least: float) -> torch.Tensor:
    """Returns the power of two at or below each magnitude, but no less than `least`."""
    return (x.view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp(min=least)


def _tensor_core_step(
    x: torch.Tensor, w: torch.Tensor, total: torch.Tensor, issued: Issued
) -> torch.Tensor:
    """Adds one block of products to `total`, truncating each term and then the sum."""
    instruction, least_normal = issued.instruction, dtypes.float32.smallest_normal
    terms = torch.cat([x * w, total[..., None]], -1)
    # A product is not normalised: its exponent is the sum of its operands'.
    binades = _binade(x, issued.x.smallest_normal) * _binade(w, issued.w.smallest_normal)
    binades = torch.cat([binades, _binade(total, least_normal)[..., None]], -1)
    top = binades.where(terms != 0, 0).amax(-1).clamp(min=2.0**instruction.least_exponent)
    unit = top * 2.0**-instruction.alignment_bits
    exact = (terms / unit[..., None]).trunc().sum(-1) * unit
    step = _binade(exact, least_normal) * 2.0**-instruction.result_bits
    # Adding 0.0 turns a negative zero into a positive one.
    result = ((exact / step).trunc() * step + 0.0).float().double()
    plain = terms.sum(-1)
    return result.where(plain.isfinite(), plain)
