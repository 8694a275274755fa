"""The config.json from which mlx-lm builds the same model as transformers does.

mlx-lm ignores the keys that it does not know, and most of its models know only those of
transformers 4. So each setting is also written in that spelling, or else refused.
"""

import json
import math
from typing import Any

from fewbits.errors import InputError
from fewbits.models.mlx.architectures import ARCHITECTURES, Architecture

Values = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"


def config_for_mlx(config: Any) -> Values:
    """Takes a `language_config`, and raises if mlx-lm would compute something else."""
    kind, values = config.model_type, json.loads(config.to_json_string(use_diff=False))
    architecture = ARCHITECTURES[kind]
    values.pop("_name_or_path", None)
    try:
        if values.get("use_bidirectional_attention") in (True, "all"):
            raise InputError("its attention is always causal")
        for key, assumed in {"hidden_act": "silu", **architecture.assumed}.items():
            is_usual = key == "head_dim" and values.get(key) == _usual_head_dim(values)
            if (values.get(key, assumed) or None) != (assumed or None) and not is_usual:
                raise InputError(f"it takes {key} to be {assumed}, and not {values[key]}")
        values |= _layers(values, architecture) | _rope(values, architecture) | _own_keys(values)
    except InputError as error:
        raise InputError(
            f"mlx-lm would not run this {kind} model as transformers does, since {error}; "
            "use another --to"
        ) from None
    shared = {key: values[key] for key in ("architectures", "tie_word_embeddings", "vocab_size")}
    shared["eos_token_id"] = values.get("eos_token_id")
    outer = shared | {"text_config": values} if architecture.is_nested else values
    return outer | {"model_type": architecture.model_type or kind}


def _usual_head_dim(values: Values) -> int:
    return int(values["hidden_size"] // values["num_attention_heads"])


def _layers(values: Values, architecture: Architecture) -> Values:
    """Checks that each layer will attend as it should, and returns the setting for that."""
    kinds, window = values.get("layer_types"), values.get("sliding_window")
    has_window = _SLIDING in kinds if kinds else values["model_type"] != "llama"
    if architecture.slides and has_window:
        if _FULL not in (kinds or ()):
            raise InputError("it needs a layer without a sliding window")
    elif has_window and window and window < values["max_position_embeddings"]:
        raise InputError(f"it ignores the sliding window of {window} tokens")
    if not architecture.period:
        return {}
    full = [index + 1 for index, kind in enumerate(kinds or ()) if kind == _FULL]
    if not full or full != [*range(full[0], len(kinds or ()) + 1, full[0])]:
        raise InputError("it needs full attention in every nth layer")
    return {architecture.period: full[0]}


def _rope(values: Values, architecture: Architecture) -> Values:
    """Returns the rotary embedding's settings as transformers 4 wrote them."""
    if not (given := values.get("rope_parameters")):
        return {}
    rope, local = given.get(_FULL, given), given.get(_SLIDING)
    if (kind := rope["rope_type"]) not in architecture.ropes:
        raise InputError(f"it does not apply {kind} to the rotary embedding in the same way")
    if kind == "yarn" and not _is_mlx_yarn(rope):
        raise InputError("it ignores YaRN's truncate and attention_factor")
    if "proportional" in architecture.ropes:  # Gemma 4's model reads rope_parameters.
        return {}
    found = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {k: x for k, x in rope.items() if k not in found and x is not None}
    found["rope_scaling"] = None if kind == "default" else scaling | {"type": kind}
    if local:
        has_own_base = values["model_type"] == "gemma3_text"
        is_same_base = local["rope_theta"] == rope["rope_theta"]
        if local["rope_type"] != "default" or not (has_own_base or is_same_base):
            raise InputError("it gives sliding layers another rotary embedding")
        found |= {"rope_local_base_freq": local["rope_theta"]} if has_own_base else {}
    return found


def _is_mlx_yarn(rope: Values) -> bool:
    """Tells whether transformers' YaRN has the ramp and the magnitude that mlx-lm gives it."""

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(1, rope["factor"]))

    mscale, for_all = rope.get("mscale"), rope.get("mscale_all_dim")
    theirs = magnitude(1 if mscale is None else mscale) / magnitude(for_all or 0)
    wanted = rope.get("attention_factor") or (theirs if mscale and for_all else magnitude(1))
    return bool(rope.get("truncate", True)) and math.isclose(theirs, wanted, rel_tol=1e-4)


def _own_keys(values: Values) -> Values:
    """Returns the settings that one of mlx-lm's models reads under names of its own."""
    match values["model_type"]:
        case "qwen3_moe":
            return {
                "num_experts": values.get("num_local_experts") or values["num_experts"],
                "head_dim": values.get("head_dim") or _usual_head_dim(values),
            }
        case "gpt2":
            return {"n_ctx": values["n_positions"]}
        case "lfm2":
            return {"block_dim": values["hidden_size"], "block_ff_dim": values["intermediate_size"]}
        case "glm4_moe":
            return {"head_dim": values.get("head_dim") or _usual_head_dim(values)}
        case "glm4_moe_lite":
            dense = values["mlp_layer_types"].count("dense")
            if "dense" in values["mlp_layer_types"][dense:]:
                raise InputError("it needs the dense layers first")
            return {"first_k_dense_replace": dense}
        case "granitemoehybrid":
            kinds = [
                "attention" if x in (_FULL, "attention") else "mamba" for x in values["layer_types"]
            ]
            position = values["position_embedding_type"] or "nope"
            size = values[
                "intermediate_size" if values["num_local_experts"] else "shared_intermediate_size"
            ]
            return {
                "layer_types": kinds,
                "position_embedding_type": position,
                "intermediate_size": size,
            }
        case "gemma4_text" | "gemma4_unified_text":
            own = values.get("per_layer_config") or {}
            layers = {int(index): each for index, each in own.items()}
            full = [i for i, kind in enumerate(values["layer_types"]) if kind == _FULL]
            wide = layers.get(full[0], {})
            if layers and layers != dict.fromkeys(full, wide):
                raise InputError("it needs all the layers of one kind to be alike")
            return {
                "global_head_dim": wide.get("head_dim", values["head_dim"]),
                "num_global_key_value_heads": wide.get("num_key_value_heads"),
                "hidden_size_per_layer_input": values.get("hidden_size_per_layer_input", 0),
            }
    return {}
