"""Where a model may be saved. This loads neither torch nor weights."""

from pathlib import Path

from fewbits.checkpoints.sources import is_gguf, quantization_of, read_json
from fewbits.errors import InputError

EXPORTED_BY = "fewbits_version"  # in the config of a folder that was written for another runtime


def recipe_file(output: Path, kind: str = "gguf") -> Path:
    return output.with_suffix(".recipe.toml") if kind == "gguf" else output / "recipe.toml"


def require_replaceable(path: Path, kind: str = "fewbits") -> None:
    """Raises unless saving a model of that kind there would destroy at most an earlier one."""
    if kind == "gguf":
        if path.exists() and not is_gguf(path):
            raise FileExistsError(f"{path} is not a GGUF file, so it will not be replaced")
        return
    is_taken = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if is_taken and not _is_ours(path, kind):
        raise FileExistsError(f"{path} is not a fewbits model, so it will not be replaced")


def _is_ours(folder: Path, kind: str) -> bool:
    try:
        is_exported = kind != "fewbits" and EXPORTED_BY in read_json(folder / "config.json")
        return is_exported or quantization_of(folder).get("quant_method") == "fewbits"
    except (OSError, InputError):
        return False
