"""`fewbits show`: a dtype's bits, range and spacing. It loads no torch."""

import math
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from rich.console import Group, RenderableType
from typer import Argument, Option

from fewbits.cli import options
from fewbits.cli.render import dtype_facts
from fewbits.cli.render.terminal import console, print_json, printable, table
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType
from fewbits.numeric.names import ALIASES, as_dtype
from fewbits.numeric.rounding import nearest_code, value_of

_FLOAT_FACTS = (
    "exponent_bits",
    "mantissa_bits",
    "bias",
    "eps",
    "smallest_normal",
    "smallest_subnormal",
)


def show(
    dtype: Annotated[
        str | None,
        Argument(metavar="[DTYPE]", help="Such as bf16, e4m3, int4 or nf4. Default: all of them."),
    ] = None,
    values: Annotated[
        list[str] | None,
        Argument(metavar="[VALUE]...", help="Numbers to round, such as 0.1, -1e-3, 1/3 or inf."),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw range against precision: a .png, .svg or .pdf file."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the plot's file.")] = False,
    as_json: options.Json = False,
) -> None:
    """Bits, range and spacing of a dtype, and what a value rounds to."""
    for text in dtype or "", *(values or ()):
        if text.startswith("--"):  # typer lets these through, as it does negative numbers
            raise InputError(f"no such option: {text}; see --help")
    chosen = None if dtype is None else as_dtype(dtype)
    rounded = [_round(chosen, text) for text in values or ()] if chosen else []
    if plot:
        from fewbits.cli.render.plots import save_dtype_plot

        save_dtype_plot(chosen, plot, overwrite)
    if as_json and chosen:
        print_json(_facts(chosen) | {"values": [*map(_json_safe, rounded)]})
    elif as_json:
        print_json([*map(_facts, dtypes.BUILT_IN.values())])
    else:
        console().print(_one(chosen, rounded) if chosen else _overview())


def _parse(text: str) -> Fraction | float:
    """Exactly the number that was typed, so that it is rounded only once."""
    try:
        if "/" in text:
            return Fraction(text)
        near = float(text)
        return Fraction(text) if near and math.isfinite(near) else near
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{text!r} is not a number; write one like 0.1, -1e-3 or 1/3") from None


def _round(dtype: DType, text: str) -> dict[str, Any]:
    x = _parse(text)
    code = nearest_code(dtype, x)
    if code is None:
        raise InputError(f"{dtype} has no NaN")
    nearest = value_of(dtype, code)
    is_finite = math.isfinite(nearest) and max(x, -x) <= dtypes.float64.max
    error = Fraction(nearest) - Fraction(x) if is_finite else None
    return {
        "value": text,
        "bits": _bits(dtype, code),
        "nearest": nearest,
        "error": None if error is None else float(error),
        "relative_error": float(abs(error / Fraction(x)))
        if error is not None and max(x, -x) > 1e-250
        else None,
        "spacing": dtype_facts.spacing(dtype, nearest) if math.isfinite(nearest) else None,
        "in_range": x != x or dtype.min <= x <= dtype.max or nearest == x,
    }


def _json_safe(row: dict[str, Any]) -> dict[str, Any]:
    return row if math.isfinite(row["nearest"]) else row | {"nearest": str(row["nearest"])}


def _fields(dtype: FloatDType, text: str) -> str:
    """`text` has a character for each bit."""
    end = dtype.signed + dtype.exponent_bits
    return " ".join(filter(None, (text[: dtype.signed], text[dtype.signed : end], text[end:])))


def _bits(dtype: DType, code: int) -> str:
    text = f"{code:0{dtype.bits}b}"
    return _fields(dtype, text) if isinstance(dtype, FloatDType) else text


def _aliases(dtype: DType) -> list[str]:
    return [alias for alias, name in ALIASES.items() if name == dtype.name]


def _facts(dtype: DType) -> dict[str, Any]:
    names = "name", "bits", "is_floating_point", "min", "max"
    found = {name: getattr(dtype, name) for name in names} | {"aliases": _aliases(dtype)}
    if isinstance(dtype, FloatDType):
        found |= {name: getattr(dtype, name) for name in _FLOAT_FACTS}
        found |= {"infinity": dtype.infinity_code is not None, "nan": dtype.nan_code is not None}
    return found | ({"codebook": dtype.values} if isinstance(dtype, CodebookDType) else {})


