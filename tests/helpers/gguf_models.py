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
    **{name: _like(name) for name in ("gpt_neox", "gpt_neox in series", "lfm2")},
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
    "qwen3_next": _like("qwen3_next", _DELTA_NET, _SHARED),
    "qwen3_5": _like("qwen3_5", _DELTA_NET, _MROPE),
    "qwen3_5_moe": _like("qwen3_5_moe", _DELTA_NET, _MROPE, _SHARED, {"linear_num_key_heads": 6}),
    "granite4": _like("granite4", _MAMBA),
    "granite4 dense": _like("granite4 dense", _MAMBA),
}  # fmt: skip
VISION_MODELS = {
    "gemma3 with vision": ("gemma3", {"query_pre_attn_scalar": 16}),
    **{kind: (kind, {}) for kind in ("llava", "qwen2_vl", "qwen2_5_vl")},
}
_WIDE = {"intermediate_size": 96}
_T5 = {"d_model": 64, "d_ff": 96, "num_layers": 3, "num_decoder_layers": 2}
OTHERS = {
    "bert": ("BertModel", ENCODERS["bert"][1] | _WIDE),
    "roberta": ("RobertaModel", ENCODERS["roberta"][1] | _WIDE),
    "xlm-roberta": ("XLMRobertaForMaskedLM", ENCODERS["xlm-roberta"][1] | _WIDE),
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
    if name.startswith("deepseek"):
        layer = f"model.layers.{config.num_hidden_layers}"
        own = [f"{layer}.{x}" for x in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        settings = {"num_nextn_predict_layers": 1}
    else:
        layer, settings = "mtp.layers.0", {"mtp_num_hidden_layers": 1}
        own = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    shapes = {f"{layer}.{k.partition(like)[2]}": x.shape for k, x in stored.items() if like in k}
    shapes |= {f"{x}.weight": (width,) if i else (width, 2 * width) for i, x in enumerate(own)}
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
