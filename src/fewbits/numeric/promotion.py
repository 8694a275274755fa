"""Type promotion: torch's rules, extended to the dtypes that torch cannot compute in."""

import math
import sys
from functools import lru_cache
from typing import Any

from fewbits.errors import InputTypeError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType
from fewbits.numeric.names import as_dtype

# The kinds of operand, in rising order of their priority within a category.
_SCALAR, _ZERO_DIMENSIONAL, _DIMENSIONED = range(3)


def promote_types(a: object, b: object) -> DType:
    """Returns the dtype of a result whose operands have these dtypes."""
    return _promote(frozenset(_operand(each)[0] for each in (a, b)))


def result_type(*operands: object) -> DType:
    """Returns the dtype of a result of these tensors, arrays, dtypes and Python numbers.

    A 0-d tensor or a number counts only if its category (floating > integral > boolean) is higher
    than that of the others. A scaled tensor counts as its `dtype`, an unscaled one as its storage.
    """
    if not operands:
        raise InputTypeError("result_type needs at least one operand")
    ranked = [((_category(dtype), kind), dtype) for dtype, kind in map(_operand, operands)]
    top = max(rank for rank, _ in ranked)
    return _promote(frozenset(dtype for rank, dtype in ranked if rank == top))


def default_float() -> DType:
    """Returns torch's default dtype, or float32 if torch has not been imported."""
    torch = sys.modules.get("torch")
    return as_dtype(torch.get_default_dtype()) if torch else dtypes.float32


def _operand(x: Any) -> tuple[DType, int]:
    """Returns the dtype that `x` promotes as, and the kind of operand that it is."""
    if type(x).__module__ == "numpy" and hasattr(x, "item") and not hasattr(x, "__len__"):
        x = x.item()  # torch also treats a NumPy scalar as a Python number.
    if isinstance(x, bool):
        return dtypes.boolean, _SCALAR
    if isinstance(x, int | float):
        return default_float() if isinstance(x, float) else dtypes.int64, _SCALAR
    if isinstance(x, list | tuple):
        return result_type(*x) if x else default_float(), _DIMENSIONED
    is_array = hasattr(x, "dtype") and isinstance(getattr(x, "shape", None), tuple)
    is_scaled = is_array and getattr(getattr(x, "format", None), "is_scaled", False)
    dtype = as_dtype(x.dtype if is_scaled else x)
    return dtype, _ZERO_DIMENSIONAL if is_array and not x.shape else _DIMENSIONED


def _category(dtype: DType) -> int:
    """Returns 2 for a float, 1 for an integer and 0 for a boolean."""
    return 2 if dtype.is_floating_point else int(dtype != dtypes.boolean)


@lru_cache(maxsize=1024)
def _promote(given: frozenset[DType]) -> DType:
    """Returns a dtype that holds every operand of the highest category, preferring an operand's."""
    top = max(map(_category, given))
    coded = CodebookDType, dtypes.TrellisDType
    peers = {dtypes.float32 if isinstance(d, coded) else d for d in given if _category(d) == top}
    built_in = (
        dtype
        for dtype in dtypes.BUILT_IN.values()
        if _category(dtype) == top and dtype != dtypes.tf32 and not isinstance(dtype, CodebookDType)
    )
    for candidates in peers, built_in:
        if holders := [c for c in candidates if all(holds(c, peer) for peer in peers)]:
            return min(holders, key=_preference)
    raise InputTypeError(
        f"no dtype holds {' and '.join(sorted(map(str, peers)))}; cast one of them"
    )


def _preference(dtype: DType) -> tuple[object, ...]:
    """Returns a sort key that puts fewer bits first, and then more precision."""
    if isinstance(dtype, FloatDType):
        return dtype.bits, -dtype.mantissa_bits, not dtype.has_negative_zero, dtype.name
    return dtype.bits, dtype.name


@lru_cache(maxsize=4096)
def holds(wide: DType, narrow: DType) -> bool:
    """Returns whether `wide` represents every value of `narrow`, infinity and NaN included."""
    if wide == narrow:
        return True
    if isinstance(narrow, FloatDType) and not narrow.values:
        # There are too many values to try, so try those at the limits of range and precision.
        last_below_max = narrow.max - narrow.spacing(narrow.max)
        finest = narrow.smallest_subnormal, narrow.smallest_normal * (1 + narrow.eps)
        codes = narrow.infinity_code, narrow.nan_code
        specials = (narrow.value_of(code) for code in codes if code is not None)
        probes = (0.0, narrow.min, narrow.max, last_below_max, *finest, *specials)
    elif isinstance(narrow, FloatDType | CodebookDType):
        probes = narrow.values
    else:
        probes = (0, 1, narrow.min, narrow.max)
    return all(can_express(wide, value) for value in probes)


def can_express(dtype: DType, value: float) -> bool:
    """Returns whether `dtype` represents `value` exactly."""
    if isinstance(dtype, CodebookDType):
        return value in dtype.values
    if isinstance(dtype, FloatDType) and isinstance(value, float) and not math.isfinite(value):
        return (dtype.nan_code if math.isnan(value) else dtype.infinity_code) is not None
    if not dtype.min <= value <= dtype.max:
        return False
    if not isinstance(dtype, FloatDType):
        return value % 1 == 0
    return float(value) == value and value % dtype.spacing(value) == 0
