"""The private names of transformers through which fewbits builds, loads and saves models."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

_INITIALIZED = "_is_hf_initialized"


def build_from_config(kind: Any, config: Any) -> Any:
    """Builds a model of a concrete class or an Auto class, in the dtype that the config names."""
    if hasattr(kind, "from_config"):
        return kind.from_config(config, trust_remote_code=False)
    return kind._from_config(config)


def is_initialized(parameter: torch.Tensor) -> bool:
    """Tells whether `from_pretrained` read this parameter from a checkpoint."""
    return hasattr(parameter, _INITIALIZED)


def mark_initialized(target: torch.Tensor | nn.Module) -> None:
    """Keeps transformers' weight initialization away from a parameter or a module."""
    vars(target)[_INITIALIZED] = True


def float32_patterns(model: nn.Module, is_float16: bool) -> list[str]:
    """Returns the patterns of the parameter names that a 16-bit model keeps in float32."""
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if is_float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return patterns


def finalize_loading(model: Any, settings: Any, report: Any) -> None:
    """Computes buffers and ties weights, as `from_pretrained` does after reading the tensors."""
    model._finalize_model_loading(model, settings, report)


def ignored_stored_keys(model: Any) -> set[str]:
    """Returns the patterns of the stored tensors that the model's class expects to leave out."""
    return {*(model._keys_to_ignore_on_load_unexpected or ())}


def ignore_stored_keys(model: Any, patterns: Iterable[str]) -> None:
    """Keeps `from_pretrained` from reporting these stored tensors as unexpected."""
    model._keys_to_ignore_on_load_unexpected = {*ignored_stored_keys(model), *patterns}


def is_pretrained(model: Any) -> bool:
    """Tells whether a model, or the one that it is a copy of, came from a checkpoint."""
    return getattr(model, "_weight_conversions", None) is not None


def saves_adapter(model: Any) -> bool:
    """Tells whether `save_pretrained` would write a PEFT adapter in place of the model."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def legacy_generation_config(source: str) -> Any:
    """Reads the generation settings that older models keep in their config.json."""
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(source, "config.json", _from_model_config=True)


def allow_casts_and_plain_saving(model: Any) -> None:
    """Switches off two things that transformers does to quantized or converted models.

    It would refuse `half()` and `float()`, which packed tensors support. On saving, it would also
    undo its renaming and fusing of the checkpoint's tensors, which would scramble packed bytes.
    """
    model.is_quantized = False
    model._weight_conversions = []


def experts_setting(config: Any) -> tuple[object, Callable[[object], None]]:
    """Returns a config's experts implementation and a setter, which are public only on models."""
    setter = partial(setattr, config, "_experts_implementation_internal")
    return config._experts_implementation, setter
