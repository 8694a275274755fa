"""`prepare` sets the formats of a model's products, gradients, saved activations and weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from fewbits.compat.torch_training import Convolution
from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.base.hardware import multiplies_in
from fewbits.modules.experts import run_experts_in_turn
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.modules.plan import arithmetic_for, check_weights
from fewbits.modules.unquantized import warn_of_wide_layers
from fewbits.numeric.arithmetic import as_compute
from fewbits.numeric.formats import Format
from fewbits.numeric.recipes import Recipe, as_recipe, read_setting
from fewbits.tensors.core.tensor import Tensor
from fewbits.training.forwards import (
    EncoderLayerForward,
    LayerForward,
    ModelForward,
    Prepared,
    Rounded,
)
from fewbits.training.products import Precision
from fewbits.training.sharding import is_sharded

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    *,
    compute: object = None,
    gradients: object = None,
    saved_activations: object = None,
    weights: object = None,
) -> Model:
    """Sets the types that a model trains in. It changes the model in place, and returns it.

    Args:
        compute: What the operands of linear layers are rounded to, forward and backward. It can be
            "tf32", "bf16", "fp16" or any other format. "fp16" needs torch.amp.GradScaler. "fp8"
            means e4m3, with e5m2 for gradients.
        gradients: The format of gradients, where they enter a product and where they reach a
            parameter.
        saved_activations: The format that activations are packed in until the backward pass.
        weights: A format or a Recipe to train for. `quantize_model(model)` then makes that model.

    With `compute` or `weights`, parameters become float32 master weights. A second call replaces
    the first, so `prepare(model)` undoes it.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    precision = Precision(_read_format("compute", compute), _read_format("gradients", gradients))
    saved = _read_format("saved_activations", saved_activations)
    recipe = read_setting("weights", lambda given: _read_recipe(given, model, precision), weights)
    if not (refs := parameter_refs(model)):
        raise InputError(f"{type(model).__name__} has no parameters to train")
    if any(is_sharded(ref.parameter) for ref in refs):
        raise InputError("this model is sharded already; call prepare before fully_shard")
    if saved and saved.dtype.bits > 16:
        raise InputError(f"saved_activations: {saved} saves no memory; try int8 or bf16")

    _remove_forwards(model)
    if precision.compute or recipe:
        nn.Module.float(model)
    if recipe:
        warn_of_wide_layers(model, recipe, stacklevel=2)
    if precision.compute or precision.gradients or recipe:
        run_experts_in_turn(model)
        _warn_about_compute(model, refs, precision)
        for layer in _layer_forwards(model, precision, recipe):
            layer.install()
    if precision.autocast or saved or recipe:
        ModelForward(model, precision, saved, recipe).install()
    return model


def _read_format(name: str, given: object) -> Format | None:
    return read_setting(name, as_compute, given)


def _read_recipe(weights: object, model: nn.Module, precision: Precision) -> Recipe:
    """Returns the recipe for quantization-aware training, checked against the model."""
    recipe = as_recipe(weights)
    if recipe.compute == "auto":
        recipe = replace(recipe, compute=precision.compute)
    if precision.compute not in (None, recipe.compute):
        raise InputError(f"the recipe's compute is {recipe.compute}, not {precision.compute}")
    check_weights(model, recipe)
    for ref in parameter_refs(model):
        if isinstance(ref.parameter, Tensor):
            raise InputError(f"{ref.name} is quantized already; train the original, or adapters")
    return recipe


def _layer_forwards(
    model: nn.Module, precision: Precision, recipe: Recipe | None
) -> list[Prepared]:
    # torch's attention reads the weight of `out_proj` itself, and never calls that layer.
    callers = {m.out_proj: m for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    layers: dict[nn.Module, LayerForward] = {}
    for ref in parameter_refs(model):
        rounded = _rounded(ref, recipe) if recipe else None
        for place in ref.places:
            is_embedding = isinstance(place.module, nn.Embedding)
            is_linear = ref.kind in ("matrix", "experts") and not is_embedding
            multiplies = is_linear and bool(precision.compute or precision.gradients)
            if multiplies or rounded or precision.gradients:
                caller = callers.get(place.module, place.module)  # type: ignore[call-overload]
                layer = layers.setdefault(caller, LayerForward(caller, precision))
                layer.multiplies |= multiplies
                layer.weights[place.module, place.attribute] = rounded
    encoders = (m for m in model.modules() if isinstance(m, nn.TransformerEncoderLayer))
    return [*layers.values(), *map(EncoderLayerForward, encoders)]


def _rounded(ref: ParameterRef, recipe: Recipe) -> Rounded | None:
    """Returns how the recipe quantizes a parameter, or None if it does not."""
    if (format := ref.format_in(recipe)) is None:
        return None
    arithmetic = arithmetic_for(ref, recipe, format, ref.parameter.device)
    # FSDP2 frees the real parameter, so no reference to it may be kept.
    meta = torch.empty_like(ref.parameter, device="meta")
    return Rounded(replace(ref, parameter=meta), format, arithmetic)


def _warn_about_compute(model: nn.Module, refs: list[ParameterRef], precision: Precision) -> None:
    """Warns if the compute format is emulated, or does not apply to some layers."""
    compute, device = precision.compute, refs[0].parameter.device
    if compute and device.type != "meta" and not multiplies_in(device, compute.dtype):
        message = f"{device} has no {compute.dtype} products, so they are emulated exactly"
        warnings.warn(f"{message}, which gains no speed", stacklevel=3)
    kinds = nn.MultiheadAttention, Convolution, nn.RNNBase, nn.RNNCellBase, nn.Bilinear
    others = sorted({type(m).__name__ for m in model.modules() if isinstance(m, kinds)})
    if precision.operands and others:
        message = f"{' and '.join(others)} layers still multiply in float32, not {compute}"
        warnings.warn(message, stacklevel=3)


def _remove_forwards(model: nn.Module) -> list[Prepared]:
    """Removes every `forward` that `prepare` installed, and returns them."""
    removed = []
    for module in model.modules():
        while isinstance(forward := vars(module).get("forward"), Prepared):
            forward.remove()
            removed.append(forward)
    return removed


@contextmanager
def unprepared(model: nn.Module) -> Iterator[Recipe | None]:
    """Undoes `prepare` unless the block fails. Yields the recipe that the model was trained for."""
    removed = _remove_forwards(model)
    try:
        yield next((each.recipe for each in removed if isinstance(each, ModelForward)), None)
    except BaseException:
        for forward in reversed(removed):
            forward.install()
        raise
