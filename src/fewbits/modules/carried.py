"""Carried tensors: those of a checkpoint that its class in transformers does not use.

Most are prediction heads, such as Qwen's `mtp.*` and DeepSeek's last layer. A model holds them
beside its parameters, on the CPU and under the checkpoint's names, so that they are saved with it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from fewbits.algorithms.methods import quantize
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor

# These tensors are neither calibrated nor measured. This format loses next to nothing without
# either, and is GGUF's Q8_0.
_GROUP = 32
CARRIED_FORMAT = as_format(f"int8:g{_GROUP}")
_ATTRIBUTE = "fewbits_carried"
_ROUTER = re.compile(r"(^|\.)(gate|router)\.")


class _Shared(dict[str, torch.Tensor]):
    """Tensors that are never changed, so that copies of a model can share them."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


def carried_of(model: nn.Module) -> Mapping[str, torch.Tensor]:
    """Returns a model's carried tensors. Each is packed, or plain in the dtype that it came in."""
    found: Mapping[str, torch.Tensor] = vars(model).get(_ATTRIBUTE, {})
    return found


def knows_carried(model: nn.Module) -> bool:
    """Tells whether fewbits has looked for such tensors, which transformers alone does not."""
    return _ATTRIBUTE in vars(model)


def set_carried(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    vars(model)[_ATTRIBUTE] = _Shared(sorted(tensors.items()))


def pack_carried(
    model: nn.Module, recipe: Recipe, formats: Mapping[str, Format] | None = None
) -> None:
    """Rounds the carried matrices to 8 bits, unless the recipe gives the model's weights more.

    formats: Gives other formats to some of them, by name.
    """
    tensors = dict(carried_of(model))
    for name, values in carried_of(model).items():
        if (format := carried_format(name, values.shape, recipe)) and _is_wide_float(values):
            tensors[name] = quantize(values, (formats or {}).get(name, format), "search")
    set_carried(model, tensors)


def carried_format(name: str, shape: Sequence[int], recipe: Recipe) -> Format | None:
    """Returns the format for a carried float tensor, or None if it stays as it is.

    Only matrices and stacks of experts are packed, and only in whole groups.
    """
    if recipe.weights is None or recipe.weights.dtype.bits > 8:
        return None
    is_matrix = len(shape) == 2 and name.endswith(".weight") and not _ROUTER.search(name)
    is_stack = len(shape) == 3 and "expert" in name
    fits = (is_matrix or is_stack) and min(shape) > 1 and shape[-1] % _GROUP == 0
    return CARRIED_FORMAT if fits else None


def _is_wide_float(values: torch.Tensor) -> bool:
    """Tells whether a tensor can be rounded. One with NaN harms nothing, so it is kept as it is."""
    if isinstance(values, Tensor) or not values.is_floating_point() or values.itemsize < 2:
        return False
    return bool(torch.stack(values.aminmax()).isfinite().all())


def carried_refs(model: Any) -> list[ParameterRef]:
    """Presents each carried tensor as the parameter of a module of its own."""
    refs = []
    for name, values in carried_of(model).items():
        path, _, attribute = name.rpartition(".")
        module = nn.Linear(1, 1, False, "meta") if attribute == "weight" else nn.Module()
        setattr(module, attribute, nn.Parameter(values, requires_grad=False))
        refs.append(ParameterRef(values, (Place(path, module, attribute),)))
    return refs


def keep_carried(model: Any, refs: list[ParameterRef]) -> None:
    """Makes the model carry the values that were set in some of its `carried_refs`."""
    if refs:
        set_carried(model, {**carried_of(model), **{x.name: x.current.detach() for x in refs}})
