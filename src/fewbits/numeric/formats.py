"""A format is a dtype together with its scaling."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, Frozen, IntDType, TrellisDType
from fewbits.numeric.names import PRESETS, as_dtype, parse_dtype

SUPER_BLOCK = 256  # the columns whose integer scales share one float16 scale, as in GGUF's K-quants
TRELLIS_WIDTH = 32  # A row of trellis codes is a multiple of this long.
RESIDUAL_DTYPE = as_dtype("tcq2")
_GRAMMAR = "DTYPE[:none|tensor|channel|gN|RxC][:asym|offset][:scale=DTYPE][:dq][:residual=1/N]"
_RESIDUAL = re.compile(r"residual=1/([1-9]\d{0,5})", re.ASCII)
_GRANULARITY = re.compile(r"none|tensor|channel|token|g(\d{1,12})|(\d{1,12})x(\d{1,12})", re.ASCII)
_FLAGS = {"asym": "asymmetric", "dq": "double_quant", "offset": "offset", "fold": "fold"}
_WIDE_SCALES = dtypes.float32, dtypes.float16, dtypes.bfloat16


@dataclass(unsafe_hash=True, init=False, repr=False)
class Format(Frozen):
    """How a tensor is stored: `Format("int4:g32:asym")` or `Format(int4, "g32", asymmetric=True)`.

    An option that is left out takes the dtype's default. `str(format)` parses back.
    """

    dtype: DType
    granularity: str  # "none", "tensor", "channel", "gN" or "RxC"
    asymmetric: bool
    scale_dtype: FloatDType | IntDType | None  # integers lie under a scale for each super-block
    double_quant: bool  # whether the scales are themselves quantized, under one outer scale
    offset: bool  # whether each group has a minimum, which is added to its scaled codes
    fold: bool = False  # as a compute type: whether prompts may fold the weights' scales into int8
    residual: int = 0  # if set, one row in so many also stores its rounding error, in tcq2

    def __init__(
        self,
        dtype: object,
        granularity: str | None = None,
        *,
        asymmetric: bool | None = None,
        scale_dtype: object = None,
        double_quant: bool | None = None,
        offset: bool | None = None,
        fold: bool | None = None,
        residual: int | None = None,
    ) -> None:
        text = str(dtype) if isinstance(dtype, str | Format) else None
        try:
            given: dict[str, Any] = {"dtype": as_dtype(dtype)} if text is None else _parse(text)
            keywords = {
                "granularity": granularity,
                "asymmetric": asymmetric,
                "scale_dtype": scale_dtype,
                "double_quant": double_quant,
                "offset": offset,
                "fold": fold,
                "residual": residual,
            }
            given |= {name: value for name, value in keywords.items() if value is not None}
            self.__dict__.update(_with_defaults(**given))
            self._check()
        except InputError as error:
            raise InputError(f"bad format {text or str(dtype)!r}: {error}") from None

    @cached_property
    def is_scaled(self) -> bool:
        """Whether the codes are multiplied by scales."""
        return self.granularity != "none"

    @cached_property
    def has_super_blocks(self) -> bool:
        """Whether the scales are small integers under a second level, as in a K-quant."""
        return isinstance(self.scale_dtype, IntDType)

    @cached_property
    def has_trellis(self) -> bool:
        """Whether the codes are trellis codes."""
        return isinstance(self.dtype, TrellisDType)

    @cached_property
    def block(self) -> tuple[int | None, int | None]:
        """The numbers of rows and of columns that share a scale. None means all of them."""
        if self.granularity[0] == "g":
            return 1, int(self.granularity[1:])
        if self.granularity[0].isdigit():
            rows, cols = self.granularity.split("x")
            return int(rows), int(cols)
        return (1, None) if self.granularity == "channel" else (None, None)

    def __str__(self) -> str:
        for name in PRESETS:
            if self == as_format(name):
                return name
        if self.has_trellis or (not self.is_scaled and _default_granularity(self.dtype) == "none"):
            return self.dtype.name + f":residual=1/{self.residual}" * bool(self.residual)
        options = [self.dtype.name, self.granularity]
        if self.asymmetric:
            options.append("asym")
        if self.offset:
            options.append("offset")
        if self.scale_dtype != _default_scale_dtype(self.granularity, self.double_quant):
            options.append(f"scale={self.scale_dtype}")
        if self.double_quant:
            options.append("dq")
        return ":".join(options + ["fold"] * self.fold)

    def __repr__(self) -> str:
        return f"fewbits.Format({str(self)!r})"

    def _check(self) -> None:
        """Raises if the fields cannot be combined."""
        dtype, scale = self.dtype, self.scale_dtype
        if self.fold and (dtype, self.granularity, self.asymmetric) != (dtypes.int8, "g32", False):
            raise InputError("fold is only for the compute type int8:g32")
        if type(self.residual) is not int or not 0 <= self.residual < 10**6:
            raise InputError(f"residual is the N of one row in N, not {self.residual!r}")
        if self.residual and not self.has_trellis:
            raise InputError("residual is only for trellis codes, as in tcq4:residual=1/4")
        if self.has_trellis:
            is_usual = (self.granularity, scale) == ("channel", dtypes.bfloat16)
            if not is_usual or self.asymmetric or self.double_quant or self.offset:
                raise InputError(
                    f"{dtype} always has a bfloat16 scale for each row and column; "
                    f"quantize to {dtype.name!r}, with no option but residual"
                )
            return None
        if not self.is_scaled:
            if self.asymmetric or self.double_quant or self.offset or scale:
                raise InputError("asym, offset, scale= and dq need a granularity other than 'none'")
            return None
        has_float32_range = isinstance(dtype, FloatDType) and dtype.exponent_bits >= 8
        if has_float32_range or dtype.bits > 16 or dtype == dtypes.boolean or dtype.max <= 0:
            raise InputError(f"{dtype} cannot be scaled; write {dtype}:none")
        if self.asymmetric and not isinstance(dtype, IntDType):
            raise InputError(f"a zero point is an integer code, and {dtype} is no integer type")
        is_float = isinstance(scale, FloatDType) and (scale in _WIDE_SCALES or scale.bits == 8)
        if scale is None or not (is_float or (self.has_super_blocks and 4 <= scale.bits <= 8)):
            raise InputError(
                "scales are float32, float16, bfloat16, an 8-bit float or an integer of 4 to 8 "
                f"bits, not {scale}"
            )
        takes_offset = isinstance(dtype, IntDType) and not self.asymmetric and self.block[0] == 1
        holds_offset = scale in (dtypes.float16, dtypes.float32) or self.has_super_blocks
        if self.offset and not (takes_offset and holds_offset):
            raise InputError(
                "offset is for integers with no zero point, and float16, float32 or integer scales "
                "for each row or group"
            )
        if self.has_super_blocks:
            return self._check_super_blocks()
        if self.double_quant and (scale.bits != 8 or not scale.signed):
            raise InputError(f"dq stores scales in a signed 8-bit float, not {scale}")
        if self.double_quant and self.granularity == "tensor":
            raise InputError("dq needs more than one scale; choose channel, gN or RxC")
        if not scale.signed and isinstance(dtype, CodebookDType) and 0 not in dtype.values:
            raise InputError(f"neither {dtype} nor {scale} has a zero; choose another scale")
        return None

    def _check_super_blocks(self) -> None:
        dtype = self.dtype
        is_table = isinstance(dtype, CodebookDType) and dtype.bits <= 4
        if not (is_table or (isinstance(dtype, IntDType) and dtype.bits <= 8)):
            raise InputError(
                "integer scales are for integers of up to 8 bits and codebooks of up to 16 values"
            )
        if self.granularity not in ("g16", "g32", "g64", "g128"):
            raise InputError("integer scales are for groups of 16, 32, 64 or 128")
        if self.asymmetric or self.double_quant:
            raise InputError(
                "integer scales take neither asym nor dq; unsigned codes can have offset"
            )
        if self.offset and dtype.min < 0:
            raise InputError(f"under integer scales, offset is for unsigned codes, not {dtype}")


def as_format(x: object) -> Format:
    """Returns `x` as a Format. Strings and dtypes are parsed only once."""
    if isinstance(x, Format):
        return x
    return _cached_format(x) if isinstance(x, str | DType) else Format(x)


_cached_format = lru_cache(maxsize=256)(Format)


def require_quantizable(format: Format) -> Format:
    """Returns `format`, or raises if fewbits can read it but cannot quantize to it."""
    if format.offset and not (format.dtype.bits <= 8 and 1 < (format.block[1] or 0) <= 128):
        raise InputError(
            f"fewbits quantizes with offsets only up to 8 bits and in groups of 2 to 128, not to "
            f"{format}; write asym in place of offset, or dequantize() such a tensor to change it"
        )
    return format


def as_storage_format(x: object) -> Format:
    """Returns `x` as a Format, or raises if it is only a compute type."""
    if (format := as_format(x)).fold:
        raise InputError(f"{format} is a compute type, and stores nothing; leave :fold out")
    return format


def is_unsigned(format: Format) -> bool:
    return format.dtype.min >= 0 and not (format.asymmetric or format.offset)


def unsigned_error(format: Format, allows_zero_point: bool = True) -> InputError:
    """Returns the error for negative values in a format that holds none."""
    advice = f"use a signed type, such as int{min(max(format.dtype.bits, 2), 8)}:g32"
    is_plain_integer = isinstance(format.dtype, IntDType) and not format.has_super_blocks
    if allows_zero_point and is_plain_integer and format.is_scaled:
        advice += ", or add :asym"
    return InputError(f"{format} holds no negative values; {advice}")


def suits_width(format: Format, cols: int) -> bool:
    return not format.has_trellis or (cols > 0 and cols % TRELLIS_WIDTH == 0)


def require_width(format: Format, cols: int) -> None:
    if not suits_width(format, cols):
        raise InputError(
            f"{format} takes rows whose length is a multiple of {TRELLIS_WIDTH}, not {cols}; "
            f"use int{format.dtype.bits}:g32, which takes any"
        )


def unscaled(dtype: DType) -> Format:
    return Format(dtype, "none")


def _parse(text: str) -> dict[str, Any]:
    """Returns the fields that a format string sets."""
    name, *options = (part.strip() for part in text.lower().split(":"))
    if name in PRESETS:
        if options:
            raise InputError(f"{name} takes no options; it stands for {PRESETS[name]}")
        return _parse(PRESETS[name])
    fields: dict[str, Any] = {"dtype": parse_dtype(name, PRESETS)}
    for option in options:
        value: object
        if option in _FLAGS:
            field, value = _FLAGS[option], True
        elif option.startswith("scale="):
            field, value = "scale_dtype", option.removeprefix("scale=")
        elif share := _RESIDUAL.fullmatch(option):
            field, value = "residual", int(share[1])
        elif _GRANULARITY.fullmatch(option):
            field, value = "granularity", option
        else:
            raise InputError(f"unknown option {option!r}; write {_GRAMMAR}, such as int4:g32")
        if field in fields:
            raise InputError(f"{option!r} clashes with an earlier option")
        fields[field] = value
    return fields


def _with_defaults(
    dtype: DType,
    granularity: str | None = None,
    asymmetric: bool = False,
    scale_dtype: object = None,
    double_quant: bool = False,
    offset: bool = False,
    fold: bool = False,
    residual: int = 0,
) -> dict[str, object]:
    """Returns all of a Format's fields, with defaults for those that were not given."""
    if granularity is None:
        granularity = _default_granularity(dtype)
    granularity = _canonical_granularity(granularity)
    default_scale = _default_scale_dtype(granularity, double_quant)
    if isinstance(dtype, TrellisDType):
        default_scale = dtypes.bfloat16
    return {
        "dtype": dtype,
        "granularity": granularity,
        "asymmetric": bool(asymmetric),
        "scale_dtype": default_scale if scale_dtype is None else as_dtype(scale_dtype),
        "double_quant": bool(double_quant),
        "offset": bool(offset),
        "fold": bool(fold),
        "residual": residual,
    }


def _canonical_granularity(granularity: str) -> str:
    match = _GRANULARITY.fullmatch(str(granularity).lower())
    if not match:
        raise InputError(f"granularity is none, tensor, channel, gN or RxC, not {granularity!r}")
    sizes = [int(size) for size in match.groups() if size]
    if 0 in sizes:
        raise InputError("a group needs at least one element")
    if sizes:
        return f"g{sizes[0]}" if match[1] else f"{sizes[0]}x{sizes[1]}"
    return "channel" if match[0] == "token" else match[0]


def _default_granularity(dtype: DType) -> str:
    if dtype.bits >= 16 or dtype == dtypes.boolean:
        return "none"
    if isinstance(dtype, FloatDType) and dtype.exponent_bits >= 8:
        return "none"
    if isinstance(dtype, TrellisDType) or (isinstance(dtype, FloatDType) and dtype.bits >= 8):
        return "channel"
    return "g64" if dtype == dtypes.nf4 else "g32"


def _default_scale_dtype(granularity: str, double_quant: bool) -> FloatDType | None:
    if granularity == "none":
        return None
    if double_quant:
        return dtypes.float8_e4m3fn
    return dtypes.float16 if granularity[0] == "g" else dtypes.float32
