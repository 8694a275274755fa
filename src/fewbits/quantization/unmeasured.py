"""Keeping 8 bits in the weights that no input calibrates or measures."""

import glob
from collections.abc import Collection
from dataclasses import replace

import torch

from fewbits.execution.batches import is_assistant, is_causal
from fewbits.execution.coverage import never_run, outermost
from fewbits.execution.float_model import FloatModel
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe, has_override

# It loses next to nothing without calibration, and every kind of file holds it.
SAFE_FORMAT = as_format("int8:g32")


def at_risk(
    unrun: list[ParameterRef], recipe: Recipe, free: Collection[str] = ()
) -> list[ParameterRef]:
    """Returns those that would get under 8 bits though no override names them.

    free: The names of the weights whose formats a budget will choose.
    """

    def may_be_narrow(ref: ParameterRef) -> bool:
        format = ref.format_in(recipe)
        return ref.name in free or (format is not None and format.dtype.bits < 8)

    return [ref for ref in unrun if not has_override(recipe, ref.names) and may_be_narrow(ref)]


def with_safe_format(
    recipe: Recipe,
    weights: list[ParameterRef],
    every: list[ParameterRef],
    format: Format | None = SAFE_FORMAT,
) -> Recipe:
    """Adds overrides for `weights`, with one pattern for a module that holds no others."""
    own = {ref.name: ref.names[0] for ref in weights}
    leaves = {ref.names[0] for ref in weights}
    patterns = (
        glob.escape(own.get(path, path)) + ("" if path in own or path in leaves else ".*")
        for path in outermost(weights, every)
    )
    return replace(recipe, overrides=dict.fromkeys(patterns, format) | dict(recipe.overrides))


def unrun_weights(
    original: FloatModel, calibration: list[object] | None, *others: list[object]
) -> list[ParameterRef]:
    """Returns the weights that the calibration batches, or any of the others, do not run."""
    if not calibration and is_causal(original.model) and not is_assistant(original.model):
        calibration = [torch.tensor([[0, 0]])]  # These stand for the text that it writes.
    return never_run(original, *others, calibration or [])
