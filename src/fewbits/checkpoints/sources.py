"""Finds a model in a folder, a file or the hub. This module loads neither torch nor weights."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fewbits.checkpoints import gguf_names, hub
from fewbits.checkpoints.hub import HubModel
from fewbits.checkpoints.integrity import MANIFEST
from fewbits.checkpoints.replacing import INDEX, finish_saving
from fewbits.contents.pipeline import MODULES, transformer_folder
from fewbits.errors import InputError
from fewbits.utils import limits
from fewbits.utils.files import is_inner_path
from fewbits.utils.schemas import read_json

if TYPE_CHECKING:
    from fewbits.gguf.file.reader import GgufFile

Source = str | os.PathLike[str]
_ORIGIN = "fewbits_origin"
PICKLES = ".bin", ".pt", ".pth", ".ckpt"
_KEY_ALIASES = {
    "method": "quant_method",
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
}


def is_gguf(source: Source) -> bool:
    if isinstance(source, HubModel):
        return bool(source.parts)
    path = Path(source)
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"


def gguf_file(source: Source) -> "GgufFile | None":
    """Opens a GGUF file together with its projector, or returns None for any other source."""
    if not is_gguf(source):
        return None
    from fewbits.gguf.file.pairing import Candidate, paired  # It is slow to import.

    file = open_gguf(source)
    own = gguf_names.projector_file(file.path).name
    if isinstance(source, HubModel):
        names = gguf_names.projectors(source.files, source.parts[0])
        return paired(file, (Candidate(partial(_hub_gguf, source, (x,)), True) for x in names), own)
    candidates = (
        Candidate(partial(open_gguf, path), path.name.lower() == own.lower())
        for path in projectors_beside(file.path)
    )
    return paired(file, candidates, own)


def projectors_beside(file: Path) -> list[Path]:
    with suppress(OSError):  # A folder may let its files be read, and not be listed.
        names = gguf_names.projectors((x.name for x in file.parent.iterdir()), file.name)
        return [path for name in names if (path := file.with_name(name)).is_file()]
    return []


def open_gguf(source: Source) -> "GgufFile":
    """Opens a GGUF file alone. One that is still on the hub is read from there, in ranges."""
    from fewbits.gguf.file.reader import GgufFile  # It is slow to import.

    return _hub_gguf(source, source.parts) if isinstance(source, HubModel) else GgufFile(source)


def _hub_gguf(model: HubModel, parts: Sequence[str]) -> "GgufFile":
    path = model.folder / parts[0]
    is_here = all((model.folder / part).is_file() for part in parts)
    return open_gguf(path) if is_here else _remote_gguf(model, path)


@lru_cache(maxsize=8)
def _remote_gguf(model: HubModel, path: Path) -> "GgufFile":
    """path: Tells apart the commits of one name."""
    from fewbits.gguf.file.reader import GgufFile

    root = Path(model.name.repository)
    return GgufFile(
        root / path.relative_to(model.folder),
        lambda part, *span: model.read(part.relative_to(root).as_posix(), *span),
    )


def remember_origin(model: Any) -> None:
    """Notes where a model's files are, since `name_or_path` may depend on the working directory."""
    if (name := origin_of(model)) == model.name_or_path and name and Path(name).exists():
        vars(model)[_ORIGIN] = name, Path(name).absolute()


def give_plain_name(model: Any) -> None:
    """Moves a hub model's commit out of `name_or_path`, which other libraries write to YAML."""
    if isinstance(source := model.name_or_path, HubModel):
        model.name_or_path = model.config.name_or_path = name = str.__str__(source)
        vars(model)[_ORIGIN] = name, source


def origin_of(model: Any) -> str:
    """Returns the source that a model came from, which is empty if it has none."""
    name = getattr(model, "name_or_path", "") or ""
    known, path = vars(model).get(_ORIGIN, (None, None))
    return str(path if known == name else name)


class Place(NamedTuple):
    """Where a model is."""

    source: str  # what it is to be read from
    name: str  # its name on the hub or its absolute path
    files: Path  # its folder or file, which for a hub model may be still to be downloaded


def locate(source: Source) -> Place:
    """Finds a model, after completing any save that a kill interrupted.

    A hub model's source is a `HubModel`, so all that is read from it comes from one commit.
    """
    if model := on_hub(source):
        return Place(model, model, model.path)
    if (path := Path(source)).is_dir():
        finish_saving(path)
        inner = path if (path / "config.json").exists() else transformer_folder(path)
        folder = inner.resolve()
        return Place(os.fspath(source if inner == path else inner), str(folder), folder)
    file = path.parent.resolve() / path.name  # A split file's parts lie beside its link.
    return Place(os.fspath(source), str(file), file)


