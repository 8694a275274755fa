"""Compares our GGUF files with those of llama.cpp's own quantizer, running both in llama.cpp."""

from pathlib import Path

from model_files import TEXTS, ModelFiles
from models import GRANITE, PYTHIA
from speeds import SHORT, Speed, fastest, short_context
from tables import print_header, print_row, ratio

# Each file type has whether our files get the text of the importance matrix, or write their own.
_CASES = {
    GRANITE: {"Q4_K_M": [True, False]},
    PYTHIA: {"Q4_K_M": [True, False], "Q2_K": [True]},
}


def compare(files: ModelFiles, file_type: str, calibrations: list[bool]) -> None:
    options = f"--to gguf --size {file_type}"
    ours = {each: files.ours(options, each) for each in calibrations}
    theirs = files.score(path := files.theirs(file_type))
    speeds = short_context({}, ours | {"theirs": path}, files.ids("prose", 0)[:, :SHORT], turns=3)
    losses = (f"{loss:.4f}" for loss in theirs.losses)
    print_row(files.name, file_type, "llama.cpp's", f"{theirs.bytes / 1e6:.1f}", *losses, *[""] * 4)
    for is_calibrated, path in ours.items():
        score = files.score(path)
        pairs = zip(score.losses, theirs.losses, strict=True)
        print_row(
            *("", "", "ours" if is_calibrated else "ours, no text", f"{score.bytes / 1e6:.1f}"),
            *(f"{a:.4f}: {ratio(a, b, lower_is_better=True)}" for a, b in pairs),
            ratio(speeds[is_calibrated, "flash"].prefill, speeds["theirs", "flash"].prefill),
            *(
                ratio(fastest(speeds, is_calibrated, p)[0], fastest(speeds, "theirs", p)[0])
                for p in Speed._fields
            ),
            f"{files.command(options, is_calibrated)['kl']:.4f}",
        )


def main(keep: Path) -> None:
    losses = (f"KL, {text}" for text in TEXTS)
    speeds = "Prefill, default settings", "Prefill", "Decode"
    print_header("Model", "Size", "File", "MB", *losses, *speeds, "Report's KL")
    for name, file_types in _CASES.items():
        for file_type, calibrations in file_types.items():
            compare(ModelFiles(keep, name), file_type, calibrations)
