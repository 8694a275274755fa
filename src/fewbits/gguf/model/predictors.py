"""Prediction heads, which llama.cpp holds as blocks after a model's last layer.

transformers has no such layers, so a model only carries their tensors (`modules/carried.py`).
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fewbits.gguf.model.architecture import Architecture, Placement, placement_of
from fewbits.gguf.model.settings import Values
from fewbits.modules.prediction_heads import LAYOUTS, HeadTensor, head_skeleton, whole_head

COUNT = "nextn_predict_layers"
# The keys that may have a value for each layer, and which of those values a head takes.
_BY_LAYER: dict[str, Callable[[list[int]], int]] = {
    "attention.recurrent_layers": lambda values: False,
    "attention.head_count_kv": max,
    "feed_forward_length": max,
}


class Predicting(NamedTuple):
    """A tensor of a prediction head."""

    placement: Placement  # Its parameter has no values.
    names: list[str]  # the carried tensors whose rows it has in turn


def place(tensor: HeadTensor, config: Any, architecture: Architecture, index: int) -> Placement:
    """Returns the place of a head's tensor, under its name in a checkpoint."""
    name = f"layers.{config.num_hidden_layers + index}.{tensor.ref.name}"
    return placement_of(tensor.stored, name, architecture, config)


def predictors_of(
    carried: Mapping[str, torch.Tensor], config: Any, architecture: Architecture
) -> list[list[Predicting]]:
    """Returns the tensors of each head that is whole, since llama.cpp loads no other."""
    heads = list[list[Predicting]]()
    while carried and config.model_type in LAYOUTS:
        if not (found := whole_head(carried, head_skeleton(config), config, index := len(heads))):
            break
        heads.append([Predicting(place(x, config, architecture, index), found[x]) for x in found])
    return heads


def with_predictors(values: Values, count: int) -> Values:
    """Returns a model's metadata with `count` more blocks, which have attention and an MLP."""
    more: Values = {"block_count": values["block_count"] + count, COUNT: count}
    for key, pick in _BY_LAYER.items():
        if isinstance(each := values.get(key), list):
            more[key] = each + [pick(each)] * count
    return values | more if count else values
