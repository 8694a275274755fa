"""Reads the records or the text of a data file as they are needed, through any compression."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from fewbits.errors import InputError

Records = Iterator[tuple[str, object]]  # each with its place in the file, for errors

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVES = ".zip", ".zst", ".zstd", ".7z", ".rar", ".lz4", ".br", ".tar", ".tgz"
_RECORDS_AT_ONCE = 256
RECORD_CHARACTERS = 100_000_000


def kind_of(file: Path) -> str:
    """Returns the file's suffix, or the one before that of its compression."""
    name = Path(file.name.lower())
    kind = Path(name.stem).suffix if name.suffix in _OPENERS else name.suffix
    if kind in _ARCHIVES:
        raise InputError(
            f"{file} is compressed as {kind}; unpack it, since fewbits reads only "
            f"{', '.join(_OPENERS)}"
        )
    return kind


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    with _OPENERS.get(file.suffix.lower(), open)(file, "rb") as stream:
        try:
            yield stream
        except UnicodeDecodeError:
            raise InputError(
                f"{file} is not UTF-8 text; save it as UTF-8 or, if it is compressed, end its name "
                f"with one of {', '.join(_OPENERS)}"
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{file} is damaged: {error}") from None


@contextmanager
def opened_text(file: Path) -> Iterator[IO[str]]:
    with _opened(file) as stream, io.TextIOWrapper(stream, "utf-8-sig") as text:
        yield text


def _lines(file: Path) -> Iterator[str]:
    with opened_text(file) as text:
        while line := text.readline(RECORD_CHARACTERS + 1):
            if len(line) > RECORD_CHARACTERS:
                raise InputError(f"{file} has a line of over {RECORD_CHARACTERS:,} characters")
            yield line


def _jsonl(file: Path) -> Records:
    for number, line in enumerate(_lines(file), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(
                f"line {number} of {file} is not one JSON value; if the whole file is one, end its "
                "name with .json"
            ) from None


def _json(file: Path) -> Records:
    """Yields the items of an array, or else each value. JSONL is often named .json too."""
    import ijson

    def values(prefix: str) -> Iterator[object]:
        with opened_text(file) as text:
            utf8 = SimpleNamespace(read=lambda size: text.read(size).encode())  # ijson takes bytes.
            try:
                yield from ijson.items(utf8, prefix, multiple_values=True, use_float=True)
            except ijson.JSONError as error:
                cause = str(error).partition("\n")[0]
                raise InputError(f"{file} is not sound JSON: {cause}") from None

    start = start_of(file)
    first = next(values("item"), None) if start.startswith("[") else None
    # An array of messages is one chat.
    is_message = isinstance(first, dict) and {"role", "from"} & {*map(str.lower, first)}
    prefix = "item" if start.startswith("[") and not is_message else ""
    for number, value in enumerate(values(prefix) if start else (), 1):
        yield f"record {number}", value


def start_of(file: Path) -> str:
    with opened_text(file) as text:
        return text.read(io.DEFAULT_BUFFER_SIZE).lstrip()


def _table(file: Path, delimiter: str) -> Records:
    csv.field_size_limit(RECORD_CHARACTERS)
    rows = csv.DictReader(_lines(file), delimiter=delimiter, restkey="", strict=True)
    try:
        for row in rows:
            if "" in row and isinstance(row[""], list):
                raise csv.Error("it has more fields than the header")
            yield f"line {rows.line_num}", row
    except csv.Error as error:
        raise InputError(f"line {rows.reader.line_num} of {file} is not sound: {error}") from None


def _columns(file: Path, kind: str) -> Records:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError(f"reading {file} needs pyarrow: pip install pyarrow") from None
    with _opened(file) as stream:
        try:
            if kind == "Parquet":
                batches = ParquetFile(stream).iter_batches(_RECORDS_AT_ONCE)
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield f"row {number}", {name: _without_nulls(x) for name, x in row.items()}
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{file} is not a sound {kind} file: {error}") from None


def _without_nulls(value: object) -> object:
    """A column gives each of its objects the keys of all, such as every tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": partial(_table, delimiter=","),
    ".tsv": partial(_table, delimiter="\t"),
    ".parquet": partial(_columns, kind="Parquet"),
    ".arrow": partial(_columns, kind="Arrow"),
}
