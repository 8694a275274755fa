"""Reading documents and chats from text, JSONL and Parquet files, or from a folder of them."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fewbits.errors import InputError
from fewbits.utils import limits
from fewbits.utils.files import read_text, require_unicode

Chat = list[dict[str, Any]]  # messages, as a chat template takes them
Document = str | Chat

# A folder's files take turns, each giving about a window of tokens. Only the start of a corpus is
# used, and that would otherwise all come from its first file.
_TURN_CHARACTERS = 2000
_RECORDS_AT_ONCE = 256
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_WHOLE_FIELDS = "messages", "conversations", "conversation", "text", "content"
_PAIRED_FIELDS = ("prompt", "completion"), ("prompt", "response"), ("instruction", "output")


def is_corpus(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in _READERS


def read_plain(path: Path) -> str:
    """Reads a text file, without the blank lines at its end."""
    text = read_text(path, limits.TEXT_CHARACTERS)
    end = len(text.rstrip())
    return text[: text.find("\n", end) + 1 or None] if end else ""


class Corpus:
    """A file of records, or a folder. The constructor raises unless it starts with a document."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, _files_in(path) if path.is_dir() else [path]
        if not any(next(_documents(file), None) for file in self.files):
            raise InputError(f"{path} is empty; give a file of text")

    def text(self, characters: int, render: Callable[[Chat], str]) -> str:
        """Returns at least this many characters from the start, or all that there are."""
        pieces, total = [], 0
        readers = deque((file, _documents(file)) for file in self.files)
        while readers and total < characters:
            (file, reader), turn_end = readers.popleft(), total + _TURN_CHARACTERS
            for document in reader:
                try:
                    piece = document if isinstance(document, str) else render(document)
                except InputError as error:
                    raise InputError(f"{file} holds chats, but {error}") from None
                pieces.append(piece if piece.endswith("\n") else piece + "\n\n")
                if (total := total + len(piece)) >= turn_end:
                    readers.append((file, reader))
                    break
        return "".join(pieces)


def _files_in(folder: Path) -> list[Path]:
    found = []
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            is_folder = path.is_dir() and not path.is_symlink()
            found += _files_in(path) if is_folder else [path] * path.is_file()
    return found


def _documents(file: Path) -> Iterator[Document]:
    if (read := _READERS.get(file.suffix.lower())) is None:
        text, start = read_plain(file), 0
        while start < len(text):
            end = text.find("\n", start + _TURN_CHARACTERS) + 1 or len(text)
            yield text[start:end]
            start = end
        return
    for place, record in read(file):
        try:
            document = _as_document(record)
        except InputError as error:
            raise InputError(f"{place} of {file} {error}") from None
        require_unicode(json.dumps(document, ensure_ascii=False, default=str), f"{place} of {file}")
        if document.strip() if isinstance(document, str) else document:
            yield document


def _jsonl_records(file: Path) -> Iterator[tuple[str, object]]:
    # `splitlines` would also split at U+2028, which a JSON string may hold.
    for number, line in enumerate(read_text(file, limits.TEXT_CHARACTERS).split("\n"), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError):
            raise InputError(f"line {number} of {file} is not one JSON value") from None


def _parquet_records(file: Path) -> Iterator[tuple[str, object]]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError(f"reading {file} needs pyarrow: pip install pyarrow") from None
    try:
        with ParquetFile(file) as table:
            batches = table.iter_batches(_RECORDS_AT_ONCE)
            for number, row in enumerate((row for b in batches for row in b.to_pylist()), 1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not a sound Parquet file: {error}") from None


_READERS = {".jsonl": _jsonl_records, ".ndjson": _jsonl_records, ".parquet": _parquet_records}


def _as_document(record: object) -> Document:
    if isinstance(record, str):
        return record
    if isinstance(record, list):
        return [*map(_as_message, record)]
    if not isinstance(record, dict):
        raise InputError("is neither text nor a list of messages")
    fields = _lower_keys(record)
    for name in _WHOLE_FIELDS:
        if isinstance(fields.get(name), str | list):
            return _as_document(fields[name])
    for names in _PAIRED_FIELDS:
        first, second = map(fields.get, names)
        if isinstance(first, list) and isinstance(second, list):
            return _as_document(first + second)
        if isinstance(first, str) and isinstance(second, str):
            if names[1] == "completion":  # Such a prompt has its own formatting already.
                return first + second
            request = f"{first}\n\n{fields.get('input') or ''}".strip()
            return [{"role": "user", "content": request}, {"role": "assistant", "content": second}]
    if any(name in fields and fields[name] is None for name in _WHOLE_FIELDS):
        return ""
    raise InputError(
        f"has the fields {', '.join(map(repr, record)) or 'none'}; it needs text, messages, "
        "prompt and completion, or instruction and output"
    )


def _as_message(message: object) -> dict[str, Any]:
    fields = _lower_keys(message) if isinstance(message, dict) else {}
    role, content = fields.pop("from", fields.get("role")), fields.pop("value", None)
    content = fields.get("content", content)
    if not (
        isinstance(role, str) and (isinstance(content, str | list) or fields.get("tool_calls"))
    ):
        raise InputError("has a message without a role and a content")
    # Parquet gives every message the keys of all, and templates ask whether a key is there.
    others = {key: value for key, value in fields.items() if value is not None}
    return others | {"role": _ROLES.get(role.lower(), role.lower()), "content": content or ""}


def _lower_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()}
