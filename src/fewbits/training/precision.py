"""`prepare` sets the formats of a model's products, gradients, saved activations and weights."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from fewbits.errors import InputError, InputTypeError
from fewbits.kernels.base.hardware import multiplies_in
from fewbits.modules.experts import run_experts_in_turn
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.modules.plan import arithmetic_for, check_weights
from fewbits.modules.reparametrized import with_plain_weights
from fewbits.modules.unquantized import warn_of_wide_layers
from fewbits.numeric.arithmetic import as_compute
from fewbits.numeric.names import did_you_mean
from fewbits.numeric.patterns import Patterns, require_few_wildcards
from fewbits.numeric.recipes import Recipe, as_recipe, read_setting
from fewbits.tensors.core.tensor import Tensor
from fewbits.training.forwards import (
    EncoderForward,
    LayerForward,
    ModelForward,
    Prepared,
)
from fewbits.training.settings import NEAREST, Precision
from fewbits.training.sharding import is_sharded
from fewbits.training.weights import LearnedScales, Rounded

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    *,
    compute: object = None,
    gradients: object = None,
    saved_activations: object = None,
    weights: object = None,
    rounding: object = None,
    accumulate: object = None,
    hadamard: object = None,
    overrides: Mapping[str, object] | None = None,
    learn_scales: bool = False,
) -> Model:
    """Sets the types that a model trains in. It changes the model in place, and returns it.

    A layer has three products: "forward", "input_gradient" and "weight_gradient", of which the last
    two are "backward". `compute`, `rounding`, `accumulate` and `hadamard` each take one value, or a
    dictionary with those keys. The first two also take the keys "activations", "weights" and
    "gradients". The last key that matches wins.

    Args:
        compute: What the operands of a product are rounded to. It can be "tf32", "bf16", "fp16" or
            any other format. "fp16" needs torch.amp.GradScaler. "fp8" means e4m3, with e5m2 for
            gradients.
        gradients: The format of gradients, where they enter a product and where they reach a
            parameter.
        saved_activations: The format that activations are packed in until the backward pass.
        weights: A format or a Recipe to train for. `quantize_model(model)` then makes that model.
        rounding: How operands are rounded, as in `cast`.
        accumulate: How products are summed, as in `matmul`.
        hadamard: The size of the blocks in which a random Hadamard transform rotates both operands
            before they are rounded.
        overrides: Other settings by module name, with `*` and `?` as wildcards. Each is a
            dictionary of the arguments that differ, a `compute` format, or None for float32.
        learn_scales: Makes the scales and zero points of `weights` parameters, as in LSQ.

    With `compute` or `weights`, parameters become float32 master weights. A second call replaces
    the first, so `prepare(model)` undoes it.
    """
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    given = {"compute": compute, "gradients": gradients, "rounding": rounding}
    layers = _ByLayer(given | {"accumulate": accumulate, "hadamard": hadamard}, overrides or {})
    saved = read_setting("saved_activations", as_compute, saved_activations)
    if saved and saved.dtype.bits > 16:
        raise InputError(f"saved_activations: {saved} saves no memory; try int8 or bf16")
    if rounding and not weights and not any(each.formats for each in layers.every):
        raise InputError("rounding needs a format to round to; set compute, gradients or weights")
    if any(map(is_sharded, model.parameters())):
        raise InputError("this model is sharded already; call prepare before fully_shard")

    with unprepared(model):
        with with_plain_weights(model, lambda *_: True, lasts=False):
            recipe = read_setting("weights", lambda x: _read_recipe(x, model, layers), weights)
            if not (refs := parameter_refs(model)):
                raise InputError(f"{type(model).__name__} has no parameters to train")
            if learn_scales and not recipe:
                raise InputError('learn_scales needs a format to train for, such as weights="int4"')
            layers.require_matches(refs)
            if recipe:
                warn_of_wide_layers(model, recipe, stacklevel=2)
            forwards = _layer_forwards(model, refs, layers, recipe, learn_scales)
            _warn_about_compute(model, refs, layers, recipe)
        if recipe or any(each.has_compute for each in layers.every):
            nn.Module.float(model)
    if forwards:
        run_experts_in_turn(model)
    for forward in forwards:
        forward.install()
    if layers.usual.autocast or saved or recipe:
        ModelForward(model, layers.usual, saved, recipe).install()
    return model


class _ByLayer:
    """The precision of each layer."""

    def __init__(self, given: dict[str, object], overrides: Mapping[str, object]) -> None:
        if not isinstance(overrides, Mapping):
            raise InputTypeError("overrides maps module names to settings, as in {'lm_head': None}")
        require_few_wildcards(overrides)

        def overridden(value: object) -> Precision:
            changes = value if isinstance(value, Mapping) else {"compute": value}
            return Precision.of(given | dict(changes))

        self.usual, self._patterns = Precision.of(given), Patterns(overrides)
        self._others = {
            pattern: read_setting(f"override {pattern!r}", overridden, value) or Precision.of({})
            for pattern, value in overrides.items()
        }
        self.every = self.usual, *self._others.values()

    def of(self, module_name: str) -> Precision:
        pattern = self._patterns.last_match([module_name])
        return self.usual if pattern is None else self._others[pattern]

    def require_matches(self, refs: list[ParameterRef]) -> None:
        names = {place.module_name for ref in refs for place in ref.places}
        for pattern in self._patterns.unmatched(names):
            hint = did_you_mean(pattern, names, cutoff=0.5)
            raise InputError(f"the override {pattern!r} matches no module with parameters{hint}")


def _read_recipe(weights: object, model: nn.Module, layers: _ByLayer) -> Recipe:
    """Returns the recipe for quantization-aware training, checked against the model."""
    recipe, forward = as_recipe(weights), layers.usual.forward
    if len({(x.forward.left.format, x.forward.accumulate) for x in layers.every}) > 1:
        raise InputError(
            "a quantized model has one compute and one accumulate, so no override may change "
            "them in the forward product"
        )
    for left, _, _, hadamard in (each.forward for each in layers.every):
        if hadamard or (left.format and left.rounding not in (NEAREST, "stochastic")):
            raise InputError(
                "a quantized model rounds its activations to nearest, and does not rotate them; "
                'set rounding= and hadamard= for "backward" alone'
            )
    if recipe.compute == "auto":
        recipe = replace(recipe, compute=forward.left.format)
    if recipe.kv_cache == "auto":  # Training rounds no keys, so the quantized model must not.
        recipe = replace(recipe, kv_cache=None)
    recipe = replace(recipe, accumulate=recipe.accumulate or forward.accumulate)
    for name, given in ("compute", forward.left.format), ("accumulate", forward.accumulate):
        if given not in (None, getattr(recipe, name)):
            raise InputError(f"the recipe's {name} is {getattr(recipe, name)}, not {given}")
    check_weights(model, recipe)
    for ref in parameter_refs(model):
        if isinstance(ref.parameter, Tensor):
            raise InputError(f"{ref.name} is quantized already; train the original, or adapters")
    return recipe


def _layer_forwards(
    model: nn.Module, refs: list[ParameterRef], layers: _ByLayer, recipe: Recipe | None,
    learn_scales: bool,
) -> list[Prepared]:  # fmt: skip
    # torch's attention reads the weight of `out_proj` itself, and never calls that layer.
    callers: dict[nn.Module, nn.Module] = {
        m.out_proj: m for m in model.modules() if isinstance(m, nn.MultiheadAttention)
    }
    found: dict[nn.Module, LayerForward] = {}
    for ref in refs:
        rounding = layers.of(ref.places[0].module_name).weight_rounding
        rounded = _rounded(ref, recipe, rounding, learn_scales) if recipe else None
        for place in ref.places:
            precision = layers.of(place.module_name)
            caller = callers.get(place.module, place.module)
            layer = found.setdefault(caller, LayerForward(caller, layers.usual.autocast))
            is_multiplied = bool(ref.kind) and not isinstance(place.module, nn.Embedding)
            layer.multiplies |= is_multiplied and precision.multiplies and not ref.is_depthwise
            layer.precisions[place.module] = precision
            layer.weights[place.module, place.attribute] = rounded
            if len({each.autocast for each in layer.precisions.values()}) > 1:
                raise InputError(
                    f"{place.module_name} shares its attention's autocast; override both together"
                )
    needed = [layer for layer in found.values() if layer.changes_anything]
    kinds = nn.TransformerEncoder, nn.TransformerEncoderLayer
    return [
        *needed,
        *(EncoderForward(m) for m in model.modules() if needed and isinstance(m, kinds)),
    ]


def _rounded(
    ref: ParameterRef, recipe: Recipe, rounding: str, learn_scales: bool
) -> Rounded | None:
    """Returns how the recipe quantizes a parameter, or None if it does not."""
    if (format := ref.format_in(recipe)) is None:
        return None
    arithmetic, scales = arithmetic_for(ref, recipe, format, ref.parameter.device), None
    if learn_scales and format.is_scaled:
        with ref.naming():
            scales = LearnedScales(ref.as_matrix(ref.parameter), format)
        scales.requires_grad_(ref.parameter.requires_grad)
    # FSDP2 frees the real parameter, so no reference to it may be kept.
    meta = torch.empty_like(ref.parameter, device="meta")
    return Rounded(replace(ref, parameter=meta), format, arithmetic, rounding, scales)


def _warn_about_compute(
    model: nn.Module, refs: list[ParameterRef], layers: _ByLayer, recipe: Recipe | None
) -> None:
    """Warns if a format is emulated, or does not apply to some layers."""
    device, usual = refs[0].parameter.device, layers.usual
    # The format of `gradients` is there to be emulated, and promises no speed.
    computed = (
        x for each in layers.every for x in each.formats if x != each.parameter_gradients.format
    )
    emulated = next((x for x in computed if not multiplies_in(device, x.dtype)), None)
    if emulated and device.type != "meta":
        message = f"{device} has no {emulated.dtype} products, so they are emulated exactly"
        warnings.warn(f"{message}, which gains no speed", stacklevel=3)
    others = {"Bilinear" for module in model.modules() if isinstance(module, nn.Bilinear)}
    for ref in (ref for ref in refs if ref.kind == "convolution"):
        if isinstance(ref.parameter, Tensor) or (recipe and ref.format_in(recipe)):
            others.add("quantized convolution")
        elif ref.is_depthwise:
            others.add("depthwise convolution")
    rounds_by_recipe = recipe and (recipe.compute or recipe.accumulate) and not usual.multiplies
    if others and (rounds_by_recipe or not usual.is_as_torch):
        kinds = " and ".join(sorted(others))
        warnings.warn(f"{kinds} layers still multiply as torch does, unrounded", stacklevel=3)


def _remove_forwards(model: nn.Module) -> list[Prepared]:
    """Removes every `forward` that `prepare` installed, and returns them."""
    removed = []
    for module in model.modules():
        while isinstance(forward := vars(module).get("forward"), Prepared):
            forward.remove()
            removed.append(forward)
    return removed


@contextmanager
def unprepared(model: nn.Module) -> Iterator[tuple[Recipe | None, dict[str, Rounded] | None]]:
    """Undoes `prepare` unless the block fails.

    It yields the recipe that the model was trained for, and how each weight was rounded, by name.
    """
    removed = _remove_forwards(model)
    recipe = next((each.recipe for each in removed if isinstance(each, ModelForward)), None)
    layers = (each for each in removed if isinstance(each, LayerForward))
    rounded = {how.ref.name: how for layer in layers for how in layer.weights.values() if how}
    try:
        yield recipe, rounded if recipe else None
    except BaseException:
        for forward in reversed(removed):
            forward.install()
        raise
