"""The settings of two kinds of attention whose heads are not all alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fewbits.contents.listing import positive
from fewbits.errors import InputError
from fewbits.gguf.model.rope import DIVISORS, divisors_in
from fewbits.gguf.model.settings import Metadata, Setting, Values

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ENDINGS = {_FULL: "", _SLIDING: "_swa"}
_UNROTATED = 1e30  # a divisor that stops a frequency


class LatentHeads(Setting):
    """DeepSeek's latent attention, which llama.cpp caches as one head of the latent's size."""

    def write(self, config: Any) -> Values:
        # llama.cpp tells from the number of layers whether the queries have a latent too.
        is_lite = config.num_hidden_layers in (26, 27)
        is_lite |= (config.num_hidden_layers, config.vocab_size) == (48, 128256)
        if is_lite and config.q_lora_rank:
            raise InputError(f"llama.cpp ignores q_lora_rank in {config.num_hidden_layers} layers")
        return {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }

    def read(self, file: Metadata, fields: Values) -> Values:
        # Older files describe the heads that the latent expands to, under the usual keys.
        key, value = (
            file.get(f"attention.{each}_length_mla", int, 0)
            or file.get(f"attention.{each}_length", int)
            for each in ("key", "value")
        )
        rotated = file.get("rope.dimension_count", int)
        return {
            "num_key_value_heads": fields["num_attention_heads"],
            "q_lora_rank": file.get("attention.q_lora_rank", int, 0) or None,
            "kv_lora_rank": file.get("attention.kv_lora_rank", int),
            "qk_nope_head_dim": positive(key - rotated, "the part of a head that is not rotated"),
            "qk_rope_head_dim": rotated,
            "head_dim": rotated,
            "v_head_dim": value,
        }


@dataclass(frozen=True)
class Gemma4Layers(Setting):
    """Gemma 4's heads, positions and MLPs, which differ between layers."""

    is_draft: bool = False  # whether all of its layers read another model's keys and values

    def write(self, config: Any) -> Values:
        kinds, shared = config.layer_types, config.num_kv_shared_layers
        own = len(kinds) - shared
        if shared and not self.is_draft and kinds[max(own - 2, 0) : own] != [_SLIDING, _FULL]:
            raise InputError(
                "llama.cpp needs a sliding and then a full layer just before num_kv_shared_layers"
            )
        layers = [config.per_layer_config[index] for index in range(len(kinds))]
        doubles = [config.use_double_wide_mlp and index >= own for index in range(len(kinds))]
        values: Values = {
            "attention.shared_kv_layers": shared,
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "feed_forward_length": [config.intermediate_size * (1 + each) for each in doubles],
        }
        for kind, ending in _ENDINGS.items():
            sizes = {x.head_dim for x, each in zip(layers, kinds, strict=True) if each == kind}
            rope = config.rope_parameters[kind]
            is_scaled = rope["rope_type"] not in ("default", "proportional" * (kind == _FULL))
            if len(sizes) != 1 or is_scaled or rope.get("factor", 1) != 1:
                raise InputError(
                    f"llama.cpp needs {kind} layers in Gemma 4, of one head_dim and with "
                    "unscaled positions"
                )
            size = sizes.pop()
            for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
                values[key + ending] = size
            values[f"rope.freq_base{ending}"] = float(rope["rope_theta"])
            if kind == _FULL:
                is_partial = rope["rope_type"] != "default"
                share = rope.get("partial_rotary_factor", 1) if is_partial else 1
                rotates = np.arange(size // 2) < int(share * size // 2)
                values[DIVISORS] = np.where(rotates, 1, _UNROTATED).astype(np.float32)
        return values

    def read(self, file: Metadata, fields: Values) -> Values:
        kinds, heads = fields["layer_types"], fields["num_attention_heads"]
        counts = file.for_each_layer("attention.head_count_kv", int, len(kinds), heads)
        widths = file.for_each_layer("feed_forward_length", int, len(kinds))
        sizes = {k: file.get(f"attention.key_length{end}", int) for k, end in _ENDINGS.items()}
        bases = {k: file.get(f"rope.freq_base{end}", float, 1e4) for k, end in _ENDINGS.items()}
        ropes = {kind: {"rope_type": "default", "rope_theta": x} for kind, x in bases.items()}
        divisors = divisors_in(file, DIVISORS, sizes[_FULL])
        rotated = int((divisors == 1).sum())
        if (divisors[rotated:] < _UNROTATED / 2).any():
            raise InputError(f"its {DIVISORS} does more than leave a part of each head unrotated")
        share = rotated / len(divisors)
        ropes[_FULL] |= {"rope_type": "proportional", "partial_rotary_factor": share}
        shared = len(kinds) if self.is_draft else file.get("attention.shared_kv_layers", int, 0)
        has_keys = self.is_draft or {*kinds[: max(len(kinds) - shared, 0)]} == {*kinds}
        if kinds[-1] != _FULL or not has_keys:
            raise InputError("its sliding and shared layers are not laid out as Gemma 4's are")
        for count in counts:
            positive(count, "attention.head_count_kv")
        first_full = f"blk.{kinds.index(_FULL)}"
        return {
            "head_dim": sizes[kinds[0]],
            "num_key_value_heads": counts[0],
            "per_layer_config": {
                index: {"head_dim": sizes[kind], "num_key_value_heads": counts[index]}
                for index, kind in enumerate(kinds)
                if (sizes[kind], counts[index]) != (sizes[kinds[0]], counts[0])
            },
            "rope_parameters": ropes,
            "num_kv_shared_layers": shared,
            "intermediate_size": positive(widths[0], "feed_forward_length"),
            "use_double_wide_mlp": widths[-1] != widths[0],
            "attention_k_eq_v": not any(
                f"{first_full}.{name}.weight" in file.shapes for name in ("attn_v", "attn_qkv")
            ),
        }
