"""Reading text of a bounded size, and writing files and folders atomically."""

import glob
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fewbits.errors import InputError


def read_text(path: Path, most: int) -> str:
    """Reads a UTF-8 file, and raises if it has more than `most` characters."""
    with path.open("rb") as file:
        return read_stream(file, path, most)


def require_unicode(text: str, what: str) -> str:
    """Returns `text`, or raises if it has a lone surrogate, which no tokenizer takes.

    JSON can escape one, and Python makes them of command-line bytes that are not UTF-8.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = ascii(text[error.start])
        raise InputError(
            f"{what} is not valid Unicode: it has the lone surrogate {found}"
        ) from None
    return text


def read_stream(stream: BinaryIO, path: object, most: int) -> str:
    """Does what `read_text` does, for an open file. `path` names it in errors."""
    try:
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
            text = file.read(most + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > most:
        raise InputError(f"{path} has over {most:,} characters, the most that fewbits reads there")
    return text


def require_free(path: Path, overwrite: bool) -> None:
    """Raises if `path` is a file or a folder with contents, unless `overwrite` is set."""
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")


@contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path at which to create a file or a folder, and then renames that to `path`."""
    require_free(path, overwrite)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=_staging_prefix(path), dir=path.parent))
    new, old = staging / "new", staging / "old"
    try:
        yield new
        _apply_default_mode(new, staging / "probe")
        require_free(path, overwrite)
        if new.is_dir() and path.is_dir():
            path.rename(old)  # A folder cannot be renamed over one that has files.
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(staging)


def _staging_prefix(path: Path) -> str:
    return f".{path.name}.fewbits-saving-"


def remove_abandoned(path: Path) -> None:
    """Removes what a killed process left half written for `path`."""
    path = path.resolve()
    for staging in path.parent.glob(f"{glob.escape(_staging_prefix(path))}*"):
        shutil.rmtree(staging)


def _apply_default_mode(written: Path, probe: Path) -> None:
    """Gives the files the mode of a new file, as safetensors lets only the owner read its own."""
    probe.touch()
    for path in written, *written.rglob("*"):
        if path.is_file():
            shutil.copymode(probe, path)
