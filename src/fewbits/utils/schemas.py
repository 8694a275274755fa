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
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"its metadata is damaged: {name} is not JSON") from None
    require_schema(document, schema, name)
    return document


def require_schema(value: object, schema: Any, name: str) -> None:
    if fault := _fault(value, schema, name):
        raise InputError(f"its metadata is damaged: {fault}")


def _fault(value: object, schema: Any, name: str) -> str | None:
    if isinstance(schema, tuple):
        faults = [_fault(value, each, name) for each in schema]
        return faults[0] if all(faults) else None
    if isinstance(schema, dict) and isinstance(value, dict):
        return _fault_in_object(value, schema, name)
    if isinstance(schema, list) and isinstance(value, list) and len(schema) in (1, len(value)):
        items = (_fault(x, schema[i % len(schema)], f"{name}[{i}]") for i, x in enumerate(value))
        return next(filter(None, items), None)
    return None if _is_a(value, schema) else f"{name} cannot be {value!r:.60}"


def _is_a(value: object, schema: Any) -> bool:
    if schema is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is schema if isinstance(schema, type) else bool(value == schema)


def _fault_in_object(value: dict[str, Any], schema: dict[Any, Any], name: str) -> str | None:
    for key in schema:
        if isinstance(key, str) and key.endswith("!") and key[:-1] not in value:
            return f"{name} lacks {key[:-1]}"
    for key, item in value.items():
        known = next((each for each in (key, f"{key}!", str) if each in schema), None)
        if known and (fault := _fault(item, schema[known], f"{name}.{key}".lstrip("."))):
            return fault
    return None
