"""Rounding each weight by the chosen method, and putting the results into a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits.execution.batches import is_causal
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext, Tensors
from fewbits.kernels.base.memory import contiguous_allocations, release_free_memory
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.modules.adapters import support_adapters
from fewbits.modules.parameters import is_transformers_model, parameter_refs
from fewbits.modules.plan import activations_of, settle_arithmetic
from fewbits.numeric.choices import FEEDBACK_METHODS, HEAD_TOKENS, packed
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.autoround import learn_codes, learnable_weights
from fewbits.quantization.distillation import DistillationData, Distilled, distill
from fewbits.quantization.gptq_pass import run_gptq
from fewbits.quantization.packing import Packer
from fewbits.quantization.sensitivity import measure_sensitivity
from fewbits.quantization.statistics import Calibration, warn_of_unreached
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, as_weight
from fewbits.training.weights import Rounded


class Applied(NamedTuple):
    """What was done to a model, as its saved config records it."""

    recipe: Recipe  # with "auto" and the defaults settled
    method: str
    distilled: Distilled | None


def apply_recipe(
    model: Any,
    original: FloatModel,
    recipe: Recipe,
    method: str,
    calibration: Calibration | None,
    run_context: RunContext,
    distillation: DistillationData | None = None,
    trained: Mapping[str, Rounded] | None = None,
) -> Applied:
    """Quantizes the original's weights, and installs them in `model`.

    `model` is the original's own model or a copy of it. It is changed only once every weight has
    been quantized. `trained` says how quantization-aware training rounded each weight, by name.
    """
    if method == "autoround" and distillation:
        run_context = run_context.keyed_by(*distillation.training)
    packer = _packer_for(original, recipe, method, calibration, run_context, trained is None)
    if trained and method == "nearest":
        for ref in packer.pending():
            if (how := trained.get(ref.name)) and how.format == packer.formats[ref.name]:
                with ref.naming():
                    packer.add(ref, how.final(packer.matrix(ref)))
    if method == "autoround" and not learnable_weights(packer):
        method = "gptq"
    if method == "autoround" and calibration:
        batches = distillation.training if distillation else calibration.batches
        learn_codes(packer, calibration, batches)
        if is_causal(original.model):  # Another model's head may get one row for each example.
            calibration = calibration.thinned(HEAD_TOKENS)
    if method in FEEDBACK_METHODS and calibration:
        run_gptq([packer], calibration)
    else:
        _pack_each(packer, method, calibration)
    distilled, tuned = _distill(packer, distillation) if distillation else (None, {})
    return Applied(_install(model, packer, tuned), method, distilled)


def round_together(
    recipes: Sequence[Recipe], calibration: Calibration, run_context: RunContext
) -> None:
    """Runs GPTQ for all these recipes at once. `apply_recipe` finds the weights in the journal."""
    original = calibration.original
    packers = [_packer_for(original, x, "gptq", calibration, run_context, True) for x in recipes]
    run_gptq(packers, calibration)


def _packer_for(
    original: FloatModel,
    recipe: Recipe,
    method: str,
    calibration: Calibration | None,
    run_context: RunContext,
    shares_outer_scales: bool,
) -> Packer:
    keys = repr(recipe.to_dict()), method, calibration and calibration.digest
    packer = Packer(original, recipe, run_context.keyed_by(*keys), shares_outer_scales)
    tables = original.tables.intersection(packer.pending())
    if calibration and method != "nearest" and any(packer.formats[x.name].residual for x in tables):
        sensitivity = measure_sensitivity(calibration, method in FEEDBACK_METHODS)
        packer.token_shares = sensitivity.token_shares
    return packer


def _distill(packer: Packer, data: DistillationData) -> tuple[Distilled, Tensors]:
    """Tunes the packer's weights in a copy of the model. Returns its plain parameters too."""
    student = packer.original.copy()
    _install(student, packer, {})
    distilled = distill(student, packer.original, data, packer.run_context)
    plain = {}
    for ref in parameter_refs(student):
        if isinstance(weight := ref.parameter.detach(), Tensor):
            packer.done[ref.name] = weight
        elif weight.is_floating_point():
            plain[ref.name] = weight
    return distilled, plain


def _pack_each(packer: Packer, method: str, calibration: Calibration | None) -> None:
    """Quantizes each weight by `nearest` or `search`, neither of which needs the others."""
    importance = {}
    if calibration and method == "search":
        importance = calibration.importance
        missed = [s.name for s in packer.chosen if s.role == "weights" and s.name not in importance]
        warn_of_unreached(packer.narrow(missed), "all columns count alike in the search")
    method = "nearest" if method == "nearest" else "search"
    for ref in packer.run_context.track(packer.pending(), "Quantizing"):
        packer.pack(ref, method, importance.get(ref.name))


def _install(model: Any, packer: Packer, tuned: Tensors) -> Recipe:
    """Installs the packed and the `tuned` parameters, and casts the rest.

    Returns the recipe as it was settled.
    """
    original, recipe = packer.original, packer.recipe
    activations = activations_of(recipe, original.device)
    usual = TORCH_DTYPES[activations]
    kept = _float32_names(model, usual)
    original.load_block(None)
    with contiguous_allocations():
        for ref, source in zip(parameter_refs(model), original.parameter_refs, strict=True):
            dtype = torch.float32 if ref.name in kept else usual
            if (weight := packer.done.pop(ref.name, None)) is not None:
                ref.set(as_weight(weight.to(packed), dtype, arithmetic_of(weight)))  # type: ignore[arg-type]
                release_free_memory(weight.nbytes)
            elif ref.name in tuned:
                ref.set(tuned[ref.name], ref.parameter.requires_grad)
            elif ref.parameter.is_meta:
                ref.set(original.weight(source).to(dtype))
            elif ref.parameter.is_floating_point() and ref.parameter.dtype != dtype:
                ref.set(ref.parameter.detach().to(dtype), ref.parameter.requires_grad)
    original.load_block(None)
    convert_buffers(model, usual, kept)
    support_adapters(model)
    arithmetic = settle_arithmetic(recipe, recipe.weights or recipe.embeddings, original.device)
    return replace(recipe, compute=arithmetic.compute, activations=activations)


def convert_buffers(model: nn.Module, dtype: torch.dtype, kept: set[str]) -> None:
    """Casts the saved buffers. The others, such as rotary frequencies, keep their precision."""
    saved = model.state_dict(keep_vars=True)
    for name, buffer in [*model.named_buffers(remove_duplicate=False)]:
        if buffer.is_floating_point() and name in saved:
            path, _, attribute = name.rpartition(".")
            converted = buffer.to(torch.float32 if name in kept else dtype)
            setattr(model.get_submodule(path), attribute, converted)


def _float32_names(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """Returns the names that stay float32, also within a wrapper such as a PEFT model."""
    if is_transformers_model(model):
        from fewbits.modules.meta_model import float32_names

        return float32_names(model, dtype)
    children = model.named_children()
    return {f"{path}.{name}" for path, child in children for name in _float32_names(child, dtype)}
