"""Translating a Llama-like model's config, tensor names and row order to and from GGUF."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fewbits.checkpoints.fields import Array, Fields
from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.checkpoints.listing import Fetch, Listed, Listing, positive
from fewbits.errors import InputError
from fewbits.utils.schemas import require_schema

# GGUF's name for each of transformers' model types.
_ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
}
# For these, llama.cpp's RoPE rotates adjacent pairs, where transformers pairs a head's two halves.
_PAIRS_NEIGHBOURS = "llama", "smollm3"
_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
_EPSILON, _ROPE_DIVISORS = "attention.layer_norm_rms_epsilon", "rope_freqs.weight"
# llama.cpp reads these for other architectures alone. Each is given with the value that it assumes.
_UNREAD = {
    "attention.sliding_window": 0,
    "attention.scale": 0,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_SCHEMA = (
    {f"{_EPSILON}!": float, "split.count": int}
    | {f"attention.{key}": int for key in ("key_length", "value_length")}
    | {f"rope.{key}": float for key in ("freq_base", "scale_linear", "dimension_count")}
    | {f"rope.scaling.{key}": float for key in ("factor", "attn_factor", "original_context_length")}
    | {f"tokenizer.ggml.{key}_token_id": int for key in ("bos", "eos", "eom", "eot")}
    | {
        f"general.sampling.{key}": float
        for key in ("temp", "top_k", "top_p", "min_p", "penalty_repeat")
    }
)
_ATTENTION, _MLP = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")
_MODULES = "model.embed_tokens", "model.norm", "lm_head"
_LAYER_MODULES = (
    "input_layernorm", "post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj",
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
)  # fmt: skip


def names(config: Any) -> dict[str, str]:
    """Maps GGUF's name for each tensor to transformers' name."""
    layers = range(config.num_hidden_layers)
    modules = [*_MODULES, *(f"model.layers.{i}.{name}" for i in layers for name in _LAYER_MODULES)]
    # Qwen3 has every module that the other architectures have, under the same names.
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, len(layers))
    ends = "weight", "bias"
    return {f"{table.get_name(name)}.{end}": f"{name}.{end}" for name in modules for end in ends}


def _head_size(config: Any) -> int:
    usual: int = config.hidden_size // config.num_attention_heads
    return getattr(config, "head_dim", None) or usual


def row_order(config: Any, name: str, rows: int) -> Array | None:
    """Returns, for each GGUF row of the named tensor, its row in transformers.

    The result is None if the two orders are the same.
    """
    is_rotated = ".q_proj." in name or ".k_proj." in name
    if not is_rotated or _ARCHITECTURES[config.model_type] not in _PAIRS_NEIGHBOURS:
        return None
    if rows % (size := _head_size(config)) or size % 2:
        raise InputError(f"the {rows} rows of {name} do not make heads of {size}")
    return np.arange(rows).reshape(-1, 2, size // 2).swapaxes(1, 2).reshape(-1)


def config_of(file: GgufFile) -> Any:
    """Builds a transformers config from a file's metadata, or raises if none would be faithful."""
    kind = str(file.values.get("general.architecture"))
    if kind not in _ARCHITECTURES.values():
        known = ", ".join(dict.fromkeys(_ARCHITECTURES.values()))
        raise InputError(f"its architecture is {kind}; of GGUF's, fewbits runs {known}")
    metadata = {key.removeprefix(f"{kind}."): value for key, value in file.values.items()}
    require_schema(metadata, _SCHEMA, "")
    if metadata.get("split.count", 1) > 1:
        raise InputError("it is one of several parts; join them with `llama-gguf-split --merge`")
    if metadata.get("expert_count"):
        raise InputError("it is a mixture of experts, which fewbits does not read from GGUF")
    if not metadata.get("attention.causal", True):
        raise InputError("its attention is not causal, and fewbits runs no encoders from GGUF")
    if unread := [key for key, usual in _UNREAD.items() if metadata.get(key, usual) != usual]:
        warnings.warn(
            f"like llama.cpp, fewbits runs {kind} without this file's {', '.join(unread)}",
            stacklevel=1,
        )
    shapes = {tensor.name: tensor.shape for tensor in file.listing.tensors}
    if "token_embd.weight" not in shapes:
        raise InputError("it lacks token_embd.weight")
    metadata.setdefault("attention.head_count_kv", metadata.get("attention.head_count"))
    settings: dict[str, Any] = {
        ours: positive(metadata.get(key), f"{kind}.{key}") for key, ours in _COUNTS.items()
    }
    if settings["num_hidden_layers"] > len(shapes):
        raise InputError(
            f"it claims {settings['num_hidden_layers']:,} layers of {len(shapes)} tensors"
        )
    width = settings["hidden_size"]
    size = metadata.get("attention.key_length", width // settings["num_attention_heads"])
    if not 0 < size <= width * 16 or metadata.get("rope.dimension_count", size) != size:
        raise InputError(f"fewbits cannot rotate only a part of heads of {size}")
    if metadata.get("attention.value_length", size) != size:
        raise InputError(f"its attention.value_length is not that of its keys, {size}")
    biased = {name.split(".")[-2] for name in shapes if name.endswith(".bias")}
    tokens = {
        f"{name}_token_id": metadata.get(f"tokenizer.ggml.{name}_token_id")
        for name in ("bos", "eos")
    }
    ends = (metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eom", "eot"))
    if found := [*dict.fromkeys(end for end in ends if end is not None)]:
        tokens["eos_token_id"] = found if len(found) > 1 else found[0]
    config = transformers.AutoConfig.for_model(
        kind,
        **settings,
        **tokens,
        pad_token_id=None,
        head_dim=size,
        vocab_size=shapes["token_embd.weight"][0],
        rms_norm_eps=metadata[_EPSILON],
        tie_word_embeddings="output.weight" not in shapes,
        attention_bias=kind != "qwen2" and not biased.isdisjoint(_ATTENTION),
        mlp_bias=kind in ("llama", "smollm3") and not biased.isdisjoint(_MLP),
        rope_parameters=_read_rope(
            metadata, size, file.fetch(_ROPE_DIVISORS) if _ROPE_DIVISORS in shapes else None
        ),
    )
    model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config.architectures = [model.__name__]
    config.name_or_path, config.quantization_config = str(file.path), {"quant_method": "gguf"}
    return config


def _read_rope(metadata: dict[str, Any], size: int, divisors: Array | None) -> dict[str, Any]:
    """Returns the `rope_parameters` that give the same frequencies as llama.cpp uses."""
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10000.0)}
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear"))
    factor = factor if factor and kind != "none" else 1.0
    gain = metadata.get("rope.scaling.attn_factor", 1.0)  # It multiplies both queries and keys.
    if min(factor, rope["rope_theta"]) <= 0:
        raise InputError("the base and the scaling factor of its positions must be positive")
    if factor != 1 and (
        kind not in ("linear", "yarn") or (kind == "yarn" and divisors is not None)
    ):
        raise InputError(f"fewbits does not read its {kind} scaling of positions")
    original = {
        "original_max_position_embeddings": metadata.get(
            "rope.scaling.original_context_length", metadata["context_length"]
        )
    }
    if kind == "yarn" and factor != 1:
        extra = {"attention_factor": gain * (1 + math.log(factor) / 10)} if gain != 1 else {}
        return rope | original | extra | {"rope_type": kind, "factor": factor}
    if divisors is None:
        if gain == 1:
            return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
        divisors = np.ones(size // 2)
    if divisors.shape != (size // 2,) or not (divisors > 0).all():
        raise InputError(f"its {_ROPE_DIVISORS} is not {size // 2} positive numbers")
    llama3 = rope | {
        "rope_type": "llama3",
        "factor": float(divisors.max()),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    if factor == gain == 1 and np.allclose(_divisors(llama3, size), divisors, rtol=1e-5):
        return llama3
    # LongRoPE is the only kind in transformers that takes arbitrary divisors.
    lists = dict.fromkeys(("short_factor", "long_factor"), (divisors * factor).tolist())
    return (
        rope | lists | original | {"rope_type": "longrope", "factor": 1.0, "attention_factor": gain}
    )


def _divisors(rope: dict[str, Any], size: int) -> Array:
    """Returns the number by which Llama 3's RoPE scaling divides each default frequency."""
    config = transformers.LlamaConfig(
        head_dim=size, rope_parameters=dict(rope), max_position_embeddings=1 << 30
    )
    usual = rope["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)
    divisors: Array = (usual / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).float().numpy()
    return divisors


def transformers_listing(file: GgufFile, config: Any) -> tuple[Listing, Fetch]:
    """Lists the file's tensors with transformers' names, and reads them in its row order."""
    ours, tensors = names(config), []
    plain: dict[str, Callable[[], Array]] = {}
    biased: tuple[str, ...] = _ATTENTION[:3] if config.model_type == "qwen2" else ()
    for flag, modules in ("attention_bias", _ATTENTION), ("mlp_bias", _MLP):
        if getattr(config, flag, False):
            biased += modules
    stored = {tensor.name for tensor in file.listing.tensors}
    for tensor in file.listing.tensors:
        if tensor.name == _ROPE_DIVISORS:
            continue
        module, _, end = tensor.name.rpartition(".")
        is_stray = end == "bias" and not module.endswith(biased)
        is_stray |= module.endswith(("q_norm", "k_norm")) and config.model_type != "qwen3"
        if is_stray or tensor.name not in ours:
            raise InputError(f"a {config.model_type} model has no place for {tensor.name}")
        name = ours[tensor.name]
        order = row_order(config, name, tensor.shape[0])
        plain[name] = fetch = partial(_rows, file, tensor.name, order)
        read = tensor.read and partial(_read_blocks, tensor.read, fetch)
        refusal = tensor.refusal and f"({tensor.name}) {tensor.refusal}"
        tensors.append(replace(tensor, name=name, read=read, refusal=refusal))
        # llama.cpp takes each bias or leaves it, where transformers wants all or none.
        if module.endswith(biased) and (bias := f"{module}.bias") not in stored:
            plain[ours[bias]] = partial(np.zeros, tensor.shape[:1], np.float32)
            tensors.append(Listed(ours[bias], tensor.shape[:1], "float32", 0))
    return Listing("gguf", tensors), lambda name: plain[name]()


def _rows(file: GgufFile, name: str, order: Array | None) -> Array:
    return file.fetch(name) if order is None else file.fetch(name)[order.argsort()]


def _read_blocks(read: Callable[[Fetch], Fields], rows: Callable[[], Array], _: Fetch) -> Fields:
    return read(lambda _: rows())


def new_writer(model: Any) -> gguf.GGUFWriter:
    """Returns a writer that holds the model's settings, or raises if GGUF cannot express them."""
    config = model.config
    kind = _ARCHITECTURES.get(config.model_type)
    if kind is None or not type(model).__name__.endswith("ForCausalLM"):
        known = ", ".join(_ARCHITECTURES)
        raise InputError(
            f"fewbits writes GGUF for {known} language models, not {type(model).__name__}"
        )
    _require_usual_layers(config)
    writer, size = gguf.GGUFWriter(None, kind), _head_size(config)
    counts = {key: getattr(config, ours) for key, ours in _COUNTS.items()}
    if window := _window(config):
        counts["context_length"] = window
        warnings.warn(
            f"llama.cpp has no sliding window for {kind}, so the file's context is {window} tokens",
            stacklevel=1,
        )
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        counts[key] = size
    for key, count in (counts | {"vocab_size": config.vocab_size}).items():
        writer.add_uint32(f"{kind}.{key}", count)
    writer.add_float32(f"{kind}.{_EPSILON}", config.rms_norm_eps)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _write_rope(writer, config.rope_parameters, size)
    return writer


def _window(config: Any) -> int | None:
    """Returns the sliding window, if the model has one that is shorter than its context."""
    kinds = getattr(config, "layer_types", None) or ()
    slides = config.model_type == "mistral" or "sliding_attention" in kinds
    window: int | None = config.sliding_window if slides else None
    return window if window and window < config.max_position_embeddings else None


def _require_usual_layers(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise InputError(f"llama.cpp runs this architecture with SiLU, not {config.hidden_act}")
    rotates = getattr(config, "no_rope_layers", None)
    if rotates and any(bool(each) != (index % 4 != 3) for index, each in enumerate(rotates)):
        raise InputError("llama.cpp leaves out SmolLM3's rotation in every fourth layer alone")
    has_biases = getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False)
    if has_biases and config.model_type in ("qwen3", "smollm3"):
        raise InputError(f"llama.cpp runs {config.model_type} without biases")


def _write_rope(writer: gguf.GGUFWriter, rope: dict[str, Any], size: int) -> None:
    kind = rope["rope_type"]
    writer.add_rope_freq_base(rope["rope_theta"])
    extras = rope.keys() - {
        "rope_type",
        "type",
        "rope_theta",
        "factor",
        "original_max_position_embeddings",
    }
    if kind == "llama3" and writer.arch == "llama":
        writer.add_tensor(_ROPE_DIVISORS, _divisors(rope, size))
    elif kind in ("linear", "yarn") and not extras:
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif kind != "default":
        raise InputError(f"fewbits cannot write this model's {kind} scaling of positions to GGUF")
