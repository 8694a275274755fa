"""The options that give calibration and evaluation data. Reading them does not import torch."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from typer import Option

from fewbits.cli.render.terminal import complain
from fewbits.errors import InputError
from fewbits.workflows.corpus import Corpus, Samples, SampleSource, files_at
from fewbits.workflows.pictures import Picture, pictures_among
from fewbits.workflows.records import READERS, kind_of, start_of

_COMPARED_CHARACTERS = 10_000


@dataclass(frozen=True)
class SampleOptions:
    calibration: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Calibration data: a text, JSON, JSONL, CSV or Parquet file, perhaps compressed, "
            "a folder of those or of images, or a .safetensors file of inputs. Default: text that "
            "the model writes itself.",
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
    images: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Images to measure the loss on. Default: a quarter of those in --calibration, "
            "which then do not calibrate.",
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
        if inputs and inputs.is_dir():
            raise InputError("--inputs takes a .safetensors file; for a folder, use --images")
        built_in = files("fewbits.cli") / "mixed_text.txt"
        (given, measured), (calibration, pictures) = _read(text), _read(self.calibration)
        evaluation = inputs or given or built_in.read_text(encoding="utf-8")
        measured += _images_at(self.images) if self.images else []
        if _identities(x.path for x in pictures) & _identities(x.path for x in measured):
            raise InputError(
                "the calibration images include the evaluation images, which would flatter the "
                "result; give another folder, or only --calibration to have some held out"
            )
        shared = calibration and _files(calibration) & _files(evaluation)
        if shared or _start_alike(calibration, evaluation):
            raise InputError(
                "the calibration text is the evaluation text, which would flatter the result; "
                "give another file"
            )
        limits = self.context, self.max_tokens, self.calibration_tokens
        samples = Samples(evaluation, not (given or inputs), calibration, *limits)
        return replace(samples, calibration_images=pictures, evaluation_images=measured)


def _files(data: SampleSource) -> set[tuple[int, int]]:
    paths = data.files if isinstance(data, Corpus) else [data] if isinstance(data, Path) else []
    return _identities(paths)


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Identifies files, whatever their names."""
    return {(status.st_dev, status.st_ino) for status in map(Path.stat, paths)}


def _start_alike(*both: SampleSource) -> bool:
    if not all(isinstance(data, str | Corpus) for data in both):
        return False
    first, second = (
        data.text(_COMPARED_CHARACTERS, repr) if isinstance(data, Corpus) else str(data)
        for data in both
    )
    return first.startswith(second.rstrip()) or second.startswith(first.rstrip())


def _read(path: Path | None) -> tuple[SampleSource, list[Picture]]:
    """Returns the text or the file of tensors at a path, and the images there."""
    if path is None or path.suffix.lower() == ".safetensors":
        return path, []
    pictures, others = pictures_among(files_at(path))
    if not pictures:
        return Corpus(path, others), []
    # Cameras and editors leave files of their own beside images.
    texts = [*filter(_has_text, others)]
    _warn_of_unused([file for file in others if file not in texts], "an image or text")
    return Corpus(path, texts) if texts else None, pictures


def _has_text(file: Path) -> bool:
    with suppress(InputError):
        return kind_of(file) in READERS or bool(start_of(file))
    return False


def _images_at(path: Path) -> list[Picture]:
    if not path.exists():
        raise FileNotFoundError(f"there is no folder {path}")
    pictures, others = pictures_among(files_at(path))
    if not pictures:
        raise InputError(f"{path} has no images; give a folder of JPEG, PNG or WebP files")
    _warn_of_unused(others, "an image")
    return pictures


def _warn_of_unused(unused: list[Path], wanted: str) -> None:
    if unused:
        more = f", and {len(unused) - 1} more files likewise" if len(unused) > 1 else ""
        complain(f"{unused[0]} is not {wanted}, so it is left out{more}", "warning")
