"""Reading text of a bounded size, and writing files so that a kill loses nothing."""

import glob
import io
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from fewbits.errors import InputError

WORKING = ".fewbits-"  # how the names of fewbits' temporary files start, within a model's folder
BACKUP = ".bak"
_LOCK = ".lock"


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


def is_inner_path(name: str) -> bool:
    """Tells whether a relative path from a file stays within its folder, on every system."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not (path.is_absolute() or ".." in path.parts or ":" in name or "\0" in name)


class FileStamp(NamedTuple):
    """What changes when a file is written or replaced. No program can set the time `changed`."""

    size: int
    modified: int
    changed: int
    inode: int


def file_stamp(stat: os.stat_result) -> FileStamp:
    return FileStamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def is_taken(path: Path) -> bool:
    """Tells whether `path` is a file, or a folder with more in it than an unfinished save."""
    if not path.is_dir():
        return path.exists()
    return any(not each.name.startswith(WORKING) for each in path.iterdir())


def require_free(path: Path, overwrite: bool) -> None:
    if not overwrite and is_taken(path):
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")


@contextmanager
def locked(file: Path, timeout: float = -1) -> Iterator[None]:
    """Holds a lock, which the system releases if the process dies, and then removes its file."""
    from filelock import FileLock  # It is slow to import.

    with FileLock(file, timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there the lock removes its own file.
                file.unlink()


def beside(path: Path, purpose: str) -> Path:
    """Returns the hidden path, beside `path`, of something temporary that belongs to it."""
    path = path.resolve()
    return path.with_name(f".{path.name}{WORKING}{purpose}")


@contextmanager
def scratch_folder(prefix: Path) -> Iterator[Path]:
    """Yields a new folder whose path starts with `prefix`, and removes it afterwards.

    A lock beside it shows that it is in use, so that what a killed process left can be removed.
    """
    remove_abandoned(prefix)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    folder = prefix.with_name(prefix.name + secrets.token_hex(4))
    with locked(folder.with_name(folder.name + _LOCK)):
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(prefix: Path) -> bool:
    """Removes the scratch folders of dead processes, and tells whether that leaves none."""
    are_gone = True
    for lock in prefix.parent.glob(f"{glob.escape(prefix.name)}{'[0-9a-f]' * 8}{_LOCK}"):
        try:
            with locked(lock, timeout=0):
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
        except OSError:  # Its process holds the lock, or is another user's.
            are_gone = False
    return are_gone


@contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path at which to create a file, and then renames that to `path`."""
    require_free(path, overwrite)
    with scratch_folder(beside(path, "saving-")) as staging:
        yield (new := staging / "new")
        finish_files(staging, replaces=path.exists())
        require_free(path, overwrite)
        new.replace(path.resolve())


def finish_files(folder: Path, replaces: bool) -> None:
    """Gives new files the usual mode, as safetensors lets only the owner read its own.

    If they are to replace others, they are also flushed, so that a power cut cannot take both.
    """
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(folder.stat().st_mode & 0o666)
        if replaces:
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def set_aside(path: Path, *, by_copying: bool = False) -> None:
    """Keeps what is at `path` under a new name that ends in .bak, and warns of that."""
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}{BACKUP}" for number in count(1))
    backup = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    if by_copying:
        shutil.copy2(path, backup, follow_symlinks=False)
    else:
        path.rename(backup)
    warnings.warn(
        f"{path} may hold changes of yours, so it is kept as {backup.name}; "
        "the new model does not use it",
        stacklevel=2,
    )
