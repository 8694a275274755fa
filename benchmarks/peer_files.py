"""Writes llama.cpp's files for architectures that fewbits does not export, and quantizes them.

The files have no tokenizer, because the benchmarks pass token ids.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch

from fewbits.execution.capture import before_each_call, input_rows
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, parameter_refs

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
_EXPERT_NAMES = {
    "gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "down_proj": ["ffn_down_exps"],
    "router.weight": ["ffn_gate_inp"],
}


def _names(config: Any, name: str) -> list[str]:
    """Returns a parameter's names in GGUF, of which there are two if it is split."""
    if "block_sparse_moe" in name:
        parts = next(parts for end, parts in _EXPERT_NAMES.items() if name.endswith(end))
        return [f"blk.{name.split('.')[2]}.{part}.weight" for part in parts]
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    return [names.get_name(name, try_suffixes=[".weight", ".bias"])]


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    config, kind = model.config, model.config.model_type
    for ref in parameter_refs(model):
        x = ref.parameter.detach()
        x, names = ref.as_matrix(x) if ref.kind else x, _names(config, ref.name)
        if "query_key_value" in ref.name:  # GGUF has all queries first.
            x = x.unflatten(0, (config.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        if kind in ("llama", "granitemoe") and ("q_proj" in ref.name or "k_proj" in ref.name):
            pairs = config.hidden_size // config.num_attention_heads // 2
            x = x.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
        if kind == "gemma3_text" and "norm" in ref.name:
            x = x + 1
        yield from zip(names, x.chunk(2, 1) if len(names) == 2 else [x], strict=True)


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    kind = config.model_type
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_head_count(config.num_attention_heads)
    if kind == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    elif kind == "gpt_neox":
        dims = config.hidden_size // config.num_attention_heads
        writer.add_rope_dimension_count(int(dims * config.rope_parameters["partial_rotary_factor"]))
        writer.add_parallel_residual(config.use_parallel_residual)
        writer.add_layer_norm_eps(config.layer_norm_eps)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if kind in ("llama", "granitemoe"):
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if kind == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if kind == "gemma3_text":
        writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_sliding_window(config.sliding_window)


def write_wide(model: Any, path: Path) -> None:
    """Writes a float model with its matrices in float16, as llama.cpp's converter does."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[model.config.model_type]])
    _describe(writer, model.config)
    for name, x in _tensors(model):
        is_wide = x.ndim == 1 or "gate_inp" in name or "position_embd" in name
        writer.add_tensor(name, (x if is_wide else x.half()).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def importance_matrix(model: Any, windows: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns each input column's mean square, for each expert apart, as llama-imatrix does."""
    sums: dict[ParameterRef, torch.Tensor] = {}

    def record(ref: ParameterRef, *call: Any) -> None:
        each = [
            torch.cat([x.square().sum(0), torch.tensor([len(x)])]) for x in input_rows(ref, *call)
        ]
        sums[ref] = sums.get(ref, 0) + torch.stack(each)

    with ExitStack() as hooks, one_expert_at_a_time(model), torch.no_grad():
        for ref in parameter_refs(model):
            if ref.role == "weights":
                hooks.enter_context(before_each_call(ref, ref.places[0], record))
        for window in windows:
            model.base_model(window[None], use_cache=False)
    means = {ref: (x[:, :-1] / x[:, -1:]).nan_to_num(1).flatten() for ref, x in sums.items()}
    return {name: x for ref, x in means.items() for name in _names(model.config, ref.name)}


def quantize_file(
    wide: Path, path: Path, kind: str, importance: dict[str, torch.Tensor] | None = None
) -> None:
    """Runs llama.cpp's own quantizer."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"], torch.get_num_threads()
    if importance:
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [
            (n.encode(), ctypes.cast(x.data_ptr(), floats), len(x)) for n, x in importance.items()
        ]
        options.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(options)):
        raise RuntimeError("llama_model_quantize failed")
