"""Quantizing a model in place, from a recipe and calibration inputs."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from torch import nn

from fewbits.compat.transformers_loading import is_initialized
from fewbits.errors import InputError
from fewbits.execution.batches import as_batches, longest_context
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, digest
from fewbits.modules.parameters import ParameterRef, is_transformers_model, parameter_refs
from fewbits.modules.reparametrized import packs_layer, with_plain_weights
from fewbits.modules.unquantized import warn_of_slow_layers, warn_of_wide_layers
from fewbits.numeric.choices import EFFORTS, FEEDBACK_METHODS, as_method
from fewbits.numeric.recipes import Recipe, as_recipe, has_override
from fewbits.quantization.apply import Applied, apply_recipe
from fewbits.quantization.checks import check_recipe
from fewbits.quantization.distillation import DistillationData
from fewbits.quantization.packing import needs_calibration
from fewbits.quantization.recurrent_layers import with_sensitive_projections_wide
from fewbits.quantization.statistics import Calibration, warn_of_unreached
from fewbits.quantization.unmeasured import SAFE_FORMAT, at_risk, unrun_weights, with_safe_format
from fewbits.training.precision import unprepared

CALIBRATION_CONTEXT = 512
_TRAINED = "weights", "embeddings", "overrides"


def quantize_in_place(
    model: nn.Module,
    recipe: object,
    method: str | None,
    calibration: object,
    run_context: RunContext,
    distill: bool = False,
) -> Applied:
    """Does the work of `quantize_model`, whose docstring describes the arguments."""
    with ExitStack() as stack:
        trained_for, trained = stack.enter_context(unprepared(model))
        asked = trained_for or Recipe() if recipe is None else as_recipe(recipe)
        stack.enter_context(with_plain_weights(model, partial(packs_layer, asked), lasts=True))
        usual = "gptq" if calibration is not None else "nearest" if trained_for else "search"
        chosen, method = _choose_recipe(model, recipe, trained_for), as_method(method or usual)
        check_recipe(model, chosen, method)
        if calibration is not None and method == "nearest" and not distill:
            raise InputError("method='nearest' uses no calibration; pass method='gptq' or 'search'")
        original = FloatModel(model)
        original.check_values()
        _warn_of_fresh(model, chosen)
        warn_of_wide_layers(model, chosen, stacklevel=3)
        warn_of_slow_layers(model, chosen, stacklevel=3)
        batches, distillation = None, None
        if calibration is not None:
            context = min(CALIBRATION_CONTEXT, longest_context(model) or CALIBRATION_CONTEXT)
            batches = as_batches(calibration, context)
        elif distill or (
            method in FEEDBACK_METHODS and needs_calibration(original, chosen, method)
        ):
            # This is imported late because it imports transformers.
            from fewbits.quantization.self_calibration import self_calibration_batches

            effort = EFFORTS["normal"]
            tokens = effort.distillation_tokens if distill else effort.tokens[1]
            batches = self_calibration_batches(original, None, run_context, tokens)
        if distill and batches:
            run_context.ranks.require_same(lambda: digest(*batches or ()), "calibration inputs")
            distillation = DistillationData.of(batches)
            batches = distillation.training
        if recipe is None and trained_for is None:
            unrun = at_risk(unrun_weights(original, batches), chosen)
            chosen = with_safe_format(chosen, unrun, original.parameter_refs)
            if calibration is not None:
                warn_of_unreached([ref.name for ref in unrun], f"they keep {SAFE_FORMAT}")
        data = None if batches is None else Calibration(original, batches, run_context)
        if method != "nearest" and any(how.scales for how in (trained or {}).values()):
            warnings.warn(f"method={method!r} replaces the scales that were learned", stacklevel=3)
        return apply_recipe(
            model, original, chosen, method, data, run_context, distillation, trained
        )


def _choose_recipe(model: nn.Module, given: object, trained_for: Recipe | None) -> Recipe:
    """Reconciles the caller's recipe with the one that the model was trained for, if any."""
    if trained_for is None:
        return (
            with_sensitive_projections_wide(Recipe(), model) if given is None else as_recipe(given)
        )
    recipe = trained_for if given is None else as_recipe(given)
    if not isinstance(given, Recipe) and recipe.weights == trained_for.weights:
        return trained_for
    automatic = (name for name in ("compute", "kv_cache") if getattr(recipe, name) == "auto")
    recipe = replace(recipe, **{name: getattr(trained_for, name) for name in automatic})
    if replace(trained_for, **{name: getattr(recipe, name) for name in _TRAINED}) != trained_for:
        warnings.warn(f"this model was trained for {trained_for}, not {recipe}", stacklevel=4)
    return recipe


def fresh_weights(model: nn.Module, recipe: Recipe) -> list[ParameterRef]:
    """Returns the weights that the recipe packs by default, but that no checkpoint supplied."""
    members = parameter_refs(model)
    fresh = [ref for ref in members if not is_initialized(ref.parameter)]
    if len(fresh) == len(members) or not is_transformers_model(model):
        return []
    return [ref for ref in fresh if ref.format_in(recipe) and not has_override(recipe, ref.names)]


def _warn_of_fresh(model: nn.Module, recipe: Recipe) -> None:
    if fresh := [ref for ref in fresh_weights(model, recipe) if ref.parameter.requires_grad]:
        warnings.warn(
            f"{fresh[0].name} did not come from the checkpoint, and is now packed and frozen; if "
            f"it is still to be trained, add the override {{{fresh[0].names[0]!r}: None}}",
            stacklevel=4,
        )