def on_hub(source: Source) -> HubModel | None:
    """Resolves a name unless that has been done. Returns None for a path, even to a lost file."""
    if isinstance(source, HubModel):
        return source
    if not isinstance(source, str) or Path(source).exists():
        return None
    name = hub.parse(source)
    return None if _names_file(source) and not (name and name.choice) else hub.resolve(source)


def downloaded_from_hub(source: Source) -> HubModel | None:
    """Does what `on_hub` does, but asks about no name that the cache lacks.

    A model that was built in memory may have any name.
    """
    return on_hub(source) if local_folder(source) else None


def _names_file(source: Source) -> bool:
    return Path(source).suffix.lower() in (".gguf", ".safetensors")


def located(source: Source) -> str:
    """Returns where a model is to be read from."""
    return locate(source).source


def checked(place: Place) -> Place:
    """Does what `check_source` does, which downloads a hub model's config."""
    check_source(place.source)
    return place


def local_folder(source: Source) -> Path | None:
    """Returns a model's folder, or its folder in the hub's cache, without using the network."""
    if isinstance(source, HubModel):
        return None if source.parts else source.folder
    if not source or Path(source).exists() or not isinstance(source, str):
        return Path(source) if source and Path(source).is_dir() else None
    folder = hub.cached_folder(source)
    return folder if folder and (folder / "config.json").is_file() else None


def check_source(source: Source) -> None:
    """Raises unless `source` is a GGUF file, a folder with a config, or a hub id that has one."""
    path = Path(source := on_hub(source) or source)
    if is_gguf(source):
        return
    if path.is_dir() and not (path / "config.json").is_file():
        if (path / "adapter_config.json").is_file():
            raise FileNotFoundError(
                f"{source} has no config.json, only a PEFT adapter; merge it into its base model "
                "with merge_and_unload, and save the result"
            )
        found = _model_within(path)
        raise FileNotFoundError(f"{source} has no config.json; give {found or 'a model folder'}")
    if path.is_file():
        raise NotADirectoryError(
            f"{source} is a file, and not GGUF; give the folder that holds config.json"
        )
    if not path.exists() and _names_file(path):
        raise FileNotFoundError(f"there is no file {source}")
    _check_counts(read_json(_config_file(source)), source)


def _config_file(source: Source) -> Path:
    """Returns the path of a model's config.json, downloading it if need be."""
    if Path(source).is_dir():
        return Path(source, "config.json")
    if (model := on_hub(source)) is None:
        raise FileNotFoundError(f"there is no folder {source}")
    if path := model.download("config.json"):
        return path
    if MODULES in model.files:
        raise FileNotFoundError(
            f"{source} keeps its config.json in a subfolder; download it and give the folder"
        )
    raise FileNotFoundError(f"{source} has no config.json; give a model that transformers saved")


def require_reachable(source: Source, *names: str) -> None:
    """Raises if a hub model may have one of these files, but it could not be downloaded.

    Call it before saying that a model lacks them.
    """
    if (model := on_hub(source)) and not model.parts:
        for name in names:
            model.download(name)


def _check_counts(config: dict[str, Any], source: Source) -> None:
    """Raises if a config claims more layers than any real model has."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            _check_counts(value, source)
        elif key.endswith(("layers", "n_layer")) and type(value) is int and value > limits.LAYERS:
            raise InputError(f"the config of {source} claims {value:,} for {key}")


def quantization_of(source: Source) -> dict[str, Any]:
    """Returns a model's quantization_config with its keys normalized, or {} if it has none."""
    path = _config_file(source)
    settings = _settings_in_config(read_json(path)) if path.is_file() else None
    if settings is None:
        return _settings_in_own_file(source) if Path(source).is_dir() else {}
    if not isinstance(settings, dict):
        raise InputError(f"the quantization_config of {source} is not a JSON object")
    is_older = "load_in_4bit" in settings or "load_in_8bit" in settings
    settings = _normalize_keys(settings, "bitsandbytes" if is_older else "an unnamed method")
    # GPTQModel goes by the file, which may say what transformers leaves out of the config.
    is_partial = settings["quant_method"] in ("gptq", "awq")
    return _settings_in_own_file(source) | settings if is_partial else settings


