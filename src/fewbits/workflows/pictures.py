"""Finds the images among a user's files, and chooses which calibrate and which measure."""

from pathlib import Path
from typing import NamedTuple, TypeVar

_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif",
    ".ppm", ".pgm", ".heic", ".heif", ".jxl",  # Reading one of the last three says what to give.
}  # fmt: skip
_HELD_OUT_SHARE = 4
_T = TypeVar("_T")


class Picture(NamedTuple):
    path: Path
    caption: Path | None  # a .txt file of the same name


def pictures_among(files: list[Path]) -> tuple[list[Picture], list[Path]]:
    """Returns the images, and the files that are neither an image nor its caption."""
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    pictures = [
        Picture(file, texts.get(file.with_suffix(""), texts.get(file)))
        for file in files
        if file.suffix.lower() in _SUFFIXES
    ]
    taken = {path for picture in pictures for path in picture}
    return pictures, [file for file in files if file not in taken]


def spread(pictures: list[_T], count: int) -> list[_T]:
    """Returns up to `count`, evenly spaced, since neighbours in a folder tend to be alike."""
    count = min(count, len(pictures))
    return [pictures[(2 * i + 1) * len(pictures) // (2 * count)] for i in range(count)]


def held_out(pictures: list[Picture], most: int) -> list[Picture]:
    """Returns a quarter of the calibration images to measure on, and none if there is only one."""
    return spread(pictures, min(most, max(len(pictures) > 1, len(pictures) // _HELD_OUT_SHARE)))
