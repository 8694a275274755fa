"""The structure of a Llama-like decoder, as a program of fused operations."""

from typing import Any

import torch
from torch import nn

from fewbits.kernels import cpu
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.fused import HEAD_STEP, LONGEST_HEAD, Heads, Layer, Norm, Program, Target
from fewbits.kernels.linear import int8_options
from fewbits.numeric import dtypes
from fewbits.tensors.tensor import Tensor

# By model type, how transformers' class names begin.
FAMILY = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
}
_HIDDEN, _QKV, _ATTENDED, _GATED = range(4)


class NotCoveredError(Exception):
    """Says why a model takes the general path."""


def is_stock(module: object, config: Any, kind: str) -> bool:
    """Whether this is transformers' own class of that kind, and not a subclass or a stand-in."""
    name = f"{FAMILY.get(config.model_type)}{kind}"
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def heads_of(body: Any) -> Heads:
    config = body.config
    return Heads(
        config.num_attention_heads, config.num_key_value_heads, body.layers[0].self_attn.head_dim
    )


def build_program(body: Any) -> Program:
    config, backend = body.config, cpu_backend()
    if not isinstance(backend, cpu.CpuBackend):
        raise NotCoveredError("the reference back end is in use")
    layers = body.layers[: config.num_hidden_layers]
    if not layers:
        raise NotCoveredError("the model has no layers")
    for layer in layers:
        _require_stock(layer, config, "DecoderLayer")
        _require_stock(layer.self_attn, config, "Attention")
        _require_stock(layer.mlp, config, "MLP")
    _require_stock(body.rotary_emb, config, "RotaryEmbedding")
    heads = heads_of(body)
    if heads.dims % HEAD_STEP or heads.dims > LONGEST_HEAD:
        raise NotCoveredError(f"heads of {heads.dims} dimensions have no kernel")
    queries, keys = heads.queries * heads.dims, heads.keys * heads.dims
    program = Program(
        backend, [config.hidden_size, queries + 2 * keys, queries, config.intermediate_size]
    )

    for index, layer in enumerate(layers):
        attention, mlp = layer.self_attn, layer.mlp
        is_silu = type(mlp.act_fn).__name__.startswith("SiLU") and "forward" not in vars(mlp.act_fn)
        if not is_silu or attention.layer_idx != index:
            raise NotCoveredError(f"layer {index} differs from the architecture's usual one")
        qkv = [
            Target(_linear(attention.q_proj, queries)),
            Target(_linear(attention.k_proj, keys), column=queries),
            Target(_linear(attention.v_proj, keys), column=queries + keys),
        ]
        program.project(_HIDDEN, _QKV, qkv, _norm(layer.input_layernorm, config))
        has_norms = config.model_type == "qwen3"
        program.attend(
            _QKV,
            _ATTENDED,
            index,
            heads,
            scale=attention.scaling,
            norms=(_norm(attention.q_norm, config), _norm(attention.k_norm, config))
            if has_norms
            else (None, None),
            is_rotary=bool(getattr(attention, "use_rope", True)),
            window=_window(config, index),
        )
        program.project(
            _ATTENDED, _HIDDEN, [Target(_linear(attention.o_proj, config.hidden_size), "add")]
        )
        gated = [
            Target(_linear(mlp.gate_proj, config.intermediate_size)),
            Target(_linear(mlp.up_proj, config.intermediate_size), "gate"),
        ]
        program.project(_HIDDEN, _GATED, gated, _norm(layer.post_attention_layernorm, config))
        program.project(
            _GATED, _HIDDEN, [Target(_linear(mlp.down_proj, config.hidden_size), "add")]
        )
    program.normalize(_HIDDEN, _norm(body.norm, config))
    return program


def rotary_of(
    body: Any, hidden: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """The frequencies and the gain for these positions."""
    rotary = body.rotary_emb
    if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
        rotary(hidden, positions)  # which chooses new frequencies
    return rotary.inv_freq.float(), rotary.attention_scaling


def _window(config: Any, layer: int) -> int | None:
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def _require_stock(module: nn.Module, config: Any, kind: str) -> None:
    is_patched = (
        "forward" in vars(module) or type(module).forward.__module__ != type(module).__module__
    )
    if is_patched or not is_stock(module, config, kind):
        raise NotCoveredError(f"a {type(module).__name__} stands in for the usual {kind}")


def _floats(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        raise NotCoveredError(f"the model is on {tensor.device}")
    if isinstance(tensor, Tensor) or tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise NotCoveredError("the activations are not float32")
    return tensor


def _norm(module: Any, config: Any) -> Norm:
    _require_stock(module, config, "RMSNorm")
    return Norm(_floats(module.weight), module.variance_epsilon)


def _linear(module: Any, outputs: int) -> Layer:
    if type(module) is not nn.Linear or "forward" in vars(module) or len(module.weight) != outputs:
        raise NotCoveredError("a linear layer is adapted or replaced")
    weight = module.weight
    if not isinstance(weight, Tensor) or not weight._view.is_all_of(weight._cell.encoded):
        raise NotCoveredError("a layer's weight is not quantized")
    tiled = weight._cell.encoded = weight._cell.encoded.tiled()
    compute, options = weight._arithmetic.compute, int8_options(tiled, weight._arithmetic.compute)
    if tiled.tiled_for is None:
        raise NotCoveredError(f"no kernel reads {weight.format} on {weight.device}")
    is_float32 = compute is None or compute.dtype == dtypes.float32
    if weight._arithmetic.accumulate is not None or not (options or is_float32):
        raise NotCoveredError("the arithmetic is emulated")
    return Layer(tiled, None if module.bias is None else _floats(module.bias), options)
