"""Takes out of a model's settings the paths where it once lay, which no loader reads."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fewbits.errors import InputError
from fewbits.utils.schemas import read_json


def remove_local_paths(folder: Path) -> None:
    """Rewrites those of a new folder's configs that hold one, such as a tokenizer's."""
    for path in folder.rglob("*config.json"):
        with suppress(InputError):  # A file that we only copy need not be one that we can read.
            settings = read_json(path)
            if (kept := _without_paths(settings)) != settings:
                path.write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(x) for key, x in value.items() if not _is_path(key, x)}


def _is_path(key: str, value: object) -> bool:
    if not (value and isinstance(value, str)):
        return False
    # A relative path cannot be told from a name on the hub.
    is_origin = key in ("name_or_path", "_name_or_path")
    return is_origin or (key.endswith(("_file", "_dir")) and ("/" in value or "\\" in value))
