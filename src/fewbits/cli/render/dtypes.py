"""What `fewbits show` prints about dtypes."""

import math
from typing import Any

from rich.console import Group, RenderableType

from fewbits.cli.render import dtype_facts
from fewbits.cli.render.terminal import printable, table
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, TrellisDType
from fewbits.numeric.names import ALIASES


def _split_fields(dtype: FloatDType, text: str) -> str:
    """Puts spaces between the sign, exponent and mantissa in a text with one character a bit."""
    end = dtype.signed + dtype.exponent_bits
    return " ".join(filter(None, (text[: dtype.signed], text[dtype.signed : end], text[end:])))


def bit_pattern(dtype: DType, code: int) -> str:
    text = f"{code:0{dtype.bits}b}"
    return _split_fields(dtype, text) if isinstance(dtype, FloatDType) else text


def _aliases(dtype: DType) -> list[str]:
    return [alias for alias, name in ALIASES.items() if name == dtype.name]


def as_document(dtype: DType) -> dict[str, Any]:
    names = "name", "bits", "is_floating_point", "min", "max"
    found = {name: getattr(dtype, name) for name in names} | {"aliases": _aliases(dtype)}
    if isinstance(dtype, FloatDType):
        layout = "exponent_bits", "mantissa_bits", "bias"
        limits = "eps", "smallest_normal", "smallest_subnormal"
        found |= {name: getattr(dtype, name) for name in layout + limits}
        found |= {"infinity": dtype.infinity_code is not None, "nan": dtype.nan_code is not None}
    if isinstance(dtype, TrellisDType):
        found |= {"levels": dtype.levels, "deviation": dtype.deviation}
    return found | ({"codebook": dtype.values} if isinstance(dtype, CodebookDType) else {})


def _number(x: float) -> str:
    return str(x).removesuffix(".0")


def _with_power(x: float) -> str:
    fraction, exponent = math.frexp(x)
    return f"{_number(x)} (2^{exponent - 1})" if fraction == 0.5 and x != 1 else _number(x)


def _description(dtype: DType) -> list[tuple[str, str]]:
    span = "Range", f"{_number(dtype.min)} to {_number(dtype.max)}"
    if isinstance(dtype, TrellisDType):
        return [
            ("Layout", f"a path bit of a trellis, and {dtype.bits - 1} to pick among its levels"),
            ("Scaling", "rotated columns, with a bfloat16 scale for each row and each column"),
            span,
            ("Levels", f"{', '.join(map(str, dtype.levels))}, or their negations"),
            ("Suits", f"Gaussian values with a standard deviation of {dtype.deviation}"),
        ]
    if isinstance(dtype, CodebookDType):
        listed = ", ".join(f"{value:.4g}" for value in dtype.values)
        steps = [dtype_facts.spacing(dtype, value) for value in dtype.values]
        spacing = f"{min(steps):.4g} to {max(steps):.4g}"
        layout = f"an index of {dtype.bits} bits into a table"
        return [("Layout", layout), span, ("Spacing", spacing), ("Values", listed)]
    if not isinstance(dtype, FloatDType):
        kind = "two's complement" if dtype.min < 0 else "unsigned"
        return [("Layout", f"{dtype.bits} bits, {kind}"), span, ("Spacing", "1")]
    e, m, infinity = dtype.exponent_bits, dtype.mantissa_bits, dtype.infinity_code
    letters = _split_fields(dtype, "s" * dtype.signed + "e" * e + "m" * m)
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
        ("Infinity", bit_pattern(dtype, infinity) if infinity else "none: casts saturate"),
        ("NaN", "none" if dtype.nan_code is None else bit_pattern(dtype, dtype.nan_code)),
    ]


def as_screen(dtype: DType, rounded: list[dict[str, Any]]) -> RenderableType:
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


def overview_screen() -> RenderableType:
    headers = "Name", "Also", "Bits", "S/E/M", "Largest", "Smallest", "Step at 1", "Has"
    overview = table(*headers, right=(2, 4, 5, 6))
    for dtype in dtypes.BUILT_IN.values():
        fields = specials = ""
        if isinstance(dtype, FloatDType):
            fields = f"{int(dtype.signed)}/{dtype.exponent_bits}/{dtype.mantissa_bits}"
            codes = {"inf": dtype.infinity_code, "NaN": dtype.nan_code}
            specials = ", ".join(name for name, code in codes.items() if code is not None)
        figures = dtype.max, dtype_facts.smallest(dtype), dtype_facts.spacing(dtype, 1)
        overview.add_row(
            dtype.name,
            "".join(_aliases(dtype)[:1]),
            str(dtype.bits),
            fields,
            *(f"{x:.0f}" if 1 <= x < 1e5 and x % 1 == 0 else f"{x:.3g}" for x in figures),
            specials,
        )
    return overview
