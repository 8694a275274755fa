"""Decides where a model may be saved. This module loads neither torch nor weights."""

from pathlib import Path

from fewbits.checkpoints.sources import is_gguf, parts_of, quantization_of, read_json
from fewbits.errors import InputError

EXPORTED_BY = "fewbits_version"  # the config key that marks an exported folder


def recipe_file(output: Path, kind: str = "gguf") -> Path:
    """Returns the path of the recipe that is written with a model of this kind."""
    return output.with_suffix(".recipe.toml") if kind == "gguf" else output / "recipe.toml"


def require_replaceable(path: Path, kind: str = "fewbits") -> None:
    """Raises if saving a model of this kind to `path` would destroy anything but an earlier one."""
    if kind == "gguf":
        if path.exists() and not is_gguf(path):
            raise FileExistsError(f"{path} is not a GGUF file, so it will not be replaced")
        return
    is_taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if is_taken and not _is_ours(path, kind):
        raise FileExistsError(f"{path} is not a fewbits model, so it will not be replaced")


def require_unread(path: Path, source: Path) -> None:
    """Raises if saving to `path` would replace the file `source`, or one of its parts."""
    if path.exists() and source.is_file():
        for part in parts_of(source):
            if part.samefile(path) or part.resolve().is_relative_to(path.resolve()):
                raise InputError(f"{path} holds a file that is being read; choose another name")


def _is_ours(folder: Path, kind: str) -> bool:
    """Tells whether the folder holds a fewbits model or, when exporting, an earlier export."""
    try:
        is_exported = kind != "fewbits" and EXPORTED_BY in read_json(folder / "config.json")
        return is_exported or quantization_of(folder).get("quant_method") == "fewbits"
    except (OSError, InputError):
        return False
