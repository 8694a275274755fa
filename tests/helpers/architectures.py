"""A small random model of each fused architecture, with its unusual settings turned on."""

import copy

import torch
import transformers
from tiny import tiny_model, token_ids

import fewbits as fb
from fewbits.inference.kv_cache import CACHE

EXACT = fb.Recipe("int8", "int8", compute=None)
_KINDS = ["sliding_attention", "full_attention"]
SLIDING = {"sliding_window": 9, "layer_types": _KINDS}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
_GRANITE |= {"logits_scaling": 2.0}
_GEMMA = SLIDING | {"head_dim": 32, "query_pre_attn_scalar": 20}
_GEMMA4 = {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 9, "num_hidden_layers": 4,
    "layer_types": _KINDS * 2, "vocab_size_per_layer_input": 258,
}  # fmt: skip
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
    "linear_key_head_dim": 24, "linear_value_head_dim": 48, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}  # fmt: skip
_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40}
_MAMBA = _GRANITE | {
    "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8,
    "mamba_chunk_size": 16, "shared_intermediate_size": 40,
}  # fmt: skip


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **more}}


def _scaled_rope(kind, **more):
    return rope(kind, factor=4.0, original_max_position_embeddings=32, **more)


_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [*map(float, range(2, 10))]}
LONGROPE = rope("longrope", **_FACTORS) | {"original_max_position_embeddings": 32}
DECODERS = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 75}),
    "one kv head": ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
    "no sharing": ("llama", {"num_key_value_heads": 4, "head_dim": 128}),
    "ignored window": ("llama", {"sliding_window": 200}),
    **{f: ("llama", {"hidden_act": f}) for f in ("gelu", "quick_gelu", "relu", "relu2")},
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 40}),
    "yarn": ("llama", _scaled_rope("yarn")),
    "llama3 rope": ("llama", _scaled_rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 7}),
    "ministral": ("ministral", SLIDING | {"head_dim": 16}),
    "ministral3": ("ministral3", _scaled_rope("yarn", llama_4_scaling_beta=0.3) | {"head_dim": 16}),
    "qwen2": ("qwen2", SLIDING | {"use_sliding_window": True}),
    "qwen3": ("qwen3", SLIDING | {"use_sliding_window": True, "head_dim": 32}),
    "smollm3": ("smollm3", SLIDING | {"use_sliding_window": True, "no_rope_layers": [1, 0]}),
    "phi3": ("phi3", rope("default", partial_rotary_factor=0.75) | {"sliding_window": 20}),
    "longrope": ("phi3", LONGROPE),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", SLIDING),
    "granite": ("granite", _GRANITE),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"attn_logit_softcapping": 2.0}),  # It ignores this cap.
    "gemma4": (
        "gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 24, "num_kv_shared_layers": 2}
    ),
    "gemma4 experts": (
        "gemma4_text",
        _GEMMA4 | {
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
            "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 6,
            "top_k_experts": 2, "moe_intermediate_size": 48,
        },
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox in series": ("gpt_neox", {"use_parallel_residual": False}),
    "mixtral": ("mixtral", _EXPERTS),
    "qwen3_moe": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "gpt_oss": ("gpt_oss", SLIDING | _EXPERTS | {"head_dim": 16, "swiglu_limit": 1.0}),
}  # fmt: skip
_DEEPSEEK_EXPERTS = {
    "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3,
    "moe_intermediate_size": 48, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5,
}  # fmt: skip
_LATENT = _DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 24, "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24, "v_head_dim": 32,
}  # fmt: skip
_NEMOTRON = _DEEPSEEK_EXPERTS | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "head_dim": 16,
    "num_hidden_layers": 4, "mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 24,
    "n_groups": 2, "chunk_size": 16, "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 40,
}  # fmt: skip
DECODERS |= {
    "gemma4 unified": ("gemma4_unified_text", _GEMMA4 | {"num_kv_shared_layers": 2}),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", _LATENT | _scaled_rope("yarn", mscale=1.0, mscale_all_dim=1.0)),
    "glm4_moe": ("glm4_moe", _DEEPSEEK_EXPERTS | {"use_qk_norm": True, "head_dim": 32}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        _LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "rope_interleave": False},
    ),
}
# Those with recurrent layers.
HYBRIDS = {
    "qwen3_next": ("qwen3_next", _DELTA_NET | _SHARED),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET | {"linear_value_head_dim": 112}),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARED),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "lfm2_moe": (
        "lfm2_moe",
        _QWEN_EXPERTS | {"layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    ),
    "granite4": ("granitemoehybrid", _MAMBA | _EXPERTS),
    "granite4 dense": (
        "granitemoehybrid",
        _MAMBA | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "nemotron_h latent": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 32}),
}  # fmt: skip
_SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 80,
}
_SIZES |= {"initializer_range": 0.1}
_TEXT = _SIZES | {"vocab_size": 258, "max_position_embeddings": 200}
_T5 = {
    "vocab_size": 258, "d_model": 48, "d_ff": 80, "d_kv": 32, "num_layers": 2, "num_heads": 3,
    "decoder_start_token_id": 0,
}  # fmt: skip
_WHISPER = {
    "vocab_size": 258, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 70,
    "encoder_layers": 2, "decoder_layers": 3, "encoder_attention_heads": 2, "init_std": 0.1,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 80, "decoder_ffn_dim": 48,
    "pad_token_id": 257, "bos_token_id": 256, "eos_token_id": 257, "decoder_start_token_id": 256,
    "begin_suppress_tokens": None,
}  # fmt: skip
ENCODERS = {
    "bert": ("BertModel", _TEXT),
    "bert as a decoder": ("BertLMHeadModel", _TEXT | {"is_decoder": True}),
    "roberta": ("RobertaForSequenceClassification", _TEXT),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _TEXT),
    "modernbert": (
        "ModernBertForMaskedLM",
        _TEXT | {"num_hidden_layers": 3, "local_attention": 16, "pad_token_id": 257},
    ),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 32, "patch_size": 4}),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan-t5": ("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu"}),
}


