"""Facts about tensors and layers that torch gives only under private names."""

from typing import Any

import torch
from torch import nn


def version_of(tensor: torch.Tensor) -> int:
    """Returns a counter that rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own parameters by name. Unlike `setattr`, the table takes any tensor."""
    return module._parameters


def parametrization_table(module: Any) -> dict[str, Any]:
    """Returns what computes each of a module's parametrized tensors, by name."""
    return module.parametrizations._modules  # type: ignore[no-any-return]
