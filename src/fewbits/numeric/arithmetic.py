"""What enters a multiplication, and how the products are summed."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, lru_cache

from fewbits.errors import InputError, InputTypeError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.formats import Format, as_format, require_makeable
from fewbits.numeric.names import as_dtype, parse_dtype
from fewbits.numeric.tensor_cores import TENSOR_CORES, Issued, TensorCore

Accumulator = DType | TensorCore | None


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """Made only by `as_arithmetic`. Equal ones are the same object, which is quick to hash."""

    compute: Format | None  # None: the operands' own dtype
    accumulate: Accumulator  # None: float32, in any order

    def __reduce__(self) -> tuple[object, ...]:
        return as_arithmetic, (self.compute, self.accumulate)

    @property
    def names(self) -> dict[str, str]:
        """Of the settings that are not the defaults."""
        return {name: str(value) for name, value in vars(self).items() if value is not None}

    def sums_codes(self, x: DType, w: DType) -> bool:
        """Whether codes of these types are summed as they are, and their scales applied after."""
        are_integers = not (x.is_floating_point or w.is_floating_point)
        is_integer_sum = are_integers and isinstance(self.accumulate, IntDType)
        return is_integer_sum or isinstance(self.accumulate, TensorCore)

    def accumulator_for(self, x: DType, w: DType) -> DType | Issued | None:
        """What to emulate for codes of these types. None: the fast path gives those sums."""
        accumulate = self.accumulate
        are_bytes = all(not each.is_floating_point and each.bits <= 9 for each in (x, w))
        if isinstance(accumulate, TensorCore):
            return None if are_bytes else accumulate.issue(x, w)
        if accumulate == dtypes.int64 and not (x.is_floating_point or w.is_floating_point):
            return None
        has_groups = self.compute is not None and self.compute.is_scaled
        return None if are_bytes and has_groups and accumulate == dtypes.int32 else accumulate


def as_arithmetic(compute: object = None, accumulate: object = None) -> Arithmetic:
    if not (isinstance(compute, Hashable) and isinstance(accumulate, Hashable)):
        raise InputTypeError(
            "compute is a format, and accumulate a dtype or the name of a tensor core"
        )
    return _parsed(compute, accumulate)


@lru_cache(maxsize=256)
def _parsed(compute: Hashable, accumulate: Hashable) -> Arithmetic:
    return _interned(as_compute(compute), as_accumulator(accumulate))


_interned = cache(Arithmetic)
PLAIN = _interned(None, None)


def as_compute(compute: object) -> Format | None:
    if compute is None:
        return None
    format = require_makeable(as_format(compute))
    is_float = isinstance(format.dtype, FloatDType) and format.dtype.signed
    if not format.is_scaled and not is_float:
        raise InputError(
            f"compute is a float such as bf16 or a scaled format such as int8:g32, not {format}"
        )
    if format.dtype.min >= 0 and not format.asymmetric:
        raise InputError(f"compute in {format} cannot hold negative activations; add :asym")
    return format


def as_accumulator(accumulate: object) -> Accumulator:
    if accumulate is None or isinstance(accumulate, TensorCore):
        return accumulate
    if isinstance(accumulate, str):
        core = TENSOR_CORES.get(accumulate.strip().lower())
        accumulate = core or parse_dtype(accumulate, TENSOR_CORES)
    if isinstance(accumulate, TensorCore):
        return accumulate
    dtype = as_dtype(accumulate)
    if dtype == dtypes.boolean:
        raise InputError("products cannot be summed in bool; choose a float or an integer type")
    return None if dtype == dtypes.float32 else dtype


def is_rounded_to_int8(dtype: DType, compute: Format | None) -> bool:
    is_integer_compute = compute is not None and isinstance(compute.dtype, IntDType)
    return is_integer_compute and isinstance(dtype, CodebookDType)


def code_type(format: Format, compute: Format | None) -> DType:
    """A type that holds a format's codes as they enter a multiplier, less their zero point."""
    if is_rounded_to_int8(format.dtype, compute):
        return dtypes.int8
    return IntDType(format.dtype.bits + 1) if format.asymmetric else format.dtype


@lru_cache(maxsize=256)
def int8_table(dtype: CodebookDType) -> tuple[tuple[int, ...], float]:
    """The codebook as integer compute reads it: int8 values, and the size of their step."""
    step = max(map(abs, dtype.values)) / 127
    if all(value.is_integer() and -128 <= value <= 127 for value in dtype.values):
        step = 1
    return tuple(round(value / step) for value in dtype.values), step


@lru_cache(maxsize=256)
def rounded_to_int8(dtype: CodebookDType) -> CodebookDType:
    integers, step = int8_table(dtype)
    return CodebookDType(tuple(integer * step for integer in integers))
