"""Measures how time and memory grow when a job is ten times its usual size."""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from http_client import ask_all, started
from model_files import ModelFiles
from models import HUB_IDS, LARGE, SMALL
from processes import peak, python, python_without_memory_reuse, reset_peak, timed_command
from tables import print_header, print_row
from texts import wikitext
from transformers import AutoConfig, AutoModelForCausalLM

import fewbits as fb
from fewbits.checkpoints.inspection import listing_of
from fewbits.numeric.choices import EFFORTS

MODEL = HUB_IDS[SMALL]


def one_tensor(scale: float, folder: Path):
    w, x = torch.randn(int(4096 * scale), 4096), torch.randn(8, 4096)

    def work():
        fb.save_tensors({"w": fb.quantize(w, "int4", "search")}, folder / "w", overwrite=True)
        assert fb.linear(x, fb.load_tensors(folder / "w")["w"]).isfinite().all()

    return work


def many_tensors(scale: float, folder: Path):
    names = map(str, range(int(1000 * scale)))
    tensors = dict.fromkeys(names, fb.quantize(torch.randn(8, 64), "int4"))

    def work():
        fb.save_tensors(tensors, folder / "w", overwrite=True)
        assert len(fb.load_tensors(folder / "w")) == len(listing_of(str(folder / "w")).tensors)

    return work


def long_prompt(scale: float, folder: Path):
    model = fb.quantize_model(fb.load_model(MODEL), fb.Recipe(kv_cache="int8"), "nearest")
    return lambda: fb.generate(model, torch.randint(9, 999, (1, int(512 * scale))), 1)


# Each of these prepares a job at a scale, and runs within one process.
CASES = {
    "A tensor of 4096 x 4096: search, save, load, multiply": one_tensor,
    "1,000 tensors: save, load, inspect": many_tensors,
    "Prefill of 512 tokens": long_prompt,
}


def measure(case: str) -> None:
    """Prints, as JSON, a case's seconds and added peak memory at scales 1 and 10."""
    results = []
    # The first run warms up, and is too small to leave memory that the others could reuse.
    for scale in 0.01, 1, 10:
        with tempfile.TemporaryDirectory() as scratch:
            work = CASES[case](scale, Path(scratch))
            before, start = reset_peak(), time.perf_counter()
            work()
            results.append((time.perf_counter() - start, peak() - before))
    print(json.dumps(results[1:]))


def calibration_peak(tokens: int) -> int:
    """Returns what GPTQ adds to the peak. Further layers and the head hold nothing for a token."""
    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=2, vocab_size=512)
    model, ids = AutoModelForCausalLM.from_config(config).float(), torch.randint(512, (tokens,))
    before = reset_peak()
    fb.quantize_model(model, "iq4", calibration=ids)
    return peak() - before


def calibration(_: Path) -> None:
    usual, state = (
        EFFORTS["normal"].paired_tokens,
        4 * AutoConfig.from_pretrained(MODEL).hidden_size,
    )
    print_header("Calibration tokens", "Added to the peak, MB", "Hidden states for each token")
    for tokens in usual, 10 * usual:
        added = int(python("-c", f"import growth; print(growth.calibration_peak({tokens}))"))
        print_row(f"{tokens:,}", f"{added / 1e6:.0f}", f"{added / tokens / state:.1f}")


def larger_model(keep: Path) -> list[tuple[float, int]]:
    reports = (ModelFiles(keep, name).command("--weights iq4") for name in (SMALL, LARGE))
    return [(report["seconds"], report["peak"]) for report in reports]


def longer_text(keep: Path) -> list[tuple[float, int]]:
    (text := keep / "long.txt").write_text(2 * wikitext(), encoding="utf-8")
    command = "quantize", MODEL, "-o", keep / "long", "--overwrite", "--method", "nearest"
    results = []
    for tokens in 4096, 40960:
        report = timed_command(*command, "--text", text, "--max-tokens", tokens)
        assert report["tokens"] > 0.99 * tokens
        results.append((report["seconds"], report["peak"]))
    return results


def more_requests(keep: Path) -> list[tuple[float, int]]:
    folder, results = ModelFiles(keep, SMALL).rounded("int4:g32")[0], []
    for count in 40, 400:
        prompts = [f"Write a story about the number {i}." for i in range(count)]
        with started([sys.executable, "-m", "fewbits", "serve", str(folder)]) as (url, process):
            run = ask_all(url, 8, prompts, 16)
            assert all(reply.tokens == 16 for reply in run.replies)
            results.append((run.seconds, peak(process)))
    return results


def main(keep: Path) -> None:
    jobs = {
        f"`quantize --weights iq4` on {SMALL}, then on {LARGE}": larger_model(keep),
        "`quantize --method nearest`, measured on 4,096 tokens": longer_text(keep),
        "`serve`: 40 requests from 8 clients": more_requests(keep),
    }
    jobs |= {case: json.loads(python_without_memory_reuse(__file__, case)) for case in CASES}
    print_header("Usual job", "Seconds", "At ten times", "Peak, MB", "At ten times")
    for job, ((seconds, memory), (large_seconds, large_memory)) in jobs.items():
        times = f"{seconds:.3g}", f"{large_seconds / seconds:.1f}x"
        print_row(job, *times, f"{memory / 1e6:.0f}", f"{large_memory / memory:.2f}x")


if __name__ == "__main__":
    measure(sys.argv[1])
