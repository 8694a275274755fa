"""Times three GGUF sizes from one command against three commands, and checks that they agree."""

from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
from models import HUB_IDS, PYTHIA
from processes import timed_command
from tables import print_header, print_row, ratio

_SIZES = "Q3_K_M", "Q4_K_M", "Q5_K_M"


def _require_same_tensors(first: str, second: str) -> None:
    for one, other in zip(*(gguf.GGUFReader(x).tensors for x in (first, second)), strict=True):
        np.testing.assert_array_equal(one.data, other.data, one.name)


def main(keep: Path) -> None:
    with TemporaryDirectory(dir=keep) as folder:
        command = "quantize", HUB_IDS[PYTHIA], "--to", "gguf", "--size"
        apart = [timed_command(*command, size, "-o", f"{folder}/{size}.gguf") for size in _SIZES]
        together = timed_command(*command, ",".join(_SIZES), "-o", f"{folder}/all")
        for alone, shared in zip(apart, together["sizes"], strict=True):
            _require_same_tensors(alone["output"], shared["output"])
    seconds = together["seconds"], sum(each["seconds"] for each in apart)
    print_header("Model", "Sizes", "One command, s", "Three commands, s", "Ratio")
    cells = (f"{each:.0f}" for each in seconds)
    print_row(PYTHIA, ", ".join(_SIZES), *cells, ratio(*seconds, lower_is_better=True))
