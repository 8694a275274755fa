"""Products whose sums are emulated to the bit: in C++ on a CPU, and else in plain torch."""

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import backend_for, round_to
from fewbits.kernels.base.exact import exact_multiply_add
from fewbits.kernels.base.interface import Product, Rounding
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.rounding import saturates_by_default
from fewbits.numeric.tensor_cores import Issued


def emulator_name(like: torch.Tensor, accumulator: DType | Issued) -> str:
    backend = backend_for(like)
    is_native = isinstance(backend, cpu.CpuBackend) and cpu.has_accumulator(accumulator)
    return backend.name if is_native else "reference (slow)"


def sum_products(product: Product, accumulator: DType | Issued) -> torch.Tensor:
    """Float64, [batch, rows, outputs]."""
    x, w, bias, scales = product.x, product.w, product.bias, product.scales
    backend = backend_for(x)
    if isinstance(backend, cpu.CpuBackend) and cpu.has_accumulator(accumulator):
        return backend.sum_products(product, accumulator)
    zeros = x.new_zeros(len(x), x.shape[1], w.shape[1])
    if scales is None:
        return _chain(x, w, zeros if bias is None else bias.expand_as(zeros), accumulator)
    total = zeros.float()
    for index, first in enumerate(range(0, x.shape[2], product.span)):
        span = slice(first, first + product.span)
        sums = _chain(x[..., span], w[..., span], zeros, accumulator).float()
        total = total + sums * scales[0][:, :, None, index] * scales[1][:, None, :, index]
    return (total if bias is None else total + bias.float()).double()


def _chain(
    x: torch.Tensor, w: torch.Tensor, start: torch.Tensor, accumulator: DType | Issued
) -> torch.Tensor:
    x, w = x[:, :, None], w[:, None]
    if isinstance(accumulator, Issued):
        total, size = start.clone(), accumulator.instruction.block
        for first in range(0, x.shape[-1], size):
            block = slice(first, first + size)
            total = _tensor_core_step(x[..., block], w[..., block], total, accumulator)
        return total
    total = start.clone() if accumulator == dtypes.float64 else _rounded(start, accumulator)
    for col in range(x.shape[-1]):
        exact = exact_multiply_add(x[..., col], w[..., col], total)
        is_float64 = accumulator == dtypes.float64
        total = exact.value if is_float64 else _rounded(exact.rounded_to_odd(), accumulator)
    return total


def _rounded(x: torch.Tensor, dtype: DType) -> torch.Tensor:
    if isinstance(dtype, IntDType):
        return x.round().clamp(float(dtype.min), float(dtype.max))
    rounding = Rounding(saturate=saturates_by_default(dtype))
    return round_to(x.flatten(0, 1).contiguous(), dtype, rounding).view(x.shape).where(x == x, x)


def _binade(x: torch.Tensor, least: float) -> torch.Tensor:
    return (x.view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp(min=least)


def _tensor_core_step(
    x: torch.Tensor, w: torch.Tensor, total: torch.Tensor, issued: Issued
) -> torch.Tensor:
    instruction, least_normal = issued.instruction, dtypes.float32.smallest_normal
    terms = torch.cat([x * w, total[..., None]], -1)
    # A product is not normalised: its exponent is the sum of its operands'.
    binades = _binade(x, issued.x.smallest_normal) * _binade(w, issued.w.smallest_normal)
    binades = torch.cat([binades, _binade(total, least_normal)[..., None]], -1)
    top = binades.where(terms != 0, 0).amax(-1).clamp(min=2.0**instruction.least_exponent)
    unit = top * 2.0**-instruction.alignment_bits
    exact = (terms / unit[..., None]).trunc().sum(-1) * unit
    step = _binade(exact, least_normal) * 2.0**-instruction.result_bits
    result = ((exact / step).trunc() * step + 0.0).float().double()  # the sum clears a zero's sign
    plain = terms.sum(-1)
    return result.where(plain.isfinite(), plain)
