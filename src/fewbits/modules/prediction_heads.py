"""The modules of a head for multi-token prediction, whose tensors a model carries."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from fewbits.modules.meta_model import skeleton
from fewbits.modules.parameters import ParameterRef, Place, saved_refs

# A model's own stand in for these, where a head lacks them.
_OPTIONAL = "embed_tokens", "shared_head_head", "shared_head_norm"
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), **{x: (x,) for x in ("up_proj", "down_proj")}}
# Some checkpoints have the heads within the model, and vLLM takes either.
_WITHIN = re.compile(r"^model\.(language_model\.)?(?=mtp\.)")


class Layout(NamedTuple):
    """How checkpoints name the heads. {index} counts the heads, and {number} all layers."""

    field: str  # the config's field for their number
    layer: str  # what precedes the names within a head
    names: Mapping[str, str]  # the modules that are named otherwise, by llama.cpp's names
    # The types of the model's layers that make up a head. A second one is the module "second".
    kinds: tuple[str, ...] = ("full_attention",)


_QWEN = Layout("mtp_num_hidden_layers", "mtp.layers.{index}", {
    "eh_proj": "mtp.fc", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden",
    "shared_head_norm": "mtp.norm", "embed_tokens": "mtp.embed_tokens",
})  # fmt: skip
_DEEPSEEK = Layout("num_nextn_predict_layers", "model.layers.{number}", {
    f"shared_head_{x}": f"model.layers.{{number}}.shared_head.{x}" for x in ("norm", "head")
})  # fmt: skip
_NEMOTRON = Layout("num_nextn_predict_layers", "mtp.layers.{index}", {
    "second": "mtp.layers.1", "shared_head_norm": "mtp.layers.1.final_layernorm",
}, ("full_attention", "moe"))  # fmt: skip
# By the model type of the text decoder.
LAYOUTS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
    "nemotron_h": _NEMOTRON,
}


class HeadTensor(NamedTuple):
    ref: ParameterRef  # within the head's layer
    stored: ParameterRef  # the same, under its name in a checkpoint

    @property
    def is_optional(self) -> bool:
        return self.ref.places[0].module_name in _OPTIONAL


def head_skeleton(config: Any) -> Any:
    """Returns a body on the meta device, whose first layer also has a head's other modules."""
    one, width, kinds = copy.deepcopy(config), config.hidden_size, LAYOUTS[config.model_type].kinds
    one.num_hidden_layers, one.first_k_dense_replace = len(kinds), 0
    for name, values in ("layer_types", [*kinds]), ("mlp_layer_types", ["sparse"]):
        if getattr(one, name, None):
            setattr(one, name, values)
    body = skeleton(one, kind=transformers.MODEL_MAPPING[type(one)]).eval()
    layer, *more = body.layers
    layer.second = next(iter(more), None)
    norm = next(x for x in body.children() if type(x).__name__.endswith("Norm"))
    with torch.device("meta"):
        layer.eh_proj = nn.Linear(2 * width, width, bias=False)
        for name in "enorm", "hnorm", "shared_head_norm":
            layer.add_module(name, copy.deepcopy(norm))
        for name in "embed_tokens", "shared_head_head":
            layer.add_module(name, nn.Linear(width, config.vocab_size, bias=False))
    return body


def head_tensors(body: Any, config: Any, index: int) -> Iterator[HeadTensor]:
    """Yields each tensor of a `head_skeleton`, for the head of that index."""
    layout, number = LAYOUTS[config.model_type], config.num_hidden_layers + index
    for ref in saved_refs(body.layers[0]):
        path, module, attribute = vars(ref.places[0]).values()
        first, dot, rest = path.partition(".")
        name = layout.names.get(first, f"{layout.layer}.{first}") + dot + rest
        name = name.format(index=index, number=number)
        yield HeadTensor(ref, ParameterRef(ref.parameter, (Place(name, module, attribute),)))


def expert_names(ref: ParameterRef) -> list[str]:
    """Returns the names that a stack's matrices have where experts are stored one by one."""
    module, _, stack = ref.name.rpartition(".")
    return [f"{module}.{i}.{x}.weight" for i in range(len(ref.parameter)) for x in _STACKS[stack]]


def whole_head(
    carried: Mapping[str, torch.Tensor], body: Any, config: Any, index: int
) -> dict[HeadTensor, list[str]]:
    """Returns the carried tensors whose rows each of a head's has, or nothing if any is missing."""
    spelled, found = {_WITHIN.sub("", name): name for name in carried}, {}
    for tensor in head_tensors(body, config, index):
        choices = [([tensor.stored.name], tensor.ref.parameter.shape)]
        if tensor.ref.kind == "experts":
            names, (experts, rows, cols) = expert_names(tensor.stored), tensor.ref.parameter.shape
            choices.append((names, torch.Size([experts * rows // len(names), cols])))
        for names, shape in choices:
            if all(name in spelled and carried[spelled[name]].shape == shape for name in names):
                found[tensor] = [spelled[name] for name in names]
        if tensor not in found and not tensor.is_optional:
            return {}
    return found
