"""transformers models without their weights, and the ties between those weights."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import initialization

from fewbits.errors import InputError
from fewbits.modules.parameters import kept_in_float32


def model_class(config: Any) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def unquantized(config: Any) -> Any:
    config = copy.deepcopy(config)
    for each in config, config.get_text_config():
        vars(each).pop("quantization_config", None)
        vars(each).pop("compression_config", None)
    return config


def skeleton(config: Any, dtype: torch.dtype | None = None, kind: Any = None) -> Any:
    """A model's modules on the meta device, tied as the config says.

    dtype, kind: by default the dtype and the class that the config names.
    """
    kind, config = kind or model_class(config), unquantized(config)
    config.dtype = dtype or config.dtype
    try:
        with torch.device("meta"), initialization.meta_device_safe_creation_ops():
            if hasattr(kind, "from_config"):
                return kind.from_config(config, trust_remote_code=False)
            return kind._from_config(config)
    except (RuntimeError, ArithmeticError, TypeError, AssertionError) as error:
        raise InputError(f"the config of {config.name_or_path} makes no model: {error}") from None


def untied_skeleton(config: Any) -> Any:
    """In float32. Which weights are tied depends on the checkpoint as well as on the config."""
    with initialization.no_tie_weights():
        return skeleton(config, torch.float32)


def skeleton_like(model: Any) -> Any:
    """With the ties that `model` really has."""
    made = untied_skeleton(model.config)
    made.all_tied_weights_keys = real_ties(model)
    made.tie_weights(recompute_mapping=False)
    made.generation_config = getattr(model, "generation_config", None)
    return made


def real_ties(model: Any) -> dict[str, str]:
    """Each tied tensor's name, and the name of the one that it is tied to."""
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
    """Makes `config` say untied if the model's head is.

    vLLM believes the config, and drops a stored head. So does transformers, whenever it ties again.
    """
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    if declared and not real_ties(model) and not config.is_encoder_decoder:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def float32_names(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """The parameters and buffers that transformers keeps in float32 in a model of this dtype."""
    names = {*model.state_dict()}
    if dtype == torch.float32:
        return names
    kept = kept_in_float32(model, names, dtype == torch.float16)
    if type(model).__module__.startswith("transformers."):  # others may take more than a config
        built = skeleton(model.config, dtype, type(model)).state_dict()
        kept |= {name for name, tensor in built.items() if tensor.dtype == torch.float32}
    return kept
