"""The description of DeepSeek's latent attention, which caches one short row for each token.

Expanding that row to every head's key and value would take a product for each cached token. So each
query is taken into the latent's space instead, and each result back out of it. A row holds the
rotated part of the key and then the latent, and is both the key and the value of all heads.
"""

from dataclasses import dataclass
from typing import Any

import torch

from fewbits.inference.fusion.attention import CacheKey, ContextKey
from fewbits.inference.fusion.reader import NotCoveredError, Reader
from fewbits.inference.fusion.sublayers import Child, Sink, Source, project, write
from fewbits.kernels.ops.cache import LONGEST_HEAD
from fewbits.runtime.steps import (
    HEAD_STEP,
    Attend,
    Buffer,
    Elementwise,
    Heads,
    Linear,
    Operand,
    Pairing,
    ProjectHeads,
    Target,
)
from fewbits.tensors.core.weights import exact_values

_SIZES = "num_heads", "qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "v_head_dim"


@dataclass(frozen=True)
class LatentAttention(Child):
    path: str = "self_attn"
    is_stateful = True
    pairing: Pairing | None = None  # By default, the config says.

    def emit_module(self, reader: Reader, module: Any, source: Source, sink: Sink) -> None:
        reader.require_in_place(module)
        heads, plain, rotated, latent, value_dims = (reader.get(module, name) for name in _SIZES)
        if (dims := rotated + latent) % HEAD_STEP or dims > LONGEST_HEAD:
            raise NotCoveredError(f"a latent of {dims} dimensions has no kernel")
        output = reader.linear(module, "o_proj")
        into, back = self._stacks(reader, module, heads, plain, output)

        own = _projected(reader, module, "q_proj", source) if module.q_proj else None
        if own is None:
            narrow = _projected(reader, module, "q_a_proj", source)
            normed = Source(narrow, reader.norm(module, "q_a_layernorm"))
            own = _projected(reader, module, "q_b_proj", normed)
        queries, stride = Buffer("latent queries", heads * dims), plain + rotated
        turning = Operand(own, plain, stride), Operand(queries, 0, dims)
        reader.add(Elementwise(*turning, rotated, heads))
        reader.add(
            ProjectHeads(Operand(own, 0, stride), Operand(queries, rotated, dims), heads, into)
        )

        both, key = _projected(reader, module, "kv_a_proj_with_mqa", source), Buffer("key", dims)
        norm = reader.norm(module, "kv_a_layernorm")
        reader.add(Elementwise(Operand(both, latent), Operand(key), rotated))
        reader.add(Elementwise(Operand(both), Operand(key, rotated), latent, norm=norm))

        attended, values = Buffer("attended", heads * dims), Buffer("values", heads * value_dims)
        is_interleaved = self.pairing or reader.get(reader.config, "rope_interleave")
        step = Attend(
            Heads(heads, 1, dims),
            Operand(queries, 0, dims),
            Operand(key, 0, dims),
            None,
            attended,
            CacheKey(reader.index, False, rotated),
            ContextKey(reader.layer_type(reader.index), False),
            reader.get(module, "scaling"),
            is_rotary=True,
            is_causal=True,
            pairing=self.pairing or ("neighbours_to_halves" if is_interleaved else "halves"),
        )
        reader.add(step)
        operands = Operand(attended, rotated, dims), Operand(values, 0, value_dims)
        reader.add(ProjectHeads(*operands, heads, back))
        write(reader, values, output, sink)

    def _stacks(
        self, reader: Reader, module: Any, heads: int, plain: int, like: object
    ) -> tuple[Linear, Linear]:
        """Returns each head's matrices into the latent's space, and back."""
        reader.require_stock(expansion := reader.get(module, "kv_b_proj"))
        if type(expansion) is not torch.nn.Linear or expansion.bias is not None:
            raise NotCoveredError(f"a {type(expansion).__name__} expands the latent")
        weight = expansion.weight
        values = (weight if weight.is_meta else exact_values(weight)).unflatten(0, (heads, -1))
        is_int8 = isinstance(like, Linear) and like.int8_options is not None
        into, back = (x.contiguous() for x in (values[:, :plain].mT, values[:, plain:]))
        return reader.derived(into, weight, is_int8), reader.derived(back, weight, is_int8)


def _projected(reader: Reader, module: Any, path: str, source: Source) -> Buffer:
    linear = reader.linear(module, path)
    project(reader, source, out := Buffer(path, linear.outputs), Target(linear))
    return out
