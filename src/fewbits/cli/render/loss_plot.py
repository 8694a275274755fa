"""The plot of loss against size, for the page of `compare` and for a model card."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator
from matplotlib.transforms import Bbox

from fewbits.cli.render.terminal import printable

_WORTH, _BEATEN = "#0b62a4", "#80868b"
_LEAST_LOSS = 1e-5
_LABEL_OFFSETS = [(x, y) for y in (3, -11, 14, -22, 25, 36, 47) for x in (7, -7)]


class Point(NamedTuple):
    name: str
    bytes: int
    loss: float
    is_beaten: bool = False


def loss_plot(rows: Sequence[Point], loss: str) -> Figure:
    """loss: The name of the figure that the points have."""
    figure = Figure(figsize=(8.5, 4.6), layout="constrained")
    FigureCanvasAgg(figure)
    axes: Any = figure.subplots()
    floor = min([1.0, *(row.loss for row in rows if row.loss >= _LEAST_LOSS)])
    floor = 10 ** math.floor(math.log10(floor / 2))  # A logarithmic axis cannot show zero.
    points = {row.name: (row.bytes / 1e6, max(row.loss, floor)) for row in rows}
    worth = sorted(points[row.name] for row in rows if not row.is_beaten)
    frontier = [p for i, p in enumerate(worth) if all(p[1] < other[1] for other in worth[:i])]
    axes.plot(*zip(*frontier, strict=True), color=_WORTH, alpha=0.3)
    for is_beaten, label in (False, "Worth choosing"), (True, "Beaten by another"):
        if chosen := [points[row.name] for row in rows if row.is_beaten == is_beaten]:
            style = {"color": _BEATEN, "mfc": "none"} if is_beaten else {"color": _WORTH}
            axes.plot(*zip(*chosen, strict=True), "o", label=label, **style)

    def loss_label(value: float, _: object) -> str:
        is_floor = math.isclose(value, floor) and any(row.loss < floor for row in rows)
        text = f"{value:.6f}".rstrip("0").rstrip(".")
        return f"≤ {text}" if is_floor else text

    axes.loglog()
    axes.margins(0.12)
    axes.set(xlabel="Size, MB", ylabel=loss)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(FuncFormatter(loss_label))
    sizes, losses = zip(*points.values(), strict=True)
    for axis, values, least_ratio in (axes.xaxis, sizes, 2), (axes.yaxis, losses, 10):
        axis.set_minor_formatter(NullFormatter())
        if max(values) < least_ratio * min(values):
            axis.set_major_locator(MaxNLocator(6))
            axis.set_minor_locator(NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    if any(row.is_beaten for row in rows):
        axes.legend(frameon=False, loc="upper right")
    _label(figure, axes, rows, points)
    return figure


def _label(
    figure: Figure, axes: Any, rows: Sequence[Point], points: dict[str, tuple[float, float]]
) -> None:
    """Puts each name at the first position beside its point where it covers nothing."""
    figure.canvas.draw()
    figure.set_layout_engine("none")
    dots = axes.transData.transform([*points.values()])
    taken = [Bbox.from_bounds(x - 5, y - 5, 10, 10) for x, y in dots]
    for row in rows:
        name = printable(row.name if len(row.name) <= 28 else f"…{row.name[-27:]}")
        label = axes.annotate(
            name,
            points[row.name],
            (0, 0),
            textcoords="offset points",
            color="#5f6368" if row.is_beaten else _WORTH,
            parse_math=False,
        )
        for x, y in _LABEL_OFFSETS:
            label.set(position=(x, y), ha="left" if x > 0 else "right")
            box = label.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.x0 < box.x0 < box.x1 < figure.bbox.x1:
                break
        taken.append(box)
