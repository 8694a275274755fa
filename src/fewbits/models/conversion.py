"""Quantizing a model in place."""

import sys
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from fewbits.algorithms.methods import quantize
from fewbits.kernels.memory import side_by_side
from fewbits.models.batches import as_batches
from fewbits.models.calibration import Track, column_importance, untracked
from fewbits.models.plan import Slot, check_recipe, settle_arithmetic, slots
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.numeric.formats import as_format
from fewbits.numeric.methods import as_method
from fewbits.numeric.names import as_dtype
from fewbits.numeric.recipes import Recipe, as_recipe
from fewbits.tensors.tensor import Cell, Tensor, wrap

Model = TypeVar("Model", bound=nn.Module)
CALIBRATION_CONTEXT = 512


def quantize_model(
    model: Model,
    recipe: object = "int4:g32",
    method: str = "search",
    calibration: object = None,
    *,
    track: Track = untracked,
) -> Model:
    """Replaces the weights of Linear, Conv1D and Embedding modules by packed ones, in place.

    recipe: a Recipe, or just the weights' format.
    calibration: inputs to the model, in any form that `evaluate` takes. With them, "search" favours
        the columns that the inputs use most.
    track: wraps each long loop, as `track(items, label)`; rich's `track` and `tqdm` both fit.

    The model is left as it was if anything fails.
    """
    recipe, method = as_recipe(recipe), as_method(method)
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    check_recipe(model, recipe)
    if calibration is not None and method == "nearest":
        raise ValueError("method='nearest' uses no calibration; pass method='search'")
    every = slots(model)
    check_values(model)
    device = every[0].parameter.device
    activations = recipe.activations or as_dtype("float32" if device.type == "cpu" else "bfloat16")
    dtype: torch.dtype = getattr(torch, activations.name)
    formats = {slot.name: slot.format_in(recipe) for slot in every}
    # A weight that is stored as the activations are stays plain, unless it must multiply otherwise.
    multiplies_plainly = settle_arithmetic(recipe, as_format(activations), device) is PLAIN
    plain = (None, as_format(activations)) if multiplies_plainly else (None,)
    chosen = [slot for slot in every if formats[slot.name] not in plain]
    importance = {} if calibration is None else _calibrate(model, chosen, calibration, track)

    packed = {}
    for slot in track(chosen, "Quantizing"):
        values = slot.parameter.detach()
        try:
            weight = quantize(
                values.T if slot.is_transposed else values,
                formats[slot.name],
                method,
                importance=importance.get(slot.name),
            )
        except ValueError as error:
            raise ValueError(f"{slot.name}: {error}") from None
        arithmetic = settle_arithmetic(recipe, weight.format, device)
        packed[slot.name] = weight.T if slot.is_transposed else weight, dtype, arithmetic
    with side_by_side():
        ready = {name: as_weight(*packed.pop(name)) for name in [*packed]}

    for slot in every:
        if slot.name in ready:
            slot.set(ready[slot.name])
        elif slot.parameter.is_floating_point() and slot.parameter.dtype != dtype:
            slot.set(slot.parameter.detach().to(dtype), slot.parameter.requires_grad)
    _convert_buffers(model, dtype)
    compute = settle_arithmetic(recipe, recipe.weights or recipe.embeddings, device).compute
    _record(model, replace(recipe, compute=compute, activations=activations), method, dtype)
    return model


def as_weight(tensor: Any, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    """Ready to multiply, and standing for a tensor of the activations' dtype."""
    return wrap(Cell(tensor._cell.encoded.tiled()), dtype, tensor._view, arithmetic)


def check_values(model: nn.Module) -> None:
    for slot in slots(model):
        values = slot.parameter.detach()
        if isinstance(values, Tensor):
            raise ValueError(
                f"{slot.name} is already quantized, to {values.format}; start from the original"
            )
        if values.is_meta:
            raise ValueError(f"{slot.name} is on the meta device; load the model's weights first")
        has_floats = values.is_floating_point() and values.numel()
        if has_floats and not torch.stack(values.aminmax()).isfinite().all():
            raise ValueError(f"{slot.name} holds NaN or infinity; the model is damaged")


def _calibrate(
    model: nn.Module, chosen: list[Slot], calibration: object, track: Track
) -> dict[str, torch.Tensor]:
    longest = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    batches = as_batches(calibration, min(CALIBRATION_CONTEXT, longest or CALIBRATION_CONTEXT))
    if not batches:
        raise ValueError("calibration is empty")
    importance = column_importance(model, chosen, batches, track)
    missed = [s.name for s in chosen if s.role == "weights" and s.name not in importance]
    if missed:
        warnings.warn(
            f"calibration never reached {len(missed)} weights, such as {missed[0]}; "
            "their columns count alike in the search",
            stacklevel=3,
        )
    return importance


def _convert_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """Buffers that are not saved, such as rotary frequencies, keep their precision."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
                setattr(module, name, buffer.to(dtype))


def _record(model: nn.Module, recipe: Recipe, method: str, dtype: torch.dtype) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")  # loaded if a model uses it
    if modeling and isinstance(model, modeling.PreTrainedModel):
        from fewbits.models.plugin import attach

        attach(model, recipe, method, dtype)
