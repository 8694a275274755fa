"""Translates a Llama-like decoder into a program of fused operations."""

from typing import Any

import torch
from torch import nn

from fewbits.kernels import cpu
from fewbits.kernels.backends import cpu_backend
from fewbits.kernels.ops.fused import HEAD_STEP, LONGEST_HEAD, Heads, Layer, Norm, Program, Target
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import is_whole, tile_in_place
from fewbits.tensors.products.plan import LinearPlan, plan_of

# The prefix of transformers' class names, for each model type.
FAMILY = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
}
_HIDDEN, _QKV, _ATTENDED, _GATED = range(4)  # the program's buffers


class NotCoveredError(Exception):
    """Says why a model takes the general path."""


class Storage:
    """Says how a model holds its parameters. A subclass answers for one not yet quantized."""

    def device(self, parameter: torch.Tensor) -> torch.device:
        return parameter.device

    def is_float32(self, parameter: torch.Tensor) -> bool:
        is_plain = not isinstance(parameter, Tensor) and parameter.is_contiguous()
        return is_plain and parameter.dtype == torch.float32

    def plan(self, weight: torch.Tensor) -> LinearPlan | None:
        """Returns the plan of a layer's float32 product, or None if its weight is not packed."""
        if not isinstance(weight, Tensor) or not is_whole(weight):
            return None
        return plan_of(weight, torch.float32)


def is_stock(module: object, config: Any, kind: str) -> bool:
    """Tells whether a module is transformers' own class of that kind, and not a subclass."""
    name = f"{FAMILY.get(getattr(config, 'model_type', ''))}{kind}"
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def heads_of(body: Any) -> Heads:
    config = body.config
    return Heads(
        config.num_attention_heads, config.num_key_value_heads, body.layers[0].self_attn.head_dim
    )


def require_covered(body: Any, storage: Storage) -> None:
    """Raises unless a fused program computes what these modules do. It reads no values."""
    config = body.config
    layers = body.layers[: config.num_hidden_layers]
    if not layers:
        raise NotCoveredError("the model has no layers")
    for layer in layers:
        _require_stock(layer, config, "DecoderLayer")
        _require_stock(layer.self_attn, config, "Attention")
        _require_stock(layer.mlp, config, "MLP")
    _require_stock(body.rotary_emb, config, "RotaryEmbedding")
    for parameter in body.norm.parameters():
        _require_cpu(parameter, storage)
    if not isinstance(cpu_backend(), cpu.CpuBackend):
        raise NotCoveredError("the reference back end is in use")
    heads = heads_of(body)
    if heads.dims % HEAD_STEP or heads.dims > LONGEST_HEAD:
        raise NotCoveredError(f"heads of {heads.dims} dimensions have no kernel")
    queries, keys = heads.queries * heads.dims, heads.keys * heads.dims

    norms = [body.norm]
    for index, layer in enumerate(layers):
        attention, mlp = layer.self_attn, layer.mlp
        activation = type(mlp.act_fn).__name__
        if not activation.startswith("SiLU"):
            raise NotCoveredError(f"layer {index} differs in its activation, {activation}")
        if "forward" in vars(mlp.act_fn) or attention.layer_idx != index:
            raise NotCoveredError(f"layer {index} differs from the architecture's usual one")
        for module, outputs in (
            (attention.q_proj, queries),
            (attention.k_proj, keys),
            (attention.v_proj, keys),
            (attention.o_proj, config.hidden_size),
            (mlp.gate_proj, config.intermediate_size),
            (mlp.up_proj, config.intermediate_size),
            (mlp.down_proj, config.hidden_size),
        ):
            _require_kernel(module, outputs, storage)
        norms += layer.input_layernorm, layer.post_attention_layernorm, *_head_norms(layer, config)
    for norm in norms:
        _require_stock(norm, config, "RMSNorm")
        _require_floats(norm.weight, storage)


def build_program(body: Any) -> Program:
    """Lists the fused steps of a decoder's body, and tiles its weights for them."""
    require_covered(body, Storage())
    config, backend, heads = body.config, cpu_backend(), heads_of(body)
    assert isinstance(backend, cpu.CpuBackend)
    queries, keys = heads.queries * heads.dims, heads.keys * heads.dims
    program = Program(
        backend, [config.hidden_size, queries + 2 * keys, queries, config.intermediate_size]
    )

    for index, layer in enumerate(body.layers[: config.num_hidden_layers]):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = [
            Target(_linear(attention.q_proj)),
            Target(_linear(attention.k_proj), column=queries),
            Target(_linear(attention.v_proj), column=queries + keys),
        ]
        program.project(_HIDDEN, _QKV, qkv, _norm(layer.input_layernorm))
        norms = [*map(_norm, _head_norms(layer, config))]
        program.attend(
            _QKV,
            _ATTENDED,
            index,
            heads,
            scale=attention.scaling,
            norms=(norms[0], norms[1]) if norms else (None, None),
            is_rotary=bool(getattr(attention, "use_rope", True)),
            window=_window(config, index),
        )
        program.project(_ATTENDED, _HIDDEN, [Target(_linear(attention.o_proj), "add")])
        gated = [Target(_linear(mlp.gate_proj)), Target(_linear(mlp.up_proj), "gate")]
        program.project(_HIDDEN, _GATED, gated, _norm(layer.post_attention_layernorm))
        program.project(_GATED, _HIDDEN, [Target(_linear(mlp.down_proj), "add")])
    program.normalize(_HIDDEN, _norm(body.norm))
    return program


def rotary_of(
    body: Any, hidden: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """Returns the rotary embedding's frequencies and scaling factor for these positions."""
    rotary = body.rotary_emb
    if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
        rotary(hidden, positions)  # These kinds update their frequencies when called.
    return rotary.inv_freq.float(), rotary.attention_scaling


def _window(config: Any, layer: int) -> int | None:
    """Returns a layer's sliding window, or None if it attends to every token."""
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


def _require_cpu(parameter: torch.Tensor, storage: Storage) -> None:
    if (device := storage.device(parameter)).type != "cpu":
        raise NotCoveredError(f"the model is on {device.type}")


def _require_floats(parameter: torch.Tensor, storage: Storage) -> None:
    _require_cpu(parameter, storage)
    if not storage.is_float32(parameter):
        raise NotCoveredError("the activations are not float32")


def _require_kernel(module: Any, outputs: int, storage: Storage) -> None:
    if type(module) is not nn.Linear or "forward" in vars(module) or len(module.weight) != outputs:
        raise NotCoveredError("a linear layer is adapted or replaced")
    _require_cpu(module.weight, storage)
    if (plan := storage.plan(module.weight)) is None:
        raise NotCoveredError("a layer's weight is not quantized")
    if plan.fusion_obstacle:
        raise NotCoveredError(plan.fusion_obstacle)
    if module.bias is not None:
        _require_floats(module.bias, storage)


def _head_norms(layer: Any, config: Any) -> tuple[Any, ...]:
    """Returns the norms of the queries and of the keys, if the architecture has them."""
    attention = layer.self_attn
    return (attention.q_norm, attention.k_norm) if config.model_type == "qwen3" else ()


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.variance_epsilon)


def _linear(module: Any) -> Layer:
    kernel = plan_of(module.weight, torch.float32).forward
    return Layer(tile_in_place(module.weight), module.bias, kernel.int8_options)
