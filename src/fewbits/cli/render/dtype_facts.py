"""Range and precision, in terms that suit every kind of dtype."""

import math
from itertools import pairwise

from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType


def smallest(dtype: DType) -> float:
    """Returns the least magnitude above zero."""
    if isinstance(dtype, FloatDType):
        return dtype.smallest_subnormal
    return min(abs(v) for v in dtype.values if v) if isinstance(dtype, CodebookDType) else 1


def spacing(dtype: DType, x: float) -> float:
    """Returns the step between the values on either side of `x`, which must be in range."""
    if isinstance(dtype, CodebookDType):
        steps = [(high, high - low) for low, high in pairwise(sorted(dtype.values))]
        return next((step for high, step in steps if x < high), steps[-1][1])
    return dtype.spacing(x) if isinstance(dtype, FloatDType) else 1


def precision(dtype: DType, x: float) -> float:
    """Returns the number of significant bits at a positive `x`."""
    return max(0, math.log2(x / spacing(dtype, x)) + 1)


def best_precision(dtype: DType) -> float:
    if isinstance(dtype, FloatDType):
        return dtype.mantissa_bits + 1
    if isinstance(dtype, CodebookDType):
        return max(precision(dtype, abs(v)) for v in dtype.values if v)
    return int(dtype.max).bit_length()


def binades(dtype: DType) -> float:
    """Returns the number of powers of two between the least and the greatest magnitude."""
    return math.log2(max(dtype.max, -dtype.min)) - math.log2(smallest(dtype))
