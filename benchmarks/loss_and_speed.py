"""Sets our models beside llama.cpp's file types in size, loss and speed, and plots the result.

Each side runs its own kernels. llama.cpp calibrates on WikiText-2, and fewbits gets no text.
"""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure
from model_files import TEXTS, ModelFiles, Score
from models import GRANITE, LARGE
from run import PAGE, processor
from speeds import SHORT, Speed, fastest, plain_decode, short_context
from tables import print_header, print_row, rate, ratio

import fewbits as fb


class Point(NamedTuple):
    score: Score
    speed: Speed
    settings: tuple[str, ...] = ()  # llama.cpp's fastest, in prefill and in decode

    @property
    def loss(self) -> float:
        return fmean(self.score.losses)


Points = dict[str, Point]


def measure(files: ModelFiles, file_types: list[str], options: list[str]) -> tuple[Points, Points]:
    """Returns llama.cpp's points by their file types, and ours by the options of `quantize`."""
    paths = {file_type: files.theirs(file_type) for file_type in file_types}
    folders = {each: files.ours(each, calibrated=False) for each in options}
    scores = {name: files.score(path) for name, path in (paths | folders).items()}
    files.free_original()
    models = {name: plain_decode(fb.load_model(folder)) for name, folder in folders.items()}
    speeds = short_context(models, paths, files.ids("prose", 0)[:, :SHORT], turns=3)
    theirs = {}
    for name in file_types:
        rates, settings = zip(*(fastest(speeds, name, p) for p in Speed._fields), strict=True)
        theirs[name] = Point(scores[name], Speed(*rates), settings)
    return theirs, {name: Point(scores[name], speeds[name]) for name in options}


def _label(options: str) -> str:
    return f"`{options}`" if options else "the default"


def print_points(theirs: Points, ours: Points, weights: int) -> None:
    losses = (f"KL, {text}" for text in TEXTS)
    print_header("Model", "MB", "Bits per weight", *losses, "Prefill", "Decode")
    named = {f"llama.cpp, {name}": point for name, point in theirs.items()}
    named |= {f"fewbits, {_label(name)}": point for name, point in ours.items()}
    for name, (score, speed, settings) in named.items():
        notes = [f" ({setting})" for setting in settings] or ["", ""]
        print_row(
            name,
            f"{score.bytes / 1e6:.0f}",
            f"{8 * score.bytes / weights:.2f}",
            *(f"{loss:.4f}" for loss in score.losses),
            *(rate(value) + note for value, note in zip(speed, notes, strict=True)),
        )


def print_pairs(theirs: Points, ours: Points) -> None:
    """Pairs each file type with our model of its size, and with our smallest that loses no more."""
    print_header("At equal", "llama.cpp", "fewbits", "Size", "Mean KL", "Prefill", "Decode")
    pairs = [("size", name, f"--size {name}") for name in theirs if f"--size {name}" in ours]
    for name, their in theirs.items():
        if as_good := [each for each, point in ours.items() if point.loss <= their.loss]:
            pairs.append(("loss", name, min(as_good, key=lambda each: ours[each].score.bytes)))
    for equal, file_type, options in pairs:
        our, their = ours[options], theirs[file_type]
        print_row(
            *(equal, file_type, _label(options)),
            ratio(our.score.bytes, their.score.bytes, lower_is_better=True),
            ratio(our.loss, their.loss, lower_is_better=True),
            *map(ratio, our.speed, their.speed),
        )


def plot(theirs: Points, ours: Points, files: ModelFiles, path: Path) -> None:
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    by_size, by_speed = figure.subplots(1, 2, sharey=True)
    for label, points, colour in ("llama.cpp", theirs, "#c55a11"), ("fewbits", ours, "#0b62a4"):
        ordered = dict(sorted(points.items(), key=lambda item: item[1].loss))
        losses = [point.loss for point in ordered.values()]
        sizes = [point.score.bytes / 1e6 for point in ordered.values()]
        rates = [point.speed.decode for point in ordered.values()]
        for axes, values in (by_size, sizes), (by_speed, rates):
            axes.plot(values, losses, "o", color=colour, label=label)
            for name, *place in zip(ordered, values, losses, strict=True):
                if points is theirs:
                    style = {"textcoords": "offset points", "color": colour, "fontsize": 8}
                    axes.annotate(name, place, xytext=(6, 1), **style)
    by_size.set(xlabel="Size, MB", yscale="log", ylabel="Loss: KL from the original, nats")
    by_size.set_title("Less loss for a size", loc="left")
    by_speed.set(xlabel=f"Decode after {SHORT} tokens, tokens/s")
    by_speed.set_title("More speed for a loss", loc="left")
    by_size.yaxis.set_major_formatter("{x:g}")
    by_size.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    for axes in by_size, by_speed:
        axes.margins(x=0.15)
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2, which="both")
    by_size.legend(loc="lower left", framealpha=1)
    figure.supxlabel(f"{files.name}-Instruct on {processor()}", fontsize=9, color="#5f6368")
    figure.savefig(path, facecolor="white", metadata={"Date": None})


def smollm(keep: Path) -> None:
    files = ModelFiles(keep, LARGE)
    file_types = ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M"]
    sizes = [f"--size {file_type}" for file_type in file_types[:3]]
    theirs, ours = measure(files, file_types, [*sizes, ""])
    print_pairs(theirs, ours)
    print_points(theirs, ours, files.weights)
    plot(theirs, ours, files, PAGE.with_name("loss-and-speed.svg"))


def granite(keep: Path) -> None:
    files = ModelFiles(keep, GRANITE)
    theirs, ours = measure(files, ["Q3_K_M", "Q4_0", "Q4_K_M"], ["--size Q3_K_M", ""])
    print_pairs(theirs, ours)
    print_points(theirs, ours, files.weights)
