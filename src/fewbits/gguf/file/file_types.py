"""The types and the file size that llama.cpp's own quantizer gives a model, for each file type.

These are its choices when it has an importance matrix. tests/checks/check_file_types.py compares
them with the quantizer itself.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType

from fewbits.errors import InputError
from fewbits.gguf.file.header import tensor_bytes
from fewbits.gguf.file.outline import Outline, OutlinedTensor
from fewbits.numeric.file_types import FILE_TYPES, file_type_named

# Patterns of the matrices that llama.cpp leaves as they are, in any architecture.
_KEPT = (
    r"_norm\.weight|^(position_embd|token_types)\.weight$|attn_rel_b\.weight",
    r"(ffn_gate_inp|ffn_gate_tid2eid|engram_gate|indexer\.[kq]_proj)\.weight",  # routing
    r"altup|laurel|per_layer_model_proj",  # Gemma 3n
    r"ssm_conv1d|(shortconv\.conv|conv2d_spatial)\.weight|conv_dw|^a\.conv1d\.",  # convolutions
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",  # RWKV
    r"\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)",  # vision
    r"a\.rvq\.codebook|mm\.a\.code_embd|^a\.gen\.wav\.quant\.",  # audio
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
_KEPT_BY_ARCHITECTURE = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
    r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}
_ALWAYS_Q8_0 = {
    "glm5-next": r"attn_q_[ab]|nextn\.eh_proj",
    "muse-spark": r"ffn_latent|attn_gate\.weight",
}
# A tensor's role is the first of these that matches its name. Fused projections count as values.
_ROLES = {
    "head": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "value": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "output": r"attn_output\.weight",
    "up": r"ffn_up",
    "gate": r"ffn_gate",
    "down": r"ffn_down",
    "other": r"",
}
# llama.cpp knows a model of 70 billion parameters by its architecture and its number of layers.
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "olmo": 80, "deci": 80, "jais2": 68}


class _Place(NamedTuple):
    """What a rule may ask about a tensor and its model."""

    position: int  # among the tensors of its role, or else the number of its layer
    total: int  # of such positions
    model: "_Model"


_Condition = Callable[[_Place], bool]
_Choices = str | list[tuple[_Condition, str] | str]  # The first that applies is taken.


def _first(count: int) -> _Condition:
    return lambda place: place.position < count


def _first_part(parts: int) -> _Condition:
    return lambda place: place.position < place.total // parts


def _middle(place: _Place) -> bool:
    return place.total // 8 <= place.position < 7 * place.total // 8


def _ends_and_thirds(place: _Place) -> bool:
    """Picks the first and last eighths of a model, and every third position between them."""
    return not _middle(place) or (place.position - place.total // 8) % 3 == 2


def _grouped_or_experts(place: _Place) -> bool:
    return place.model.is_grouped or place.model.experts >= 4


def _tiny(usual: str, wider: str, output: str) -> dict[str, _Choices]:
    """Returns the rules of a file type of one or two bits, which all have the same form."""
    return {
        "usual": usual,
        "head": "Q5_K",
        "embedding": wider,
        "value": [(_grouped_or_experts, "Q4_K"), wider],
        "output": output,
        "down": [(_first_part(8), wider)],
    }


_TINY = {
    "IQ1_S": _tiny("IQ1_S", "Q2_K", "IQ2_XXS"),
    "IQ1_M": _tiny("IQ1_M", "Q2_K", "IQ2_XXS"),
    "IQ2_XXS": _tiny("IQ2_XXS", "Q2_K", "IQ2_XXS"),
    "IQ2_XS": _tiny("IQ2_XS", "Q2_K", "IQ2_XS"),
    "IQ2_S": _tiny("IQ2_XS", "IQ3_S", "IQ3_S"),
    "IQ2_M": _tiny("IQ2_S", "IQ3_S", "IQ3_S"),
}
_GROUPED = attrgetter("model.is_grouped")
_FIRST_EIGHTH = _first_part(8)
_SOME_Q6_K: _Choices = [(_ends_and_thirds, "Q6_K")]
# Each file type's usual type, and the roles that may get another. The head is Q6_K unless given.
_RULES: dict[str, dict[str, _Choices]] = _TINY | {
    "Q2_K_S": {"usual": "Q2_K", "value": [(_GROUPED, "Q4_K")], "down": [(_FIRST_EIGHTH, "Q4_K")]},
    "Q2_K": {
        "usual": "Q2_K",
        "value": [(_GROUPED, "Q4_K"), "Q3_K"],
        "output": "Q3_K",
        "down": "Q3_K",
    },
    "IQ3_XXS": {
        "usual": "IQ3_XXS",
        "head": "Q5_K",
        "embedding": "IQ3_S",
        "query": "IQ2_S",
        "key": "IQ2_S",
        "value": [(_GROUPED, "Q4_K")],
        "output": "IQ3_S",
    },
    "IQ3_XS": {
        "usual": "IQ3_S",
        "query": "IQ3_XXS",
        "key": "IQ3_XXS",
        "value": [(_GROUPED, "Q4_K")],
        "gate": [(_middle, "IQ3_XXS")],
        "up": [(_middle, "IQ3_XXS")],
    },
    "Q3_K_S": {"usual": "Q3_K"},
    "IQ3_S": {"usual": "IQ3_S", "value": [(_GROUPED, "Q4_K")]},
    "IQ3_M": {
        "usual": "IQ3_S",
        "value": "Q4_K",
        "output": "Q4_K",
        "down": [(_FIRST_EIGHTH, "Q4_K")],
    },
    "Q3_K_M": {
        "usual": "Q3_K",
        "value": [(_first(2), "Q5_K"), "Q4_K"],
        "output": "Q4_K",
        "down": [(_first_part(16), "Q5_K"), "Q4_K"],
    },
    "Q3_K_L": {"usual": "Q3_K", "value": "Q5_K", "output": "Q5_K", "down": "Q5_K"},
    "IQ4_XS": {"usual": "IQ4_XS", "value": [(_GROUPED, "Q5_K")]},
    "Q4_0": {"usual": "Q4_0", "down": [(_FIRST_EIGHTH, "Q4_1")]},
    "IQ4_NL": {"usual": "IQ4_NL", "value": [(_GROUPED, "Q5_K")]},
    "Q4_K_S": {"usual": "Q4_K", "value": [(_first(4), "Q5_K")], "down": [(_FIRST_EIGHTH, "Q5_K")]},
    "Q4_K_M": {"usual": "Q4_K", "value": _SOME_Q6_K, "down": _SOME_Q6_K},
    "Q4_1": {"usual": "Q4_1"},
    "Q5_K_S": {"usual": "Q5_K"},
    "Q5_0": {"usual": "Q5_0", "down": [(_FIRST_EIGHTH, "Q5_1")]},
    "Q5_K_M": {"usual": "Q5_K", "value": _SOME_Q6_K, "down": _SOME_Q6_K},
    "Q5_1": {"usual": "Q5_1"},
    "Q6_K": {"usual": "Q6_K"},
    "Q8_0": {"usual": "Q8_0", "head": "Q8_0"},
}
_FALCON_RULES: dict[str, dict[str, _Choices]] = {
    "Q3_K_M": {"down": [(_first_part(16), "Q5_K"), (_ends_and_thirds, "Q4_K")]},
    "Q3_K_L": {"output": "Q4_K", "down": "Q4_K"},
    "Q4_K_S": {"down": []},
    "Q4_K_M": {"down": [(_first_part(16), "Q6_K"), (_ends_and_thirds, "Q5_K")]},
}
# With eight experts, these have attention's output in Q5_K. The rest have their usual type there.
_WIDER_OUTPUT_WITH_EIGHT_EXPERTS = {
    *_TINY,
    *("Q2_K", "IQ3_XXS", "IQ3_XS", "Q3_K_S", "IQ3_S", "IQ3_M", "Q3_K_M"),
    *("IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M"),
}
# What replaces a type whose blocks of 256 do not divide a row. For the IQ types it is IQ4_NL.
_IN_BLOCKS_OF_32 = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def is_quantized_by_llama_cpp(tensor: OutlinedTensor, architecture: str = "") -> bool:
    """Tells whether llama.cpp quantizes a tensor. A few architectures keep more than the rest."""
    if math.prod(tensor.shape[:-1]) == 1 or not tensor.name.endswith("weight"):
        return False
    patterns = [*_KEPT, _KEPT_BY_ARCHITECTURE.get(architecture)]
    return not any(pattern and re.search(pattern, tensor.name) for pattern in patterns)


def tensor_types(name: str, outline: Outline) -> dict[str, GGMLQuantizationType]:
    """Returns the type of every tensor in the file type `name`, such as "Q4_K_M"."""
    if (file_type := file_type_named(name)) is None:
        raise InputError(f"llama.cpp has no file type {name!r}; use one of {', '.join(FILE_TYPES)}")
    model = _Model.of(outline.values)
    rules = _rules(file_type, model)
    roles = {tensor.name: _role(tensor.name) for tensor in outline.tensors}
    if "head" not in roles.values():
        roles = {name: "head" if role == "embedding" else role for name, role in roles.items()}
    values, seen = sum(role == "value" for role in roles.values()), Counter[str]()
    types = {tensor.name: tensor.kind for tensor in outline.tensors}
    for tensor in sorted(outline.tensors, key=lambda each: (_layer(each.name), each.name)):
        if not is_quantized_by_llama_cpp(tensor, model.architecture):
            continue
        role, width = roles[tensor.name], tensor.shape[-1]
        # Shared experts give a layer two of each projection, so there the layer's number is used.
        is_by_layer = role != "value" and model.experts > 1 and file_type not in _TINY
        position = _layer(tensor.name) if is_by_layer else seen[role]
        place = _Place(position, values if role == "value" else model.layers, model)
        seen[role] += 1
        usual = _choose(rules["usual"], place, "")
        kind = _choose(rules.get(role, usual), place, usual)
        if role == "value" and model.is_70b and kind in ("Q3_K", "Q4_K") and file_type not in _TINY:
            kind = "Q5_K"
        eight_bits = _ALWAYS_Q8_0.get(model.architecture)
        if (role == "head" and width % _block(usual)) or (
            eight_bits and re.search(eight_bits, tensor.name)
        ):
            kind = "Q8_0"
        types[tensor.name] = GGMLQuantizationType[_fitting(kind, width)]
    return types


def file_bytes(name: str, outline: Outline) -> int:
    """Returns the size of the file of the file type `name`, with the outline's own header.

    It includes any projector in Q8_0, the smallest type that llama.cpp's converter gives one.
    """
    types = tensor_types(name, outline)
    size = 0
    if projector := outline.projector:
        size = projector.header_bytes
        for _, shape, kind, parameter in projector.tensors:
            is_packed = parameter and shape[-1] % 32 == 0
            size += padded_bytes(shape, GGMLQuantizationType.Q8_0 if is_packed else kind)
    size += sum(padded_bytes(tensor.shape, types[tensor.name]) for tensor in outline.tensors)
    return outline.header_bytes + size


def padded_bytes(shape: tuple[int, ...], kind: GGMLQuantizationType) -> int:
    """Returns the bytes that a tensor takes in a file, with the padding that follows it."""
    return tensor_bytes(shape, kind, GGUF_DEFAULT_ALIGNMENT)


class _Model(NamedTuple):
    architecture: str
    layers: int
    experts: int
    is_grouped: bool  # whether four query heads or more share each key and value head in layer 0
    is_70b: bool

    @classmethod
    def of(cls, values: dict[str, Any]) -> "_Model":
        architecture = values.get("general.architecture", "")

        def number(key: str, default: int = 0) -> int:
            value = values.get(f"{architecture}.{key}", default)
            return int(value[0] if isinstance(value, list | tuple) else value)

        layers, experts = number("block_count"), number("expert_count")
        if not layers:
            raise InputError("the metadata gives no number of layers, which a file type depends on")
        heads = number("attention.head_count")
        keys = number("attention.head_count_kv", heads)
        is_70b = layers - number("nextn_predict_layers") == _LAYERS_OF_70B.get(architecture)
        if architecture.startswith("llama") and (heads == keys or experts == 8):
            is_70b = False  # Those are the first LLaMA's 65B, and Mixtral.
        return cls(architecture, layers, experts, keys != 0 and heads // keys >= 4, is_70b)


def _rules(file_type: str, model: _Model) -> dict[str, _Choices]:
    """Returns a file type's rules, with the changes for Falcon and for models of eight experts."""
    rules: dict[str, _Choices] = {"head": "Q6_K", **_RULES[file_type]}
    if model.experts == 8:
        rules["output"] = "Q5_K" if file_type in _WIDER_OUTPUT_WITH_EIGHT_EXPERTS else []
        rules["key"] = rules["value"] = "Q4_K" if file_type in _TINY else "Q8_0"
        if file_type == "IQ3_M":
            rules["down"] = [(_ends_and_thirds, "Q4_K")]
    if model.architecture == "falcon":
        rules["head"] = "Q8_0"
        if file_type not in _TINY:
            rules |= {"output": [], **_FALCON_RULES.get(file_type, {})}
    return rules


def _choose(choices: _Choices, place: _Place, usual: str) -> str:
    for choice in [choices] if isinstance(choices, str) else choices:
        if isinstance(choice, str):
            return choice
        if choice[0](place):
            return choice[1]
    return usual


def _fitting(kind: str, width: int) -> str:
    """Returns `kind`, or what llama.cpp falls back to if its blocks do not divide a row."""
    if width % _block(kind) == 0:
        return kind
    return "F16" if width % 32 else _IN_BLOCKS_OF_32.get(kind, "IQ4_NL")


def _block(kind: str) -> int:
    return GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]


def _role(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


def _layer(name: str) -> int:
    match = re.match(r"blk\.(\d+)", name)
    return int(match[1]) if match else -1
