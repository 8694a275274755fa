"""Measures the trellis formats beside iq4:g32, and each effort's loss and time."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import texts
import torch
import transformers
from processes import python
from timing import (
    against,
    describe_machine,
    median_phase_times,
    print_header,
    print_row,
    require_close,
    smollm,
    wikitext_file,
)

import fewbits as fb

# Each case has the command's options, whether it calibrates on a file, and its target KL on prose.
CASES = {
    "default": ((), False, None),
    "iq4": (("--weights", "iq4:g32"), True, None),
    "tcq4": (("--weights", "tcq4"), True, None),
    "90MB": (("--size", "90MB"), True, 0.010),
    "78MB": (("--size", "78MB"), True, None),
    "90MB-best": (("--size", "90MB", "--effort", "best"), True, 0.0075),
    "78MB-best": (("--size", "78MB", "--effort", "best"), True, 0.0186),
}
_PROMPT, _STEPS = 256, 16


def measure_loss(cases: list[str]) -> None:
    name = smollm("135M")
    original, tokenizer = fb.load_model(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs = [
        kind(tokenizer)[:count]
        for kind, count in ((texts.prose, 8), (texts.code, 4), (texts.chat, 4))
    ]
    print_header("Options", "Seconds", "MB", "Prose", "Code", "Chat", "Target", "Held out")
    for options, has_file, target in map(CASES.get, cases):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            file = ("--calibration", wikitext_file("valid")) if has_file else ()
            start = time.perf_counter()
            printed = python(
                "-m", "fewbits", "quantize", name, "-o", folder, "--json", *options, *file
            )
            seconds, result = time.perf_counter() - start, json.loads(printed)
            model = fb.load_model(folder)
            losses = [fb.evaluate(model, original, ids).kl for ids in inputs]
        held_out = result["distillation"] and "{before:.4f} to {after:.4f}".format(
            **result["distillation"]
        )
        print_row(
            " ".join(options) or "none",
            f"{seconds:.0f}",
            f"{result['bytes'] / 1e6:.1f}",
            *(f"{loss:.4f}" for loss in losses),
            against(losses[0], target, at_most=True),
            held_out or "",
        )


def phase_times(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """Returns the seconds for each token of prefill, and of decode after 8 tokens."""
    times = []
    for prompt, steps in (_PROMPT, 1), (8, 1), (8, 1 + _STEPS):
        start = time.perf_counter()
        assert fb.generate(model, ids[:, :prompt], steps, draft=None).shape[1] == prompt + steps
        times.append(time.perf_counter() - start)
    return times[0] / _PROMPT, (times[2] - times[1]) / _STEPS


def speed_cells(times: list[float], baseline: list[float]) -> list[str]:
    """Returns each phase's tokens a second, with its ratio to the baseline's."""
    pairs = zip(times, baseline, strict=True)
    return [f"{1 / ours:.1f}: {theirs / ours:.2f}x" for ours, theirs in pairs]


def measure_speed(size: str, formats: list[str], turns: int) -> None:
    """Speed does not depend on calibration, so these models have none."""
    name = smollm(size)
    ids = texts.prose(transformers.AutoTokenizer.from_pretrained(name))[:1]
    expected, models = fb.load_model(name)(ids[:, :32]).logits, {}
    for format in "iq4:g32", *formats:
        models[format] = fb.quantize_model(
            fb.load_model(name), fb.Recipe(format, format), "nearest"
        )
        require_close(models[format](ids[:, :32]).logits, expected, 0.7, format)
    times = median_phase_times({f: partial(phase_times, m, ids) for f, m in models.items()}, turns)
    print_header("Model", "Weights and embeddings", "MB", "Prefill, tokens/s", "Decode, tokens/s")
    for format, model in models.items():
        cells = speed_cells(times[format], times["iq4:g32"])
        print_row(
            size, f"`{format}`", f"{sum(p.nbytes for p in model.parameters()) / 1e6:.0f}", *cells
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=[*CASES])
    parser.add_argument("--speed", nargs="*", default=["1.7B"], metavar="SIZE")
    parser.add_argument("--formats", nargs="+", default=["tcq4", "tcq3"])
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    describe_machine()
    if arguments.cases:
        measure_loss(arguments.cases)
    for size in arguments.speed:
        measure_speed(size, arguments.formats, arguments.turns)


if __name__ == "__main__":
    main()
