"""Turning a transformer's hidden states into an embedding, by the steps of its description."""

from typing import Any

import torch
from torch import nn

from fewbits.contents.pipeline import Dense, LayerNorm, Pipeline, Step
from fewbits.errors import InputError


def transformer_of(model: Any) -> Any:
    """Returns the part of an embedder that gives its hidden states, without any head."""
    if not hasattr(model, "base_model"):
        return model
    if model.config.is_encoder_decoder:
        return model.get_encoder()
    return model if "EncoderModel" in type(model).__name__ else model.base_model


def require_fitting(pipeline: Pipeline, config: Any) -> None:
    """Raises if a module after pooling takes another number of values than it would get."""
    if pipeline.pooling and (width := getattr(config, "hidden_size", None)):
        embedding(torch.zeros(1, width), pipeline)


def embedding(states: torch.Tensor, pipeline: Pipeline, unpooled: int = 0) -> torch.Tensor:
    """Returns the float64 vector for one input's states, which are [positions, width].

    unpooled: The positions at the start that are left out.
    """
    if unpooled >= len(states):
        raise InputError("an input has no tokens beyond its prompt")
    states = states[unpooled:].cpu().double()
    vector = torch.cat([_pooled(states, mode, unpooled) for mode in pipeline.pooling])
    for step in pipeline.steps:
        vector = _applied(step, vector)
    return vector[: pipeline.truncate_dim]


def _pooled(states: torch.Tensor, mode: str, first: int) -> torch.Tensor:
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0).div(len(states) ** 0.5)
        case "weightedmean":
            weights = torch.arange(len(states), dtype=states.dtype) + first + 1
            return weights @ states / weights.sum()
    return states.mean(0)


def _applied(step: Step, vector: torch.Tensor) -> torch.Tensor:
    if not isinstance(step, Dense | LayerNorm):
        return nn.functional.normalize(vector, dim=0)
    if (width := step.weight.shape[-1]) != len(vector):
        kind = type(step).__name__
        raise InputError(f"this model's {kind} module takes {width} values, but gets {len(vector)}")
    x = vector.float()
    if isinstance(step, LayerNorm):
        return nn.functional.layer_norm(x, x.shape, step.weight, step.bias).double()
    y: torch.Tensor = getattr(nn, step.activation)()(
        nn.functional.linear(x, step.weight, step.bias)
    )
    return (y if step.residual is None else y + step.residual @ x).double()
