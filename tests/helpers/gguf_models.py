"""A small random model of each architecture that GGUF holds, in settings that llama.cpp runs."""

import json
import warnings
from pathlib import Path

import gguf
import torch
import transformers
from architectures import DECODERS, ENCODERS, HYBRIDS, perturbed, rope
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, tiny_model, vision_language_model

import fewbits as fb
from fewbits.inference.fusion.architectures import ARCHITECTURES
from fewbits.models.export.fitting import fit_recipe, make_exact
from fewbits.models.export.target import Output
from fewbits.modules.meta_model import skeleton_like
from fewbits.workflows.targets import TARGETS

_KNOWN = DECODERS | HYBRIDS
_FULL = {"sliding_window": 128}  # llama.cpp has no window for these.
_FOUR = {"num_hidden_layers": 4}
_EXPERTS = {"moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
_MROPE = rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
_LATENT = _EXPERTS | {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16}
_MAMBA = {"shared_intermediate_size": 32, "mamba_d_state": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_LONGROPE = rope(
    "longrope", original_max_position_embeddings=32, partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5], long_factor=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
)  # fmt: skip
_ROUTED = _EXPERTS | {"n_routed_experts": 12, "num_experts_per_tok": 3}
_ROUTED |= {"routed_scaling_factor": 1.5}
_GROUPS = {"n_group": 4, "topk_group": 2}
_BLOCKS = _LATENT | {"qk_nope_head_dim": 32, "v_head_dim": 32, "qk_rope_head_dim": 8}
_BLOCKS |= {"num_key_value_heads": 4}
_NEMOTRON = {
    "head_dim": 32, "mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 3, "chunk_size": 16,
    "ssm_state_size": 16, "num_hidden_layers": 4,
}  # fmt: skip
_NEMOTRON_MOE = _NEMOTRON | _ROUTED | {"moe_shared_expert_intermediate_size": 32}
_NEMOTRON_MOE |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}


def _by_layer(full, sliding_base):
    sliding = {"rope_type": "default", "rope_theta": sliding_base}
    full = full | {"rope_theta": 100.0}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _like(name, *changes):
    kind, settings = _KNOWN[name]
    return kind, settings | {key: value for each in changes for key, value in each.items()}


