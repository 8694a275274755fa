"""Makes a quantized transformers model ready to run."""

from dataclasses import replace
from typing import Any

from fewbits.inference.adapter import fuse
from fewbits.inference.cache_choice import formats_for
from fewbits.inference.fusion.architectures import architecture_of
from fewbits.inference.kv_cache import set_cache_format
from fewbits.modules.experts import run_experts_in_turn
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, set_arithmetic


def prepare_for_inference(model: Any, recipe: Recipe) -> None:
    """Installs the fused forward pass where it applies, and the KV cache's format."""
    fuse(model)
    experts = (ref.parameter for ref in parameter_refs(model) if ref.kind == "experts")
    if any(isinstance(weight, Tensor) for weight in experts):
        run_experts_in_turn(model)
    if model.can_generate():
        settle_rounding(model, recipe)


def settle_rounding(model: Any, recipe: Recipe) -> None:
    """Sets the KV cache's formats, and keeps the weights that folding does not suit from it."""
    _unfold(model.get_output_embeddings())  # A prompt gives the head only one row.
    set_cache_format(model, formats := formats_for(model, recipe))
    # Scores from keys with large outliers magnify any error in the weights that make them.
    for index in formats.wider if formats else ():
        architecture: Any = architecture_of(decoder := model.get_decoder())
        _unfold(decoder.get_submodule(architecture.layers)[index])


def _unfold(module: Any) -> None:
    for weight in () if module is None else module.parameters():
        if isinstance(weight, Tensor):
            compute, accumulate = (own := arithmetic_of(weight)).compute, own.accumulate
            if compute and compute.fold:
                set_arithmetic(weight, as_arithmetic(replace(compute, fold=False), accumulate))
