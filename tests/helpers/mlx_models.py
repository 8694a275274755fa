"""Small models of the architectures that mlx-lm runs, with widths that divide into groups."""

import copy

import torch
import transformers
from architectures import DECODERS, HYBRIDS, perturbed
from odd_models import TEXT
from tiny import tiny_model

import fewbits as fb
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.models.export.fitting import fit_recipe
from fewbits.models.export.mlx import Mlx
from fewbits.models.export.target import Output
from fewbits.modules.meta_model import skeleton_like
from fewbits.modules.parameters import parameter_refs

_WIDTHS = (
    *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "hidden_size_per_layer_input", "q_lora_rank"),
    *("linear_key_head_dim", "linear_value_head_dim", "qk_nope_head_dim"),
)
_EVERY = DECODERS | HYBRIDS
_FULL = {"layer_types": ["full_attention"] * 2}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}
# mlx-lm ignores one of the unusual settings of each of these, so they are refused as they are.
MENDED = {
    "mistral": {"sliding_window": None},
    "qwen2": _FULL,
    "qwen3": _FULL,
    "phi3": {"sliding_window": None},
    "gemma2": {"sliding_window": 128},
    "granite4 dense": {"mamba_n_groups": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "glm4_moe_lite": {"rope_interleave": True, "kv_lora_rank": 64},
    "gpt_oss": {
        "swiglu_limit": 7.0,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0},
    },
}
_UNKNOWN = "gemma", "gpt_neox", "gpt_neox in series", "deepseek_v2"
REFUSED = {
    name: _EVERY[name]
    for name in (*MENDED, *_UNKNOWN, "gelu", "quick_gelu", "relu", "relu2", "longrope")
}
MODELS = {
    name: (kind, settings | MENDED.get(name, {}))
    for name, (kind, settings) in _EVERY.items()
    if name in MENDED or name not in REFUSED
} | {
    "qwen2_moe": ("qwen2_moe", _EXPERTS | dict.fromkeys(_WIDTHS[:2], 32)),
    "olmoe": ("olmoe", _EXPERTS),
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_VISION = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16, "image_size": 16, "patch_size": 4, "depth": 1,
    "embed_dim": 32, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16,
    "position_embedding_size": 16,
}  # fmt: skip
WITH_TOWERS = {
    "gemma3": MODELS["gemma3"][1],
    "gemma4": MODELS["gemma4"][1],
    "gemma4_unified": MODELS["gemma4 unified"][1],
    "llava": {"model_type": "llama"},
    "mistral3": {"model_type": "mistral", "sliding_window": None},
    "qwen2_vl": {"rope_parameters": _MROPE},
    "qwen2_5_vl": {"rope_parameters": _MROPE},
    "qwen3_vl": {"rope_parameters": _MROPE},
    "qwen3_vl_moe": _EXPERTS | {"rope_parameters": _MROPE, "moe_intermediate_size": 32},
    "qwen3_5": MODELS["qwen3_5"][1],
    "qwen3_5_moe": MODELS["qwen3_5_moe"][1],
}


def in_groups(settings):
    return {k: 32 if k in _WIDTHS and x else copy.deepcopy(x) for k, x in settings.items()}


def model_of(kind, settings):
    return perturbed(tiny_model(kind, **{"intermediate_size": 64} | in_groups(settings)))


def with_towers(kind):
    text = TEXT | in_groups(WITH_TOWERS[kind])
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(_VISION))
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return perturbed(transformers.AutoModelForImageTextToText.from_config(config).eval())


def export(model, folder, weights="uint4:g32:offset", **more):
    """Rounds a model in place and saves it, as `fewbits quantize --to mlx` does."""
    model.config.architectures = [type(model).__name__]
    target, recipe = Mlx(), fb.Recipe(weights, weights, compute=None, kv_cache=None, **more)
    target.check(skeleton := skeleton_like(model), None)
    target.check_weights(FloatModel(model), RunContext())
    fb.quantize_model(model, fit_recipe(target, skeleton, recipe, set()).recipe, "nearest")
    target.settle(parameter_refs(model))
    target.write(model, Output(folder, False, None))
    return model
