"""Finding the dtype that a name, a foreign dtype or a tensor stands for."""

import difflib
import heapq
import re
from collections.abc import Iterable
from itertools import pairwise

from fewbits.errors import InputError, InputTypeError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, Specials

ALIASES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "e4m3": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "fp8_e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "fp4": "float4_e2m1fn",
    "e2m1": "float4_e2m1fn",
}
# The formats that have names of their own.
PRESETS = {
    "mxfp4": "e2m1:g32:scale=e8m0",
    "mxfp6": "e2m3:g32:scale=e8m0",
    "mxfp8": "e4m3:g32:scale=e8m0",
    "nvfp4": "e2m1:g16:dq",
    "q2_k": "uint2:g16:offset:scale=uint4",
    "q3_k": "int3:g16:scale=int6",
    "q4_k": "uint4:g32:offset:scale=uint6",
    "q5_k": "uint5:g32:offset:scale=uint6",
    "q6_k": "int6:g16:scale=int8",
    "iq4_xs": "iq4:g32:scale=int6",
    "q5_1": "uint5:g32:offset",
}
_MOST_CHOICES = 200
_FLOAT_NAME = re.compile(r"float\d{1,2}_e(\d)m(\d{1,2})(?:b(\d{1,3}))?([a-z]*)", re.ASCII)


def did_you_mean(typed: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns a clause for an error message that suggests the closest choices, if any is close."""
    # difflib takes a millisecond for a long name, so only the likeliest of many choices go to it.
    pairs = set(pairwise(typed))
    likely = heapq.nlargest(
        _MOST_CHOICES,
        choices,
        key=lambda each: len(pairs.intersection(pairwise(each))) / (len(each) + len(typed) + 1),
    )
    near = difflib.get_close_matches(typed, likely, n=3, cutoff=cutoff)
    return f"; did you mean {' or '.join(map(repr, near))}?" if near else ""


def as_dtype(x: object) -> DType:
    """Returns the dtype for a name or a torch or NumPy dtype, or a tensor's storage dtype."""
    if isinstance(x, DType):
        return x
    if isinstance(x, str):
        return parse_dtype(x)
    if type(x).__module__ == "torch" and type(x).__name__ == "dtype":
        return parse_dtype(str(x).removeprefix("torch."))
    if isinstance(x, type) and hasattr(x, "itemsize"):  # a NumPy scalar type
        return parse_dtype(x.__name__)
    if hasattr(x, "kind") and hasattr(x, "name"):  # a NumPy dtype
        return parse_dtype(x.name)
    for attribute in "storage_dtype", "dtype":
        if hasattr(x, attribute) and hasattr(x, "shape"):
            return as_dtype(getattr(x, attribute))
    if type(x).__name__ == "Format":
        return parse_dtype(str(x))
    raise InputTypeError(f"expected a dtype, its name or a tensor, not {type(x).__name__}")


def parse_dtype(text: str, other_choices: Iterable[str] = ()) -> DType:
    """Returns the dtype that `text` names. An error may suggest `other_choices` too."""
    name = text.strip().lower()
    name = ALIASES.get(name, name)
    if name in dtypes.BUILT_IN:
        return dtypes.BUILT_IN[name]
    if name in dtypes.TRELLISES:
        return dtypes.TRELLISES[name]
    # torch and NumPy have these. They are left out of BUILT_IN so that nothing promotes to them.
    if name in ("uint16", "uint32", "uint64"):
        return dtypes.IntDType(int(name.removeprefix("uint")), signed=False)
    if ":" in name or name in PRESETS:
        raise InputError(f"{text!r} has scaling, but a bare dtype is needed here, such as 'int4'")
    if name.startswith("codebook[") and name.endswith("]"):
        try:
            values = [*map(float, name[len("codebook[") : -1].split(","))]
        except ValueError:
            raise InputError(
                f"{text!r:.60} does not list numbers, as codebook[-1,0,1] does"
            ) from None
        return dtypes.codebook_dtype(values)
    if dtype := _parse_custom_float(name):
        return dtype
    hint = did_you_mean(name, [*dtypes.BUILT_IN, *dtypes.TRELLISES, *ALIASES, *other_choices])
    raise InputError(f"unknown dtype {text!r}{hint or '; try int8, int4, nf4, fp8 or bf16'}")


def _parse_custom_float(name: str) -> DType | None:
    """Parses a name such as float8_e3m4b2fn. Returns None if it is not the name of a float."""
    match = _FLOAT_NAME.fullmatch(name)
    if not match:
        return None
    exponent_bits, mantissa_bits = int(match[1]), int(match[2])
    bits = 1 + exponent_bits + mantissa_bits
    for specials in Specials:
        if name.startswith(f"float{bits}_") and dtypes.name_suffix(specials, bits) == match[4]:
            return dtypes.float_dtype(
                exponent_bits,
                mantissa_bits,
                bias=int(match[3]) if match[3] else None,
                infinity=specials is Specials.IEEE,
                nan=specials is not Specials.NONE,
                negative_zero=specials is not Specials.ZERO_NAN,
            )
    return None
