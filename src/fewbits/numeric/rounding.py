"""The rounding modes, and rounding one number without torch."""

import math
from bisect import bisect_right
from fractions import Fraction

from fewbits.errors import InputError
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType

ROUNDING_MODES = (
    "nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic", "to_odd",
)  # fmt: skip


def as_rounding_mode(name: str) -> str:
    """Returns the canonical name of a rounding mode, or raises if there is no such mode."""
    mode = str(name).strip().lower()
    if mode not in ROUNDING_MODES:
        raise InputError(f"unknown rounding {name!r}; choose one of {', '.join(ROUNDING_MODES)}")
    return mode


def saturates_by_default(dtype: DType) -> bool:
    """Returns whether a cast clamps to the dtype's range, as it does if there is no infinity."""
    return not isinstance(dtype, FloatDType) or dtype.infinity_code is None


def nearest_code(dtype: DType, x: Fraction | float) -> int | None:
    """Returns the code that `cast` gives `x` by default, or None if `dtype` cannot express it.

    A Fraction has no negative zero, so pass that value as a float.
    """
    if x != x:
        return dtype.nan_code if isinstance(dtype, FloatDType) else None
    if isinstance(dtype, FloatDType):
        return _nearest_float(dtype, x)
    if dtype.name == "bool":
        return int(x != 0)
    clamped = Fraction(min(max(x, dtype.min), dtype.max))
    if isinstance(dtype, CodebookDType):
        return dtype.values.index(min(dtype.values, key=lambda v: (abs(Fraction(v) - clamped), v)))
    return round(clamped) % (1 << dtype.bits)


def value_of(dtype: DType, code: int) -> float:
    if isinstance(dtype, FloatDType):
        return dtype.value_of(code)
    if isinstance(dtype, CodebookDType):
        return dtype.values[code]
    return code - (1 << dtype.bits) if code > dtype.max else code


def _nearest_float(dtype: FloatDType, x: Fraction | float) -> int | None:
    if x < 0 and not dtype.signed:
        return dtype.nan_code
    magnitude = max(x, -x)
    # Codes rise with their values, so this is the greatest that is not above the magnitude.
    low = max(0, bisect_right(range(dtype.max_code + 1), magnitude, key=dtype.value_of) - 1)
    below = dtype.value_of(low)
    halfway = Fraction(below) + Fraction(dtype.spacing(below)) / 2
    rounds_up = magnitude > halfway or (magnitude == halfway and low % 2 == 1)
    code = min(low + 1 if rounds_up else low, dtype.infinity_code or dtype.max_code)
    is_negative = x < 0 or (x == 0 and math.copysign(1, x) < 0)
    has_sign = is_negative and (dtype.has_negative_zero or (code > 0 and dtype.signed))
    return code | dtype.sign_bit if has_sign else code