LANGUAGE_MODELS = {
    **{name: _like(name) for name in ("llama", "linear rope", "yarn", "llama3 rope", "ministral3")},
    **{name: _like(name, _FULL) for name in ("mistral", "ministral", "qwen2", "qwen3", "phi3")},
    **{name: _like(name) for name in ("olmo2", "granite", "gemma", "mixtral", "granitemoe")},
    **{name: _like(name) for name in ("gpt_neox", "gpt_neox in series", "gemma4 unified")},
    "lfm2": _like("lfm2", {"conv_bias": False}),
    "biases": _like("biases", {"intermediate_size": 96}),
    "yarn with a gain": _like("llama", rope("yarn", **_YARN, attention_factor=1.5)),
    "smollm3": ("smollm3", _FOUR),
    "longrope": ("phi3", _LONGROPE | {"original_max_position_embeddings": 32}),
    "tied olmo2": _like("olmo2", {"tie_word_embeddings": True}),
    "olmo3": _like("olmo3", _by_layer(_YARN, 100.0)),
    "gemma2": _like("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma3": _like(
        "gemma3", {"query_pre_attn_scalar": 32, "attn_logit_softcapping": None},
        _by_layer({"rope_type": "linear", "factor": 8.0}, 30.0),
    ),
    "gemma4": _like("gemma4", {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}),
    "gemma4 experts": _like("gemma4 experts", _EXPERTS, {"final_logit_softcapping": 3.0}),
    "gpt2": ("gpt2", {}),
    "qwen3_moe": _like("qwen3_moe", _EXPERTS, {"norm_topk_prob": True, "mlp_only_layers": []}),
    "gpt_oss": _like("gpt_oss", {"swiglu_limit": 7.0}, rope("yarn", **_YARN)),
    "deepseek_v3": _like(
        "deepseek_v3", _LATENT, rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=1.0)
    ),
    "deepseek_v3 in one group": _like(
        "deepseek_v3", _LATENT, {"q_lora_rank": None, "n_group": 1, "topk_group": 1}
    ),
    "deepseek_v3 in whole blocks": _like(
        "deepseek_v3", _LATENT, {"qk_nope_head_dim": 32, "v_head_dim": 32}
    ),
    "deepseek_v2": (
        "deepseek_v2",
        _BLOCKS | _ROUTED | {"q_lora_rank": None, "first_k_dense_replace": 1}
        | rope("yarn", **_YARN, mscale=0.707, mscale_all_dim=0.707),
    ),
    "glm4_moe_lite": ("glm4_moe_lite", _BLOCKS | _ROUTED | {"v_head_dim": 64}),
    "glm4_moe": ("glm4_moe", _ROUTED | {"head_dim": 32, "attention_bias": True}),
    "glm4_moe with norms": (
        "glm4_moe",
        _ROUTED | _GROUPS | {"use_qk_norm": True, "norm_topk_prob": False, "n_shared_experts": 2}
        | {"partial_rotary_factor": 1.0},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        _EXPERTS | {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
        | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2},
    ),
    "nemotron_h": (
        "nemotron_h",
        _NEMOTRON | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]}
        | {"mlp_bias": True},
    ),
    "nemotron_h experts": ("nemotron_h", _NEMOTRON_MOE | _GROUPS),
    "nemotron_h latent experts": ("nemotron_h", _NEMOTRON_MOE | {"moe_latent_size": 32}),
    "qwen3_next": _like("qwen3_next", _DELTA_NET, _SHARED),
    "qwen3_5": _like("qwen3_5", _DELTA_NET, _MROPE),
    "qwen3_5_moe": _like("qwen3_5_moe", _DELTA_NET, _MROPE, _SHARED, {"linear_num_key_heads": 6}),
    "granite4": _like("granite4", _MAMBA),
    "granite4 in groups": _like("granite4", _MAMBA, {"mamba_n_groups": 2}),
    "granite4 dense": _like("granite4 dense", _MAMBA),
}  # fmt: skip
VISION_MODELS = {
    "gemma3 with vision": ("gemma3", {"query_pre_attn_scalar": 16}),
    **{kind: (kind, {}) for kind in ("llava", "qwen2_vl", "qwen2_5_vl")},
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _EXPERTS | {"num_experts": 6, "moe_intermediate_size": 96}),
}
_WIDE = {"intermediate_size": 96}
_T5 = {"d_model": 64, "d_ff": 96, "num_layers": 3, "num_decoder_layers": 2}
_MODERN = ENCODERS["bert"][1] | _WIDE | _FOUR | {"local_attention": 16}
_MODERN |= {f"{x}_token_id": 257 for x in ("pad", "bos", "eos", "cls", "sep")}
OTHERS = {
    "bert": ("BertModel", ENCODERS["bert"][1] | _WIDE),
    "roberta": ("RobertaModel", ENCODERS["roberta"][1] | _WIDE),
    "xlm-roberta": ("XLMRobertaForMaskedLM", ENCODERS["xlm-roberta"][1] | _WIDE),
    "modernbert": ("ModernBertForMaskedLM", _MODERN),
    "modernbert with silu": (
        "ModernBertModel",
        _MODERN
        | _by_layer({"rope_type": "default"}, 30.0)
        | {"hidden_activation": "silu", "global_attn_every_n_layers": 2},
    ),
    "t5": ("T5ForConditionalGeneration", ENCODERS["t5"][1] | _T5),
    "flan-t5": (
        "T5ForConditionalGeneration",
        ENCODERS["flan-t5"][1] | _T5 | {"tie_word_embeddings": False},
    ),
}
NAMES = [*LANGUAGE_MODELS, *VISION_MODELS, *OTHERS]
IDS = torch.randint(3, 250, (1, 60), generator=torch.Generator().manual_seed(2))


def float_model(name, **changes):
    if name in OTHERS:
        kind = getattr(transformers, OTHERS[name][0])
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            model = kind(kind.config_class(**OTHERS[name][1] | changes)).eval()
    else:
        make = tiny_model if name in LANGUAGE_MODELS else vision_language_model
        kind, settings = (LANGUAGE_MODELS | VISION_MODELS)[name]
        model = make(kind, **settings | changes)
    model.config.architectures = [type(model).__name__]
    return perturbed(model)


