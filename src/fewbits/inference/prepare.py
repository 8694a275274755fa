"""Makes a quantized transformers model ready to run."""

from typing import Any

from fewbits.inference.adapter import fuse
from fewbits.inference.cache_choice import formats_for
from fewbits.inference.kv_cache import set_cache_format
from fewbits.modules.experts import run_experts_in_turn
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor


def prepare_for_inference(model: Any, recipe: Recipe) -> None:
    """Installs the fused forward pass where it applies, and the KV cache's format."""
    fuse(model)
    experts = (ref.parameter for ref in parameter_refs(model) if ref.kind == "experts")
    if any(isinstance(weight, Tensor) for weight in experts):
        run_experts_in_turn(model)
    if model.can_generate():
        set_cache_format(model, formats_for(model, recipe))
