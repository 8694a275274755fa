"""Times matrix products with an emulated accumulator against torch's float32 product."""

from functools import partial
from pathlib import Path

import torch
from tables import print_header, print_row
from timing import require_close, time_interleaved

import fewbits as fb

# Each case has compute, accumulate, and a limit on error.
_CASES = [
    (None, "float16", 0.02),
    (None, "bfloat16", 0.1),
    (None, "tf32", 0.02),
    (None, "float64", 1e-6),
    ("int8:g32", "int16", 0.5),
    ("float16", "a100", 1e-3),
    ("tf32", "a100", 1e-3),
    ("bfloat16", "h100", 0.01),
    ("fp8:token", "h100", 0.05),
]


def main(keep: Path) -> None:
    a, b = torch.randn(2, 1024, 1024, generator=torch.Generator().manual_seed(0))
    print_header("Compute", "Accumulate", "Emulated, ms", "torch's float32, ms", "Time")
    for compute, accumulate, error in _CASES:
        ours = partial(fb.matmul, a, b, compute, accumulate)
        require_close(ours(), a @ b, error, accumulate)
        emulated, plain = time_interleaved({"ours": ours, "torch": lambda: a @ b}, 1).values()
        times = f"{emulated * 1e3:.0f}", f"{plain * 1e3:.1f}", f"{emulated / plain:.0f}x"
        print_row(compute or "float32", accumulate, *times)
