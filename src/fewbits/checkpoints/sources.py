"""Checks on where a model is said to be. These are quick: they load neither torch nor weights."""

import json
import os
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)


def check_source(source: str | os.PathLike[str]) -> None:
    """Raises unless `source` is a folder with a config, or a hub id that has one."""
    path = Path(source)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{source} has no config.json; give a model's folder")
        return
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the folder that holds config.json")
    no_folder = f"there is no folder {source}"
    if not isinstance(source, str):
        raise FileNotFoundError(no_folder)
    try:
        hf_hub_download(source, "config.json")
    except HFValidationError:
        raise FileNotFoundError(f"{no_folder}; give a folder or a hub id") from None
    except GatedRepoError:
        raise PermissionError(
            f"{source} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from None
    except LocalEntryNotFoundError:
        raise FileNotFoundError(
            f"{no_folder}, and the hub did not serve a model of that name; "
            "check the name and the connection"
        ) from None
    except (HfHubHTTPError, EntryNotFoundError):
        raise FileNotFoundError(
            f"{no_folder}, and the hub has no such model; check the name, or log in"
        ) from None


def require_replaceable(folder: Path) -> None:
    """Raises unless saving a model there would destroy at most an earlier one."""
    is_taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if is_taken and not _is_saved_model(folder):
        raise FileExistsError(f"{folder} is not a fewbits model, so it will not be replaced")


def _is_saved_model(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return bool(config["quantization_config"]["quant_method"] == "fewbits")
    except (OSError, ValueError, KeyError, TypeError):
        return False
