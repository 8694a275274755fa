"""Says which of a model's layers stay wide, and which get slower, when it is quantized."""

import warnings

from torch import nn

from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.recipes import Recipe

# Routers and position embeddings stay under this share of the parameters, and are meant to be wide.
_NOTABLE_SHARE = 0.01
_MOST_NAMED = 5


def warn_of_wide_layers(model: nn.Module, recipe: Recipe, stacklevel: int) -> None:
    """Warns if weights that no recipe can reach are a notable share of the model."""
    refs = parameter_refs(model)
    wide = [ref for ref in refs if ref.obstacle and _is_matrix(ref)]
    count, total = (sum(ref.parameter.numel() for ref in each) for each in (wide, refs))
    if recipe.weights is None or not count or count < _NOTABLE_SHARE * total:
        return
    kinds: dict[str | None, list[ParameterRef]] = {}
    for ref in wide:
        kinds.setdefault(ref.obstacle, []).append(ref)
    listed = "; ".join(f"{_describe(each)}: {reason}" for reason, each in kinds.items())
    warnings.warn(
        f"{count / total:.0%} of the parameters are not quantized, and stay wide. {listed}",
        stacklevel=stacklevel + 1,
    )


def warn_of_slow_layers(model: nn.Module, recipe: Recipe, stacklevel: int) -> None:
    """Warns of packed layers that gain no speed, since they are decoded for torch's kernels."""
    refs = [ref for ref in parameter_refs(model) if ref.format_in(recipe)]
    convolutions = [ref for ref in refs if ref.kind == "convolution"]
    if convolutions and (recipe.compute not in (None, "auto") or recipe.accumulate):
        warnings.warn(
            f"{_describe(convolutions)}: compute and accumulate do not apply to a convolution, "
            "which decodes its weight and multiplies as torch does",
            stacklevel=stacklevel + 1,
        )
    if small := [ref for ref in refs if ref.is_small_recurrent]:
        warnings.warn(
            f"{_describe(small)}: so narrow a recurrent layer saves memory when it is packed, but "
            "takes several times as long over a few steps; an override of None keeps it a float",
            stacklevel=stacklevel + 1,
        )


def _is_matrix(ref: ParameterRef) -> bool:
    return ref.parameter.is_floating_point() and sum(size > 1 for size in ref.parameter.shape) > 1


def _describe(refs: list[ParameterRef]) -> str:
    names, rest = ", ".join(ref.name for ref in refs[:_MOST_NAMED]), len(refs) - _MOST_NAMED
    size = sum(ref.parameter.nbytes for ref in refs)
    return f"{names}{f' and {rest} more' * (rest > 0)} ({size:,} bytes)"