def _settings_in_config(config: dict[str, Any]) -> Any:
    """Returns the quantization settings in a config or in its text config, or None."""
    # MLX names no method, and its quantization_config, if it has one, repeats this key.
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys():
        return mlx | {"quant_method": "mlx"}
    text = config.get("text_config")
    for each in config, text if isinstance(text, dict) else {}:
        if (settings := each.get("quantization_config")) is not None:
            return settings
        # compressed-tensors once used this key, also for pruned models whose weights are plain.
        older = each.get("compression_config")
        if isinstance(older, dict) and older.get("config_groups"):
            return older | {"quant_method": "compressed-tensors"}
    return None


def _settings_in_own_file(source: Source) -> dict[str, Any]:
    """Returns the settings that GPTQ's and AWQ's tools write to a file beside the config."""
    for name in "quantize_config.json", "quant_config.json":
        if path := file_of(source, name):
            settings = read_json(path)
            if settings.keys() & {"quant_method", "method", "bits", "w_bit", "wbits"}:
                return _normalize_keys(settings, "awq" if "w_bit" in settings else "gptq")
    return {}


def _normalize_keys(settings: dict[str, Any], method: str) -> dict[str, Any]:
    """Adds the usual name of each aliased key. `method` is the default for quant_method."""
    aliased = {new: settings[old] for old, new in _KEY_ALIASES.items() if old in settings}
    settings = aliased | settings
    return settings | {"quant_method": str(settings.get("quant_method", method)).lower()}


def weight_files(source: Source) -> list[Path]:
    """Returns the paths of a model's safetensors or GGUF files, downloading them if need be."""
    source = on_hub(source) or source
    if isinstance(source, HubModel) and source.parts:
        paths = [_shard(source, name) for name in source.parts]
        if (file := gguf_file(source)) and file.projector:
            root = source.folder if file.projector.path.is_absolute() else source.name.repository
            paths.append(_shard(source, file.projector.path.relative_to(root).as_posix()))
        return paths
    if is_gguf(source):
        return parts_of(source)
    config = file_of(source, "config.json")
    if config and (chosen := read_json(config).get("transformers_weights")):
        name = _checked_shard_name(config, str(chosen).removesuffix(".index.json"))
        names = [name] if name == chosen else shard_names(_shard(source, str(chosen)))
        return [_shard(source, name) for name in names]
    if whole := file_of(source, "model.safetensors"):
        return [whole]
    if index := file_of(source, INDEX):
        return [_shard(source, name) for name in shard_names(index)]
    found = sorted(Path(source).glob("*.safetensors"))
    if found and not any(re.search(r"-\d+-of-\d+\.", path.name) for path in found):
        return found
    require_reachable(source, *([INDEX] if found else ["model.safetensors", INDEX]))
    if found:
        return found
    if within := _model_within(Path(source)):
        raise FileNotFoundError(f"{source} has no safetensors; give {within}")
    raise FileNotFoundError(
        f"{source} has no safetensors, and fewbits never opens pickled weights; "
        "save it again with save_pretrained"
    )


def _model_within(folder: Path) -> Path | None:
    """Returns one of the models in a folder that holds several, such as a model's sizes."""
    subfolders = (path.parent for path in folder.glob(f"*/{MANIFEST}"))
    return min([*folder.glob("*.gguf"), *subfolders], default=None)


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map")
    return [_checked_shard_name(index, name) for name in sorted(set(map(str, shards.values())))]


def _checked_shard_name(listing: Path, name: str) -> str:
    """Returns a shard's name from the file `listing`, and raises unless it is safe to open."""
    if not is_inner_path(name):
        raise InputError(f"{listing} names the shard {name!r}, which is outside its folder")
    if not name.endswith(".safetensors"):
        raise InputError(f"{listing} names the shard {name!r}, which is not safetensors")
    return name


def _shard(source: Source, name: str) -> Path:
    if found := file_of(source, name):
        return found
    require_reachable(source, name)
    raise FileNotFoundError(f"{source} lacks its shard {name}; download it again")


def file_of(source: Source, name: str) -> Path | None:
    """Returns the path of one of a model's files, or None if it is not to be had."""
    if (model := on_hub(source)) is None:
        return Path(source, name) if Path(source, name).is_file() else None
    return model.download(name) if name in model.files else None


def parts_of(file: Source) -> list[Path]:
    """Returns the parts of a GGUF file and its projector, or else the file itself."""
    return whole.paths if (whole := gguf_file(file)) else [Path(file)]


def whole_gguf(source: Source) -> "GgufFile":
    """Opens a GGUF file alone to read its weights, downloading it if need be."""
    for name in source.parts if isinstance(source, HubModel) else ():
        _shard(source, name)
    return open_gguf(source)


def weight_bytes(source: Source) -> int:
    return sum(file.stat().st_size for file in weight_files(source))
