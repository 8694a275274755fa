"""Skeletons: transformers models on the meta device, which have structure but no values."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from fewbits.compat.transformers_converters import meta_device_safe_creation_ops, no_tie_weights
from fewbits.compat.transformers_loading import build_from_config
from fewbits.errors import InputError
from fewbits.modules.carried import carried_of, set_carried
from fewbits.modules.parameters import kept_in_float32


def model_class(config: Any) -> Any:
    """Returns the class that the config names, or else the Auto class that suits it."""
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def unquantized(config: Any) -> Any:
    """Returns a copy of the config without its quantization settings."""
    config = copy.deepcopy(config)
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)
        vars(each).pop("compression_config", None)
    return config


def skeleton(config: Any, dtype: torch.dtype | None = None, kind: Any = None) -> Any:
    """Builds the model on the meta device, with its weights tied as the config says.

    The dtype and the class (`kind`) default to those that the config names.
    """
    kind, config = kind or model_class(config), unquantized(config)
    config.dtype = dtype or config.dtype
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            return build_from_config(kind, config)
    except (RuntimeError, ArithmeticError, TypeError, AssertionError) as error:
        raise InputError(f"the config of {config.name_or_path} makes no model: {error}") from None


def untied_skeleton(config: Any) -> Any:
    """Builds a float32 skeleton with no ties, since those also depend on the checkpoint."""
    with no_tie_weights():
        return skeleton(config, torch.float32)


def skeleton_like(model: Any) -> Any:
    """Builds a skeleton with the ties that `model` really has, and with its carried tensors."""
    made = untied_skeleton(model.config)
    made.all_tied_weights_keys = real_ties(model)
    made.tie_weights(recompute_mapping=False)
    made.generation_config = getattr(model, "generation_config", None)
    set_carried(made, carried_of(model))
    return made


def real_ties(model: Any) -> dict[str, str]:
    """Maps the name of each tied tensor to the name of the tensor that it is tied to."""
    state, declared = model.state_dict(keep_vars=True), model.all_tied_weights_keys
    return {a: b for a, b in declared.items() if a in state and state[a] is state.get(b)}


def own_config(model: Any) -> Any:
    """Gives the model a copy of its config, which other models may share, and returns that."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(held := vars(module).get("config")) in copies:
            module.config = copies[id(held)]
    return config


def declare_real_ties(model: Any, config: Any) -> None:
    """Makes `config` say that the head is untied, if the model's head is.

    Otherwise vLLM would drop the stored head, and so would transformers whenever it ties again.
    """
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    if declared and not real_ties(model) and not config.is_encoder_decoder:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def float32_names(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """Returns the parameters and buffers that transformers keeps in float32 beside this dtype."""
    names = {*model.state_dict()}
    if dtype == torch.float32:
        return names
    kept = kept_in_float32(model, names, dtype == torch.float16)
    # Some layers ask for float32 in their constructors. A user's subclass cannot be built to find
    # out, since it may take more arguments than a config.
    if type(model).__module__.startswith("transformers."):
        built = skeleton(model.config, dtype, type(model)).state_dict()
        kept |= {name for name, tensor in built.items() if tensor.dtype == torch.float32}
    return kept
