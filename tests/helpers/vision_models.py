"""Small random vision-language models, with their families' real processors."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tiny import byte_tokenizer

from fewbits.checkpoints.images import load_processor

KINDS = (
    "idefics3", "smolvlm", "gemma3", "gemma4", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
)  # fmt: skip
_TEXT = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}  # fmt: skip
_IDS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.1}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_SLIDING = ["sliding_attention", "full_attention"]


def _template(start, before, image, after, reply):
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}"
    )
    turns = "{% for m in messages %}" + before + parts + after + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}{{ '" + reply + "' }}{% endif %}"


def _tokenizer(*others, **named):
    core = byte_tokenizer().backend_tokenizer
    core.add_special_tokens(["<pad>", *named.values(), *others])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", **named
    )


def _smol(kind):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer(
        "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles,
        image_token="<image>",
    )  # fmt: skip
    family = "Idefics3" if kind == "idefics3" else "SmolVLM"
    config = {
        "text_config": {"model_type": "llama"},
        "vision_config": _TOWER | _LAYERS | {"image_size": 16},
        "image_token_id": tokenizer.image_token_id,
        "pad_token_id": 258,
        "scale_factor": 2,
    }
    images = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    template = _template("<s>", "{{ m.role | capitalize }}:", "<image>", "</s>\n", "Assistant:")
    return tokenizer, config, family, family, images, {"image_seq_len": 4}, template


def _gemma(kind):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    named |= {"image_token": "<image_soft_token>"}
    role = "<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    text = {"sliding_window": 16, "layer_types": _SLIDING}
    if kind == "gemma3":
        tokenizer = _tokenizer("<turn>", **named)
        config = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in named}
        config |= {"text_config": text | {"query_pre_attn_scalar": 16}, "mm_tokens_per_image": 4}
        config |= {"vision_config": _TOWER | _LAYERS | {"image_size": 16, "vision_use_head": False}}
        template = _template("<s>", role, "<start_of_image>", "</s>\n", "<turn>model\\n")
        images = {"size": {"height": 16, "width": 16}}
        return tokenizer, config, "Gemma3", "Gemma3", images, {"image_seq_length": 4}, template
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "video_token": "<|video|>"}
    tokenizer = _tokenizer("<turn>", eoa_token="<audio|>", **named)
    text |= {
        "global_head_dim": 32, "num_hidden_layers": 4, "layer_types": _SLIDING * 2,
        "vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 24,
        "num_kv_shared_layers": 2, "use_bidirectional_attention": "vision",
    }  # fmt: skip
    images = {"patch_size": 4, "pooling_kernel_size": 2}
    tower = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 160}
    config = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in named}
    config |= {"text_config": text, "vision_config": _TOWER | _LAYERS | tower | images}
    template = _template("<s>", role, "<|image|>", "</s>\n", "<turn>model\\n")
    return tokenizer, config, "Gemma4", "Gemma4", images | {"max_soft_tokens": 70}, {}, template


def _qwen(kind):
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    named |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = _tokenizer("<|im_start|>", **named)
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
    text = {"rope_parameters": rope}
    if kind.startswith("qwen3_vl"):
        tower |= {"deepstack_visual_indexes": [0, 1]}
        text |= {"num_hidden_layers": 3}
    else:
        rope |= {"partial_rotary_factor": 0.5}
        text |= {
            "layer_types": ["linear_attention", "full_attention"], "head_dim": 32,
            "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }  # fmt: skip
    if kind.endswith("moe"):
        text |= {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
    if kind == "qwen3_5_moe":
        text |= {"shared_expert_intermediate_size": 40}
    config = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in named}
    config |= {"text_config": text, "vision_config": _TOWER | tower}
    images = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}}
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    start = "<|im_start|>"
    template = _template("", start + "{{ m.role }}\n", image, "</s>\n", start + "assistant\\n")
    return tokenizer, config, "Qwen3VL", "Qwen2VL", images, {}, template


def save_tiny_vlm(folder, kind="idefics3", seed=1, audio=None, **tower):
    """Saves a float32 model and its processor's files, and returns the model."""
    family = {"gemm": _gemma, "qwen": _qwen}.get(kind[:4], _smol)
    tokenizer, config, processor, image_processor, images, settings, template = family(kind)
    config["text_config"] = _TEXT | _IDS | {"vocab_size": len(tokenizer)} | config["text_config"]
    config["vision_config"] |= tower
    config |= {"audio_config": audio} if audio else {}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(kind, **config)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        if kind == "gemma3":  # It starts at zero, which would hide the image.
            model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.1)
    model.generation_config.update(**_IDS)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"processor_class": f"{processor}Processor"}
    files = {
        "preprocessor_config": images
        | {"image_processor_type": f"{image_processor}ImageProcessor"},
        "processor_config": settings | named,
        "chat_template": {"chat_template": template},
    }
    for name, values in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(values))
    return model


def save_trained_vlm(folder, kind="idefics3", seed=1, **tower):
    """Like `save_tiny_vlm`, but no norm, bias or limit of the tower has its neutral first value."""
    if kind == "gemma4":
        tower = {"use_clipped_linears": True, "standardize": True} | tower
    model, generator = save_tiny_vlm(folder, kind, seed, **tower), torch.Generator()
    for name, values in model.state_dict().items():
        noise = torch.randn(values.shape, generator=generator) / 10
        if name.endswith(("_min", "_max")):
            values.copy_((noise + 1.5) * (1 if name.endswith("max") else -1))
        elif "vis" in name and (values.ndim == 1 or "table" in name):
            values.add_(noise)
    model.save_pretrained(folder)
    return model


def tiny_vlm(kind="idefics3"):
    """Returns a float32 model and its processor."""
    with tempfile.TemporaryDirectory() as folder:
        return save_tiny_vlm(folder, kind), load_processor(folder)


def picture(seed=0, size=(40, 30)):
    """Returns smooth random colors, which differ with the seed."""
    values = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(values).resize(size, Image.Resampling.BICUBIC)


def asked(processor, *images, question="What is this?"):
    """Returns the processor's output for one question about the images."""
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    return processor(text=text, images=[*images], return_tensors="pt")
