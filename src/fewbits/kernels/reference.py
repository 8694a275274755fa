"""The back end in plain torch. It runs on any device, and is the oracle for the others."""

import itertools
import math

import torch
from torch.nn.functional import pad
from torch.nn.utils import get_total_norm

from fewbits.kernels.base import adamw
from fewbits.kernels.base.exact import as_float64
from fewbits.kernels.base.interface import NEAREST, AdamStep, Expressed, Rounding, Scaling
from fewbits.kernels.base.noise import uniform_like
from fewbits.kernels.base.packing import grouped, pack, unpack
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType


class ReferenceBackend:
    """Implements `Backend`, which documents the methods."""

    name = "reference"

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        groups = grouped(x, group)
        return groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        x = x if x.is_floating_point() else as_float64(x)
        codes, inexpressible = _encode(*_divide(x, scaling), dtype, rounding)
        expressed = ~inexpressible.any()
        return pack(codes << dtype.storage_bits - dtype.bits, dtype.storage_bits), expressed

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        return self.encode(self.decode(packed, cols, source, None), dtype, None, rounding)

    def decode(
        self, packed: torch.Tensor, cols: int, dtype: DType, scaling: Scaling | None
    ) -> torch.Tensor:
        codes = unpack(packed, cols, dtype.storage_bits) >> dtype.storage_bits - dtype.bits
        values = _decode(codes.long(), dtype)
        if scaling is None:
            return values
        scale, zero_point = _per_element(scaling, cols)
        return (values - zero_point) * scale

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        scaled, zero_point = _divide(x, scaling)
        q = _decode(_encode(scaled, zero_point, dtype, NEAREST)[0], dtype) - zero_point
        r = scaled - q
        terms = importance * r * r, importance * r * q, importance * q * q
        return torch.stack([grouped(term, scaling.group).sum(-1) for term in terms])

    def gradients_in_range(self, gradients: list[torch.Tensor]) -> bool:
        return bool(get_total_norm(gradients, math.inf) < adamw.GRADIENT_LIMIT)

    def adamw(self, step: AdamStep) -> None:
        adamw.take_step(step, *adamw.load_moments(step))


def _per_element(scaling: Scaling, cols: int) -> tuple[torch.Tensor, torch.Tensor | int]:
    """Returns the scale and the zero point of each element."""
    groups = torch.arange(cols, device=scaling.scale.device) // scaling.group
    zero_point = 0 if scaling.zero_point is None else scaling.zero_point[:, groups]
    return scaling.scale[:, groups], zero_point


def _divide(x: torch.Tensor, scaling: Scaling | None) -> tuple[torch.Tensor, torch.Tensor | int]:
    """Returns x / scale, which is 0 where the scale is 0, and each element's zero point."""
    if scaling is None:
        return x, 0
    scale, zero_point = _per_element(scaling, x.shape[1])
    return x / scale.where(scale != 0, math.inf), zero_point


def rounds_away(
    fraction: torch.Tensor, below: torch.Tensor, negative: torch.Tensor, rounding: Rounding
) -> torch.Tensor:
    """Tells which magnitudes round up, given their `fraction` of a step past the code `below`."""
    match rounding.mode:
        case "nearest_even":
            return (fraction > 0.5) | (fraction == 0.5) & (below & 1 == 1)
        case "nearest_away":
            return fraction >= 0.5
        case "stochastic":
            return fraction > uniform_like(fraction, rounding.seed)
        case "to_odd":
            return (fraction > 0) & (below & 1 == 0)
    return (fraction > 0) & ~_rounds_inward(negative, rounding)


