"""Loading a transformers model from a folder, a GGUF file or the hub."""

import copy
from dataclasses import replace
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from fewbits.checkpoints import embedding, headers, sources
from fewbits.checkpoints.companions import check_companions, folder_with
from fewbits.checkpoints.hub import HubModel
from fewbits.checkpoints.outputs import EXPORTED_BY
from fewbits.checkpoints.sources import Source
from fewbits.contents.listing import wrong_shape
from fewbits.errors import InputError
from fewbits.gguf.model.config import config_of
from fewbits.inference.prepare import settle_rounding
from fewbits.kernels.base.memory import contiguous_allocations
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.models import foreign
from fewbits.models.carrying import carry
from fewbits.models.hf_quantizer import METHOD, FewbitsConfig, recipe_of, record
from fewbits.models.mlx.architectures import language_config
from fewbits.models.placing import load_generation_config, require_all
from fewbits.models.stored import opened, quant_method
from fewbits.modules import meta_model
from fewbits.modules.parameters import parameter_refs
from fewbits.modules.plan import activations_of, arithmetic_for, settle_arithmetic
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.checks import require_cache
from fewbits.tensors.core.devices import as_device
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import set_arithmetic


def load_model(
    source: Source, device: object = None, compute: object = None, *, kv_cache: object = None
) -> Any:
    """Loads an ordinary transformers model from a folder, a hub id or a GGUF file.

    A hub id may end in `@REVISION`, and in `:Q4_K_M` to choose one of a repository's GGUF files.

    A model that is not quantized loads as it is, in float32 on a CPU. A model that another program
    quantized keeps its codes and scales, and multiplies as `compute="auto"` does, or as its config
    says if the integer kernel can do that.

    If a model has the usual compute and activations of the kind of device that quantized it, any
    other kind gives it its own usual ones.

    Args:
        compute: Replaces the saved choice. "auto" chooses again for `device`, and "none" rounds
            nothing.
        kv_cache: Replaces the saved format of the KV cache. "none" is the activations' dtype.
    """
    target = as_device(device or "cpu")
    wanted = None if compute is None else Recipe(compute=compute)
    cache_format = Recipe(kv_cache=kv_cache).kv_cache
    config = load_config(source := sources.located(source))
    if wanted and not is_quantized(config):
        raise InputError(f"{source} is not quantized, so it has no compute to change")
    dtype: object = "auto" if is_quantized(config) or target.type != "cpu" else torch.float32
    if (not wanted or wanted.compute == "auto") and _suits_another_device(config, target):
        wanted = Recipe(activations=activations_of(Recipe(), target))
        dtype = TORCH_DTYPES[activations_of(wanted, target)]
    rounding = foreign.Rounding("auto", target, "never" if wanted else "if fast")
    model = _load(source, config, dtype, rounding)
    sources.give_plain_name(model)
    if wanted:
        _change_compute(model, wanted, target)
    if kv_cache is not None:
        require_cache(model)
    if (wanted or kv_cache is not None) and model.can_generate():
        saved = model.config.quantization_config if is_quantized(config) else None
        changed = recipe_of(saved) if saved else Recipe(None, None)
        changed = changed if kv_cache is None else replace(changed, kv_cache=cache_format)
        settle_rounding(model, changed)
        if saved:
            record(saved, changed, getattr(saved, "device", "cpu"))
    return model if target.type == "cpu" else model.to(target)


def _suits_another_device(config: Any, device: torch.device) -> bool:
    """Tells whether a saved recipe has what "auto" gives on some other kind of device."""
    if not is_quantized(config) or is_foreign(config):
        return False
    settings = FewbitsConfig(**config.quantization_config)
    saved, was_on_cpu = recipe_of(settings), not hasattr(settings, "device")
    if was_on_cpu == (device.type == "cpu") or saved.accumulate:
        return False
    automatic, other = Recipe(saved.weights), torch.device("cpu" if was_on_cpu else "cuda")
    usual = settle_arithmetic(automatic, saved.weights or saved.embeddings, other).compute
    is_usual = saved.compute in (usual, usual and replace(usual, fold=False))  # 0.2.0 never folded.
    return is_usual and saved.activations == activations_of(automatic, other)


def load_original(
    source: Source, config: Any, device: torch.device, dtype: torch.dtype = torch.float32
) -> Any:
    """Loads a float model, with gradients off."""
    return _load(source, copy.deepcopy(config), dtype).to(device).requires_grad_(False)


def load_as_stored(source: Source, device: torch.device, compute: object = "auto") -> Any:
    """Loads like `load_model`, but quantizes activations as a foreign checkpoint says, even slowly.

    compute: For the layers of a foreign checkpoint that says nothing.
    """
    config = load_config(source)
    if not is_foreign(config):
        return load_model(source, device)
    model = _load(source, config, torch.float32, foreign.Rounding(compute, device, "always"))
    return model if device.type == "cpu" else model.to(device)


