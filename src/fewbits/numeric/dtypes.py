"""The element types. A dtype's range, precision and name are all derived from its fields."""

import enum
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from fewbits.errors import InputError


class Frozen:
    """A base class that lets each field of a dataclass with `unsafe_hash=True` be set only once.

    It replaces `frozen=True`, because torch.compile cannot treat a frozen dataclass as a constant.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__ or name not in getattr(self, "__dataclass_fields__", ()):
            raise AttributeError(f"a {type(self).__name__} cannot be changed")
        self.__dict__[name] = value

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")


class DType(Frozen):
    """A numeric type for the elements of a tensor."""

    @property
    def name(self) -> str:
        """The name, which `as_dtype` parses back."""
        raise NotImplementedError

    @property
    def bits(self) -> int:
        """The width of one code."""
        raise NotImplementedError

    @property
    def min(self) -> float:
        """The least finite value."""
        raise NotImplementedError

    @property
    def max(self) -> float:
        """The greatest finite value."""
        raise NotImplementedError

    @property
    def is_floating_point(self) -> bool:
        """Whether the dtype promotes as a float."""
        return isinstance(self, FloatDType | CodebookDType | TrellisDType)

    @cached_property
    def storage_bits(self) -> int:
        """The bits that one element takes in memory. Above 8, that is the next power of two."""
        return self.bits if self.bits <= 8 else 1 << (self.bits - 1).bit_length()

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"fewbits.as_dtype({self.name!r})"


@dataclass(unsafe_hash=True, repr=False)
class BoolDType(DType):
    """A boolean, stored in a byte."""

    name = "bool"
    bits = 8
    min = 0
    max = 1


@dataclass(unsafe_hash=True, repr=False)
class IntDType(DType):
    """An integer of `width` bits, in two's complement if it is signed."""

    width: int
    signed: bool = True

    @property
    def name(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.width}"

    @property
    def bits(self) -> int:
        return self.width

    @property
    def min(self) -> int:
        return -(1 << self.width - 1) if self.signed else 0

    @property
    def max(self) -> int:
        return self.min + (1 << self.width) - 1


class Specials(enum.Enum):
    """Which codes of a float are not finite numbers."""

    IEEE = enum.auto()  # The top exponent encodes infinity and NaN.
    TOP_NAN = enum.auto()  # The top magnitude is NaN.
    ZERO_NAN = enum.auto()  # The code of negative zero is NaN.
    NONE = enum.auto()  # Every code is a finite number.


_STANDARD_NAMES = {
    (11, 52): "float64",
    (8, 23): "float32",
    (8, 10): "tf32",
    (5, 10): "float16",
    (8, 7): "bfloat16",
}


def _default_bias(exponent_bits: int, specials: Specials) -> int:
    """Returns IEEE's exponent bias, or one more for the "fnuz" floats."""
    ieee = (1 << exponent_bits - 1) - 1
    return ieee + 1 if specials is Specials.ZERO_NAN else ieee


def name_suffix(specials: Specials, bits: int) -> str:
    """Returns a float name's suffix. As in ml_dtypes, "fn" has a NaN only from 8 bits up."""
    return {
        Specials.IEEE: "",
        Specials.TOP_NAN: "fn" if bits >= 8 else "nan",
        Specials.ZERO_NAN: "fnuz",
        Specials.NONE: "finite" if bits >= 8 else "fn",
    }[specials]


