"""Prediction heads, which llama.cpp holds as blocks after a model's last layer.

transformers has no such layers, so a model only carries their tensors (`modules/carried.py`).
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from fewbits.gguf.model.architecture import Architecture, Placement, placement_of, saved_refs
from fewbits.gguf.model.settings import Values
from fewbits.modules.meta_model import skeleton
from fewbits.modules.parameters import ParameterRef, Place

COUNT = "nextn_predict_layers"
# llama.cpp uses the model's own where a block lacks one of these.
_OPTIONAL = re.compile(r"nextn\.(embed_tokens|shared_head_\w+)\.weight$")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), **{x: (x,) for x in ("up_proj", "down_proj")}}
# The keys that may have a value for each layer, and which of those values a head takes.
_BY_LAYER: dict[str, Callable[[list[int]], int]] = {
    "attention.recurrent_layers": lambda values: False,
    "attention.head_count_kv": max,
    "feed_forward_length": max,
}
# Some checkpoints have the heads within the model, and vLLM takes either.
_WITHIN = re.compile(r"^model\.(language_model\.)?(?=mtp\.)")


class Predicting(NamedTuple):
    """A tensor of a prediction head."""

    placement: Placement  # Its parameter has no values.
    names: list[str]  # the carried tensors whose rows it has in turn


def is_optional(placement: Placement) -> bool:
    return bool(_OPTIONAL.search(placement.names[0]))


def block_placements(config: Any, architecture: Architecture, index: int) -> list[Placement]:
    """Returns the place of each tensor that a head may have, under its name in a checkpoint."""
    naming = architecture.predictors
    assert naming
    number, width, one = config.num_hidden_layers + index, config.hidden_size, copy.deepcopy(config)
    one.num_hidden_layers, one.layer_types = len(naming.kinds), [*naming.kinds]
    one.first_k_dense_replace, one.mlp_layer_types = 0, ["sparse"] * len(naming.kinds)
    layer, *more = skeleton(one, kind=transformers.MODEL_MAPPING[type(one)]).layers
    layer.second = next(iter(more), None)
    with torch.device("meta"):
        layer.eh_proj = nn.Linear(2 * width, width, bias=False)
        for name in "enorm", "hnorm", "shared_head_norm":
            layer.add_module(name, nn.RMSNorm(width))
        for name in "embed_tokens", "shared_head_head":
            layer.add_module(name, nn.Linear(width, config.vocab_size, bias=False))
    placed = []
    for ref in saved_refs(layer):
        path, module, attribute = vars(ref.places[0]).values()
        first, dot, rest = path.partition(".")
        theirs = naming.names.get(first, f"{naming.layer}.{first}") + dot + rest
        theirs = theirs.format(index=index, number=number)
        renamed = ParameterRef(ref.parameter, (Place(theirs, module, attribute),))
        placed.append(placement_of(renamed, f"layers.{number}.{ref.name}", architecture, config))
    return placed


def expert_names(ref: ParameterRef) -> list[str]:
    """Returns the names that a stack's matrices have where experts are stored one by one."""
    module, _, stack = ref.name.rpartition(".")
    return [f"{module}.{i}.{x}.weight" for i in range(len(ref.parameter)) for x in _STACKS[stack]]


def predictors_of(
    carried: Mapping[str, torch.Tensor], config: Any, architecture: Architecture
) -> list[list[Predicting]]:
    """Returns the tensors of each head that is whole, since llama.cpp loads no other."""
    spelled, heads = {_WITHIN.sub("", name): name for name in carried}, list[list[Predicting]]()

    def find(ref: ParameterRef) -> list[str] | None:
        choices = [([ref.name], ref.parameter.shape)]
        if ref.kind == "experts":
            names, (experts, rows, cols) = expert_names(ref), ref.parameter.shape
            choices.append((names, torch.Size([experts * rows // len(names), cols])))
        for names, shape in choices:
            if all(name in spelled and carried[spelled[name]].shape == shape for name in names):
                return [spelled[name] for name in names]
        return None

    while carried and architecture.predictors:
        found = [(x, find(x.ref)) for x in block_placements(config, architecture, len(heads))]
        if not all(names or is_optional(each) for each, names in found):
            break
        heads.append([Predicting(each, names) for each, names in found if names])
    return heads


def with_predictors(values: Values, count: int) -> Values:
    """Returns a model's metadata with `count` more blocks, which have attention and an MLP."""
    more: Values = {"block_count": values["block_count"] + count, COUNT: count}
    for key, pick in _BY_LAYER.items():
        if isinstance(each := values.get(key), list):
            more[key] = each + [pick(each)] * count
    return values | more if count else values
