"""Measures how time and memory grow when a job is ten times its usual size.

main_job.py does the same for the length of the evaluation text.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from processes import peak, python_without_memory_reuse, reset_peak
from timing import against, describe_machine, print_header, print_row, smollm

import fewbits as fb
from fewbits.checkpoints.inspection import listing_of

MODEL = smollm("135M")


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


# Each case has a function that prepares the job at a scale, and a limit on how its time may grow.
CASES = {
    "A tensor of 4096 x 4096: search, save, load, multiply": (one_tensor, 15),
    "1,000 tensors: save, load, inspect": (many_tensors, 15),
    "A prompt of 512 tokens, whose attention grows as its square": (long_prompt, None),
}


def measure(case: str) -> None:
    """Prints, as JSON, a case's seconds and added peak memory at scales 1 and 10."""
    results = []
    # The first run warms up, and is too small to leave memory that the others could reuse.
    for scale in 0.01, 1, 10:
        with tempfile.TemporaryDirectory() as scratch:
            work = CASES[case][0](scale, Path(scratch))
            before, start = reset_peak(), time.perf_counter()
            work()
            results.append((time.perf_counter() - start, peak() - before))
    print(json.dumps(results[1:]))


def main() -> None:
    describe_machine()
    print_header("Usual job", "s", "Ten times it", "Target", "Peak added, MB", "At ten times")
    for case, (_, target) in CASES.items():
        (seconds, added), (large_seconds, large_added) = json.loads(
            python_without_memory_reuse(__file__, case)
        )
        growth = (
            f"{large_seconds / seconds:.1f}x",
            against(large_seconds / seconds, target, at_most=True),
        )
        print_row(case, f"{seconds:.2f}", *growth, f"{added / 1e6:.1f}", f"{large_added / 1e6:.1f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        main()
