"""Quantizing a model in place."""

import sys
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.base.memory import release_spare, side_by_side
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.training.adapters import support_adapters
from fewbits.execution.batches import as_batches, longest_context
from fewbits.quantization.statistics import Calibration, warn_of_missed
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.gptq_pass import pack_with_feedback
from fewbits.execution.float_model import Original
from fewbits.quantization.packing import Packer, as_weight, needs_calibration
from fewbits.execution.distributed import Ranks
from fewbits.execution.run_context import Track, Worker, untracked
from fewbits.numeric.layouts import packed
from fewbits.numeric.choices import as_method
from fewbits.numeric.recipes import Recipe, as_recipe, is_named
from fewbits.modules.plan import activations_of, settle_arithmetic
from fewbits.modules.parameters import Slot, slots
from fewbits.training.precision import unprepared

Model = TypeVar("Model", bound=nn.Module)
CALIBRATION_CONTEXT = 512
_TRAINED = "weights", "embeddings", "overrides"


def quantize_model(
    model: Model,
    recipe: object = None,
    method: str | None = None,
    calibration: object = None,
    *,
    track: Track = untracked,
    distributed: bool = True,
) -> Model:
    """Replaces the weights of linear layers, convolutions, experts and embeddings by packed ones.

    recipe: a Recipe, or just the weights' format. By default int4:g32; or, for a model that was
        prepared with `weights`, those, rounded as they were in training.
    method: "nearest", "search" or "gptq". By default "gptq" with calibration, and else "search".
    calibration: inputs to the model, in any form that `evaluate` takes. Without them, "gptq" has a
        language model write its own.
    track: wraps each long loop, as `track(items, label)`; rich's `track` and `tqdm` both fit.
    distributed: where torch.distributed is set up, all ranks make this call and share the samples.

    The model is changed in place, and left as it was if anything fails.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    with unprepared(model) as trained_for:
        usual = "gptq" if calibration is not None else "nearest" if trained_for else "search"
        chosen = _choose_recipe(recipe, trained_for)
        worker = Worker(track, Ranks.current() if distributed else Ranks())
        _quantize(model, chosen, as_method(method or usual), calibration, worker, bool(trained_for))
    return model


def _choose_recipe(given: object, trained_for: Recipe | None) -> Recipe:
    if trained_for is None:
        return Recipe() if given is None else as_recipe(given)
    recipe = trained_for if given is None else as_recipe(given)
    if not isinstance(given, Recipe) and recipe.weights == trained_for.weights:
        return trained_for
    recipe = replace(recipe, compute=trained_for.compute) if recipe.compute == "auto" else recipe
    if replace(trained_for, **{name: getattr(recipe, name) for name in _TRAINED}) != trained_for:
        warnings.warn(f"this model was trained for {trained_for}, not {recipe}", stacklevel=3)
    return recipe


def _quantize(
    model: nn.Module,
    recipe: Recipe,
    method: str,
    calibration: object,
    worker: Worker,
    is_trained: bool,
) -> None:
    check_recipe(model, recipe)
    if calibration is not None and method == "nearest":
        raise InputError("method='nearest' uses no calibration; pass method='gptq' or 'search'")
    original = Original(model)
    original.check_values()
    _warn_of_fresh(model, recipe)
    guide = None
    if calibration is not None:
        context = min(CALIBRATION_CONTEXT, longest_context(model) or CALIBRATION_CONTEXT)
        guide = Calibration(original, as_batches(calibration, context), worker)
    elif method == "gptq" and needs_calibration(original, recipe, method):
        from fewbits.quantization.self_calibration import own_text  # which loads transformers

        guide = Calibration(original, own_text(original, None, worker), worker)
    # Training rounded each weight under its own outer scale, and the result must be that model.
    convert(model, original, recipe, method, guide, worker, shares_outer_scales=not is_trained)


def fresh_weights(model: nn.Module, recipe: Recipe) -> list[Slot]:
    """Those that `from_pretrained` did not find in its files, and the recipe packs by default."""
    members = slots(model)
    fresh = [slot for slot in members if not hasattr(slot.parameter, "_is_hf_initialized")]
    if len(fresh) == len(members) or not _is_transformers(model):
        return []
    return [slot for slot in fresh if slot.format_in(recipe) and not is_named(recipe, slot.names)]


def _warn_of_fresh(model: nn.Module, recipe: Recipe) -> None:
    if fresh := [slot for slot in fresh_weights(model, recipe) if slot.parameter.requires_grad]:
        warnings.warn(
            f"{fresh[0].name} did not come from the checkpoint, and is now packed and frozen; if "
            f"it is still to be trained, add the override {{{fresh[0].names[0]!r}: None}}",
            stacklevel=4,
        )


def convert(
    model: Any,
    original: Original,
    recipe: Recipe,
    method: str,
    calibration: Calibration | None,
    worker: Worker,
    shares_outer_scales: bool = True,
) -> Any:
    """Gives `model`, which is the original's or a copy of it, the quantized weights."""
    facts = repr(recipe.to_dict()), method, *(calibration.batches if calibration else ())
    packer = Packer(original, recipe, worker.about(*facts), shares_outer_scales)
    if method == "gptq" and calibration:
        pack_with_feedback(packer, calibration)
    else:
        _pack_each(packer, method, calibration)
    _install(model, packer, method)
    return model


