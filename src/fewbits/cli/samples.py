"""The options that give calibration and evaluation data. Reading them does not import torch."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.errors import InputError
from fewbits.workflows.corpus import Corpus, Samples, SampleSource

_COMPARED_CHARACTERS = 10_000


@dataclass(frozen=True)
class SampleOptions:
    calibration: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Calibration data: a text, JSON, JSONL, CSV or Parquet file, perhaps compressed, "
            "a folder of those, or a .safetensors file of inputs. Default: text that the model "
            "writes itself.",
        ),
    ] = None
    calibration_tokens: Annotated[
        int | None, Option(min=2, metavar="N", help="The most tokens to calibrate on.")
    ] = None
    text: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A file or a folder, as for --calibration, to measure the loss on. Default: a "
            "built-in text.",
        ),
    ] = None
    inputs: Annotated[
        Path | None,
        Option(metavar="FILE", help="A .safetensors file of inputs to measure the loss on."),
    ] = None
    context: Annotated[
        int | None,
        Option(min=2, metavar="N", help="The tokens in each window of text. Default: 512."),
    ] = None
    max_tokens: Annotated[
        int, Option(min=2, metavar="N", help="The most tokens to measure the loss on.")
    ] = 4096
    stream: Annotated[
        bool | None,
        Option(
            "--stream/--no-stream",
            help="Load the original one block at a time, to save memory. Default: on if it would "
            "take over 2 GB in float32.",
        ),
    ] = None

    @property
    def name(self) -> str | None:
        """The name by which a report refers to the user's evaluation data, if there is any."""
        return given.name if (given := self.text or self.inputs) else None

    def read(self) -> Samples:
        text, inputs = self.text, self.inputs
        if text and inputs:
            raise InputError("--text and --inputs both say what to measure on; give only one")
        built_in = files("fewbits.cli") / "mixed_text.txt"
        evaluation = inputs or (_read(text) if text else built_in.read_text(encoding="utf-8"))
        calibration = _read(self.calibration) if self.calibration else None
        shared = calibration and _files(calibration) & _files(evaluation)
        if shared or _start_alike(calibration, evaluation):
            raise InputError(
                "the calibration text is the evaluation text, which would flatter the result; "
                "give another file"
            )
        limits = self.context, self.max_tokens, self.calibration_tokens
        return Samples(evaluation, not (text or inputs), calibration, *limits)


def _files(data: SampleSource) -> set[tuple[int, int]]:
    """Identifies the files that the data came from, whatever their names."""
    paths = data.files if isinstance(data, Corpus) else [data] if isinstance(data, Path) else []
    return {(status.st_dev, status.st_ino) for status in map(Path.stat, paths)}


def _start_alike(*both: SampleSource) -> bool:
    if not all(isinstance(data, str | Corpus) for data in both):
        return False
    first, second = (
        data.text(_COMPARED_CHARACTERS, repr) if isinstance(data, Corpus) else str(data)
        for data in both
    )
    return first.startswith(second.rstrip()) or second.startswith(first.rstrip())


def _read(path: Path) -> SampleSource:
    return path if path.suffix.lower() == ".safetensors" else Corpus(path)
