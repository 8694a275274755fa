"""What enters a multiplication, and how the products are summed."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, lru_cache

from fewbits.errors import InputError, InputTypeError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType, TrellisDType
from fewbits.numeric.formats import Format, as_format, is_unsigned, unsigned_error
from fewbits.numeric.names import as_dtype, parse_dtype
from fewbits.numeric.rounding import as_rounding_mode
from fewbits.numeric.tensor_cores import TENSOR_CORES, Issued, TensorCore

_INTEGER = re.compile(r"(u?)int(?!64$)([1-9]\d?)", re.ASCII)
_FLUSH = "ftz"


@dataclass(frozen=True)
class RoundedSum:
    """An accumulator that rounds to its dtype after each product."""

    dtype: DType
    rounding: str = "nearest_even"
    flushes: bool = False  # whether a sum that rounds to a subnormal becomes zero

    def __str__(self) -> str:
        return f"{self.dtype}:{self.rounding}" + f":{_FLUSH}" * self.flushes


Accumulator = DType | RoundedSum | TensorCore | None


def sums_integers(accumulate: Accumulator) -> bool:
    dtype = accumulate.dtype if isinstance(accumulate, RoundedSum) else accumulate
    return isinstance(dtype, IntDType)


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """The compute format and the accumulator of a matrix product.

    Create one with `as_arithmetic`, which interns them, so that they compare and hash by identity.
    """

    compute: Format | None  # None: the operands' own dtype
    accumulate: Accumulator  # None: float32, in any order

    def __reduce__(self) -> tuple[object, ...]:
        return as_arithmetic, (self.compute, self.accumulate)

    @property
    def names(self) -> dict[str, str]:
        """The settings that differ from the defaults, as strings, by field name."""
        return {name: str(value) for name, value in vars(self).items() if value is not None}

    def sums_codes(self, x: DType, w: DType) -> bool:
        """Returns whether codes of these dtypes are summed first, and scaled afterwards."""
        are_integers = not (x.is_floating_point or w.is_floating_point)
        is_integer_sum = are_integers and sums_integers(self.accumulate)
        return is_integer_sum or isinstance(self.accumulate, TensorCore)

    def accumulator_for(self, x: DType, w: DType) -> RoundedSum | Issued | None:
        """Returns the accumulator to emulate for these dtypes, or None if the fast path serves."""
        accumulate = self.accumulate
        # An 8-bit code takes 9 bits once its zero point is subtracted.
        are_bytes = all(not each.is_floating_point and each.bits <= 9 for each in (x, w))
        if isinstance(accumulate, TensorCore):
            return None if are_bytes else accumulate.select_instruction(x, w)
        if accumulate == dtypes.int64 and not (x.is_floating_point or w.is_floating_point):
            return None
        has_groups = self.compute is not None and self.compute.is_scaled
        if are_bytes and has_groups and accumulate == dtypes.int32:
            return None
        return RoundedSum(accumulate) if isinstance(accumulate, DType) else accumulate


def as_arithmetic(compute: object = None, accumulate: object = None) -> Arithmetic:
    """Parses the `compute` and `accumulate` arguments of a matrix product."""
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
    """Parses a compute format, and raises if activations cannot be rounded to it."""
    if compute is None:
        return None
    format = as_format(compute)
    if format.offset or format.has_super_blocks or format.has_trellis:
        raise InputError(f"{format} stores weights, and is no compute type; try int8:g32")
    is_float = isinstance(format.dtype, FloatDType) and format.dtype.signed
    if not format.is_scaled and not is_float:
        raise InputError(
            f"compute is a float such as bf16 or a scaled format such as int8:g32, not {format}"
        )
    if is_unsigned(format):
        raise unsigned_error(format)
    return format


def as_accumulator(accumulate: object) -> Accumulator:
    """Parses `DTYPE[:ROUNDING][:ftz]` or a tensor core's name. Bare float32 is the fast path."""
    options: list[str] = []
    if isinstance(accumulate, str):
        name, *options = (word.strip() for word in accumulate.lower().split(":"))
        if integer := _INTEGER.fullmatch(name):
            if not 2 <= int(integer[2]) <= 32:
                raise InputError(f"an integer accumulator has 2 to 32 bits, or 64, unlike {name}")
            accumulate = IntDType(int(integer[2]), signed=not integer[1])
        else:
            accumulate = TENSOR_CORES.get(name) or parse_dtype(name, TENSOR_CORES)
    if isinstance(accumulate, TensorCore) and options:
        raise InputError(f"{accumulate} rounds as that GPU does, and takes no {options[0]!r}")
    if accumulate is None or isinstance(accumulate, RoundedSum | TensorCore):
        return accumulate
    dtype = as_dtype(accumulate)
    if dtype == dtypes.boolean or isinstance(dtype, TrellisDType):
        raise InputError(f"products cannot be summed in {dtype}; choose a float or an integer type")
    if options:
        return _rounded_sum(dtype, options)
    return None if dtype == dtypes.float32 else dtype


def _rounded_sum(dtype: DType, options: list[str]) -> RoundedSum:
    modes = [word for word in options if word != _FLUSH]
    if len(modes) > 1 or any(re.fullmatch(r"g\d+|channel|token|tensor", x) for x in modes):
        raise InputError(
            f"'{dtype}:{':'.join(options)}' has scaling or two modes, but an accumulator is "
            f"DTYPE[:ROUNDING][:{_FLUSH}], such as fp16:toward_zero:{_FLUSH}"
        )
    if dtype.bits > 32:
        raise InputError(f"sums in {dtype} round only to nearest; use a type of up to 32 bits")
    if _FLUSH in options and not isinstance(dtype, FloatDType):
        raise InputError(f"{dtype} has no subnormals to flush; leave out :{_FLUSH}")
    return RoundedSum(dtype, as_rounding_mode(*modes or ["nearest_even"]), _FLUSH in options)


def is_rounded_to_int8(dtype: DType, compute: Format | None) -> bool:
    """Returns whether `dtype` is a codebook whose values integer compute rounds to int8."""
    is_integer_compute = compute is not None and isinstance(compute.dtype, IntDType)
    return is_integer_compute and isinstance(dtype, CodebookDType)


def code_type(format: Format, compute: Format | None) -> DType:
    """Returns the dtype in which a format's codes, less their zero point, are multiplied."""
    if is_rounded_to_int8(format.dtype, compute) or format.has_trellis:
        return dtypes.int8
    return IntDType(format.dtype.bits + 1) if format.asymmetric else format.dtype


@lru_cache(maxsize=256)
def int8_table(dtype: CodebookDType) -> tuple[tuple[int, ...], float]:
    """Returns the codebook rounded to int8 values, and the scale to multiply them by.

    Nothing is rounded if the values are int8 multiples of 1, 1/2, 1/4 or so on, as GGUF's are.
    """
    step = 1 / max(value.as_integer_ratio()[1] for value in dtype.values)
    if not all(-128 <= value / step <= 127 for value in dtype.values):
        step = max(map(abs, dtype.values)) / 127
    return tuple(round(value / step) for value in dtype.values), step


@lru_cache(maxsize=256)
def rounded_to_int8(dtype: CodebookDType) -> CodebookDType:
    """Returns the codebook whose values are the ones that integer compute uses for `dtype`."""
    integers, step = int8_table(dtype)
    return CodebookDType(tuple(integer * step for integer in integers))


def level_table(dtype: TrellisDType) -> tuple[int, ...]:
    """Returns the level of each code, once the subset has replaced its path bit."""
    return dtype.levels[::2] + dtype.levels[1::2]
