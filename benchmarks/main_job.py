"""Measures the time, peak memory, size and loss of `fewbits quantize`."""

from pathlib import Path

from model_files import TEXTS, ModelFiles
from models import GRANITE, LARGE, SMALL
from tables import print_header, print_row

# Each case has a model, the command's options, and whether it gets a calibration file.
_CASES = [
    (SMALL, "--effort quick", False),
    (SMALL, "--weights iq4", False),
    (SMALL, "", False),
    (SMALL, "", True),
    (GRANITE, "", False),
    (LARGE, "", False),
]


def main(keep: Path) -> None:
    losses = (f"KL, {text}" for text in TEXTS)
    print_header("Model", "Options", "Calibration", "Seconds", "Peak, GB", "MB", *losses)
    for name, options, is_calibrated in _CASES:
        files = ModelFiles(keep, name)
        report = files.command(options, is_calibrated)
        score = files.score(files.ours(options, is_calibrated))
        print_row(
            *(name, options and f"`{options}`", "WikiText-2" if is_calibrated else "its own"),
            *(f"{report['seconds']:.0f}", f"{report['peak'] / 1e9:.2f}"),
            *(f"{score.bytes / 1e6:.0f}", *(f"{loss:.4f}" for loss in score.losses)),
        )
