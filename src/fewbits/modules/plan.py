"""What a recipe means for each parameter of a model."""

import torch
from torch import nn

from fewbits.errors import InputError
from fewbits.kernels.ops.linear import suits_int8
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import PLAIN, Arithmetic, as_arithmetic, code_type
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.formats import Format, require_makeable
from fewbits.numeric.names import did_you_mean
from fewbits.numeric.recipes import Recipe, matches
from fewbits.numeric.tensor_cores import TensorCore


def activations_of(recipe: Recipe, device: torch.device) -> DType:
    return recipe.activations or (dtypes.float32 if device.type == "cpu" else dtypes.bfloat16)


def settle_arithmetic(recipe: Recipe, format: Format | None, device: torch.device) -> Arithmetic:
    """With compute="auto": int8 wherever the integer kernel can read the weight."""
    compute: object = recipe.compute
    if isinstance(compute, str) and isinstance(recipe.accumulate, TensorCore):
        compute = "bfloat16"
    elif isinstance(compute, str):
        sums_integers = recipe.accumulate is None or isinstance(recipe.accumulate, IntDType)
        is_faster = sums_integers and device.type == "cpu" and format and suits_int8(format)
        compute = "int8:g32" if is_faster else None
    return as_arithmetic(compute, recipe.accumulate)


def arithmetic_for(
    ref: ParameterRef, recipe: Recipe, format: Format, device: torch.device
) -> Arithmetic:
    return PLAIN if ref.kind == "convolution" else settle_arithmetic(recipe, format, device)


def _check_arithmetic(recipe: Recipe, formats: set[Format | None]) -> None:
    if recipe.weights is None and (recipe.accumulate or isinstance(recipe.compute, Format)):
        raise InputError("compute and accumulate apply to packed weights; set weights, say to fp32")
    for format in filter(None, formats):
        arithmetic = settle_arithmetic(recipe, format, torch.device("cpu"))
        compute = arithmetic.compute
        x = code_type(compute, compute) if compute else recipe.activations or dtypes.float32
        w = x if compute and not compute.is_scaled else code_type(format, compute)
        arithmetic.accumulator_for(x, w)  # raises if a tensor core cannot take them
        if isinstance(recipe.accumulate, IntDType) and not arithmetic.sums_codes(x, w):
            raise InputError(
                f"sums in {recipe.accumulate} need integer weights and compute, not {w} and {x}"
            )


def check_weights(model: nn.Module, recipe: Recipe) -> None:
    """Raises if the recipe does not suit the weights of a model of this structure."""
    names = [name for ref in parameter_refs(model) if ref.role for name in ref.names]
    if not names:
        raise InputError(f"{type(model).__name__} has no linear layer, convolution or embedding")
    for format in filter(None, {ref.format_in(recipe) for ref in parameter_refs(model)}):
        require_makeable(format)
    _check_arithmetic(
        recipe, {s.format_in(recipe) for s in parameter_refs(model) if s.is_multiplied}
    )
    for pattern in recipe.overrides:
        if not any(matches(name, pattern) for name in names):
            endings = {f"*.{name.rpartition('.')[2]}" for name in names if "." in name}
            hint = did_you_mean(pattern, {*names, *endings}, cutoff=0.5)
            raise InputError(
                f"the override {pattern!r} matches no module that is quantized"
                + (hint or f"; their names are like {names[len(names) // 2]!r}")
            )
