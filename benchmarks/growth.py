"""Whether time and memory keep in step with the job, at ten times its usual size.

main_job.py has the same for the length of a text.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from processes import peak, python_freeing_at_once, reset_peak
from timing import against, describe_machine, print_header, print_row

import fewbits as fb
from fewbits.checkpoints.inspection import listing_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def one_tensor(times: float, folder: Path):
    w, x = torch.randn(int(4096 * times), 4096), torch.randn(8, 4096)

    def work():
        fb.save_tensors({"w": fb.quantize(w, "int4", "search")}, folder / "w", overwrite=True)
        assert fb.linear(x, fb.load_tensors(folder / "w")["w"]).isfinite().all()

    return work


def many_tensors(times: float, folder: Path):
    tensors = dict.fromkeys(
        map(str, range(int(1000 * times))), fb.quantize(torch.randn(8, 64), "int4")
    )

    def work():
        fb.save_tensors(tensors, folder / "w", overwrite=True)
        assert len(fb.load_tensors(folder / "w")) == len(listing_of(str(folder / "w")).tensors)

    return work


def context(times: float, folder: Path):
    model = fb.quantize_model(fb.load_model(MODEL), fb.Recipe(kv_cache="int8"), "nearest")
    return lambda: fb.generate(model, torch.randint(9, 999, (1, int(512 * times))), 1)


CASES = {
    "A tensor of 4096 x 4096: search, save, load, multiply": (one_tensor, 15),
    "1,000 tensors: save, load, inspect": (many_tensors, 15),
    "A prompt of 512 tokens, whose attention grows as its square": (context, None),
}


def measure(case: str) -> None:
    results = []
    for times in 0.01, 1, 10:  # the first warms up, and leaves too little memory to use again
        with tempfile.TemporaryDirectory() as scratch:
            work = CASES[case][0](times, Path(scratch))
            before, start = reset_peak(), time.perf_counter()
            work()
            results.append((time.perf_counter() - start, peak() - before))
    print(json.dumps(results[1:]))


def main() -> None:
    describe_machine()
    print_header("Usual job", "s", "Ten times it", "Target", "Peak added, MB", "At ten times")
    for case, (_, target) in CASES.items():
        (seconds, added), (longer, higher) = json.loads(python_freeing_at_once(__file__, case))
        slower = f"{longer / seconds:.1f}x", against(longer / seconds, target, at_most=True)
        print_row(case, f"{seconds:.2f}", *slower, f"{added / 1e6:.1f}", f"{higher / 1e6:.1f}")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