def _pack_each(packer: Packer, method: str, calibration: Calibration | None) -> None:
    importance = {}
    if calibration and method == "search":
        importance = calibration.importance
        missed = [s.name for s in packer.chosen if s.role == "weights" and s.name not in importance]
        warn_of_missed(missed, "all columns count alike in the search")
    method = "nearest" if method == "nearest" else "search"
    for slot in packer.worker.track(packer.pending(), "Quantizing"):
        packer.pack(slot, method, importance.get(slot.name))


def _install(model: Any, packer: Packer, method: str) -> None:
    original, recipe = packer.original, packer.recipe
    activations = activations_of(recipe, original.device)
    usual = TORCH_DTYPES[activations]
    kept = _float32_names(model, usual)
    original.hold(None)
    with side_by_side():
        for slot, source in zip(slots(model), original.slots, strict=True):
            dtype = torch.float32 if slot.name in kept else usual
            if (weight := packer.done.pop(slot.name, None)) is not None:
                slot.set(as_weight(weight.to(packed), dtype, weight._arithmetic))  # type: ignore[arg-type]
                release_spare(weight.nbytes)
            elif slot.parameter.is_meta:
                slot.set(original.weight(source).to(dtype))
            elif slot.parameter.is_floating_point() and slot.parameter.dtype != dtype:
                slot.set(slot.parameter.detach().to(dtype), slot.parameter.requires_grad)
    original.hold(None)
    _convert_buffers(model, usual, kept)
    support_adapters(model)
    if _is_transformers(model):
        from fewbits.io.hf_quantizer import attach

        compute = settle_arithmetic(recipe, recipe.weights or recipe.embeddings, original.device)
        attach(
            model, replace(recipe, compute=compute.compute, activations=activations), method, usual
        )


def _convert_buffers(model: nn.Module, dtype: torch.dtype, kept: set[str]) -> None:
    """Buffers that are not saved, such as rotary frequencies, keep their precision."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
                is_kept = f"{path}.{name}".lstrip(".") in kept
                setattr(module, name, buffer.to(torch.float32 if is_kept else dtype))


def _float32_names(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """Of every transformers model in `model`, which may wrap some, as PEFT's does."""
    if _is_transformers(model):
        from fewbits.modules.meta_model import float32_names

        return float32_names(model, dtype)
    children = model.named_children()
    return {f"{path}.{name}" for path, child in children for name in _float32_names(child, dtype)}


def _is_transformers(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")  # loaded if a model uses it
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)