def assistant(**changes):
    """A draft for the model "gemma4 experts"."""
    text = LANGUAGE_MODELS["gemma4 experts"][1] | {"enable_moe_block": False, "num_experts": None}
    text |= {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 64}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size_per_layer_input": 0}
    settings = {"backbone_hidden_size": 64, "num_centroids": 6, "centroid_intermediate_top_k": 2}
    config = transformers.Gemma4AssistantConfig(
        text_config=text | {"initializer_range": 0.1}, **settings | changes
    )
    config.architectures = ["Gemma4AssistantForCausalLM"]
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        model = transformers.Gemma4AssistantForCausalLM(config).eval()
        if config.use_ordered_embeddings:
            model.masked_embedding.token_ordering.copy_(torch.randperm(258))
    return perturbed(model)


def drafted(model, length=6):
    """Returns an assistant's logits for the token that follows `length` of its target's."""
    target, ids = float_model("gemma4 experts"), IDS[:, : length + 1]
    with torch.no_grad():
        seen = target.model(ids[:, :-1], return_shared_kv_states=True)
        state = seen.last_hidden_state[:, -1:]
        inputs = torch.cat([target.model.embed_tokens(ids[:, -1:]), state], -1)
        return model(
            inputs_embeds=inputs,
            position_ids=torch.tensor([[length]]),
            shared_kv_states=seen.shared_kv_states,
        ).logits[0]


def is_fused(model):
    """Tells whether a model's architecture is among those that run as fused steps."""
    return type(model).__module__.split(".")[2] in {folder for folder, _ in ARCHITECTURES}


def quantized_for_gguf(model, format="int8:g32"):
    recipe = fb.Recipe(format, format, compute=None)
    fitted = fit_recipe(TARGETS["gguf"], skeleton_like(model), recipe, set()).recipe
    make_exact(TARGETS["gguf"], fb.quantize_model(model, fitted, "nearest"), may_requantize=True)
    return model


def write(model, path, tokenizer=None):
    with warnings.catch_warnings(action="ignore"):
        TARGETS["gguf"].write(model, Output(Path(path), True, tokenizer or byte_tokenizer()))
    return str(path)


def tensors_in(path):
    """Returns each tensor's type and values, as the gguf package reads them."""
    return {
        x.name: (x.tensor_type.name, torch.tensor(gguf.dequantize(x.data, x.tensor_type)))
        for x in gguf.GGUFReader(path).tensors
    }


def values_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return Path(folder)


def saved_with_head(name, folder, **changes):
    """Saves a model in bfloat16 with a prediction head as its makers name it. Returns the head."""
    model = float_model(name, **changes).bfloat16()
    folder, config = saved(model, folder), model.config
    stored, width = load_file(folder / "model.safetensors"), config.hidden_size
    kinds = getattr(config, "layer_types", None)
    like = f".layers.{kinds.index('full_attention') if kinds else config.num_hidden_layers - 1}."
    more = {}
    if name.startswith("nemotron"):  # Its head is a layer of attention and then one of experts.
        layer, settings = "mtp.layers.0", {"num_nextn_predict_layers": 1}
        own = [f"{layer}.{x}" for x in ("eh_proj", "enorm", "hnorm")]
        own.append("mtp.layers.1.final_layernorm")
        more = {f"mtp{k[k.index('.') :]}": x.shape for k, x in stored.items() if ".layers.1." in k}
    elif name.startswith(("deepseek", "glm")):
        layer = f"model.layers.{config.num_hidden_layers}"
        own = [f"{layer}.{x}" for x in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        settings = {"num_nextn_predict_layers": 1}
    else:
        layer, settings = "mtp.layers.0", {"mtp_num_hidden_layers": 1}
        own = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    shapes = {f"{layer}.{k.partition(like)[2]}": x.shape for k, x in stored.items() if like in k}
    shapes |= {f"{x}.weight": (width,) if i else (width, 2 * width) for i, x in enumerate(own)}
    shapes |= more
    if name.startswith("glm"):  # Its head repeats the embeddings and the model's own head.
        repeated = "embed_tokens", "shared_head.head"
        shapes |= {f"{layer}.{x}.weight": (config.vocab_size, width) for x in repeated}
    head = {key: (torch.randn(shape) / 10).bfloat16() for key, shape in shapes.items()}
    save_file(stored | head, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return head


def outputs(model, ids=IDS):
    """Returns a language model's logits, or an encoder's last hidden states."""
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            return model(ids, decoder_input_ids=ids[:, :20]).logits[0]
        return model(ids).logits[0] if model.can_generate() else model.base_model(ids)[0][0]
