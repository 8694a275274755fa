"""What enters a multiplication, and how the products are summed."""

from dataclasses import dataclass
from functools import lru_cache

from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.names import as_dtype


@dataclass(frozen=True)
class Arithmetic:
    compute: Format | None = None  # None: the operands' own dtype
    accumulate: DType | None = None  # None: float32, in any order

    @property
    def has_integer_products(self) -> bool:
        return self.compute is not None and isinstance(self.compute.dtype, IntDType)


PLAIN = Arithmetic()


@lru_cache(maxsize=256)
def as_arithmetic(compute: object = None, accumulate: object = None) -> Arithmetic:
    return Arithmetic(as_compute(compute), as_accumulator(accumulate))


def as_compute(compute: object) -> Format | None:
    if compute is None:
        return None
    format = as_format(compute)
    is_float = isinstance(format.dtype, FloatDType) and format.dtype.signed
    if not format.is_scaled and not is_float:
        raise ValueError(
            f"compute is a float such as bf16 or a scaled format such as int8:g32, not {format}"
        )
    if format.dtype.min >= 0 and not format.asymmetric:
        raise ValueError(f"compute in {format} cannot hold negative activations; add :asym")
    return format


def as_accumulator(accumulate: object) -> DType | None:
    if accumulate is None or as_dtype(accumulate) == dtypes.float32:
        return None
    raise ValueError(f"products are summed in float32; {accumulate} is not supported")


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
