"""Where a quantized model loses most: in which layers, and at which places in the text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fewbits.evaluation.loss import Scores, weight_errors
from fewbits.execution.batches import bare_ids
from fewbits.execution.float_model import FloatModel
from fewbits.modules.parameters import parameter_refs
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import storage_of

_SHOWN = 8  # the layers and the positions that a report lists
_CONTEXT_TOKENS = 16  # the tokens that it quotes before each position


@dataclass(frozen=True)
class Layer:
    """A quantized layer, and its part in the loss."""

    name: str
    format: str
    share: float  # the fraction of the loss that all weights cause


@dataclass(frozen=True)
class Change:
    """A position in the text at which the two models differ.

    `original` and `quantized` are each model's likeliest token with its probability. If the outputs
    are not logits, they are None, and `loss` is the relative error instead of the KL.
    """

    context: str
    loss: float
    original: tuple[str, float] | None
    quantized: tuple[str, float] | None


def lossy_layers(
    model: nn.Module,
    original: FloatModel,
    samples: Mapping[str, tuple[torch.Tensor, ...]] | None,
) -> list[Layer]:
    """Returns the layers that cause the most loss, the worst first.

    The loss is estimated from the gradient `samples` of `measure_sensitivity`. If those are None,
    it is each weight's squared error.
    """
    packed: dict[str, Any] = {
        ref.name: ref.parameter.detach()
        for ref in parameter_refs(model)
        if isinstance(ref.parameter, Tensor)
    }
    if samples is None:
        losses = {name: error for name, (error, _) in weight_errors(model, original).items()}
    else:
        losses = {}
        for ref in (r for r in original.parameter_refs if r.name in packed and r.name in samples):
            rows, gradient, *_ = (each.to(original.device) for each in samples[ref.name])
            exact = ref.as_matrix(original.weight(ref)).flatten(0, -2)[rows]
            error = storage_of(packed[ref.name]).take_rows(rows).decode() - exact
            losses[ref.name] = float((gradient.float() * error).sum(1).square().sum())
    total = sum(losses.values())
    worst = sorted((name for name in losses if losses[name]), key=lambda name: -losses[name])
    return [
        Layer(name.removesuffix(".weight"), str(packed[name].format), losses[name] / total)
        for name in worst[:_SHOWN]
    ]


def changed_positions(
    batches: list[object], decode: Callable[[Any], str], scores: Scores
) -> list[Change]:
    """Returns the positions with the most loss, or none unless there is one for each token."""
    windows = bare_ids(batches)
    count = sum(window.numel() for window in windows)
    if not count or int((scores.has_image == 0).sum()) != count:  # Any images follow the text.
        return []
    has_logits = not scores.kl.isnan().any()
    losses = scores.kl if has_logits else (scores.error / scores.norm).nan_to_num(0).sqrt()
    ids = torch.cat([window[0] for window in windows])
    offsets = torch.cat([torch.arange(window.numel()) for window in windows])

    def top1(tokens: torch.Tensor, probability: torch.Tensor, at: int) -> tuple[str, float] | None:
        return (decode([int(tokens[at])]), float(probability[at])) if has_logits else None

    return [
        Change(
            decode(ids[at - min(int(offsets[at]), _CONTEXT_TOKENS) : at + 1]),
            float(losses[at]),
            top1(scores.reference_top1, scores.reference_top1_probability, at),
            top1(scores.top1, scores.top1_probability, at),
        )
        for at in losses[:count].topk(min(_SHOWN, count)).indices.tolist()
    ]