def load_to_convert(source: Source, compute: object) -> Any:
    """Does as `load_as_stored` on the CPU, but keeps the arithmetic that a GPU chose."""
    config, cpu = load_config(source), torch.device("cpu")
    if not _suits_another_device(config, cpu):
        return load_as_stored(source, cpu, compute)
    sources.give_plain_name(model := _load(source, config, "auto"))
    return model


def load_skeleton(source: Source, config: Any) -> Any:
    """Returns the model without its weights, so that a command can check its plan beforehand."""
    # transformers would load an adapter beside the weights, but streaming would leave it out.
    if not sources.is_gguf(source) and sources.file_of(source, "adapter_config.json"):
        raise InputError(
            f"{source} holds a PEFT adapter beside its weights; merge the two with "
            "merge_and_unload and save the result, or move adapter_config.json away"
        )
    skeleton = meta_model.skeleton(config)
    load_generation_config(skeleton, source)
    return skeleton


def _load(
    source: Source, config: Any, dtype: object, rounding: foreign.Rounding | None = None
) -> Any:
    """Loads any kind of checkpoint onto the CPU."""
    with opened(source, config) as stored:
        if is_foreign(config):
            assert rounding is not None
            with headers.reading(source), contiguous_allocations():
                model = foreign.assembled(source, config, stored, rounding)
        else:
            model = _from_pretrained(source, config, dtype)
        carry(model, stored.carried, stored.read)
    if isinstance(source, HubModel):  # transformers has named it after its folder in the cache.
        model.name_or_path = model.config.name_or_path = source
    sources.remember_origin(model)
    return model


def _from_pretrained(source: Source, config: Any, dtype: object) -> Any:
    """Calls `from_pretrained`, and turns what it would only log into errors."""
    others = "generation_config.json", "adapter_config.json", "adapter_model.safetensors"
    try:
        model, report = meta_model.model_class(config).from_pretrained(
            folder_with(source, *others),
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Mismatches get a clearer error below.
        )
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise InputError(
            f"some tensors of {source} that transformers joins into one, such as a layer's "
            "experts, are missing or of the wrong shapes"
        ) from None
    for mismatch in sorted(report["mismatched_keys"]):
        raise wrong_shape(*mismatch)
    require_all(model, report["missing_keys"], source)
    return model


def _change_compute(model: Any, wanted: Recipe, device: torch.device) -> None:
    saved = model.config.quantization_config
    recipe = replace(own := recipe_of(saved), compute=wanted.compute)
    for ref in parameter_refs(model):
        if isinstance(weight := ref.parameter, Tensor):
            set_arithmetic(weight, arithmetic_for(ref, recipe, weight.format, device))
    compute = settle_arithmetic(recipe, recipe.weights, device).compute
    settled = replace(recipe, compute=compute, activations=wanted.activations or own.activations)
    record(saved, settled, device.type)


def load_config(source: Source) -> Any:
    """Reads a model's config, and refuses a quantization method that fewbits cannot read."""
    sources.check_source(source := sources.on_hub(source) or source)
    if file := sources.gguf_file(source):
        try:
            with headers.reading(source):
                config = config_of(file)
        except StrictDataclassError as error:
            raise InputError(f"cannot use the config of {source}: {error}") from None
        config.name_or_path = source
        return config
    settings = sources.quantization_of(source)
    method = settings.get("quant_method")
    if method not in (None, METHOD, *headers.FINDERS):
        raise InputError(
            f"{source} is quantized with {method}; "
            f"fewbits reads {', '.join(headers.FINDERS)} and GGUF"
        )
    with headers.reading(f"the config of {source}"):
        headers.require_known_settings(settings)
        if method == METHOD:
            FewbitsConfig(**settings)
    try:
        config = AutoConfig.from_pretrained(folder_with(source), trust_remote_code=False)
    except (ValueError, TypeError, ArithmeticError, StrictDataclassError) as error:
        is_own_code = "trust_remote_code" in str(error)
        cause = "it needs code of its own, which fewbits never runs" if is_own_code else error
        raise InputError(f"cannot use the config of {source}: {cause}") from None
    if method == METHOD or hasattr(config, EXPORTED_BY):
        check_companions(source)
    if method == "mlx":
        with headers.reading(source):
            config = language_config(config)
    config.name_or_path = source
    if settings:
        config.quantization_config = settings
    embedding.drop_head(config, source)
    return config


def saved_recipe(source: Source, config: Any, device: torch.device) -> Recipe:
    """Returns the recipe that fewbits quantized this model with, as `device` would run it."""
    if is_foreign(config):
        raise InputError(
            f"the config of {source} holds no fewbits recipe; give --weights, or see its size with "
            "`fewbits inspect`"
        )
    saved = recipe_of(FewbitsConfig(**config.quantization_config))
    if _suits_another_device(config, device):
        return replace(saved, compute="auto", activations=None)
    return saved


def is_quantized(config: Any) -> bool:
    return quant_method(config) is not None


def is_foreign(config: Any) -> bool:
    """Tells whether another program quantized the model."""
    return quant_method(config) not in (None, METHOD)
