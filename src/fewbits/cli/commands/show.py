"""`fewbits show`: a dtype's bits, range and spacing. It loads no torch."""

import math
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewbits.cli import options
from fewbits.cli.render import dtype_facts
from fewbits.cli.render.dtypes import as_document, as_screen, bit_pattern, overview_screen
from fewbits.cli.render.terminal import console, print_json
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, TrellisDType
from fewbits.numeric.names import as_dtype
from fewbits.numeric.rounding import nearest_code, value_of


def show(
    dtype: Annotated[
        str | None,
        Argument(
            metavar="[DTYPE]", help="Such as bf16, e4m3, int4, nf4 or tcq4. Default: all of them."
        ),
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
    """Show a dtype's bits, range and spacing, and what each value rounds to."""
    for text in dtype or "", *(values or ()):
        if text.startswith("--"):  # typer lets these through, as it does negative numbers
            raise InputError(f"no such option: {text}; see --help")
    chosen = None if dtype is None else as_dtype(dtype)
    if isinstance(chosen, TrellisDType) and (values or plot):
        raise InputError(
            f"{chosen} rounds whole rows, not single values; try fewbits show {chosen}"
        )
    rounded = [_round(chosen, text) for text in values or ()] if chosen else []
    if plot:
        from fewbits.cli.render.plots import save_dtype_plot

        save_dtype_plot(chosen, plot, overwrite)
    if as_json and chosen:
        print_json(as_document(chosen) | {"values": [*map(_json_safe, rounded)]})
    elif as_json:
        print_json([*map(as_document, dtypes.BUILT_IN.values())])
    else:
        console().print(as_screen(chosen, rounded) if chosen else overview_screen())


def _parse(text: str) -> Fraction | float:
    """Returns exactly the number that was typed, so that it is rounded only once."""
    try:
        if "/" in text:
            return Fraction(text)
        near = float(text)
        return Fraction(text) if near and math.isfinite(near) else near
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{text!r} is not a number; write one like 0.1, -1e-3 or 1/3") from None


def _round(dtype: DType, text: str) -> dict[str, Any]:
    """Rounds a typed number to the dtype, and describes the result and its error."""
    x = _parse(text)
    code = nearest_code(dtype, x)
    if code is None:
        raise InputError(f"{dtype} has no NaN")
    nearest = value_of(dtype, code)
    is_finite = math.isfinite(nearest) and max(x, -x) <= dtypes.float64.max
    error = Fraction(nearest) - Fraction(x) if is_finite else None
    relative = abs(error / Fraction(x)) if error is not None and max(x, -x) > 1e-250 else None
    return {
        "value": text,
        "bits": bit_pattern(dtype, code),
        "nearest": nearest,
        "error": None if error is None else float(error),
        "relative_error": None if relative is None else float(relative),
        "spacing": dtype_facts.spacing(dtype, nearest) if math.isfinite(nearest) else None,
        "in_range": x != x or dtype.min <= x <= dtype.max or nearest == x,
    }


def _json_safe(row: dict[str, Any]) -> dict[str, Any]:
    return row if math.isfinite(row["nearest"]) else row | {"nearest": str(row["nearest"])}
