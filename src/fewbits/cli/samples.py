"""The options that give calibration and evaluation data. Reading them does not import torch."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.errors import InputError
from fewbits.utils import limits
from fewbits.utils.files import read_text

Calibration = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Text, or a .safetensors file of inputs, that guides the rounding. "
        "Default: a language model writes some.",
    ),
]
CalibrationTokens = Annotated[
    int | None,
    Option(min=2, metavar="N", help="The most tokens to calibrate on.", show_default=False),
]
Text = Annotated[
    Path | None,
    Option(metavar="FILE", help="Text to measure the loss on. Default: a short mixed text."),
]
Inputs = Annotated[
    Path | None,
    Option(metavar="FILE", help="Instead of text, a .safetensors file of the model's inputs."),
]
Context = Annotated[
    int | None, Option(min=2, metavar="N", help="Tokens in a window. Default: 512.")
]
MaxTokens = Annotated[
    int, Option(min=2, metavar="N", help="The most tokens to measure the loss on.")
]
Stream = Annotated[
    bool | None,
    Option(
        "--stream/--no-stream",
        help="Read the original a block at a time. Default: if it takes over 2 GB in float32.",
        show_default=False,
    ),
]


def read_samples(
    text: Path | None, inputs: Path | None, calibration: Path | None
) -> tuple[str | Path, bool, str | Path | None]:
    """Returns the evaluation data, whether that is the built-in text, and the calibration data."""
    if text and inputs:
        raise InputError("--text and --inputs both say what to measure on; give only one")
    built_in = files("fewbits.cli") / "mixed_text.txt"
    evaluation = inputs or (_read(text) if text else built_in.read_text(encoding="utf-8"))
    calibration_data = _read(calibration) if calibration else None
    if isinstance(calibration_data, str) and isinstance(evaluation, str):
        are_same = calibration_data.startswith(evaluation.rstrip()) or evaluation.startswith(
            calibration_data.rstrip()
        )
    else:
        are_same = isinstance(calibration_data, Path) and isinstance(evaluation, Path)
        are_same = are_same and calibration_data.samefile(evaluation)  # type: ignore[union-attr]
    if are_same:
        raise InputError(
            "the calibration text is the evaluation text, which would flatter the result; "
            "give another file"
        )
    return evaluation, not (text or inputs), calibration_data


def _read(path: Path) -> str | Path:
    if path.suffix.lower() == ".safetensors":
        return path
    text = read_text(path, limits.TEXT_CHARACTERS)
    if not (end := len(text.rstrip())):
        raise InputError(f"{path} is empty; give a file of text")
    return text[: text.find("\n", end) + 1 or None]  # This drops blank lines at the end.


def name_of(text: Path | None, inputs: Path | None) -> str:
    """Returns the name by which a report refers to the evaluation data."""
    given = text or inputs
    return given.name if given else "the built-in text"
