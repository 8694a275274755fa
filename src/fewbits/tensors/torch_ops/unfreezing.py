"""Dequantizes a parameter that is about to be trained.

The first step would widen a packed weight anyway, and optimizers and PEFT expect a plain one.
"""

import warnings
from typing import Any

import torch
from torch import nn

from fewbits.compat.torch_tensors import PARAMETER_MARK
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor


def unpack(parameter: Tensor, cause: str) -> None:
    """Turns this object itself into a plain parameter, in every module that holds it."""
    facts = f"a weight of shape {tuple(parameter.shape)} in {parameter.format}"
    plain = nn.Parameter(parameter.detach().dequantize(), parameter.requires_grad)
    vars(plain).update(parameter._attributes())
    for mark in PARAMETER_MARK, "_comes_from_weight":
        vars(plain).pop(mark, None)
    try:
        torch.utils.swap_tensors(parameter, plain)
    except RuntimeError:
        parameter._comes_from_weight = True
        warnings.warn(
            f"{cause}, but {facts} stays packed until it changes, since a view or a graph uses it",
            stacklevel=4,
        )
    else:
        warnings.warn(f"{cause}, so {facts} is unpacked to {parameter.dtype}", stacklevel=4)


def _set_requires_grad(tensor: Any, requires_grad: bool = True) -> Any:
    is_frozen_weight = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    if requires_grad and is_frozen_weight and tensor.is_floating_point():
        unpack(tensor, "it is to be trained")
    return NotImplemented


SHORTCUTS[torch.Tensor.requires_grad_] = _set_requires_grad
SHORTCUTS[torch.Tensor.requires_grad.__set__] = _set_requires_grad  # type: ignore[attr-defined]