def _rounds_inward(negative: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    """Tells where a rounding mode takes no finite value past the range."""
    if rounding.mode in ("up", "down"):
        return negative == (rounding.mode == "up")
    return torch.full_like(negative, rounding.mode in ("toward_zero", "to_odd"))


def _encode(
    x: torch.Tensor, zero_point: torch.Tensor | int, dtype: DType, rounding: Rounding
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns int64 codes, and a mask of the values that `dtype` cannot express."""
    if isinstance(dtype, FloatDType):
        return _encode_floats(x, dtype, rounding)
    if isinstance(dtype, CodebookDType):
        codes = _encode_codebook(x, dtype, rounding)
        outside = (x < dtype.min) | (x > dtype.max)
    else:
        # 2^20 is outside every integer dtype that gets here, and far from overflowing.
        magnitude = x.abs().nan_to_num(2**20).clamp(max=2**20)
        whole = magnitude.long()
        whole = whole + rounds_away(magnitude - whole, whole, x < 0, rounding)
        wanted = (torch.where(x < 0, -whole, whole) + zero_point).long()
        codes = wanted.clamp(dtype.min, dtype.max)
        outside = codes != wanted
        codes = codes & (1 << dtype.bits) - 1
    return codes, x.isnan() if rounding.saturate else x.isnan() | outside


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    return (exponent.int() + 127 << 23).view(torch.float32)


def _encode_floats(
    x: torch.Tensor, dtype: FloatDType, rounding: Rounding
) -> tuple[torch.Tensor, torch.Tensor]:
    negative, lowest = x.signbit(), 1 - dtype.bias
    highest = min(lowest + (dtype.max_code >> dtype.mantissa_bits), 127)
    magnitude = x.abs().nan_to_num(0)  # infinity becomes the largest number
    exponent = torch.frexp(magnitude.clamp(min=2.0**lowest)).exponent.long() - 1
    exponent = exponent.clamp(max=highest)
    # The magnitude in steps of its binade takes two factors, because a single one could overflow.
    steps = (magnitude * _power_of_two(1 - exponent)).clamp(max=4)
    steps = steps * 2.0 ** (dtype.mantissa_bits - 1)
    whole = steps.long()
    fraction = steps - whole
    if not dtype.signed:  # code 0 is half of code 1, not zero
        fraction = torch.where(whole == 0, 2 * fraction - 1, fraction)
    codes = (exponent - lowest << dtype.mantissa_bits) + whole
    codes = codes + rounds_away(fraction, codes, negative, rounding)

    overflow = x.isinf() | (codes > dtype.max_code) & ~_rounds_inward(negative, rounding)
    overflow_code = None if rounding.saturate else dtype.infinity_code or dtype.nan_code
    codes = codes.clamp(max=dtype.max_code).masked_fill(overflow, overflow_code or dtype.max_code)
    if dtype.signed:
        has_sign = negative & ((codes != 0) | dtype.has_negative_zero)
        codes = torch.where(has_sign, codes | dtype.sign_bit, codes)
    nan = x.isnan() if dtype.signed else ~(x >= 0)
    if dtype.nan_code is not None:
        return codes.masked_fill(nan, dtype.nan_code), torch.zeros_like(nan)
    return codes.masked_fill(nan, 0), nan if rounding.saturate else nan | overflow


def codebook_order(
    dtype: CodebookDType, precision: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns a codebook's sorted values, their codes and their midpoints, as CPU tensors."""
    values, codes = torch.tensor(dtype.values, dtype=precision, device="cpu").sort()
    halfway = [(a + b) / 2 for a, b in itertools.pairwise(sorted(dtype.values))]
    exact = torch.tensor(halfway, dtype=torch.float64, device="cpu")
    nearest = exact.to(precision)
    # The midpoints are rounded down, so that comparisons with them stay exact.
    return values, codes, nearest.where(nearest <= exact, nearest.nextafter(nearest - math.inf))


def _encode_codebook(x: torch.Tensor, dtype: CodebookDType, rounding: Rounding) -> torch.Tensor:
    values, codes, midpoints = (each.to(x.device) for each in codebook_order(dtype, x.dtype))
    x = x.nan_to_num(-math.inf).clamp(dtype.min, dtype.max)
    if rounding.mode == "nearest_even":  # there are no even codes: a tie takes the lower value
        return codes[torch.bucketize(x, midpoints)]
    below = (torch.bucketize(x, values, right=True) - 1).clamp(max=len(values) - 2)
    x, low, high = x.double(), values[below].double(), values[below + 1].double()
    higher_is_smaller, middle = high < -low, (low + high) / 2
    match rounding.mode:
        case "nearest_away":
            rises = (x > middle) | (x == middle) & ~higher_is_smaller
        case "stochastic":
            rises = (x - low) / (high - low) > uniform_like(x, rounding.seed)
        case "toward_zero":
            rises = higher_is_smaller
        case "to_odd":
            rises = below % 2 == 0
        case _:
            rises = torch.full_like(higher_is_smaller, rounding.mode == "up")
    return codes[below + ((x == high) | rises & (x > low))]


def _decode(codes: torch.Tensor, dtype: DType) -> torch.Tensor:
    if isinstance(dtype, IntDType):
        return ((codes ^ -dtype.min) + dtype.min).float()
    assert isinstance(dtype, FloatDType | CodebookDType)
    if dtype.values:
        table = torch.tensor(dtype.values, dtype=torch.float32, device=codes.device)
        return pad(table, (0, (1 << dtype.bits) - len(table)))[codes]
    assert isinstance(dtype, FloatDType)
    magnitude = codes & dtype.sign_bit - 1
    exponent = (magnitude >> dtype.mantissa_bits).clamp(min=1)
    significand = (magnitude - (exponent - 1 << dtype.mantissa_bits)).float() * dtype.eps
    values = significand * _power_of_two(exponent - dtype.bias)
    values = values.masked_fill(magnitude > dtype.max_code, math.nan)
    if dtype.infinity_code is not None:
        values = values.masked_fill(magnitude == dtype.infinity_code, math.inf)
    elif dtype.nan_code is not None:
        values = values.masked_fill(codes == dtype.nan_code, math.nan)
    return torch.where(codes >= dtype.sign_bit, -values, values)