def encoder(name):
    """Returns a quantized model, and inputs for it that take more than one call into the core."""
    kind = getattr(transformers, ENCODERS[name][0])
    torch.manual_seed(1)
    model = perturbed(kind(kind.config_class(**ENCODERS[name][1])).eval())
    shape = {"pixel_values": (9, 3, 32, 32), "input_features": (9, 8, 140)}.get(
        model.main_input_name
    )
    inputs = {model.main_input_name: torch.randn(shape) if shape else token_ids(9, 70)}
    if not shape:
        inputs["attention_mask"] = (torch.arange(70) < 70 - 8 * torch.arange(9)[:, None]).long()
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token_ids(9, 60)
    return fb.quantize_model(model, EXACT, "nearest"), inputs


def perturbed(model):
    """Moves norms, biases and scales off their neutral starting values, so that each matters."""
    generator = torch.Generator().manual_seed(3)
    saved = model.state_dict(keep_vars=True)
    for name, x in [*model.named_parameters(), *model.named_buffers()]:
        is_neutral = (
            x.ndim == 1 or name.endswith("_bias") or (x.is_floating_point() and not x.any())
        )
        if is_neutral and name in saved and x.is_floating_point():
            x.data += 0.2 * torch.randn(x.shape, generator=generator)
    return model


def quantized(kind="llama", recipe=EXACT, **changes):
    return fb.quantize_model(perturbed(tiny_model(kind, **changes)), recipe, "nearest")


def unfused(model):
    """Returns a copy that runs transformers' own code on the same packed weights."""
    other = copy.deepcopy(model)
    for module in other.modules():
        if type(vars(module).get("forward")).__name__ in ("FusedBody", "FusedExperts"):
            del module.forward
    return other


def in_steps(model, padding=0, cuts=(70, 71, 72, 100)):
    """Returns the logits of a prompt, two decode steps and a second prompt, without the padding."""
    ids, cache = token_ids(3, cuts[-1]), transformers.DynamicCache(config=model.config)
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0
    positions, steps = (mask.cumsum(1) - 1).clamp(min=0), []
    for start, end in zip((0, *cuts), cuts, strict=False):
        inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        with torch.no_grad():
            steps.append(model(ids[:, start:end], **inputs, **{CACHE: cache}).logits)
    return torch.cat(steps, 1)[mask == 1]
