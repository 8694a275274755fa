"""Times three GGUF sizes from one command against three commands, and checks that they agree."""

from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
from models import HUB_IDS, PYTHIA
from processes import timed_command
from tables import print_header, print_row, ratio

_SIZES = "Q3_K_M", "Q4_K_M", "Q5_K_M"


def _types(path: str) -> dict[str, int]:
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def main(keep: Path) -> None:
    with TemporaryDirectory(dir=keep) as folder:
        command = "quantize", HUB_IDS[PYTHIA], "--to", "gguf", "--size"
        apart = [timed_command(*command, size, "-o", f"{folder}/{size}.gguf") for size in _SIZES]
        together = timed_command(*command, ",".join(_SIZES), "-o", f"{folder}/all")
        pairs = [*zip(together["sizes"], apart, strict=True)]
        assert all(_types(shared["output"]) == _types(alone["output"]) for shared, alone in pairs)
    seconds = together["seconds"], sum(each["seconds"] for each in apart)
    print_header("Model", "Sizes", "One command, s", "Three commands, s", "Ratio", "KL")
    cells = (f"{each:.0f}" for each in seconds)
    losses = ", ".join(f"{shared['kl'] / alone['kl']:.2f}x" for shared, alone in pairs)
    print_row(PYTHIA, ", ".join(_SIZES), *cells, ratio(*seconds, lower_is_better=True), losses)
