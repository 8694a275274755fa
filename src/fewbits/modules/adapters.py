"""Letting PEFT save and load adapters that cover packed weights.

PEFT writes whole layers beside its adapters: those in `modules_to_save`, and embeddings that have
an adapter or were resized. It hands them straight to safetensors, which takes only plain tensors.
"""

import re
from typing import Any

import torch
from torch import nn

from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.torch_ops.unfreezing import unpack

_HAS_HOOKS = "has_fewbits_adapter_hooks"
_TRAINED_COPY = "modules_to_save."
_PEFT_PREFIX = re.compile(r"^base_model\.|modules_to_save\.|(base_layer|original_module)\.$")


def support_adapters(model: Any) -> None:
    """Adds state dict hooks to the modules with packed weights. They act only under PEFT."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for module in model.modules():
        is_packed = any(isinstance(p, Tensor) for p in module.parameters(recurse=False))
        if is_packed and not hasattr(module, _HAS_HOOKS):
            setattr(module, _HAS_HOOKS, True)
            is_table = module is head or isinstance(module, nn.Embedding)
            module.register_state_dict_post_hook(_save_table if is_table else _save_copy)
            module.register_load_state_dict_pre_hook(_load)


def _under_peft(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Returns the module's packed weights by key, or none unless the prefix is one of PEFT's."""
    parameters = module.named_parameters(recurse=False) if _PEFT_PREFIX.search(prefix) else ()
    return {prefix + name: each for name, each in parameters if isinstance(each, Tensor)}


def _save_copy(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Dequantizes a weight in the state dict if it is PEFT's trainable copy of a layer."""
    if _TRAINED_COPY in prefix:
        _save_table(module, state, prefix, _)


def _save_table(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Dequantizes the embeddings or the head in the state dict of a PEFT model."""
    state |= {key: w.detach().dequantize() for key, w in _under_peft(module, prefix).items()}


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Loads trained values exactly, by unpacking the weight that would round them."""
    for key, weight in _under_peft(module, prefix).items():
        given = state.get(key)
        if given is None or isinstance(given, Tensor) or given.shape != weight.shape:
            continue
        if torch.equal(given.to(weight.device, weight.dtype), weight):
            state[key] = weight.detach()
        else:
            unpack(weight, f"an adapter replaces {key}")