def _number(x: float) -> str:
    return str(x).removesuffix(".0")


def _with_power(x: float) -> str:
    fraction, exponent = math.frexp(x)
    return f"{_number(x)} (2^{exponent - 1})" if fraction == 0.5 and x != 1 else _number(x)


def _specials(dtype: DType) -> str:
    if not isinstance(dtype, FloatDType):
        return ""
    present = {"inf": dtype.infinity_code, "NaN": dtype.nan_code}
    return ", ".join(name for name, code in present.items() if code is not None)


def _description(dtype: DType) -> list[tuple[str, str]]:
    span = "Range", f"{_number(dtype.min)} to {_number(dtype.max)}"
    if isinstance(dtype, CodebookDType):
        listed = ", ".join(f"{value:.4g}" for value in dtype.values)
        steps = [dtype_facts.spacing(dtype, value) for value in dtype.values]
        spacing = f"{min(steps):.4g} to {max(steps):.4g}"
        layout = f"an index of {dtype.bits} bits into a table"
        return [("Layout", layout), span, ("Spacing", spacing), ("Values", listed)]
    if not isinstance(dtype, FloatDType):
        kind = "two's complement" if dtype.min < 0 else "unsigned"
        return [("Layout", f"{dtype.bits} bits, {kind}"), span, ("Spacing", "1")]
    e, m = dtype.exponent_bits, dtype.mantissa_bits
    letters = _fields(dtype, "s" * dtype.signed + "e" * e + "m" * m)
    counts = f"{int(dtype.signed)} sign, {e} exponent (bias {dtype.bias}), {m} mantissa"
    least = f"{_with_power(dtype.smallest_normal)} normal"
    if m:
        least += f", {_with_power(dtype.smallest_subnormal)} subnormal"
    steps_at = _with_power(dtype.spacing(1)), _with_power(dtype.spacing(dtype.max))
    return [
        ("Layout", letters),
        ("", counts),
        span,
        ("Smallest", least),
        ("Spacing", "{} above 1, {} at the top".format(*steps_at)),
        (
            "Infinity",
            _bits(dtype, dtype.infinity_code) if dtype.infinity_code else "none: casts saturate",
        ),
        ("NaN", "none" if dtype.nan_code is None else _bits(dtype, dtype.nan_code)),
    ]


def _one(dtype: DType, rounded: list[dict[str, Any]]) -> RenderableType:
    described = table("", "")
    described.columns[0].style = "bold"
    also = f" (also {', '.join(_aliases(dtype))})" if _aliases(dtype) else ""
    for row in ("Name", dtype.name + also), *_description(dtype):
        described.add_row(*row)
    if not rounded:
        return described
    results = table(
        "Value", "Bits", "Nearest", "Error", "Relative", "Spacing", "", right=(0, 2, 3, 4, 5)
    )
    for found in rounded:
        errors = (found[name] for name in ("error", "relative_error", "spacing"))
        results.add_row(
            printable(found["value"]),
            found["bits"],
            _number(found["nearest"]),
            *("-" if error is None else f"{error:.3g}" for error in errors),
            "" if found["in_range"] else "out of range",
        )
    return Group(described, "", results)


def _overview() -> RenderableType:
    headers = "Name", "Also", "Bits", "S/E/M", "Largest", "Smallest", "Step at 1", "Has"
    overview = table(*headers, right=(2, 4, 5, 6))
    for dtype in dtypes.BUILT_IN.values():
        fields = ""
        if isinstance(dtype, FloatDType):
            fields = f"{int(dtype.signed)}/{dtype.exponent_bits}/{dtype.mantissa_bits}"
        figures = dtype.max, dtype_facts.smallest(dtype), dtype_facts.spacing(dtype, 1)
        overview.add_row(
            dtype.name,
            "".join(_aliases(dtype)[:1]),
            str(dtype.bits),
            fields,
            *(f"{x:.0f}" if 1 <= x < 1e5 and x % 1 == 0 else f"{x:.3g}" for x in figures),
            _specials(dtype),
        )
    return overview
