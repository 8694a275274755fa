"""The table of the architectures that fewbits writes to GGUF and reads from it.

Each entry follows llama.cpp's code for that architecture, in its src/models. `make llama-cpp`
compares the logits of the two.
"""

from dataclasses import replace
from typing import Any

from fewbits.errors import InputError
from fewbits.execution.batches import longest_context
from fewbits.gguf.model import experts
from fewbits.gguf.model import tensor_names as tensors
from fewbits.gguf.model.architecture import Architecture, text_config
from fewbits.gguf.model.attention import Gemma4Layers, LatentHeads
from fewbits.gguf.model.experts import Experts, has_experts, is_sigmoid
from fewbits.gguf.model.hybrids import LinearLayers, Mamba2, NemotronLayers
from fewbits.gguf.model.predictors import COUNT
from fewbits.gguf.model.rope import Rope
from fewbits.gguf.model.settings import (
    TANH_GELUS,
    Derived,
    Fixed,
    Heads,
    Key,
    NoWindow,
    Setting,
    Window,
    present,
)

Settings = tuple[Setting, ...]
_BIASES = r"\.bias$"

_SIZES: Settings = (
    Key("context_length", "max_position_embeddings", get=longest_context),
    Key("embedding_length", "hidden_size"),
    Key("attention.head_count", "num_attention_heads"),
)
_MLP = Key("feed_forward_length", "intermediate_size")
_RMS = Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float)
_NORM = Key("attention.layer_norm_epsilon", "layer_norm_eps", float)
_SILU = Fixed("hidden_act", "silu", "swish")
_GELU = Fixed("hidden_act", "gelu", *TANH_GELUS)
_NO_BIAS = Fixed("attention_bias", False)
_ATTENTION_BIAS = present(
    "attention_bias", tuple(f"attn_{name}.bias" for name in ("q", "k", "v", "qkv", "output"))
)
_MLP_BIAS = present("mlp_bias", ("ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"))
_ANY_ROPE = Rope(("llama3", "longrope"))

