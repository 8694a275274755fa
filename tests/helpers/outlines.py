"""Outlines of GGUF files, with real models' shapes or made-up ones, and no weights."""

from gguf import GGMLQuantizationType

from fewbits.gguf.file.outline import Outline, OutlinedTensor


def outline(
    architecture,
    layers,
    width,
    inner,
    heads,
    keys,
    vocabulary,
    tied=False,
    fused=False,
    gated=True,
    experts=0,
    shared=0,
    dense_layers=0,
    rows=None,
    more=(),
):
    """Describes a decoder. With `rows`, every matrix has just so many, which keeps a file small.

    `shared` is the inner width of a shared expert, and `more` names further matrices of each layer.
    """
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = (vocabulary, width)
    if architecture == "gpt2":
        shapes["position_embd"] = (1024, width)
    key_rows = width // heads * keys

    def feed_forward(suffix, inner, *stack):
        matrices = {"up": (inner, width), "down": (width, inner)}
        matrices |= {"gate": (inner, width)} if gated else {}
        return {f"ffn_{name}{suffix}": (*stack, *shape) for name, shape in matrices.items()}

    for index in range(layers):
        layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, width)}
        if fused:
            layer["attn_qkv"] = (width + 2 * key_rows, width)
        else:
            layer |= {"attn_q": (width, width)} | {f"attn_{x}": (key_rows, width) for x in "kv"}
        if experts and index >= dense_layers:
            layer |= feed_forward("_exps", inner, experts) | {"ffn_gate_inp": (experts, width)}
            if shared:
                layer |= feed_forward("_shexp", shared) | {"ffn_gate_inp_shexp": (1, width)}
        else:
            layer |= feed_forward("", inner)
        layer |= dict.fromkeys(more, (width, width))
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}

    tensors = []
    for name, shape in shapes.items():
        if rows and len(shape) > 1:
            shape = (*shape[:-2], min(rows, shape[-2]), shape[-1])
        is_wide = len(shape) == 1 or "gate_inp" in name or name == "position_embd"
        kind = GGMLQuantizationType["F32" if is_wide else "BF16"]
        tensors.append(OutlinedTensor(f"{name}.weight", shape, kind, None))
    numbers = {
        "block_count": layers,
        "context_length": 1024,
        "vocab_size": vocabulary,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": keys,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "use_parallel_residual": True,
        "logit_scale": 1.0,
    }
    if experts:
        numbers |= {"expert_count": experts, "expert_used_count": 2}
    values = {f"{architecture}.{key}": value for key, value in numbers.items()}
    return Outline({"general.architecture": architecture, **values}, tensors, 0)


REAL_SHAPES = {
    "SmolLM2-135M": outline("llama", 30, 576, 1536, 9, 3, 49152, tied=True),
    "SmolLM2-1.7B": outline("llama", 24, 2048, 8192, 32, 32, 49152, tied=True),
    "pythia-160m": outline("gptneox", 12, 768, 3072, 12, 12, 50304, fused=True, gated=False),
    "gpt2": outline("gpt2", 12, 768, 3072, 12, 12, 50257, tied=True, fused=True, gated=False),
    "granite-1b-a400m": outline("granitemoe", 24, 1024, 512, 16, 8, 49155, tied=True, experts=32),
    "Llama-3-8B": outline("llama", 32, 4096, 14336, 32, 8, 128256),
    "Llama-3-70B": outline("llama", 80, 8192, 28672, 64, 8, 128256),
    "Mixtral-8x7B": outline("llama", 32, 4096, 14336, 32, 8, 32000, experts=8),
    "Qwen1.5-MoE": outline("qwen2moe", 24, 2048, 1408, 16, 16, 151936, experts=60, shared=5632),
    "Falcon-40B": outline("falcon", 60, 8192, 32768, 128, 8, 65024, fused=True, gated=False),
}
