"""The plot of range against precision that `fewbits show --plot` draws."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from fewbits.cli.render import dtype_facts
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.utils.files import staged

_KINDS = "png", "svg", "pdf"
_LANDMARKS = (
    "float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu",
    "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "int8", "int16", "nf4", "float64",
)  # fmt: skip
_CURVES = {"float16": 0, "bfloat16": 1, "float8_e4m3fn": 2, "float8_e5m2": 4, "int8": 7}  # colours


def save_dtype_plot(chosen: DType | None, path: Path, overwrite: bool) -> None:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _KINDS:
        raise InputError(
            f"cannot tell what kind of picture {path} is; end it in .png, .svg or .pdf"
        )
    if path.is_dir() or (path.exists() and not overwrite):
        raise FileExistsError(f"{path} exists; choose another name, or pass --overwrite")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_tradeoff(left, chosen)
    _draw_precision(right, chosen)
    for axes in left, right:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    with staged(path, overwrite) as temporary:
        figure.savefig(temporary, format=kind, dpi=130)


def _label(dtype: DType) -> str:
    if dtype.name.startswith("codebook"):
        return "codebook"
    return dtype.name.partition("_")[2] or dtype.name


def _draw_tradeoff(axes: Any, chosen: DType | None) -> None:
    shown = dict.fromkeys(filter(None, [*(dtypes.BUILT_IN[name] for name in _LANDMARKS), chosen]))
    at_point = defaultdict(list)
    for dtype in shown:
        point = max(1, dtype_facts.binades(dtype)), max(1, dtype_facts.best_precision(dtype))
        at_point[point].append(dtype)
    for point, here in at_point.items():
        colour = (
            "tab:red" if chosen in here else "tab:blue" if here[0].is_floating_point else "grey"
        )
        axes.plot(*point, "o", color=colour, markersize=9 if chosen in here else 6)
        text = ", ".join(map(_label, here))
        side = "center" if here[0].is_floating_point else "right"
        axes.annotate(text, point, xytext=(0, 7), textcoords="offset points", ha=side, color=colour)
    axes.set(title="Range against precision", xlabel="Range: powers of two from least to greatest")
    axes.set_ylabel("Precision: significant bits, at best")
    axes.loglog(base=2)
    axes.margins(0.1)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")


def _draw_precision(axes: Any, chosen: DType | None) -> None:
    shown = dict.fromkeys(filter(None, [*(dtypes.BUILT_IN[name] for name in _CURVES), chosen]))
    for dtype in shown:
        low = math.log2(dtype_facts.smallest(dtype))
        high = math.log2(max(dtype.max, dtype_facts.smallest(dtype)))
        powers = [*range(math.ceil(low), min(math.ceil(high), 1024))] or [low]
        bits = [dtype_facts.precision(dtype, 2.0**power) for power in powers]
        style = {"color": "tab:red", "linewidth": 3}
        if dtype != chosen:
            style = {"color": f"C{_CURVES[dtype.name]}", "alpha": 0.5 if chosen else 1}
        outline = [low, *powers, high, high], [0, *bits, bits[-1], 0]
        axes.step(*outline, where="post", label=_label(dtype), **style)
    limit = 30.0
    if chosen and chosen.max > 0:
        limit = max(limit, math.log2(chosen.max), -math.log2(dtype_facts.smallest(chosen)))
    axes.set(title="Precision at each magnitude", xlabel="Magnitude", ylabel="Significant bits")
    axes.set(xlim=(-1.05 * limit, 1.05 * limit), ylim=(0, None))
    axes.xaxis.set_major_formatter("$2^{{{x:g}}}$")
    axes.legend(frameon=False)
