"""Small mixtures of experts whose widths divide into groups of 32, some with a vision tower."""

import torch
import transformers
from architectures import DECODERS, HYBRIDS
from odd_models import TEXT, vision_model
from tiny import tiny_model, vision_language_model

_WIDTHS = (
    *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("kv_lora_rank", "q_lora_rank", "linear_value_head_dim"),
)
_NAMES = "mixtral", "qwen3_moe", "qwen3_next", "deepseek_v3", "granitemoe", "granite4"
_SETTINGS = dict(map((DECODERS | HYBRIDS).get, (*_NAMES, "gemma4 experts")))
_SETTINGS["minimax_m2"] = _SETTINGS["mixtral"] | {"head_dim": 16}
_ROPE = {"rope_type": "default", "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_WITH_VISION = {
    "qwen3_vl_moe": _SETTINGS["qwen3_moe"] | {"mlp_only_layers": []},
    "qwen3_5_moe": HYBRIDS["qwen3_5_moe"][1] | {"head_dim": 16},
}
_VISION = {
    "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64,
    "patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0],
}  # fmt: skip
MODELS = [*_SETTINGS, *_WITH_VISION]


def expert_model(kind, **changes):
    """Returns one of `MODELS`, or else a vision-language model with no experts."""
    if kind not in MODELS:
        return vision_model(kind) if kind in ("gemma3", "llava") else vision_language_model(kind)
    settings = (_SETTINGS | _WITH_VISION)[kind]
    settings = {key: 32 if key in _WIDTHS else value for key, value in settings.items()} | changes
    if kind in _SETTINGS:
        return tiny_model(kind, **settings)
    text = TEXT | settings | {"rope_parameters": dict(_ROPE)}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(_VISION))
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
