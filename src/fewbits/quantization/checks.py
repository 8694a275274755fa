"""Checking from a model's structure alone that a recipe suits it."""

from typing import Any

from torch import nn

from fewbits.errors import InputError
from fewbits.modules.plan import check_weights
from fewbits.numeric.recipes import Recipe, has_trellis


def require_cache(model: Any) -> None:
    """Raises unless the model has a KV cache that fewbits can quantize."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise InputError(
            f"kv_cache needs a transformers model that generates, not {type(model).__name__}"
        )
    from fewbits.inference.kv_cache import cache_layers  # which loads transformers

    cache_layers(model.config)


def check_recipe(model: nn.Module, recipe: Recipe, method: str | None = None) -> None:
    """Raises if the recipe cannot be carried out on a model of this structure."""
    if method == "autoround" and has_trellis(recipe):
        raise InputError(
            "autoround cannot learn trellis codes, which depend on each other; use gptq"
        )
    if recipe.kv_cache not in (None, "auto"):
        require_cache(model)
    check_weights(model, recipe)
