"""Times matrix products with an emulated accumulator against torch's float32 product."""

import argparse
from functools import partial

import torch
from timing import (
    against,
    describe_machine,
    print_header,
    print_row,
    require_close,
    time_interleaved,
)

import fewbits as fb

# Each case has compute, accumulate, a limit on time as a multiple of torch's, and a limit on error.
_CASES = [
    (None, "float16", 50, 0.02),
    (None, "bfloat16", 50, 0.1),
    (None, "tf32", 50, 0.02),
    (None, "float64", 50, 1e-6),
    ("int8:g32", "int16", 50, 0.5),
    ("float16", "a100", 150, 1e-3),
    ("tf32", "a100", 150, 1e-3),
    ("bfloat16", "h100", 150, 0.01),
    ("fp8:token", "h100", 150, 0.05),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="the side of both square matrices")
    size = parser.parse_args().size
    a, b = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0))
    describe_machine()
    print_header("Compute", "Accumulate", "fewbits, ms", "torch, ms", "Time", "Target")
    for compute, accumulate, target, error in _CASES:
        ours = partial(fb.matmul, a, b, compute, accumulate)
        require_close(ours(), a @ b, error, accumulate)
        emulated, plain = time_interleaved({"ours": ours, "torch": lambda: a @ b}, 2).values()
        ratio = f"{emulated / plain:.1f}x", against(emulated / plain, target, at_most=True)
        times = f"{emulated * 1e3:.0f}", f"{plain * 1e3:.1f}"
        print_row(compute or "float32", accumulate, *times, *ratio)


if __name__ == "__main__":
    main()
