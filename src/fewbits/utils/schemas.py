"""Metadata in files: reading and writing JSON, and checking types before code relies on them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewbits.errors import InputError
from fewbits.utils import limits
from fewbits.utils.files import read_text


def checked(value: object, kind: Any, name: str) -> Any:
    """Returns `value` as the type `kind`, or raises if it is not one. Errors call it `name`."""
    import msgspec  # `fewbits --help` has no use for it.

    try:
        return msgspec.convert(value, kind)
    except ValueError as error:
        found = "" if isinstance(value, dict | list) else f" cannot be {value!r:.60}"
        raise InputError(f"its metadata is damaged: {name}{found}: {error}") from None


def check_keys(values: Mapping[str, Any], kinds: Mapping[str, Any], prefix: str = "") -> None:
    """Raises unless each of the keys of `kinds` is absent from `values`, or has its type there."""
    for key in (key for key in kinds if key in values):
        checked(values[key], kinds[key], prefix + key)


def parse_json(text: str | bytes, kind: Any, name: str) -> Any:
    """Does what `checked` does, for a document in JSON."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    return checked(document, kind, name)


def read_json(path: Path, kind: Any = dict) -> Any:
    """Reads a JSON file of limited size, as the type `kind`."""
    return parse_json(read_text(path, limits.JSON_CHARACTERS), kind, str(path))


def write_json(path: Path, document: object) -> None:
    """Writes a JSON file, and flushes it to the disk."""
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        print(json.dumps(document, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
