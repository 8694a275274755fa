"""The architectures that mlx-lm 0.32 computes as transformers does, and how it spells each.

`make peers` checks every entry against mlx-lm's own model, in both directions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fewbits.errors import InputError

_SCALED = "default", "linear", "dynamic", "llama3", "yarn"
_SWITCH = ((r"\.experts\.", ".switch_mlp."),)
_GRANITE = *_SWITCH, (r"\.router\.", ".router.layer.")
_UNBIASED, _UNTIED = {"attention_bias": False}, {"tie_word_embeddings": False}
_TIED = {"tie_word_embeddings": True}
_USUAL_HEADS = {"head_dim": None}  # It divides the hidden size among the heads.
_GEMMA = _UNBIASED | {"hidden_activation": "gelu_pytorch_tanh"}


class Architecture(NamedTuple):
    ropes: tuple[str, ...] = ("default",)  # the kinds of rotary embedding that it applies
    assumed: Mapping[str, Any] = {}  # the settings that it ignores, and the value that it assumes
    renames: tuple[tuple[str, str], ...] = ()  # patterns in transformers' names, and its spellings
    slides: bool = False  # whether it gives some layers a sliding window
    period: str | None = None  # a setting, if it puts full attention only in every nth layer
    shifts_norms: bool = False  # whether its norms' weights include the 1 that transformers adds
    model_type: str | None = None  # its own name for the architecture, if that differs
    is_nested: bool = False  # whether it runs the model only as the text part of a larger one


_GEMMA4 = Architecture(
    ("default", "proportional"),
    _GEMMA,
    ((r"\.experts\.", ".experts.switch_glu."),),
    slides=True,
)
_QWEN3_NEXT = Architecture(
    _SCALED, renames=_SWITCH, period="full_attention_interval", shifts_norms=True
)
_DEEPSEEK = Architecture(("default", "yarn"), _UNTIED | {"rope_interleave": True}, _SWITCH)
ARCHITECTURES = {
    "llama": Architecture(_SCALED),
    "mistral": Architecture(_SCALED),
    "ministral": Architecture(_SCALED, slides=True, model_type="mistral"),
    "ministral3": Architecture(_SCALED),
    "mixtral": Architecture(
        renames=(*_SWITCH, (r"\.mlp\.", ".block_sparse_moe.")), assumed=_USUAL_HEADS
    ),
    "smollm3": Architecture(_SCALED, slides=True),
    "qwen2": Architecture(_SCALED, _USUAL_HEADS),
    "qwen2_moe": Architecture(
        assumed=_UNTIED | _USUAL_HEADS | {
            "norm_topk_prob": False, "qkv_bias": True, "mlp_only_layers": [],
            "decoder_sparse_step": 1,
        },
        renames=_SWITCH,
    ),
    "qwen3": Architecture(_SCALED, _UNBIASED),
    "qwen3_moe": Architecture(assumed=_UNBIASED, renames=_SWITCH),
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT._replace(model_type="qwen3_5", is_nested=True),
    "qwen3_5_moe_text": _QWEN3_NEXT._replace(model_type="qwen3_5_moe", is_nested=True),
    "gemma2": Architecture(assumed=_GEMMA | _TIED),
    "gemma3_text": Architecture(
        _SCALED,
        _GEMMA | {"final_logit_softcapping": None},
        slides=True,
        period="sliding_window_pattern",
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4._replace(model_type="gemma4_unified", is_nested=True),
    "phi3": Architecture(assumed=_USUAL_HEADS),
    "olmo2": Architecture(_SCALED),
    "olmo3": Architecture(_SCALED, slides=True),
    "olmoe": Architecture(_SCALED, {"clip_qkv": None}, _SWITCH),
    "granite": Architecture(_SCALED, _USUAL_HEADS),
    "granitemoe": Architecture(_SCALED, _USUAL_HEADS, _GRANITE),
    "granitemoehybrid": Architecture(
        assumed=_USUAL_HEADS | {"mamba_n_groups": 1}, renames=_GRANITE
    ),
    "gpt_oss": Architecture(
        _SCALED,
        _UNTIED | {"attention_bias": True, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        slides=True,
    ),
    "glm4_moe": Architecture(assumed=_UNTIED, renames=_SWITCH),
    "glm4_moe_lite": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "lfm2": Architecture(assumed=_TIED | _USUAL_HEADS),
    "lfm2_moe": Architecture(
        assumed=_TIED | _USUAL_HEADS,
        renames=(*_SWITCH, ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")),
    ),
    "nemotron_h": Architecture(
        assumed=_UNTIED | _UNBIASED | {
            "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_bias": False,
            "mamba_proj_bias": False,
        },
        renames=(
            (r"^model\.", "backbone."),
            (r"\.experts\.up_proj", ".switch_mlp.fc1"),
            (r"\.experts\.down_proj", ".switch_mlp.fc2"),
        ),
    ),
    "gpt2": Architecture(
        assumed=_TIED | {
            "activation_function": "gelu_new", "n_inner": None, "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False,
        },
        renames=((r"^transformer\.", "model."),),
    ),
}  # fmt: skip
# On text alone, these compute just what their language models do.
WITH_TOWERS = (
    *("gemma3", "gemma4", "gemma4_unified", "llava", "mistral3"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
# transformers has no class for these language models alone. On text, each is another architecture.
_ON_TEXT = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}


def language_config(config: Any) -> Any:
    """Returns the config of the language model alone, which is all that mlx-lm runs.

    It raises if the architecture is not in the table.
    """
    text = config.get_text_config() if config.model_type in WITH_TOWERS else config
    kind = _ON_TEXT.get(text.model_type, text.model_type)
    if kind not in ARCHITECTURES:
        raise InputError(
            f"fewbits does not know how mlx-lm stores {text.model_type} models; "
            f"it knows {', '.join(sorted({*ARCHITECTURES, *WITH_TOWERS}))}"
        )
    values = text.to_dict() | {"tie_word_embeddings": config.tie_word_embeddings}
    for key in "model_type", "quantization", "quantization_config":
        values.pop(key, None)
    if kind != text.model_type:
        rope = values["rope_parameters"].items()
        values["rope_parameters"] = {k: x for k, x in rope if "mrope" not in k and k != "type"}
        values |= {"norm_topk_prob": True} if kind == "qwen3_moe" else {}
    found = AutoConfig.for_model(kind, **values)
    found.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]
    return found
