"""The projections of a recurrent layer that the default recipe keeps at 8 bits."""

import glob
from dataclasses import replace

from torch import nn

from fewbits.numeric.recipes import Recipe
from fewbits.quantization.unmeasured import SAFE_FORMAT

# For each byte that rounding saves, these lose several times as much as an MLP's projections do.
_SENSITIVE = "out_proj", "in_proj_a", "in_proj_b", "in_proj_ba"


def _is_recurrent(layer: nn.Module) -> bool:
    """Tells whether a layer mixes its tokens with a depthwise convolution of its own."""
    return any(isinstance(m, nn.Conv1d) and m.groups == m.in_channels > 1 for m in layer.children())


def with_sensitive_projections_wide(recipe: Recipe, model: nn.Module) -> Recipe:
    """Adds overrides for the output and the gates of each recurrent layer, ahead of the others."""
    patterns = (
        f"{'*.' * ('.' in path)}{glob.escape(path.rpartition('.')[2])}.{name}"
        for path, layer in model.named_modules()
        if path and _is_recurrent(layer)
        for name, child in layer.named_children()
        if name in _SENSITIVE and isinstance(child, nn.Linear)
    )
    return replace(recipe, overrides=dict.fromkeys(patterns, SAFE_FORMAT) | dict(recipe.overrides))
