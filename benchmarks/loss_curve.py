"""Measures KL against bits a weight on SmolLM2-1.7B, beside llama.cpp's mixtures, and plots it.

Each side runs its own kernels. The importance matrix and our calibration come from the same windows
of WikiText-2. A whole run takes hours, so `--keep` holds what is finished for the next one.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import texts
import torch
import transformers
from generation import divergence
from gguf_quality import Folder
from llama_peer import require_fast_build
from matplotlib.figure import Figure
from timing import (
    against,
    describe_machine,
    median_phase_times,
    print_header,
    print_row,
    smollm,
    wikitext,
)
from trellis import phase_times, speed_cells

import fewbits as fb
from fewbits.execution.run_context import RunContext
from fewbits.io.export import TARGETS
from fewbits.numeric.budgets import Budget
from fewbits.workflows.quantize import QuantizeJob
from fewbits.workflows.source_model import Samples, SourceModel

WINDOWS = {"prose": 4, "code": 2, "chat": 2}
CALIBRATION_WINDOWS = 16
MIXTURES = "Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"
# Ours are sizes of mixtures, bits a weight, and formats.
OURS = "2.5", "Q2_K", "Q3_K_M", "IQ4_XS", "5.5", "tcq4", "iq4:g32"
_TARGETS = 0.3, 0.45, 0.45  # our KL over theirs at the same size, on each text


class Point(NamedTuple):
    bytes: int
    losses: list[float]


class _Source(SourceModel):
    """Keeps the backward pass in a journal of its own, since it is the same for every size."""

    journal: Path

    def calibration(self, original: Any, run_context: RunContext, for_budget: bool = False) -> Any:
        return super().calibration(original, replace(run_context, journal=self.journal), for_budget)


class Curve(Folder):
    def their_point(self, mixture: str) -> Point:
        return Point(*self.score(self.theirs(mixture))[1:])

    def our_point(self, case: str) -> Point:
        return Point(*self._json(f"points/{case}", partial(self._measure, case)))

    def _quantize(self, case: str, path: Path) -> None:
        recipe, budget = fb.Recipe(), None
        if case in MIXTURES:
            budget = Budget(mixture=case)
        elif case[0].isdigit():
            budget = Budget(bits=float(case))
        else:
            recipe = fb.Recipe(case)
        tokens = CALIBRATION_WINDOWS * texts.WINDOW
        samples = Samples(wikitext("test"), False, wikitext("valid"), None, 32, tokens)
        source = _Source(self.model, samples, None, "cpu", None)
        source.journal = self.path / "journal"
        job = QuantizeJob(source, recipe, budget, False, TARGETS["fewbits"])
        job.run(path, False, RunContext(), lambda _: None)

    def _measure(self, case: str) -> Point:
        if not (path := self.path / "ours" / case).exists():
            path.parent.mkdir(exist_ok=True)
            self._quantize(case, path)
        model = fb.load_model(path)

        def loss(text: str, window: int) -> float:
            logits = model(self.ids(text, window), use_cache=False).logits[0]
            return divergence(self._reference(text, window), logits.numpy())

        losses = [sum(loss(text, i) for i in range(n)) / n for text, n in self.windows.items()]
        return Point(sum(file.stat().st_size for file in path.glob("*.safetensors")), losses)


def _label(case: str) -> str:
    if case in MIXTURES:
        return f"`--size {case}`"
    return f"`--bits {case}`" if case[0].isdigit() else f"`--weights {case}`"


def print_points(theirs: dict[str, Point], ours: dict[str, Point], weights: int) -> None:
    def row(name: str, point: Point, cells: list[str]) -> None:
        print_row(name, f"{point.bytes / 1e6:.0f}", f"{8 * point.bytes / weights:.2f}", *cells)

    print_header("Model", "MB", "Bits a weight", *map(str.title, WINDOWS))
    for mixture, point in theirs.items():
        row(f"llama.cpp's {mixture}", point, [f"{loss:.4f}" for loss in point.losses])
    for case, point in ours.items():
        cells = [f"{loss:.4f}" for loss in point.losses]
        if case in theirs:
            ratios = (a / b for a, b in zip(point.losses, theirs[case].losses, strict=True))
            cells = [
                f"{cell}: {ratio:.2f}x {against(ratio, target, at_most=True)}"
                for cell, ratio, target in zip(cells, ratios, _TARGETS, strict=True)
            ]
        row(_label(case), point, cells)


def print_speeds(curve: Curve, ours: dict[str, Point]) -> None:
    """Times our saved models in turns, beside `iq4:g32`."""
    ids, folder = curve.ids("prose", 0), curve.path / "ours"
    runs = {case: partial(phase_times, fb.load_model(folder / case), ids) for case in ours}
    times = median_phase_times(runs, turns=5)
    print_header("Model", "Prefill, tokens/s", "Decode, tokens/s")
    for case, own in times.items():
        print_row(_label(case), *speed_cells(own, times["iq4:g32"]))


def plot(theirs: dict[str, Point], ours: dict[str, Point], weights: int, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    budgets = {case: point for case, point in ours.items() if "--weights" not in _label(case)}
    sides = ("llama.cpp, with an importance matrix", theirs), ("fewbits, within a size", budgets)
    for (label, points), colour in zip(sides, ("tab:orange", "tab:blue"), strict=True):
        places = {name: (8 * p.bytes / weights, p.losses[0]) for name, p in points.items()}
        axes.plot(*zip(*sorted(places.values()), strict=True), "o-", color=colour, label=label)
        for name, place in places.items() if points is theirs else ():
            axes.annotate(name, place, xytext=(6, 4), textcoords="offset points", color=colour)
    axes.set(xlim=(2, 6.3), yscale="log", title="SmolLM2-1.7B-Instruct on WikiText-2")
    axes.set(
        xlabel="Bits a weight, with scales and embeddings", ylabel="KL from the original, nats"
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2, which="both")
    axes.legend(frameon=False)
    figure.savefig(path, facecolor="white", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--theirs", nargs="*", choices=MIXTURES, default=MIXTURES)
    parser.add_argument("--ours", nargs="*", default=OURS, metavar="CASE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    arguments = parser.parse_args()
    require_fast_build()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        name = smollm("1.7B")
        curve = Curve(arguments.keep or Path(scratch), name, WINDOWS, CALIBRATION_WINDOWS)
        theirs = {mixture: curve.their_point(mixture) for mixture in arguments.theirs}
        ours = {case: curve.our_point(case) for case in arguments.ours}
        if "iq4:g32" in ours:
            print_speeds(curve, ours)
            print()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name)
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    print_points(theirs, ours, weights)
    if arguments.plot:
        plot(theirs, ours, weights, arguments.plot)


if __name__ == "__main__":
    main()
