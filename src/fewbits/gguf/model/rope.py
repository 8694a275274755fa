"""Translating rotary positions, and their scalings, to and from GGUF."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fewbits.contents.fields import Array
from fewbits.errors import InputError
from fewbits.execution.batches import longest_context
from fewbits.gguf.model.settings import Metadata, Setting, Values, head_size

DIVISORS = "rope_freqs.weight"
_LONGROPE = {f"{each}_factor": f"rope_factors_{each}.weight" for each in ("long", "short")}
TENSORS = DIVISORS, *_LONGROPE.values()
_ORIGINAL, _GAIN = "original_max_position_embeddings", "rope.scaling.attn_factor"
_ORIGINAL_KEY, _LOG = "rope.scaling.original_context_length", "rope.scaling.yarn_log_multiplier"
_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}


@dataclass(frozen=True)
class Rope(Setting):
    """Rotary positions. The fields say what llama.cpp does for this architecture."""

    scalings: tuple[str, ...] = ()  # those that it runs beside linear and YaRN
    is_partial: bool = False  # whether it can rotate only a part of each head
    # Where sliding layers are never scaled: their default base, or 0 if they share the others'.
    sliding_base: float | None = None
    sections: tuple[int, ...] | None = None  # the default of M-RoPE's, where it wants those
    interleaves: bool = False  # whether M-RoPE's three axes instead take the frequencies in turn
    log_unit: float | None = None  # what it stores for an `mscale_all_dim` of 1, if it reads that
    tunes_yarn: bool = False  # whether it reads YaRN's betas, and a scale that grows with position
    scales_logits: bool = False  # whether YaRN's gain goes to whole heads, as in DeepSeek

    def write(self, config: Any) -> Values:
        rope, values = config.rope_parameters, {}
        if "full_attention" in rope:
            rope, values = rope["full_attention"], self._write_sliding(config)
        kind, size = rope["rope_type"], head_size(config)
        if self.is_partial:
            size = int(size * rope.get("partial_rotary_factor", 1))
        values |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
        if self.sections:
            values["rope.dimension_sections"] = [*rope.get("mrope_section", self.sections), 0][:4]
        if self.interleaves:
            # transformers gives time the frequencies after an axis's section. llama.cpp would not
            # rotate those, so the sections go on to the end, which for text is the same.
            values["rope.dimension_sections"] = [(size // 2 + x) // 3 for x in (2, 1, 0)] + [0]
        if self.tunes_yarn and (beta := rope.get("llama_4_scaling_beta")):
            values |= {"attention.temperature_scale": float(beta), _ORIGINAL_KEY: rope[_ORIGINAL]}
        if kind == "default":
            return values
        if kind == "dynamic":  # It changes nothing within the stated length.
            longest = config.max_position_embeddings
            warnings.warn(
                f"llama.cpp has no dynamic scaling of positions, so the file's context is "
                f"{longest} tokens",
                stacklevel=1,
            )
            return values | {"context_length": longest}
        if kind not in ("linear", "yarn", *self.scalings):
            raise _not_run(config, f"{kind} scaling of positions")
        if kind == "llama3":
            return values | {DIVISORS: _divisors(rope, size)}
        values["rope.scaling.type"] = kind
        if kind == "linear":
            # This shows a reader that the file's context is the scaled one.
            if longest_context(config) != config.max_position_embeddings:
                values[_ORIGINAL_KEY] = rope.get(_ORIGINAL) or config.max_position_embeddings
            return values | {"rope.scaling.factor": float(rope["factor"])}
        layer_type = "full_attention" if "full_attention" in config.rope_parameters else None
        gain = float(ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[1])
        values[_ORIGINAL_KEY] = rope[_ORIGINAL]
        if kind == "yarn":
            return values | self._write_yarn(config, rope, gain)
        lists = {name: np.array(rope[field], np.float32) for field, name in _LONGROPE.items()}
        return values | lists | {_GAIN: gain}

    def _write_sliding(self, config: Any) -> Values:
        full = config.rope_parameters["full_attention"]
        sliding = config.rope_parameters.get("sliding_attention")
        if not sliding or "sliding_attention" not in config.layer_types:
            return {}
        if sliding["rope_type"] != "default":
            raise _not_run(config, "scaled positions in its sliding layers")
        if not self.sliding_base and sliding["rope_theta"] != full["rope_theta"]:
            raise _not_run(config, "another rope_theta in its sliding layers")
        return {"rope.freq_base_swa": float(sliding["rope_theta"])}

    def _write_yarn(self, config: Any, rope: Values, gain: float) -> Values:
        factor = float(rope["factor"] or config.max_position_embeddings / rope[_ORIGINAL])
        values: Values = {"rope.scaling.factor": factor}
        for name, usual in _BETAS.items():
            if self.tunes_yarn:
                values[f"rope.scaling.yarn_{name}"] = float(rope.get(name) or usual)
            elif (rope.get(name) or usual) != usual:
                raise _not_run(config, f"YaRN's {name}={rope[name]}")
        if not rope.get("truncate", True):
            values["rope.scaling.yarn_truncate"] = False
            warnings.warn(
                "llama.cpp ignores YaRN's truncate=False, so a few of its frequencies differ",
                stacklevel=1,
            )
        all_dims = rope.get("mscale_all_dim") if self.log_unit else None
        if all_dims:
            values[_LOG] = float(all_dims * self.log_unit)
        rest = gain / self._yarn_gain(factor, all_dims)
        is_usual = math.isclose(rest, 1, rel_tol=1e-5)
        if self.scales_logits and not (all_dims and is_usual):
            raise _not_run(config, "a YaRN whose mscale and mscale_all_dim are not set and equal")
        if self.sliding_base and not is_usual:
            raise _not_run(config, "YaRN's attention_factor")
        return values if is_usual else values | {_GAIN: rest}

    def _yarn_gain(self, factor: float, all_dims: float | None) -> float:
        """Returns what llama.cpp multiplies queries and keys by, unless the file says more."""
        growth = math.log(max(factor, 1)) / 10
        return 1 if self.scales_logits else (1 + growth) / (1 + growth * (all_dims or 0))

    def read(self, file: Metadata, fields: Values) -> Values:
        whole = fields["head_dim"]
        size = file.get("rope.dimension_count", int, whole)
        if size > whole or size % 2 or (size < whole and not self.is_partial):
            raise InputError(f"fewbits cannot rotate only a part of heads of {whole}")
        base = file.get("rope.freq_base", float, 10000.0)
        sliding = file.get("rope.freq_base_swa", float, self.sliding_base or base)
        if min(base, sliding) <= 0:
            raise InputError("the base of its positions must be positive")
        rope: Values = {"rope_type": "default", "rope_theta": base}
        original = file.get(_ORIGINAL_KEY, int, fields["max_position_embeddings"])
        rope |= self._read_scaling(file, rope, size, original)
        # Phi-3 has the original context as a field of its own, which transformers prefers.
        more = {_ORIGINAL: original} if "long_factor" in rope else {}
        is_linear = rope["rope_type"] == "linear" and self.sliding_base is None
        if is_linear and original * rope["factor"] >= fields["max_position_embeddings"]:
            more["max_position_embeddings"] = original  # A config states it before scaling.
        if self.is_partial:  # transformers rounds the product down.
            share = size / whole
            rope["partial_rotary_factor"] = share if int(share * whole) == size else share + 1e-9
        if self.interleaves and (self.is_partial or file.has_projector):
            sections = file.get("rope.dimension_sections", list[int])
            rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
        if self.tunes_yarn:
            beta = file.get("attention.temperature_scale", float, 0.0)
            rope |= {"llama_4_scaling_beta": beta, _ORIGINAL: original}
        if self.sliding_base is not None:
            theta = sliding if self.sliding_base else base
            unscaled = {"rope_type": "default", "rope_theta": theta}
            rope = {"full_attention": rope, "sliding_attention": unscaled}
        return {"rope_parameters": rope} | more

    def _read_scaling(self, file: Metadata, rope: Values, size: int, original: int) -> Values:
        """Returns the parameters that give the same frequencies as llama.cpp uses."""
        kind = file.get("rope.scaling.type", str, "linear")
        factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0))
        factor = factor if factor and kind != "none" else 1.0
        gain = file.get(_GAIN, float, 1.0)  # It multiplies both queries and keys.
        if factor <= 0:
            raise InputError("the scaling factor of its positions must be positive")
        tensors = {name: divisors_in(file, name, size) for name in TENSORS if name in file.shapes}
        if factor != 1 and (kind not in ("linear", "yarn") or (kind == "yarn" and tensors)):
            raise InputError(f"fewbits does not read its {kind} scaling of positions")
        if kind == "yarn" and factor != 1:
            return self._read_yarn(file, factor, gain) | {_ORIGINAL: original}
        if not tensors and gain == 1:
            return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
        divisors = tensors.get(DIVISORS, np.ones(size // 2))
        llama3 = {"rope_type": "llama3", "factor": float(divisors.max()), _ORIGINAL: 8192}
        llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        is_plain = factor == gain == 1 and DIVISORS in tensors
        if is_plain and np.allclose(_divisors(rope | llama3, size), divisors, rtol=1e-5):
            return llama3
        # LongRoPE is the only kind in transformers that takes arbitrary divisors.
        lists = {
            k: (tensors.get(name, divisors) * factor).tolist() for k, name in _LONGROPE.items()
        }
        longrope = {"rope_type": "longrope", "factor": 1.0, "attention_factor": gain}
        return lists | longrope | {_ORIGINAL: original}

    def _read_yarn(self, file: Metadata, factor: float, gain: float) -> Values:
        rope: Values = {"rope_type": "yarn", "factor": factor}
        if not file.get("rope.scaling.yarn_truncate", bool, True):
            rope["truncate"] = False
        if self.tunes_yarn:
            rope |= {k: file.get(f"rope.scaling.yarn_{k}", float, x) for k, x in _BETAS.items()}
        all_dims = round(file.get(_LOG, float, 0) / self.log_unit, 6) if self.log_unit else 0
        if all_dims < 0 or (self.scales_logits and not (all_dims and gain == 1)):
            raise InputError(f"fewbits does not read its yarn scaling with this {_LOG}")
        if all_dims:
            rope |= {"mscale": all_dims if self.scales_logits else 1.0, "mscale_all_dim": all_dims}
        whole_gain = gain * self._yarn_gain(factor, all_dims)
        # llama.cpp ignores this key, which deserves no warning if it says what is done anyway.
        stated = file.unread.get(key := "rope.scaling.yarn_attn_factor")
        if isinstance(stated, float) and math.isclose(stated, whole_gain, rel_tol=1e-5):
            file.get(key, float)
        return rope if gain == 1 else rope | {"attention_factor": whole_gain}


def _not_run(config: Any, what: str) -> InputError:
    return InputError(
        f"llama.cpp cannot run {config.model_type} with {what}; choose another kind of file"
    )


def divisors_in(file: Metadata, name: str, size: int) -> Array:
    """Returns the tensor of that name, which has a divisor for each frequency of a head."""
    divisors = file.fetch(name) if file.shapes.get(name) == (size // 2,) else np.zeros(1)
    if divisors.shape != (size // 2,) or not (np.isfinite(divisors) & (divisors > 0)).all():
        raise InputError(f"its {name} is not {size // 2} positive numbers")
    return divisors


def _divisors(rope: Values, size: int) -> Array:
    """Returns the number by which Llama 3's RoPE scaling divides each default frequency."""
    config = transformers.LlamaConfig(
        head_dim=size, rope_parameters=dict(rope), max_position_embeddings=1 << 30
    )
    usual = rope["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)
    divisors: Array = (usual / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).float().numpy()
    return divisors
