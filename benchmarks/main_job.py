"""Measures the time, size, loss and memory of `fewbits quantize`, and the memory for loading."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import transformers
from processes import python
from timing import (
    against,
    describe_machine,
    print_header,
    print_row,
    smollm,
    wikitext,
    wikitext_file,
)

import fewbits as fb

SMALL, LARGE = smollm("135M"), smollm("1.7B")

# This script runs the command line, and then prints its peak memory.
_COMMAND = """
from processes import peak
import atexit, runpy

atexit.register(lambda: print(peak()))
runpy.run_module("fewbits", run_name="__main__")
"""
# This script prints the peak memory that loading and one forward pass add, once imports are done.
_MEMORY = """
from processes import peak
import sys, torch, transformers, fewbits

fewbits.load_model, transformers.LlamaForCausalLM
before = peak()
with torch.no_grad():
    assert fewbits.load_model(sys.argv[1])(torch.arange(32)[None]).logits.isfinite().all()
print(peak() - before)
"""


def quantize(model: str, folder: Path, *options: object) -> tuple[dict, float, float]:
    """Runs `fewbits quantize`, and returns its JSON report, seconds and peak memory in GB."""
    command = "quantize", model, "-o", folder, "--overwrite", "--json"
    start = time.perf_counter()
    output = python("-c", _COMMAND, *command, *options)
    seconds = time.perf_counter() - start
    document, peak = output.rstrip().rsplit("\n", 1)
    return json.loads(document), seconds, int(peak) / 1e9


def report(name: str, value: float, target: float | None, digits: int) -> None:
    """Prints a figure beside its target, which is an upper limit."""
    print_row(name, f"{value:.{digits}f}", against(value, target, at_most=True))


def measure_search(folder: Path) -> None:
    text = wikitext()
    original = fb.load_model(SMALL)  # Any download happens here, before the clock starts.
    ids = transformers.AutoTokenizer.from_pretrained(SMALL)(text, verbose=False).input_ids[:4096]
    result, seconds, _ = quantize(SMALL, folder, "--weights", "int4:g32", "--method", "search")
    report("135M: the whole command, s", seconds, 60, 1)
    report("135M: weight file, MB", result["bytes"] / 1e6, 91, 2)
    models = {
        "as saved (int8 compute)": fb.load_model(folder),
        "float32 compute": fb.load_model(folder, compute="fp32"),
        "float32 compute, no calibration": fb.quantize_model(
            fb.load_model(SMALL), fb.Recipe(compute=None), "search"
        ),
    }
    for name, model in models.items():
        report(f"135M: KL, {name}", fb.evaluate(model, original, ids).kl, 0.21, 4)


def measure_default(folder: Path) -> None:
    report("135M, no options: the whole command, s", quantize(SMALL, folder)[1], 60, 0)


def measure_long_text(folder: Path) -> None:
    text = folder.with_name("long.txt")
    text.write_text(4 * wikitext(), encoding="utf-8")
    options = "--method", "nearest", "--stream", "--text", text, "--max-tokens"
    peaks = []
    for tokens in 8192, 81920:
        result, _, peak = quantize(SMALL, folder, *options, tokens)
        assert result["tokens"] > 0.99 * tokens
        report(f"135M, streamed, measured on {tokens:,} tokens: peak memory, GB", peak, None, 2)
        peaks.append(peak)
    report("135M: peak memory with ten times the text", peaks[1] / peaks[0], 1.05, 2)


def measure_large(folder: Path) -> None:
    options = "--calibration", wikitext_file("valid"), "--calibration-tokens", 8192
    result, seconds, peak = quantize(LARGE, folder, *options)
    report("1.7B, on 8,192 tokens of a file: the whole command, s", seconds, 900, 0)
    report("1.7B: its peak memory, GB", peak, 4, 2)
    report("1.7B: KL on the built-in text", result["kl"], None, 4)
    report("1.7B: weight file, MB", result["bytes"] / 1e6, None, 0)
    overhead = int(python("-c", _MEMORY, folder)) / result["bytes"]
    report("1.7B: peak memory added by loading and running / file", overhead, 1.3, 2)


def main() -> None:
    cases = {
        "search": measure_search,
        "default": measure_default,
        "long-text": measure_long_text,
        "1.7B": measure_large,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=[*cases])
    chosen = parser.parse_args().cases
    transformers.logging.disable_progress_bar()
    describe_machine()
    print_header("Figure", "Measured", "Target")
    for case in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            cases[case](Path(scratch, "model"))


if __name__ == "__main__":
    main()
