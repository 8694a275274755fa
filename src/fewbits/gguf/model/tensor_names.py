"""The tensors of each family of models, by their names in transformers and in GGUF."""

from collections.abc import Mapping
from dataclasses import replace

from fewbits.gguf.model import rules
from fewbits.gguf.model.rules import DECAY, PLUS_ONE, Rule, float32, gate_and_up, to

Tensors = dict[str, str | Rule]


def in_layers(
    tensors: Mapping[str, str | Rule], ours: str = "layers", theirs: str = "blk"
) -> Tensors:
    """Turns names within a layer into names within the model."""

    def within(pieces: dict[str, rules.Rearrange]) -> dict[str, rules.Rearrange]:
        return {f"{theirs}.*.{name}": rearrange for name, rearrange in pieces.items()}

    made: Tensors = {}
    for name, each in tensors.items():
        rule = to(each) if isinstance(each, str) else each
        older = rule.older and within(rule.older)
        made[f"{ours}.*.{name}"] = replace(rule, pieces=within(rule.pieces), older=older)
    return made


def _plus_one(tensors: Tensors) -> Tensors:
    rules = {name: to(each) if isinstance(each, str) else each for name, each in tensors.items()}
    return {k: replace(x, change=PLUS_ONE) if k.endswith("norm") else x for k, x in rules.items()}


def _mlp(module: str, ending: str = "") -> Tensors:
    return {f"{module}.{name}_proj": f"ffn_{name}{ending}" for name in ("gate", "up", "down")}


def _experts(module: str, are_interleaved: bool = False) -> Tensors:
    return {
        f"{module}.gate_up_proj": gate_and_up("ffn_{}_exps.weight", are_interleaved),
        f"{module}.down_proj": "ffn_down_exps.weight",
    }


def _mamba(module: str, groups: str) -> Tensors:
    return {
        f"{module}.in_proj": "ssm_in",
        f"{module}.conv1d": float32("ssm_conv1d"),
        f"{module}.dt_bias": "ssm_dt.bias",
        f"{module}.A_log": to("ssm_a", rules.as_column, DECAY),
        f"{module}.D": to("ssm_d", rules.as_column),
        f"{module}.norm": to("ssm_norm", rules.by_group(groups)),
        f"{module}.out_proj": "ssm_out",
    }


def _nemotron_experts(module: str) -> Tensors:
    return {
        f"{module}.gate": _ROUTER,
        f"{module}.gate.e_score_correction_bias": "exp_probs_b.bias",
        f"{module}.fc1_latent_proj": "ffn_latent_down",
        f"{module}.fc2_latent_proj": "ffn_latent_up",
        **{f"{module}.experts.{x}_proj": f"ffn_{x}_exps.weight" for x in ("up", "down")},
        **_mlp(f"{module}.shared_experts", "_shexp"),
    }