@dataclass(unsafe_hash=True, repr=False)
class FloatDType(DType):
    """A binary float. A code is its bit pattern: the sign, the exponent and then the mantissa."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE
    signed: bool = True  # The only unsigned float, E8M0, also has no zero and no subnormals.

    @property
    def name(self) -> str:
        fields = self.exponent_bits, self.mantissa_bits
        usual_bias = _default_bias(self.exponent_bits, self.specials)
        bias = "" if self.bias == usual_bias else f"b{self.bias}"
        suffix = bias + name_suffix(self.specials, self.bits) + ("" if self.signed else "u")
        if not suffix and fields in _STANDARD_NAMES:
            return _STANDARD_NAMES[fields]
        return f"float{self.bits}_e{self.exponent_bits}m{self.mantissa_bits}{suffix}"

    @property
    def bits(self) -> int:
        return (1 if self.signed else 0) + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def infinity_code(self) -> int | None:
        return self.sign_bit - (1 << self.mantissa_bits) if self.specials is Specials.IEEE else None

    @property
    def nan_code(self) -> int | None:
        if self.infinity_code is not None:
            return self.infinity_code | 1 << self.mantissa_bits - 1
        codes = {Specials.TOP_NAN: self.sign_bit - 1, Specials.ZERO_NAN: self.sign_bit}
        return codes.get(self.specials)

    @property
    def max_code(self) -> int:
        """The code of the greatest finite value."""
        if self.infinity_code is not None:
            return self.infinity_code - 1
        return self.sign_bit - (2 if self.specials is Specials.TOP_NAN else 1)

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.specials is not Specials.ZERO_NAN

    @cached_property
    def max(self) -> float:
        return self.value_of(self.max_code)

    @property
    def min(self) -> float:
        return -self.max if self.signed else self.smallest_normal

    @property
    def eps(self) -> float:
        """The spacing of normal values from 1 to 2, which is 2 ** -mantissa_bits."""
        return math.ldexp(1, -self.mantissa_bits)

    @property
    def smallest_normal(self) -> float:
        """The least positive value that has full precision."""
        return math.ldexp(1, (1 if self.signed else 0) - self.bias)

    @property
    def smallest_subnormal(self) -> float:
        """The least positive value."""
        return self.smallest_normal * self.eps

    def spacing(self, x: float) -> float:
        """Returns the step between neighbouring values near `x`, or NaN if `x` is not finite."""
        if not math.isfinite(x):
            return math.nan
        _, exponent = math.frexp(max(abs(x), self.smallest_normal))
        return math.ldexp(self.eps, exponent - 1)

    def value_of(self, code: int) -> float:
        """Returns the value that the bit pattern `code` stands for."""
        magnitude = code & self.sign_bit - 1
        sign = -1 if code & self.sign_bit else 1
        if magnitude == self.infinity_code:
            return sign * math.inf
        if code == self.nan_code or magnitude > self.max_code:
            return math.nan
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        if exponent == 0 and self.signed:
            return sign * (mantissa * self.smallest_subnormal)
        return sign * math.ldexp(1 + mantissa * self.eps, exponent - self.bias)

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of each code. It is empty for a dtype of more than 8 bits."""
        return tuple(map(self.value_of, range(1 << self.bits))) if self.bits <= 8 else ()


@dataclass(unsafe_hash=True, repr=False)
class CodebookDType(DType):
    """A lookup table, in which code `i` stands for `values[i]`."""

    values: tuple[float, ...]

    @property
    def name(self) -> str:
        listed = ",".join(f"{value:.9g}" for value in self.values)
        return _CODEBOOK_NAMES.get(self.values, f"codebook[{listed}]")

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def min(self) -> float:
        return min(self.values)

    @property
    def max(self) -> float:
        return max(self.values)


@dataclass(unsafe_hash=True, repr=False)
class TrellisDType(DType):
    """A trellis code, in which a code's value depends on the codes before it in its row.

    A value is one of `levels` or its negation; `kernels/base/trellis.py` says which.
    """

    levels: tuple[int, ...]  # ascending
    deviation: float  # the standard deviation of the Gaussian that the levels were trained on

    @property
    def name(self) -> str:
        return f"tcq{self.bits}"

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def min(self) -> float:
        return self.levels[0]

    @property
    def max(self) -> float:
        return -self.levels[0]


