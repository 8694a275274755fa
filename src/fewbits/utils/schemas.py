"""Checking the structure of a file's metadata before any code relies on it.

A schema is one of these:

    int, float, str, bool, list, dict   a value of that type; an integer also counts as a float
    None, "text"                        exactly that value
    (a, b)                              either schema
    [a]                                 a list of values that fit `a`; [a, b] is a pair
    {"key": a, "other!": b, str: c}     an object; `other` is required, and other keys fit `c`
"""

import json
import math
from typing import Any

from fewbits.errors import InputError


def parse_json(text: str | bytes, schema: Any, name: str) -> Any:
    """Parses JSON and checks it against `schema`. Errors call the document `name`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"its metadata is damaged: {name} is not JSON") from None
    require_schema(document, schema, name)
    return document


def require_schema(value: object, schema: Any, name: str) -> None:
    """Raises if `value` does not fit `schema`. Errors call the value `name`."""
    if mismatch := _mismatch(value, schema, name):
        raise InputError(f"its metadata is damaged: {mismatch}")


def _mismatch(value: object, schema: Any, name: str) -> str | None:
    """Describes the first place where `value` does not fit `schema`, or returns None."""
    if isinstance(schema, tuple):
        mismatches = [_mismatch(value, each, name) for each in schema]
        return mismatches[0] if all(mismatches) else None
    if isinstance(schema, dict) and isinstance(value, dict):
        return _mismatch_in_object(value, schema, name)
    if isinstance(schema, list) and isinstance(value, list) and len(schema) in (1, len(value)):
        found = (_mismatch(x, schema[i % len(schema)], f"{name}[{i}]") for i, x in enumerate(value))
        return next(filter(None, found), None)
    return None if _fits_leaf(value, schema) else f"{name} cannot be {value!r:.60}"


def _fits_leaf(value: object, schema: Any) -> bool:
    if schema is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is schema if isinstance(schema, type) else bool(value == schema)


def _mismatch_in_object(value: dict[str, Any], schema: dict[Any, Any], name: str) -> str | None:
    for key in schema:
        if isinstance(key, str) and key.endswith("!") and key[:-1] not in value:
            return f"{name} lacks {key[:-1]}"
    for key, item in value.items():
        known = next((each for each in (key, f"{key}!", str) if each in schema), None)
        if known and (mismatch := _mismatch(item, schema[known], f"{name}.{key}".lstrip("."))):
            return mismatch
    return None