_DENSE: Settings = (*_SIZES, _MLP, _RMS, _SILU)
_LLAMA: Settings = (*_DENSE, Heads(), _ANY_ROPE, NoWindow(), _ATTENTION_BIAS, _MLP_BIAS)
_QWEN2: Settings = (*_DENSE, Heads(fill_width=True), NoWindow())
_QWEN3: Settings = (*_DENSE, Heads(), Rope(), NoWindow(), _NO_BIAS)
_QWEN3_VL: Settings = (*_DENSE, Heads(), Rope(interleaves=True), _NO_BIAS)
_OLMO: Settings = (*_DENSE, Heads(fill_width=True), _NO_BIAS)
_MULTIPLIERS: Settings = (
    Key("logit_scale", "logits_scaling", float, 1.0),
    Key("residual_scale", "residual_multiplier", float, 1.0),
    Key("embedding_scale", "embedding_multiplier", float, 1.0),
    Key("attention.scale", "attention_multiplier", float, 0.0),
    Derived("attention_multiplier", lambda _, c: c.attention_multiplier or c.head_dim**-0.5),
)
_GRANITE: Settings = (*_DENSE, Heads(), _ANY_ROPE, _ATTENTION_BIAS, *_MULTIPLIERS)
_GEMMA: Settings = (
    *_SIZES, _RMS, _NO_BIAS, Fixed("use_bidirectional_attention", False, None, "vision"),
)  # fmt: skip
_GEMMA_GELU = Fixed("hidden_activation", *TANH_GELUS, "gelu")
_GEMMA4: Settings = (
    *_GEMMA, Fixed("use_bidirectional_attention", None, "vision"), _GEMMA_GELU, Window(None),
)  # fmt: skip
_FINAL_CAP = Key("final_logit_softcapping", "final_logit_softcapping", float, None)
# llama.cpp caps at 30 unless the key is there.
_GEMMA4_CAP = replace(_FINAL_CAP, default=30.0, get=lambda c: c.final_logit_softcapping or 0)
_QWEN_EXPERTS: Settings = (
    Experts("num_experts"),
    experts.WIDTH,
    Fixed("norm_topk_prob", True),
    Fixed("mlp_only_layers", [], None),
    Fixed("decoder_sparse_step", 1),
)
_SHARED_EXPERT = Key("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
_DELTA_NET: Settings = (
    *_SIZES, _RMS, _SILU, Heads(), _NO_BIAS, LinearLayers(),
    Key("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Key("ssm.state_size", "linear_key_head_dim"),
    Key("ssm.group_count", "linear_num_key_heads"),
    Key("ssm.time_step_rank", "linear_num_value_heads"),
    Key("ssm.inner_size", None, get=lambda c: c.linear_num_value_heads * c.linear_value_head_dim),
    Fixed("linear_value_head_dim", lambda c: c.linear_key_head_dim),
)  # fmt: skip
_QWEN3_5: Settings = (*_DELTA_NET, Rope(is_partial=True, interleaves=True))
_MAMBA: Settings = (
    *_DENSE, Heads(headless="linear_attention"), Rope(("llama3",)), _ATTENTION_BIAS, *_MULTIPLIERS,
    Experts(is_optional=True),
    Mamba2("mamba_d_conv", "mamba_d_state", "mamba_n_groups", "mamba_n_heads", "mamba_d_head"),
    Fixed("mamba_expand", 2), Fixed("mamba_proj_bias", False), Fixed("mamba_conv_bias", True),
    Key("rope.scaling.finetuned", None, bool, get=lambda c: c.position_embedding_type == "rope"),
    Derived(
        "position_embedding_type",
        lambda file, _: "rope" if file.get("rope.scaling.finetuned", bool, True) else "nope",
    ),
)  # fmt: skip
_NEMOTRON: Settings = (
    *_SIZES, Heads(headless="linear_attention"), NemotronLayers(),
    # llama.cpp needs the first of these, and prefers the second.
    replace(_NORM, field="layer_norm_epsilon", default=None),
    Derived("layer_norm_epsilon", lambda f, c: f.get(_RMS.key, float, c.layer_norm_epsilon)),
    replace(_RMS, field=None, get=lambda c: c.layer_norm_epsilon),
    Mamba2("conv_kernel", "ssm_state_size", "n_groups", "mamba_num_heads", "mamba_head_dim"),
    Fixed("use_bias", False), Fixed("use_conv_bias", True),
    Fixed("mamba_hidden_act", "silu", "swish"), Fixed("mlp_hidden_act", "relu2"),
)  # fmt: skip
_LATENT: Settings = (
    *_DENSE, _NO_BIAS, LatentHeads(), Rope(log_unit=0.1, scales_logits=True), experts.SHARED,
)  # fmt: skip
_DEEPSEEK: Settings = (*_LATENT, Fixed("rope_interleave", True), *experts.BIASED_ROUTER)
_LFM2: Settings = (
    *_SIZES, replace(_RMS, field="norm_eps"), Fixed("conv_bias", False),
    Heads(fill_width=True, headless="conv"), Rope(), Key("shortconv.l_cache", "conv_L_cache"),
)  # fmt: skip
_BOTH_WAYS = Key("attention.causal", None, bool, get=lambda c: False)
_GATES = "gelu", *TANH_GELUS, "silu", "swish"  # ModernBERT's
_BERT: Settings = (
    *_SIZES, _MLP, _NORM, _GELU, Fixed("is_decoder", False), _BOTH_WAYS,
    Key("tokenizer.ggml.token_type_count", "type_vocab_size"),
)  # fmt: skip
_POSITIONS = Key(
    "context_length", None, get=lambda c: c.max_position_embeddings - c.pad_token_id - 1
)


def _query_scalar(layers: int) -> Fixed:
    """llama.cpp knows the one Gemma of each generation that differs by its number of layers."""
    return Fixed(
        "query_pre_attn_scalar",
        lambda c: (
            c.hidden_size // c.num_attention_heads if c.num_hidden_layers == layers else c.head_dim
        ),
    )


def _deepstack_layers(config: Any) -> int:
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))


