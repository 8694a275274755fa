"""Finding the linear layers whose outputs a language model adds straight to its residual stream.

Architectures differ in their names, norms and multipliers, so this watches a short forward pass. A
norm reads the stream. If one norm's input differs from an earlier norm's by a multiple of a layer's
output, the layer adds to the stream.
"""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits.execution.batches import is_causal, run, token_ids
from fewbits.execution.float_model import FloatModel
from fewbits.execution.layerwise import run_passes

_TOKENS = 8
_RECENT_NORMS = 4  # Those of queries and keys can come between the stream's norm and the layer.
_TOLERANCE = 0.05  # for the rounding of a 16-bit stream, as a share of the smaller term


class Addition(NamedTuple):
    """How a layer's output is added to the stream."""

    norm: nn.Module  # Its input is the stream that the output is added to.
    factor: float


def residual_additions(original: FloatModel, batches: list[object]) -> dict[nn.Module, Addition]:
    """Returns the layers that add to the stream, in a language model that is given tokens."""
    ids = next((each for each in map(token_ids, batches) if each is not None), None)
    if ids is None or not is_causal(original.model):
        return {}
    found: dict[nn.Module, Addition] = {}
    earlier = deque[tuple[nn.Module, torch.Tensor]](maxlen=_RECENT_NORMS)
    last: dict[nn.Module, torch.Tensor] = {}  # the output of a layer that ran since the last norm

    def after_layer(layer: nn.Module, _: object, output: Any) -> None:
        last.clear()
        if isinstance(output, torch.Tensor):
            last[layer] = output.to(torch.float32, copy=True)

    def before_norm(norm: nn.Module, args: tuple[Any, ...]) -> None:
        if not (args and isinstance(args[0], torch.Tensor)):
            return
        stream = args[0].to(torch.float32, copy=True)
        for layer, output in last.items():
            for source, before in earlier:
                if factor := _factor(before, output, stream):
                    found[layer] = Addition(source, factor)
        last.clear()
        earlier.append((norm, stream))

    with ExitStack() as hooks:
        for ref in original.parameter_refs:
            module, attribute = ref.places[0].module, ref.places[0].attribute
            if (ref.kind, ref.role) == ("matrix", "weights"):
                hooks.enter_context(module.register_forward_hook(after_layer))
            elif ref.parameter.ndim == 1 and attribute == "weight":
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        # Distinct tokens have little padding among them, and the lowest stand for no images.
        run_passes(original, [partial(run, original.model, ids.unique()[None, :_TOKENS])])
    return found


def _factor(before: torch.Tensor, output: torch.Tensor, after: torch.Tensor) -> float:
    """Returns f if `after` is `before` + f * `output` at most positions, and otherwise 0."""
    if not before.shape == output.shape == after.shape:
        return 0.0
    added = after - before
    factor = ((added * output).sum(-1) / output.square().sum(-1)).nanmedian()
    smaller = torch.minimum(before.norm(dim=-1), added.norm(dim=-1))
    errors = (added - factor * output).norm(dim=-1) / smaller
    return float(factor) if errors.nanmedian() < _TOLERANCE else 0.0