_ROUTER, _POSITIONS = float32("ffn_gate_inp"), float32("position_embd", rules.used_positions)
# What a prediction head has beside the tensors of a layer.
_NEXTN = in_layers({name: f"nextn.{name}" for name in (
    "eh_proj", "enorm", "hnorm", "shared_head_norm", "shared_head_head", "embed_tokens",
)})  # fmt: skip
_LLAMA_LAYER: Tensors = _mlp("mlp") | {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    "mlp.gate": _ROUTER,
    **_experts("mlp.experts"),
}
QWEN: Tensors = {"embed_tokens": "token_embd", "norm": "output_norm", **in_layers(_LLAMA_LAYER)}
LLAMA = QWEN | in_layers(
    {f"self_attn.{name}_proj": to(f"attn_{name}", rules.pair_neighbours) for name in "qk"}
)
PHI3 = QWEN | in_layers({"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"})
_POST_NORM = in_layers({"post_attention_layernorm": "post_attention_norm"})
OLMO = QWEN | _POST_NORM | in_layers({"post_feedforward_layernorm": "post_ffw_norm"})
_FOUR_NORMS = OLMO | in_layers({"pre_feedforward_layernorm": "ffn_norm"})
GEMMA, GEMMA2 = _plus_one(QWEN), _plus_one(_FOUR_NORMS)
GEMMA4 = _FOUR_NORMS | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    **in_layers(_experts("experts") | {
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": _ROUTER,
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }),
}  # fmt: skip
GEMMA4_ASSISTANT = GEMMA4 | {
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
}
GPT2: Tensors = {
    "wte": "token_embd", "wpe": _POSITIONS, "ln_f": "output_norm",
    **in_layers({
        "ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down",
    }, "h"),
}  # fmt: skip
GPT_NEOX: Tensors = {
    "embed_in": "token_embd", "final_layer_norm": "output_norm",
    **in_layers({
        "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
        "attention.query_key_value": to("attn_qkv", rules.gather_qkv),
        "attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up", "mlp.dense_4h_to_h": "ffn_down",
    }),
}  # fmt: skip
GPT_OSS = QWEN | _POST_NORM | in_layers(_experts("mlp.experts", are_interleaved=True) | {
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": _ROUTER,
    "mlp.experts.gate_up_proj_bias": gate_and_up("ffn_{}_exps.bias", are_interleaved=True),
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
})  # fmt: skip
DEEPSEEK = QWEN | _NEXTN | in_layers(_mlp("mlp.shared_experts", "_shexp") | {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": Rule(
        {"attn_k_b": rules.latent_keys, "attn_v_b": rules.latent_values},
        is_turned=True,
        older={"attn_kv_b": rules.unchanged},
    ),
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
})  # fmt: skip
GLM4_MOE = DEEPSEEK | _POST_NORM
GRANITE = LLAMA | in_layers(
    _experts("block_sparse_moe.experts") | {"block_sparse_moe.router": _ROUTER}
)
_MAMBA = GRANITE | in_layers(_mamba("mamba", "mamba_n_groups"))
GRANITE_HYBRID, GRANITE_HYBRID_MOE = (
    _MAMBA | in_layers({
        "shared_mlp.input_linear": gate_and_up("ffn_{}" + ending),
        "shared_mlp.output_linear": f"ffn_down{ending}",
    })
    for ending in ("", "_shexp")
)  # fmt: skip
NEMOTRON_H = _NEXTN | {"embeddings": "token_embd", "norm_f": "output_norm"} | in_layers({
    "norm": "attn_norm", "mixer.v_proj": "attn_v", "mixer.o_proj": "attn_output",
    # Nothing is rotated, but llama.cpp's converter orders these rows as Llama's.
    **{f"mixer.{name}_proj": to(f"attn_{name}", rules.pair_neighbours) for name in "qk"},
    **_mamba("mixer", "n_groups"), **_mlp("mixer"), **_nemotron_experts("mixer"),
    "second.norm": "post_attention_norm", **_nemotron_experts("second.mixer"),
})  # fmt: skip
QWEN3_NEXT = _plus_one(QWEN | _POST_NORM | _NEXTN) | in_layers({
    **_mlp("mlp.shared_expert", "_shexp"),
    "mlp.shared_expert_gate": float32("ffn_gate_inp_shexp"),
    "linear_attn.in_proj_qkvz": Rule(
        {"attn_qkv": rules.linear_qkv, "attn_gate": rules.linear_gate},
        older={"ssm_in": rules.unchanged},
    ),
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": float32("ssm_conv1d"),
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": to("ssm_a", change=DECAY),
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
})  # fmt: skip
QWEN3_5 = QWEN3_NEXT | in_layers({
    "linear_attn.in_proj_qkv": to("attn_qkv", rules.cycle_last_heads),
    "linear_attn.in_proj_z": to("attn_gate", rules.cycle_heads),
    "linear_attn.in_proj_b": to("ssm_beta", rules.cycle_heads),
    "linear_attn.in_proj_a": to("ssm_alpha", rules.cycle_heads),
    "linear_attn.conv1d": float32("ssm_conv1d", rules.cycle_last_heads),
    "linear_attn.dt_bias": to("ssm_dt.bias", rules.cycle_heads),
    "linear_attn.A_log": to("ssm_a", rules.cycle_heads, DECAY),
    "linear_attn.out_proj": replace(to("ssm_out"), columns=rules.cycled_columns),
})  # fmt: skip
LFM2 = QWEN | {"embedding_norm": "token_embd_norm"} | in_layers({
    "operator_norm": "attn_norm", "ffn_norm": "ffn_norm", "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm",
    "feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down",
    "conv.in_proj": "shortconv.in_proj", "conv.out_proj": "shortconv.out_proj",
    "conv.conv": float32("shortconv.conv"),
    "feed_forward.gate": _ROUTER, "feed_forward.expert_bias": "exp_probs_b.bias",
    **_experts("feed_forward.experts"),
})  # fmt: skip
BERT: Tensors = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": _POSITIONS,
    "embeddings.token_type_embeddings": float32("token_types"),
    "embeddings.LayerNorm": "token_embd_norm",
    "pooler.dense": "cls",
    **in_layers({
        **{f"attention.self.{name}": f"attn_{name[0]}" for name in ("query", "key", "value")},
        "attention.output.dense": "attn_output", "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up", "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    }, "encoder.layer"),
}  # fmt: skip
ROBERTA = BERT | {"embeddings.position_embeddings": float32("position_embd", rules.skip_padding)}
MODERNBERT: Tensors = {
    "embeddings.tok_embeddings": "token_embd", "embeddings.norm": "token_embd_norm",
    "final_norm": "output_norm",
    **in_layers({
        "attn_norm": "attn_norm", "attn.Wqkv": "attn_qkv", "attn.Wo": "attn_output",
        "mlp_norm": "ffn_norm", "mlp.Wi": "ffn_up", "mlp.Wo": "ffn_down",
    }),
}  # fmt: skip


def _t5_attention(index: int, module: str, name: str) -> Tensors:
    return {
        f"layer.{index}.layer_norm": f"{name}_norm",
        f"layer.{index}.{module}.relative_attention_bias": float32(f"{name}_rel_b"),
        **{f"layer.{index}.{module}.{each}": f"{name}_{each}" for each in "qkvo"},
    }


def _t5_mlp(index: int) -> Tensors:
    names = {"wi": "ffn_up", "wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}
    return {
        f"layer.{index}.layer_norm": "ffn_norm",
        **{f"layer.{index}.DenseReluDense.{ours}": theirs for ours, theirs in names.items()},
    }


_T5_SELF = _t5_attention(0, "SelfAttention", "attn")
_T5_CROSS = _t5_attention(1, "EncDecAttention", "cross_attn")
T5: Tensors = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    "decoder.final_layer_norm": to("dec.output_norm", change=rules.T5_SCALE),
    **in_layers(_T5_SELF | _t5_mlp(1), "encoder.block", "enc.blk"),
    **in_layers(_T5_SELF | _T5_CROSS | _t5_mlp(2), "decoder.block", "dec.blk"),
}