def _target_width(config: Any) -> int:
    if config.backbone_hidden_size == config.text_config.hidden_size:
        raise InputError("llama.cpp cannot run a gemma4_assistant as wide as its target model")
    return int(config.backbone_hidden_size)


def _lfm2_width(config: Any) -> int:
    if not config.block_auto_adjust_ff_dim:
        return int(config.intermediate_size)
    width, step = 2 * config.intermediate_size // 3, config.block_multiple_of
    if config.block_ffn_dim_multiplier is None:
        return int(width)
    return int(-(-int(config.block_ffn_dim_multiplier * width) // step) * step)


def _smollm3_rotations(config: Any) -> list[int]:
    return [int(index % 4 != 3) for index in range(config.num_hidden_layers)]


def _t5_decoder_layers(config: Any) -> int:
    if config.num_decoder_layers > config.num_layers:  # It sizes the KV cache by the encoder.
        raise InputError("llama.cpp cannot run t5 with num_decoder_layers above num_layers")
    return int(config.num_decoder_layers)


_llama = Architecture("llama", _LLAMA, tensors.LLAMA, optional=_BIASES)
_qwen2_vl = Architecture(
    "qwen2vl", (*_QWEN2, Rope(sections=(16, 24, 24))), tensors.QWEN, optional=_BIASES
)
# llama.cpp needs this to take images from a vision tower in another file.
_DEEPSTACK = (Key("n_deepstack_layers", None, get=_deepstack_layers),)
_deepseek = Architecture(
    "deepseek2", (*_DEEPSEEK, experts.LEADING), tensors.DEEPSEEK, matches=is_sigmoid,
    optional=r"exp_probs_b\.bias$",
)  # fmt: skip
_roberta = Architecture(
    "bert", (*_BERT, _POSITIONS), tensors.ROBERTA, "none", matches=lambda file: False, model=""
)

# By transformers' model type. For a vision-language model, it is that of the text decoder.
ARCHITECTURES = {
    "mixtral": Architecture(
        "llama", (*_DENSE, Heads(), _ANY_ROPE, NoWindow(), Experts()), tensors.LLAMA,
        matches=has_experts,
    ),
    "llama": _llama,
    "mistral": _llama,
    "ministral": _llama,
    "ministral3": Architecture(
        "mistral3",
        (*_DENSE, Heads(), replace(_ANY_ROPE, log_unit=1, tunes_yarn=True), NoWindow()),
        tensors.LLAMA,
    ),
    "qwen2": Architecture("qwen2", (*_QWEN2, Rope()), tensors.QWEN, optional=_BIASES),
    "qwen2_vl_text": _qwen2_vl,
    "qwen2_5_vl_text": _qwen2_vl,
    "qwen3": Architecture("qwen3", _QWEN3, tensors.QWEN, projection="dense_2"),
    "qwen3_moe": Architecture("qwen3moe", (*_QWEN3, *_QWEN_EXPERTS), tensors.QWEN),
    "qwen3_vl_text": Architecture("qwen3vl", _QWEN3_VL, tensors.QWEN, outer=_DEEPSTACK),
    "qwen3_vl_moe_text": Architecture(
        "qwen3vlmoe", (*_QWEN3_VL, *_QWEN_EXPERTS), tensors.QWEN, outer=_DEEPSTACK
    ),
    "smollm3": Architecture(
        "smollm3", (*_QWEN3, Fixed("mlp_bias", False), Fixed("no_rope_layers", _smollm3_rotations)),
        tensors.LLAMA,
    ),
    "phi3": Architecture("phi3", (*_QWEN2, Rope(("longrope",), is_partial=True)), tensors.PHI3),
    "olmo3": Architecture(
        "olmo2", (*_OLMO, Window(4), Rope(sliding_base=0)), tensors.OLMO, "required",
        matches=lambda file: bool(file.get("attention.sliding_window", int, 0)),
    ),
    "olmo2": Architecture("olmo2", (*_OLMO, Rope()), tensors.OLMO, "required"),
    "granite": Architecture("granite", (*_GRANITE, _MLP_BIAS), tensors.GRANITE, optional=_BIASES),
    "granitemoe": Architecture(
        "granitemoe", (*_GRANITE, Experts()), tensors.GRANITE, optional=_BIASES
    ),
    "gemma": Architecture(
        "gemma", (*_GEMMA, _MLP, Heads(), Rope(), Fixed("hidden_act", *TANH_GELUS, "gelu")),
        tensors.GEMMA, "tied",
    ),
    "gemma2": Architecture(
        "gemma2",
        (
            *_GEMMA, _MLP, _GEMMA_GELU, Heads(), Rope(), Window(2, 4096), _query_scalar(46),
            Key("attn_logit_softcapping", "attn_logit_softcapping", float, 50.0),
            replace(_FINAL_CAP, default=30.0),
        ),
        tensors.GEMMA2, "tied",
    ),
    "gemma3_text": Architecture(
        "gemma3",
        (
            *_GEMMA, _MLP, _GEMMA_GELU, Heads(), Rope(sliding_base=1e4), Window(6, 0),
            _query_scalar(62), _FINAL_CAP,
        ),
        tensors.GEMMA2,
    ),
    "gemma3_text bidirectional": Architecture(
        "gemma-embedding",
        (
            *_SIZES, _RMS, _NO_BIAS, Fixed("use_bidirectional_attention", True), _MLP, _GEMMA_GELU,
            Heads(), Rope(sliding_base=1e4), Window(6, sides=2),
            Fixed("query_pre_attn_scalar", lambda c: c.head_dim), _BOTH_WAYS,
        ),
        tensors.GEMMA2, "none", model="Gemma3TextModel", projection="dense_2",
    ),
    "gemma4_text": Architecture(
        "gemma4",
        (
            *_GEMMA4, Gemma4Layers(), _GEMMA4_CAP,
            Derived("final_logit_softcapping", lambda _, c: c.final_logit_softcapping or None),
            Key("embedding_length_per_layer_input", "hidden_size_per_layer_input", default=0),
            Derived("vocab_size_per_layer_input", lambda _, c: c.vocab_size),
            Experts("num_experts", "top_k_experts", is_optional=True),
            replace(experts.WIDTH, default=0),
            present("enable_moe_block", ("ffn_gate_inp.weight",)),
        ),
        tensors.GEMMA4,
        unused=r"\.attn_(k|v|k_norm)\.weight$",  # of the layers that share another's
    ),
    # Its decoder is a dense Gemma 4's, so a file is read by the entry above.
    "gemma4_unified_text": Architecture(
        "gemma4",
        (
            *_GEMMA4, Gemma4Layers(), _GEMMA4_CAP,
            Key("embedding_length_per_layer_input", None, get=lambda _: 0),
        ),
        tensors.GEMMA4,
    ),
    "gemma4_assistant": Architecture(
        "gemma4-assistant",
        (
            *_GEMMA4, Gemma4Layers(is_draft=True),
            Key(COUNT, None, get=lambda c: c.num_hidden_layers),
            Fixed("hidden_size_per_layer_input", 0), Fixed("vocab_size_per_layer_input", 0),
        ),
        tensors.GEMMA4_ASSISTANT, "tied", model="Gemma4AssistantForCausalLM", is_draft=True,
        outer=(Key("embedding_length_out", "backbone_hidden_size", get=_target_width),),
        unused="^masked_embd_",
    ),
    "gpt2": Architecture(
        "gpt2",
        (
            *_SIZES, Key("feed_forward_length", "n_inner", get=lambda c: c.n_inner or 4 * c.n_embd),
            replace(_NORM, field="layer_norm_epsilon"),
            Fixed("activation_function", "gelu_new", *TANH_GELUS, "gelu"),
            Fixed("scale_attn_weights", True), Fixed("scale_attn_by_inverse_layer_idx", False),
        ),
        tensors.GPT2,
    ),
    "gpt_neox": Architecture(
        "gptneox",
        (
            *_SIZES, _MLP, _NORM, _GELU, Heads(fill_width=True), Rope(is_partial=True),
            Key("use_parallel_residual", "use_parallel_residual", bool),
            Fixed("attention_bias", True),
        ),
        tensors.GPT_NEOX, "required",
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        (
            *_SIZES, _MLP, _RMS, Heads(), Rope(), Window(2), Experts(),
            Key("expert_feed_forward_length", "intermediate_size"), Fixed("attention_bias", True),
            Fixed("swiglu_limit", 7.0), Fixed("swiglu_alpha", 1.702),
        ),
        tensors.GPT_OSS, "required",
    ),
    "glm4_moe_lite": replace(
        _deepseek, matches=experts.is_glm,
        settings=(
            *_DEEPSEEK, experts.ListedLayers(),
            Key("fewbits.model_type", None, str, get=lambda c: c.model_type),
        ),
    ),
    "deepseek_v3": _deepseek,
    "deepseek_v2": Architecture(
        "deepseek2",
        (
            *_LATENT, Fixed("mlp_bias", False), Experts("n_routed_experts"), experts.WIDTH,
            experts.SCALE, experts.LEADING, experts.SoftmaxRouter(),
        ),
        tensors.DEEPSEEK,
    ),
    "glm4_moe": Architecture(
        "glm4moe",
        (
            *_DENSE, Heads(), Rope(is_partial=True), _ATTENTION_BIAS, *experts.BIASED_ROUTER,
            experts.SHARED, experts.LEADING, present("use_qk_norm", ("attn_q_norm.weight",)),
        ),
        tensors.GLM4_MOE,
        matches=lambda file: is_sigmoid(file, default=True),
    ),
    "qwen3_next": Architecture(
        "qwen3next", (*_DELTA_NET, _MLP, Rope(is_partial=True), *_QWEN_EXPERTS, _SHARED_EXPERT),
        tensors.QWEN3_NEXT,
    ),
    "qwen3_5_text": Architecture(
        "qwen35", (*_QWEN3_5, _MLP), tensors.QWEN3_5, projection="cls.output",
    ),
    "qwen3_5_moe_text": Architecture(
        "qwen35moe", (*_QWEN3_5, *_QWEN_EXPERTS[:2], _SHARED_EXPERT), tensors.QWEN3_5,
    ),
    "lfm2": Architecture(
        "lfm2",
        (
            *_LFM2, replace(_MLP, get=_lfm2_width),
            Derived("block_auto_adjust_ff_dim", lambda *_: False),
        ),
        tensors.LFM2,
        matches=lambda file: not file.get("attention.sliding_window", int, 0),
        projection="dense_2",
    ),
    "lfm2_moe": Architecture(
        "lfm2moe",
        (
            *_LFM2, _MLP, Experts("num_experts"), experts.WIDTH, experts.SIGMOID,
            replace(experts.LEADING, field="num_dense_layers"), Fixed("use_expert_bias", True),
            Fixed("norm_topk_prob", True), Fixed("routed_scaling_factor", 1.0),
        ),
        tensors.LFM2, matches=is_sigmoid, projection="dense_2",
    ),
    "nemotron_h": Architecture(
        "nemotron_h", (*_NEMOTRON, _MLP_BIAS), tensors.NEMOTRON_H,
        matches=lambda file: not has_experts(file),
    ),
    "nemotron_h experts": Architecture(
        "nemotron_h_moe",
        (
            *_NEMOTRON, Fixed("mlp_bias", False), *experts.BIASED_ROUTER,
            replace(_SHARED_EXPERT, field="moe_shared_expert_intermediate_size"),
            Key("moe_latent_size", "moe_latent_size", default=None),
        ),
        tensors.NEMOTRON_H,
    ),
    "granitemoehybrid": Architecture(
        "granitehybrid",
        (*_MAMBA, Key("expert_shared_feed_forward_length", "shared_intermediate_size")),
        tensors.GRANITE_HYBRID_MOE,
        matches=has_experts,
        optional=_BIASES,
    ),
    # Without experts, the shared MLP is llama.cpp's ordinary one.
    "granitemoehybrid dense": Architecture(
        "granitehybrid", (*_MAMBA, Key("feed_forward_length", "shared_intermediate_size")),
        tensors.GRANITE_HYBRID,
        optional=_BIASES,
    ),
    "bert": Architecture(
        "bert", _BERT, tensors.BERT, "none", optional=r"^cls\.", model="BertModel"
    ),
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "modernbert": Architecture(
        "modern-bert",
        (
            *_SIZES, _MLP, replace(_NORM, field="norm_eps"), _BOTH_WAYS, Heads(fill_width=True),
            Window(3, 0, sides=2, field="local_attention", starts_full=True),
            Rope(sliding_base=1e4), _NO_BIAS, Fixed("mlp_bias", False), Fixed("norm_bias", False),
            Fixed("hidden_activation", *_GATES),
            Key("hidden_activation", "hidden_activation", str, "gelu"),
            Derived("cls_token_id", lambda _, c: c.bos_token_id),
            Derived("sep_token_id", lambda _, c: c.eos_token_id),
        ),
        tensors.MODERNBERT, "none", model="ModernBertModel",
        matches=lambda file: file.get("hidden_activation", str, "gelu") in _GATES,
    ),
    "t5": Architecture(
        "t5",
        (
            Key("context_length", None, get=lambda c: getattr(c, "n_positions", 512)),
            Key("embedding_length", "d_model"), Key("feed_forward_length", "d_ff"),
            Key("attention.head_count", "num_heads"), Key("attention.key_length", "d_kv"),
            Key("attention.value_length", None, get=lambda c: c.d_kv),
            Key("block_count", "num_layers"),
            Key("decoder_block_count", "num_decoder_layers", default=None, get=_t5_decoder_layers),
            Derived("pad_token_id", lambda f, _: f.get("tokenizer.ggml.padding_token_id", int, 0)),
            replace(_RMS, field="layer_norm_epsilon"),
            Key("attention.relative_buckets_count", "relative_attention_num_buckets"),
            Key("decoder_start_token_id", "decoder_start_token_id", default=0),
            Fixed("relative_attention_max_distance", 128),
            Fixed("feed_forward_proj", "relu", "gated-gelu"),
            present("is_gated_act", ("ffn_gate.weight",)),
            Derived("feed_forward_proj", lambda _, c: "gated-gelu" if c.is_gated_act else "relu"),
        ),
        tensors.T5,
        unused=r"cross_attn_rel_b\.weight$",
        model="T5ForConditionalGeneration",
    ),
}  # fmt: skip
# Without a projector, a file of these decoders is read as one whose positions have one axis.
READ_AS = {"qwen2_vl_text": "qwen2", "qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}


def entry_name(model: Any) -> str:
    if model.config.model_type in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "gemma4_assistant"
    config = text_config(model)
    if config.model_type == "nemotron_h" and "moe" in config.layer_types:
        return "nemotron_h experts"
    if config.model_type == "granitemoehybrid" and not config.num_local_experts:
        return "granitemoehybrid dense"
    if config.model_type == "gemma3_text" and config.use_bidirectional_attention is True:
        return "gemma3_text bidirectional"
    return str(config.model_type)
