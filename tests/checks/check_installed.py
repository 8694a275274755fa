"""Checks an installed fewbits, with nothing but its own requirements. cibuildwheel runs it."""

import re
import sys
from importlib.metadata import files
from pathlib import Path

import torch

import fewbits as fb

OPENMP = re.compile(r"lib[gi]?omp")

if __name__ == "__main__":
    names = [file.name for file in files("fewbits")]
    assert {"py.typed", "mixed_text.txt", "page.html"} <= {*names}
    assert not [*filter(OPENMP.match, names)], "the wheel bundles an OpenMP runtime"
    x, q = torch.randn(64, 512), fb.quantize(torch.randn(512, 512), "int4")
    torch.testing.assert_close(fb.linear(x, q), x @ q.dequantize().T, rtol=1e-4, atol=1e-3)
    if sys.platform == "linux":
        loaded = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        runtimes = [*filter(OPENMP.search, loaded)]
        assert len(runtimes) == 1, runtimes
    print(f"fewbits {fb.__version__} works with torch {torch.__version__}")
