"""Where a quantized model loses most: in which layers, and at which places in the text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fewbits.evaluation.loss import Scores, weight_errors
from fewbits.execution.batches import token_ids
from fewbits.execution.float_model import FloatModel
from fewbits.modules.parameters import parameter_refs
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import storage_of

_SHOWN = 8
_CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class Layer:
    name: str
    format: str
    share: float  # of the loss that all weights cause


@dataclass(frozen=True)
class Change:
    """Each model's likeliest token at a position, unless the outputs are not logits."""

    context: str
    loss: float
    original: tuple[str, float] | None
    quantized: tuple[str, float] | None


def lossy_layers(
    model: nn.Module,
    original: FloatModel,
    samples: Mapping[str, tuple[torch.Tensor, torch.Tensor]] | None,
) -> list[Layer]:
    """Estimated from the samples of gradients; without any, by the weights' own error."""
    packed: dict[str, Any] = {
        ref.name: ref.parameter.detach()
        for ref in parameter_refs(model)
        if isinstance(ref.parameter, Tensor)
    }
    if samples is None:
        losses = {name: error for name, (error, _) in weight_errors(model, original).items()}
    else:
        losses = {}
        for ref in (s for s in original.parameter_refs if s.name in packed and s.name in samples):
            rows, gradient = (each.to(original.device) for each in samples[ref.name])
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
    """Empty unless the outputs have a position for each token of a text."""
    windows: list[Any] = [batch for batch in batches if batch is token_ids(batch)]
    if len(scores.kl) != sum(window.numel() for window in windows):
        return []
    has_logits = not scores.kl.isnan().any()
    losses = scores.kl if has_logits else (scores.error / scores.size).nan_to_num(0).sqrt()
    ids = torch.cat([window[0] for window in windows])
    offsets = torch.cat([torch.arange(window.numel()) for window in windows])

    def choice(tokens: torch.Tensor, chances: torch.Tensor, at: int) -> tuple[str, float] | None:
        return (decode([int(tokens[at])]), float(chances[at])) if has_logits else None

    return [
        Change(
            decode(ids[at - min(int(offsets[at]), _CONTEXT_TOKENS) : at + 1]),
            float(losses[at]),
            choice(scores.reference_choice, scores.reference_chance, at),
            choice(scores.choice, scores.chance, at),
        )
        for at in losses.topk(min(_SHOWN, len(losses))).indices.tolist()
    ]
