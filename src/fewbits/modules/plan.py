"""What a recipe means for each parameter of a model."""

import torch
from torch import nn

from fewbits.errors import InputError
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import PLAIN, Arithmetic, as_arithmetic, sums_integers
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format, require_quantizable, require_width
from fewbits.numeric.names import did_you_mean
from fewbits.numeric.recipes import Recipe, dead_overrides
from fewbits.numeric.tensor_cores import TensorCore
from fewbits.tensors.products.operands import OperandType
from fewbits.tensors.products.plan import has_integer_kernel, plan_linear


def activations_of(recipe: Recipe, device: torch.device) -> DType:
    """Returns the dtype between layers: the recipe's, or else the usual one for the device."""
    return recipe.activations or (dtypes.float32 if device.type == "cpu" else dtypes.bfloat16)


def settle_arithmetic(recipe: Recipe, format: Format | None, device: torch.device) -> Arithmetic:
    """Returns the arithmetic for weights of this format, with compute="auto" resolved.

    "auto" is int8 wherever the CPU's integer kernel can run, and bfloat16 on a tensor core.
    """
    compute: object = recipe.compute
    if isinstance(compute, str) and isinstance(recipe.accumulate, TensorCore):
        compute = "bfloat16"
    elif isinstance(compute, str):
        suits_int8 = recipe.accumulate is None or sums_integers(recipe.accumulate)
        is_faster = suits_int8 and device.type == "cpu" and format and has_integer_kernel(format)
        compute = _int8_compute(format, recipe.weights) if format and is_faster else None
    return as_arithmetic(compute, recipe.accumulate)


def _int8_compute(format: Format, usual: Format | None) -> str:
    if format.has_trellis:  # Rotated activations have no outliers, so longer groups cost nothing.
        return "int8:g128"
    # Folding would add over 5% to the small loss of a model whose usual weights are wider.
    return "int8:g32:fold" if usual and usual.dtype.bits <= 4 else "int8:g32"


def arithmetic_for(
    ref: ParameterRef, recipe: Recipe, format: Format, device: torch.device
) -> Arithmetic:
    """Returns a parameter's arithmetic. It is plain for a weight that is decoded for torch."""
    is_chosen = recipe.compute == "auto" and recipe.accumulate is None
    is_decoded = ref.kind == "convolution" or (is_chosen and ref.is_small_recurrent)
    return PLAIN if is_decoded else settle_arithmetic(recipe, format, device)


def _check_arithmetic(recipe: Recipe, formats: set[Format | None]) -> None:
    if recipe.weights is None and (recipe.accumulate or isinstance(recipe.compute, Format)):
        raise InputError("compute and accumulate apply to packed weights; set weights, say to fp32")
    cpu = torch.device("cpu")
    for format in filter(None, formats):
        arithmetic = settle_arithmetic(recipe, format, cpu)
        weight = OperandType(TORCH_DTYPES[activations_of(recipe, cpu)], format)
        x, w = plan_linear(weight, arithmetic, cpu).code_types
        arithmetic.accumulator_for(x, w)  # This raises if a tensor core cannot take these types.
        if sums_integers(recipe.accumulate) and not arithmetic.sums_codes(x, w):
            raise InputError(
                f"sums in {recipe.accumulate} need integer weights and compute, not {w} and {x}"
            )


def check_weights(model: nn.Module, recipe: Recipe) -> None:
    """Raises if the recipe does not suit the weights of a model of this structure."""
    refs = parameter_refs(model)
    names = [name for ref in refs if ref.role for name in ref.names]
    if not names:
        raise InputError(f"{type(model).__name__} has no linear layer, convolution or embedding")
    for format in filter(None, {ref.format_in(recipe) for ref in refs}):
        require_quantizable(format)
    for ref in refs:
        if own := ref.format_in(recipe):
            with ref.naming():
                require_width(own, ref.as_matrix(ref.parameter.detach()).shape[-1])
                if own.residual and ref.kind != "matrix":
                    raise InputError(f"{own} is for linear layers and embeddings; use {own.dtype}")
                if own.residual and ref.is_multiplied and recipe.accumulate:
                    raise InputError(f"accumulate does not take a residual; use {own.dtype}")
    _check_arithmetic(recipe, {ref.format_in(recipe) for ref in refs if ref.is_multiplied})
    for pattern in dead_overrides(recipe, names):
        endings = {f"*.{name.rpartition('.')[2]}" for name in names if "." in name}
        hint = did_you_mean(pattern, {*names, *endings}, cutoff=0.5)
        raise InputError(
            f"the override {pattern!r} matches no module that is quantized"
            + (hint or f"; their names are like {names[len(names) // 2]!r}")
        )
