"""The options that give calibration and evaluation data. Reading them does not import torch."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.errors import InputError
from fewbits.workflows.corpus import Corpus

_COMPARED_CHARACTERS = 10_000

Calibration = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Calibration data: a text, JSON, JSONL, CSV or Parquet file, perhaps compressed, a "
        "folder of those, or a .safetensors file of inputs. Default: text that the model writes "
        "itself.",
    ),
]
CalibrationTokens = Annotated[
    int | None,
    Option(min=2, metavar="N", help="The most tokens to calibrate on.", show_default=False),
]
Text = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A file or a folder, as for --calibration, to measure the loss on. Default: a "
        "built-in text.",
    ),
]
Inputs = Annotated[
    Path | None,
    Option(metavar="FILE", help="A .safetensors file of inputs to measure the loss on."),
]
Context = Annotated[
    int | None, Option(min=2, metavar="N", help="The tokens in each window of text. Default: 512.")
]
MaxTokens = Annotated[
    int, Option(min=2, metavar="N", help="The most tokens to measure the loss on.")
]
Stream = Annotated[
    bool | None,
    Option(
        "--stream/--no-stream",
        help="Load the original one block at a time, to save memory. Default: on if it would take "
        "over 2 GB in float32.",
        show_default=False,
    ),
]


_Data = str | Corpus | Path


def read_samples(
    text: Path | None, inputs: Path | None, calibration: Path | None
) -> tuple[_Data, bool, _Data | None]:
    """Returns the evaluation data, whether that is the built-in text, and the calibration data."""
    if text and inputs:
        raise InputError("--text and --inputs both say what to measure on; give only one")
    built_in = files("fewbits.cli") / "mixed_text.txt"
    evaluation = inputs or (_read(text) if text else built_in.read_text(encoding="utf-8"))
    calibration_data = _read(calibration) if calibration else None
    if calibration_data is not None:
        shared = _files(calibration_data, calibration) & _files(evaluation, text or inputs)
        if shared or _start_alike(calibration_data, evaluation):
            raise InputError(
                "the calibration text is the evaluation text, which would flatter the result; "
                "give another file"
            )
    return evaluation, not (text or inputs), calibration_data


def _files(data: _Data, path: Path | None) -> set[tuple[int, int]]:
    """Identifies the files that the data came from, whatever their names."""
    paths = data.files if isinstance(data, Corpus) else [path] if path else []
    return {(status.st_dev, status.st_ino) for status in map(Path.stat, paths)}


def _start_alike(*both: _Data) -> bool:
    if any(isinstance(data, Path) for data in both):
        return False
    first, second = (
        data.text(_COMPARED_CHARACTERS, repr) if isinstance(data, Corpus) else str(data)
        for data in both
    )
    return first.startswith(second.rstrip()) or second.startswith(first.rstrip())


def _read(path: Path) -> _Data:
    return path if path.suffix.lower() == ".safetensors" else Corpus(path)


def name_of(text: Path | None, inputs: Path | None) -> str | None:
    """Returns the name by which a report refers to the user's evaluation data, if there is any."""
    given = text or inputs
    return given.name if given else None
