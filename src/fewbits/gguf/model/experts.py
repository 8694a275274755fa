"""The settings of mixtures of experts: their number, their routing, and the layers with them."""

import warnings
from dataclasses import dataclass
from typing import Any

from gguf import ExpertGatingFuncType as Gating

from fewbits.errors import InputError
from fewbits.gguf.model.predictors import COUNT
from fewbits.gguf.model.settings import REQUIRED, Fixed, Key, Metadata, Setting, Values

_GATING, _LEADING = "expert_gating_func", "leading_dense_block_count"
_GLM_FLASH = (47, 154880), (48, 154880)  # its layers and its tokens


@dataclass(frozen=True)
class Experts(Setting):
    count: str = "num_local_experts"
    used: str = "num_experts_per_tok"
    is_optional: bool = False

    def write(self, config: Any) -> Values:
        if not getattr(config, "enable_moe_block", True) or not getattr(config, self.count):
            return {}
        count, used = getattr(config, self.count), getattr(config, self.used)
        return {"expert_count": count, "expert_used_count": used}

    def read(self, file: Metadata, fields: Values) -> Values:
        count = file.get("expert_count", int, 0 if self.is_optional else REQUIRED)
        used = file.get("expert_used_count", int) if count else 0
        if used > count:
            raise InputError(f"a token cannot take {used} of its {count} experts")
        return {self.count: count, self.used: used}


def has_experts(file: Metadata) -> bool:
    return bool(file.get("expert_count", int, 0))


def _shared_count(config: Any) -> int:
    if not config.n_shared_experts:
        raise InputError(f"llama.cpp cannot run {config.model_type} without n_shared_experts")
    return int(config.n_shared_experts)


WIDTH = Key("expert_feed_forward_length", "moe_intermediate_size")
SHARED = Key("expert_shared_count", "n_shared_experts", get=_shared_count)
SCALE = Key("expert_weights_scale", "routed_scaling_factor", float, 1.0)
LEADING = Key(_LEADING, "first_k_dense_replace", default=0)
SIGMOID = Key(_GATING, None, get=lambda c: Gating.SIGMOID)
# DeepSeek-V3's router, which GLM and Nemotron share. llama.cpp wants no groups if all are used.
BIASED_ROUTER = (
    Experts("n_routed_experts"), WIDTH, SCALE, SIGMOID,
    Key("expert_weights_norm", "norm_topk_prob", bool, False),
    Key("expert_group_count", "n_group", default=1,
        get=lambda c: c.n_group if c.topk_group < c.n_group else 1),
    Key("expert_group_used_count", "topk_group", default=1,
        get=lambda c: c.topk_group if c.topk_group < c.n_group else 1),
)  # fmt: skip


def is_sigmoid(file: Metadata, default: bool = False) -> bool:
    """Tells whether the router's scores are sigmoids. `default` is for a file that does not say."""
    gating = file.get(_GATING, int, 0)
    return bool(gating == Gating.SIGMOID) if gating else default


def is_glm(file: Metadata) -> bool:
    """Tells GLM's deepseek2 from DeepSeek-V3's, which computes the same under another class."""
    layers = file.get("block_count", int) - file.get(COUNT, int, 0)
    # The converter gives GLM-4.7-Flash no gating function, and llama.cpp knows it by its sizes.
    is_flash = (layers, file.get("vocab_size", int, 0)) in _GLM_FLASH
    is_named = file.get("fewbits.model_type", str, "") == "glm4_moe_lite"
    has_tokenizer = file.get("tokenizer.ggml.pre", str, "") == "glm4"
    return is_sigmoid(file, is_flash) and (is_flash or is_named or has_tokenizer)


class ListedLayers(Setting):
    """A list of each layer's kind of MLP, of which llama.cpp takes only dense ones first."""

    def write(self, config: Any) -> Values:
        dense = config.mlp_layer_types.count("dense")
        Fixed("mlp_layer_types", _dense_first(dense, config.num_hidden_layers)).write(config)
        return {_LEADING: dense}

    def read(self, file: Metadata, fields: Values) -> Values:
        dense = file.get(_LEADING, int, 0)
        kinds = _dense_first(dense, fields["num_hidden_layers"])
        return {"mlp_layer_types": kinds, "first_k_dense_replace": dense}


def _dense_first(dense: int, layers: int) -> list[str]:
    return ["dense" if index < dense else "sparse" for index in range(layers)]


class SoftmaxRouter(Setting):
    """DeepSeek-V2's router. It ranks groups by their best expert, and llama.cpp by the best two."""

    def write(self, config: Any) -> Values:
        if config.topk_method != "group_limited_greedy" or config.topk_group < config.n_group:
            Fixed("topk_method", "greedy").write(config)
        Fixed("norm_topk_prob", False, None).write(config)  # transformers ignores it.
        return {_GATING: int(Gating.SOFTMAX)}

    def read(self, file: Metadata, fields: Values) -> Values:
        if file.get(_GATING, int, 0) > Gating.SOFTMAX or file.get("expert_weights_norm", bool, 0):
            raise InputError("its router is neither DeepSeek-V2's nor DeepSeek-V3's")
        if (groups := file.get("expert_group_count", int, 0)) <= 1:
            return {"topk_method": "greedy", "n_group": 1, "topk_group": 1}
        warnings.warn(
            "fewbits ranks this file's groups of experts by their best expert, as DeepSeek-V2 "
            "does, and llama.cpp by their best two, so the two differ",
            stacklevel=1,
        )
        used = file.get("expert_group_used_count", int)
        return {"topk_method": "group_limited_greedy", "n_group": groups, "topk_group": used}
