"""The private names of torch's autograd, modules and DTensor that training needs."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Convolution = nn.modules.conv._ConvNd  # the base class of all convolution layers
_CAST_NODE = "ToCopyBackward0"
_LOG_SOFTMAX_NODE = "LogSoftmaxBackward"


def storage_key(x: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tensors that share memory, and does not keep it alive."""
    return StorageWeakRef(x.untyped_storage())


def is_log_softmax_output(x: torch.Tensor) -> bool:
    return x.grad_fn is not None and x.grad_fn.name().startswith(_LOG_SOFTMAX_NODE)


def comes_from_parameter(x: torch.Tensor, through: type[torch.autograd.Function]) -> bool:
    """Tells whether `x` is a parameter, a view of one, or a cast of a leaf that takes gradients.

    The autograd function `through` counts as a cast.
    """
    base = x if x._base is None else x._base
    casts = _CAST_NODE, f"{through.__name__}Backward"
    node: Any = base.grad_fn
    while node is not None and node.name() in casts:
        node = node.next_functions[0][0]
    # Only the node that accumulates a leaf's gradient has a `variable`.
    return isinstance(base, nn.Parameter) or hasattr(node, "variable")


def is_container(module: nn.Module) -> bool:
    """Tells whether a module has submodules and declares no parameter, not even a None."""
    return bool(module._modules) and not module._parameters


def weight_hooks(module: nn.Module) -> dict[str, Any]:
    """Returns the hooks of pruning and of the older weight and spectral norms, by weight name."""
    hooks = module._forward_pre_hooks.values()
    pruning = {x._tensor_name: x for x in hooks if isinstance(x, BasePruningMethod)}
    return pruning | {x.name: x for x in hooks if isinstance(x, WeightNorm | SpectralNorm)}


def forget_weight_hook(module: nn.Module, name: str, hook: object) -> None:
    """Removes such a hook, and the tensors from which it computed the weight `name`."""
    for table in (
        module._forward_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
    ):
        for key, each in [*table.items()]:
            if hook in (each, getattr(getattr(each, "hook", each), "fn", None)):
                del table[key]
    for ending in "orig", "mask", "g", "u", "v":
        module._parameters.pop(f"{name}_{ending}", None)
        module._buffers.pop(f"{name}_{ending}", None)


def forget_weight_norm_loading(module: nn.Module) -> None:
    """Removes the hook by which `parametrizations.weight_norm` loads older checkpoints."""
    for key, each in [*module._load_state_dict_pre_hooks.items()]:
        if getattr(getattr(each, "hook", each), "__name__", "") == "_weight_norm_compat_hook":
            del module._load_state_dict_pre_hooks[key]


def local_shard(dtensor: Any) -> torch.Tensor:
    """Returns this rank's shard of a DTensor. Unlike `to_local`, it bypasses autograd."""
    shard: torch.Tensor = dtensor._local_tensor
    return shard
