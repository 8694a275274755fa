"""Pooling a model's hidden states into one embedding for each input, as its users do."""

from collections.abc import Mapping
from typing import Any

import torch

from fewbits.checkpoints.companions import companion_files
from fewbits.checkpoints.sources import located, read_json
from fewbits.errors import InputError
from fewbits.execution.batches import unpadded_positions

_CONFIG = "1_Pooling/config.json"
# sentence-transformers' modes, with the flag that selects each in its older configs.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


def gives_embeddings(model: Any) -> bool:
    """Tells whether `model` is a transformers model with no head and no decoder of its own."""
    is_bare = getattr(model, "base_model", None) is model or "EncoderModel" in type(model).__name__
    return is_bare and not model.config.is_encoder_decoder


def pooling_of(model: Any) -> list[str]:
    """Returns the modes that came with the model, or else the mean. Several are concatenated."""
    source = model.name_or_path
    path = companion_files(located(source)).get(_CONFIG) if source else None
    config = read_json(path) if path else {}
    named = config.get("pooling_mode") or [mode for mode in _FLAGS if config.get(_FLAGS[mode])]
    modes = [*map(str, named)] if isinstance(named, list) else [str(named)]
    if unknown := [mode for mode in modes if mode not in _FLAGS]:
        raise InputError(f"{path} pools by {unknown[0]!r:.40}; fewbits knows {', '.join(_FLAGS)}")
    return modes or ["mean"]


def cosines(output: Any, expected: Any, batch: object, modes: list[str]) -> list[float]:
    """Returns the cosine between two models' embeddings of each input of a batch.

    The list is empty unless the outputs have a hidden state for each position of a sequence.
    """
    if not isinstance(expected, Mapping) or "last_hidden_state" not in expected:
        return []
    ours, theirs = (each["last_hidden_state"].cpu().double() for each in (output, expected))
    if theirs.ndim != 3:
        return []
    found = []
    for *states, mask in zip(ours, theirs, unpadded_positions(theirs, batch), strict=True):
        if mask.any():
            a, b = (torch.cat([pooled(each[mask], mode) for mode in modes]) for each in states)
            found.append(min(1.0, float(torch.cosine_similarity(a, b, 0))))
    return found


def pooled(states: torch.Tensor, mode: str) -> torch.Tensor:
    """Pools the hidden states of one input, which are [positions, width] without padding."""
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
            weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
            return weights @ states / weights.sum()
    return states.mean(0)