def float_dtype(
    exponent_bits: int,
    mantissa_bits: int,
    *,
    bias: int | None = None,
    infinity: bool = True,
    nan: bool = True,
    negative_zero: bool = True,
) -> FloatDType:
    """Returns a float dtype with a sign bit and subnormals, IEEE-like by default.

    Without `infinity`, the top exponent holds numbers and only the top code is NaN. Without
    `negative_zero` too, that zero's code is the NaN instead. Without `nan`, every code is a number.
    """
    kinds = {
        (True, True, True): Specials.IEEE,
        (False, True, True): Specials.TOP_NAN,
        (False, True, False): Specials.ZERO_NAN,
        (False, False, True): Specials.NONE,
    }
    specials = kinds.get((infinity, nan, negative_zero))
    if specials is None:
        raise InputError("nan=False and negative_zero=False each need infinity=False, and clash")
    if (exponent_bits, mantissa_bits, specials) == (11, 52, Specials.IEEE) and bias in (None, 1023):
        return float64
    if exponent_bits not in range(2, 9) or mantissa_bits not in range(24):
        raise InputError(
            "a float has 2 to 8 exponent bits and 0 to 23 mantissa bits, "
            f"not {exponent_bits!r} and {mantissa_bits!r}"
        )
    if infinity and mantissa_bits == 0:
        raise InputError("with no mantissa bit there is no code for NaN: pass infinity=False")
    bias = _default_bias(int(exponent_bits), specials) if bias is None else bias
    if bias in range(1, 128):
        dtype = FloatDType(int(exponent_bits), int(mantissa_bits), int(bias), specials)
        if dtype.max <= float32.max:
            return dtype
    raise InputError(f"the bias ({bias}) must be from 1 to 127 and keep values in float32's range")


def codebook_dtype(values: Iterable[float]) -> CodebookDType:
    """Returns a dtype whose code `i` stands for `values[i]`, rounded to float32."""
    given = [float(value) for value in values]
    if not 2 <= len(given) <= 256:
        raise InputError(f"a codebook has 2 to 256 values, not {len(given)}")
    if not all(abs(value) <= float32.max for value in given):
        raise InputError("a codebook's values must be finite in float32")
    rounded = tuple(array("f", given))
    if len(set(rounded)) < len(rounded):
        raise InputError("a codebook's values must differ from each other in float32")
    return CodebookDType(rounded)


float64 = FloatDType(11, 52, 1023)
float32 = FloatDType(8, 23, 127)
tf32 = float_dtype(8, 10)
float16 = float_dtype(5, 10)
bfloat16 = float_dtype(8, 7)
float8_e4m3fn = float_dtype(4, 3, infinity=False)
float8_e5m2 = float_dtype(5, 2)
float8_e4m3fnuz = float_dtype(4, 3, infinity=False, negative_zero=False)
float8_e5m2fnuz = float_dtype(5, 2, infinity=False, negative_zero=False)
float8_e8m0fnu = FloatDType(8, 0, 127, Specials.TOP_NAN, signed=False)
float6_e2m3fn = float_dtype(2, 3, infinity=False, nan=False)
float6_e3m2fn = float_dtype(3, 2, infinity=False, nan=False)
float4_e2m1fn = float_dtype(2, 1, infinity=False, nan=False)

int2, int3, int4, int5, int6, int7, int8 = (IntDType(bits) for bits in range(2, 9))
uint2, uint3, uint4, uint5, uint6, uint7, uint8 = (IntDType(bits, False) for bits in range(2, 9))
int16, int32, int64 = IntDType(16), IntDType(32), IntDType(64)
boolean = BoolDType()

# fmt: off
nf4 = codebook_dtype([  # QLoRA's NormalFloat, as bitsandbytes stores it
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
])
iq4 = codebook_dtype([  # GGUF's IQ4_NL
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
])
TRELLISES = {dtype.name: dtype for dtype in (
    TrellisDType((-60, -19, 6, 34), 31.94),
    TrellisDType((-60, -32, -18, -7, 2, 12, 24, 43), 24.15),
    TrellisDType((-63, -43, -32, -24, -18, -13, -8, -3, 1, 6, 11, 16, 21, 28, 37, 51), 20.56),
    TrellisDType((
        -63, -48, -39, -33, -28, -24, -20, -17, -15, -13, -11, -9, -7, -5, -3, -1,
        0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 22, 26, 30, 36, 43, 54,
    ), 17.5),
)}
# fmt: on
_CODEBOOK_NAMES = {nf4.values: "nf4", iq4.values: "iq4"}

# Every dtype defined above that can hold a value by itself, by name.
BUILT_IN = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
