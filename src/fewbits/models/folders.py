"""Saving transformers models to folders, and loading them from folders or the hub."""

import copy
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from fewbits.checkpoints.native import sort_metadata
from fewbits.checkpoints.sources import check_source, require_replaceable
from fewbits.models.kv_cache import set_cache_format
from fewbits.models.plan import require_cache, settle_arithmetic, slots
from fewbits.models.plugin import METHOD, FewbitsConfig
from fewbits.numeric.files import require_free, staged
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.devices import as_device
from fewbits.tensors.tensor import Tensor

Source = str | os.PathLike[str]
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"  # for images and sound
_TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"


def save_model(
    model: Any, folder: Source, *, tokenizer: Any = None, overwrite: bool = False
) -> None:
    """Writes the config, the tokenizer and the weights. The folder appears whole or not at all.

    tokenizer: by default the one that came with the model, if there was one.
    overwrite: replace a model that fewbits saved before. No other folder is ever replaced.
    """
    write_folder(model, folder, tokenizer, overwrite, None)


def write_folder(
    model: Any, folder: Source, tokenizer: Any, overwrite: bool, recipe: Recipe | None
) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"save_model needs a transformers model, not {type(model).__name__}; "
            "for any other, use save_tensors(model.state_dict(), path)"
        )
    if not is_quantized(model.config):
        raise ValueError("this model is not quantized; call quantize_model first")
    path = Path(folder)
    require_free(path, overwrite)
    require_replaceable(path)
    if tokenizer is None and _has_tokenizer(model.name_or_path):
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    with staged(path, overwrite) as temporary:
        try:
            model.save_pretrained(temporary)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        for file in temporary.glob("*.safetensors"):
            sort_metadata(file)
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary)
        for name in _PROCESSOR_FILES:
            if found := _find(model.name_or_path, name):
                shutil.copyfile(found, temporary / name)
        if recipe is not None:
            recipe.save(temporary / "recipe.toml")


def load_model(
    source: Source, device: object = None, compute: object = None, *, kv_cache: object = None
) -> Any:
    """An ordinary transformers model, from a folder or a hub id.

    compute: replaces the saved choice; "auto" chooses again for `device`; "none" rounds nothing.
    kv_cache: replaces the saved format of the cache; "none" is the activations' dtype.
    A model that is not quantized loads as it is, in float32 on a CPU.
    """
    target = as_device(device or "cpu")
    recipe = None if compute is None else Recipe(compute=compute)
    cache_format = Recipe(kv_cache=kv_cache).kv_cache
    config = load_config(source)
    if recipe and not is_quantized(config):
        raise ValueError(f"{source} is not quantized, so it has no compute to change")
    dtype = "auto" if is_quantized(config) or target.type != "cpu" else torch.float32
    model = _load(source, config, dtype)
    if recipe:
        _change_compute(model, recipe, target)
    if kv_cache is not None:
        require_cache(model)
        set_cache_format(model, cache_format)
        if is_quantized(config):
            saved = model.config.quantization_config
            saved.recipe = FewbitsConfig(replace(saved._as_recipe(), kv_cache=cache_format)).recipe
    return model if target.type == "cpu" else model.to(target)


def load_original(source: Source, config: Any, device: torch.device) -> Any:
    """In float32, with no gradients."""
    return _load(source, copy.deepcopy(config), torch.float32).to(device).requires_grad_(False)


def weight_files(source: str) -> list[Path]:
    """A model's safetensors, downloaded if need be. There are none if its weights are pickled."""
    optional: dict[str, Any] = {"_raise_exceptions_for_missing_entries": False}
    if whole := cached_file(source, "model.safetensors", **optional):
        return [Path(whole)]
    index = cached_file(source, "model.safetensors.index.json", **optional)
    return [*map(Path, get_checkpoint_shard_files(source, index)[0])] if index else []


def _load(source: Source, config: Any, dtype: object) -> Any:
    try:
        model, report = model_class(config).from_pretrained(
            source, config=config, dtype=dtype, output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"cannot read the weights of {source}: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{source} lacks {len(missing)} of its tensors, such as {missing[0]}")
    return model


def build(config: Any) -> Any:
    """A model of the class that the config names."""
    kind = model_class(config)
    return kind.from_config(config) if hasattr(kind, "from_config") else kind._from_config(config)


def skeleton(config: Any) -> Any:
    """A model's modules, with no values."""
    with torch.device("meta"):
        return build(copy.deepcopy(config))


def _change_compute(model: Any, wanted: Recipe, device: torch.device) -> None:
    saved = model.config.quantization_config
    recipe = replace(saved._as_recipe(), compute=wanted.compute)
    for slot in slots(model):
        if isinstance(weight := slot.parameter, Tensor):
            weight._arithmetic = slot.arithmetic(recipe, weight.format, device)
    settled = replace(recipe, compute=settle_arithmetic(recipe, recipe.weights, device).compute)
    saved.recipe = FewbitsConfig(settled).recipe


def load_config(source: Source) -> Any:
    check_source(source)
    config = AutoConfig.from_pretrained(source)
    method = _quant_method(config)
    if method not in (None, METHOD):
        raise ValueError(f"{source} is quantized with {method}, which fewbits does not read")
    return config


def load_tokenizer(source: Source) -> Any:
    if Path(source).is_dir() and not _has_tokenizer(str(source)):
        raise FileNotFoundError(f"{source} has no tokenizer; save one there with save_pretrained")
    return AutoTokenizer.from_pretrained(source)


def model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def is_quantized(config: Any) -> bool:
    return _quant_method(config) == METHOD


def _quant_method(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return None if settings is None else str(dict(settings).get("quant_method"))


def _has_tokenizer(source: str | None) -> bool:
    """transformers makes up an empty tokenizer where the files are missing."""
    return any(_find(source, name) for name in _TOKENIZER_FILES)


def _find(source: str | None, name: str) -> str | None:
    with suppress(OSError):
        return cached_file(source, name) if source else None
    return None
