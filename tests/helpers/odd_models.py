"""Small models with a vision tower, and edits that make a checkpoint odd but loadable."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY, byte_tokenizer

TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1,
    "max_position_embeddings": 128, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257,
}  # fmt: skip
_VISION = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 16, "patch_size": 4,
}  # fmt: skip
ROUTED = {
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "head_dim": 16,
}  # fmt: skip


def vision_model(kind="gemma3"):
    extra = {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
    config = transformers.AutoConfig.for_model(
        kind, text_config=dict(TEXT), vision_config=dict(_VISION), image_token_index=300, **extra
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return transformers.AutoModelForImageTextToText.from_config(config).eval()


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def edit_weights(folder, change):
    """`change` edits the dictionary of stored tensors in place."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_own_head(model, folder):
    """The config still says tied, as it does after a LoRA merge."""
    save(model, folder)
    head = 0.1 * torch.randn(VOCABULARY, 64)
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": head}))
    return head
