"""Models with random weights, in the sizes of popular ones."""

from pathlib import Path
from typing import Any

import torch
import transformers
from llama_peer import write_gguf
from models import GPT2, HUB_IDS

import fewbits as fb
from fewbits.compat.transformers_loading import mark_initialized
from fewbits.models.export.fitting import fit_recipe
from fewbits.modules.carried import set_carried
from fewbits.modules.prediction_heads import head_skeleton, head_tensors
from fewbits.utils.files import staged
from fewbits.workflows.targets import TARGETS

_DELTA_NET = {
    "vocab_size": 248320, "head_dim": 256, "num_key_value_heads": 2, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "max_position_embeddings": 32768,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}  # fmt: skip
QWEN, LFM2, GRANITE = "Qwen3.5-0.8B", "LFM2-350M", "Granite 4.0 H 350M"
# The mixtures have only a few of their layers, and a vocabulary that is cut by as much, so that the
# head takes its usual share of a step.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    QWEN: ("qwen3_5_text", _DELTA_NET | {
        "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24,
        "num_attention_heads": 8, "linear_num_value_heads": 16, "tie_word_embeddings": True,
    }),
    LFM2: ("lfm2", {
        "vocab_size": 65536, "hidden_size": 1024, "intermediate_size": 6656,
        "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    }),
    GRANITE: ("granitemoehybrid", {
        "vocab_size": 100352, "hidden_size": 768, "shared_intermediate_size": 2048,
        "num_local_experts": 0, "num_hidden_layers": 32, "num_attention_heads": 12,
        "num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128,
        "layer_types": ["attention" if i in (10, 13, 17, 27) else "mamba" for i in range(32)],
        "tie_word_embeddings": True, "attention_multiplier": 1 / 64, "residual_multiplier": 0.25,
    }),
    "GLM-4.7-Flash, 4 of 47 layers": ("deepseek_v3", {
        "vocab_size": 13184, "hidden_size": 2048, "num_hidden_layers": 4,
        "first_k_dense_replace": 0,
        "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768,
        "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "intermediate_size": 10240,
    }),
    "Qwen3-30B-A3B, 4 of 48 layers": ("qwen3_moe", {
        "vocab_size": 12672, "hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True,
    }),
    "Qwen3.5-35B-A3B, 4 of 40 layers": ("qwen3_5_moe_text", _DELTA_NET | {
        "vocab_size": 24832, "hidden_size": 2048, "num_hidden_layers": 4, "num_attention_heads": 16,
        "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }),
}  # fmt: skip
LONG_CONTEXT = "Qwen3-0.6B"
_OTHER_SHAPES = {
    LONG_CONTEXT: ("qwen3", {
        "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8,
        "max_position_embeddings": 40960, "tie_word_embeddings": True,
    }),
}  # fmt: skip
_SEEDED_VALUES = 2**24 + 1


def _fill(weight: torch.Tensor, noise: torch.Tensor) -> None:
    """Repeats one draw from a random place on, since drawing billions of values takes minutes."""
    start = int(torch.randint(len(noise) // 2, ()))
    for piece in weight.view(-1).split(len(noise) - start):
        piece.copy_(noise[start : start + len(piece)])


def random_model(name: str, has_head: bool = False) -> Any:
    """Returns a model in Q4_0, with embeddings in Q8_0."""
    kind, sizes = (SHAPES | _OTHER_SHAPES)[name]
    config = transformers.AutoConfig.for_model(kind, **sizes)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(_SEEDED_VALUES) * config.initializer_range
    for weight in model.parameters():
        if weight.numel() > 2**16:
            _fill(weight.data, noise)
            mark_initialized(weight)
    model.initialize_weights()
    for weight in model.parameters():
        mark_initialized(weight)
    carried = {}
    for _, stored in head_tensors(head_skeleton(config), config, 0) if has_head else ():
        if len(stored.parameter) != config.vocab_size:
            _fill(carried.setdefault(stored.name, torch.empty(stored.parameter.shape)), noise)
    set_carried(model, carried)
    recipe = fit_recipe(TARGETS["gguf"], model, fb.Recipe("int4:g32"), set()).recipe
    return fb.quantize_model(model, recipe, "nearest")


def _tokenizer() -> Any:
    """A GGUF file needs one, and it must fit the smallest vocabulary."""
    like = transformers.AutoTokenizer.from_pretrained(HUB_IDS[GPT2])
    return like.train_new_from_iterator(SHAPES, 300)


def files_of(keep: Path, name: str) -> tuple[Path, Path]:
    """Returns a folder and a GGUF file with the same codes and scales, and keeps both."""
    folder = keep / "shapes" / name.partition(",")[0]
    if not (path := folder.with_name(f"{folder.name}.gguf")).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        fb.save_model(model := random_model(name), folder, overwrite=True)
        with staged(path, overwrite=True) as temporary:
            write_gguf(model, temporary, _tokenizer())
    return folder, path
