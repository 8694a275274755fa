"""Small models with a head for multi-token prediction, which is transformers' own `MtpLayer`."""

import copy

import torch
import transformers
from architectures import DECODERS, HYBRIDS, perturbed
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, tiny_model
from transformers.modeling_layers import MtpLayer

_QWEN = {
    "eh_proj": "mtp.fc", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm", "mtp_block": "mtp.layers.0",
}  # fmt: skip
_DEEPSEEK = {
    **{name: f"model.layers.2.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    "post_norm": "model.layers.2.shared_head.norm", "mtp_block": "model.layers.2",
}  # fmt: skip
NAMES = "qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "glm4_moe_lite"


def model_and_head(name, **more):
    kind, changes = (DECODERS | HYBRIDS)[name]
    count = "mtp_num_hidden_layers" if name.startswith("qwen") else "num_nextn_predict_layers"
    sizes = {"max_position_embeddings": 512, count: 1}
    sizes |= {"moe_intermediate_size": 64} if "moe_intermediate_size" in changes else {}
    model = perturbed(tiny_model(kind, **changes | sizes | more))
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.first_k_dense_replace = 1, 0
    config.mlp_layer_types = ["sparse"]
    if name.startswith("qwen"):
        config.layer_types = ["full_attention"]
    with torch.random.fork_rng([]):
        torch.manual_seed(2)
        head = MtpLayer(config, type(model.model.layers[0]), type(model.model.norm), 0).eval()
        for weight in head.parameters():
            weight.data += 0.1 * torch.randn(weight.shape) if weight.ndim == 1 else 0
            weight.data.normal_(0, 0.1) if weight.ndim > 1 else None
    return model, head


def stored_tensors(model, head):
    """Returns views of the head's tensors, by a checkpoint's names, with the experts apart."""
    names, found = _QWEN if "qwen" in model.config.model_type else _DEEPSEEK, {}
    for key, values in head.state_dict().items():
        module, _, rest = key.partition(".")
        name, (experts, _, stack) = f"{names[module]}.{rest}", rest.rpartition(".")
        if not experts.endswith(".experts"):
            found[name] = values
            continue
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else ["down_proj"]
        for index, matrix in enumerate(values):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                found[f"{name.removesuffix(stack)}{index}.{part}.weight"] = rows
    return found


def save_with_head(folder, model, head):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    own = {name: values.clone() for name, values in stored_tensors(model, head).items()}
    path = folder / "model.safetensors"
    save_file(load_file(path) | own, path, {"format": "pt"})


def head_states(model, head, ids, hidden):
    """Runs the head on the tokens from the second on, each with the hidden state before it."""
    positions = torch.arange(1, ids.shape[1])[None]
    table, embedded = (
        model.model.rotary_emb(hidden, positions),
        model.model.embed_tokens(ids[:, 1:]),
    )
    mask = torch.full((1, 1, *[len(positions[0])] * 2), -torch.inf).triu(1)
    return head(embedded, hidden, table, mask, positions, None)


def gemma4_assistant(model, **settings):
    text = model.config.to_dict() | {
        "hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0, "global_head_dim": 32,
    }  # fmt: skip
    for name in "per_layer_config", "kv_sharing_modes":
        text.pop(name, None)
    kind = text["model_type"].replace("_text", "_assistant")
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, backbone_hidden_size=64, **settings
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(4)
        assistant = perturbed(transformers.AutoModelForCausalLM.from_config(config).eval())
        if assistant.masked_embedding:
            assistant.masked_embedding.token_ordering.copy_(torch.randperm(text["vocab_size"]))
    return assistant
