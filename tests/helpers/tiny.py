"""Small random models of real architectures."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

VOCABULARY = 258
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
_SETTINGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER | {"tie_word_embeddings": False},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 128,
        "initializer_range": 0.1,
        "bos_token_id": 256,
        "eos_token_id": 257,
    },
}


def tiny_model(kind="llama", **changes):
    config = transformers.AutoConfig.for_model(kind, **_SETTINGS.get(kind, _DECODER) | changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def vision_language_model(kind="gemma3", **changes):
    """Gemma 3, Llava or Qwen-VL, whose text model's settings are in a config of their own."""
    text = _DECODER | {"head_dim": 16} | changes
    vision = _SMALL | {"intermediate_size": 64, "image_size": 16, "patch_size": 4}
    if kind == "gemma3":
        text |= {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
        more = {"mm_tokens_per_image": 4, "boi_token_index": 253, "eoi_token_index": 254}
    elif kind.startswith("qwen"):
        text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
        vision |= {"intermediate_size": 32, "out_hidden_size": 64}
        more = {}
    else:
        text, vision = text | {"model_type": "llama"}, vision | {"model_type": "clip_vision_model"}
        more = {}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, image_token_index=255, **more
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    return model


_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_OTHERS = {
    "BertModel": _SMALL | {"vocab_size": VOCABULARY, "intermediate_size": 64},
    "BertForMaskedLM": _SMALL | {"vocab_size": VOCABULARY, "intermediate_size": 64},
    "T5ForConditionalGeneration": {
        "vocab_size": VOCABULARY, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 2,
        "num_heads": 2, "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": _SMALL | {
        "intermediate_size": 64, "image_size": 16, "patch_size": 4, "num_labels": 5,
    },
    "WhisperForConditionalGeneration": {
        "vocab_size": VOCABULARY, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10,
        "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
        "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64,
        "pad_token_id": 257, "bos_token_id": 256, "eos_token_id": 257,
        "decoder_start_token_id": 256,
    },
}  # fmt: skip
OTHER_MODELS = [*_OTHERS]


def other_model(name):
    """One that is not a causal language model, and some inputs for it."""
    kind = getattr(transformers, name)
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        model = kind(kind.config_class(**_OTHERS[name])).eval()
        shapes = {"pixel_values": (8, 3, 16, 16), "input_features": (8, 8, 20)}
        shape = shapes.get(model.main_input_name)
        return model, {model.main_input_name: torch.randn(shape) if shape else token_ids(8, 24)}


def token_ids(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(2))


def logits(model, ids=None):
    with torch.no_grad():
        return model(token_ids(2, 12) if ids is None else ids).logits


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
    return tokenizer


def save_tiny_model(folder, kind="llama"):
    tiny_model(kind).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


TEXTS = [
    "The quick brown fox isn't 12345 years old; it's 7.",
    "def f(x):\n    return x**2  # squares\n\n\tend",
    "naïve café — 中文 😀 and I'M HERE",
    "<s>A turn</s>",
]


# As those families' tokenizer.json files have them.
_LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
_UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
_ENDING, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
_PATTERNS = {
    "tekken": [_LOWER + "|" + _UPPER + r"|\p{N}" + _SIGNS],
    "gpt-4o": [_LOWER + _ENDING + "|" + _UPPER + _ENDING + r"|\p{N}{1,3}" + _SIGNS],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!\"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        r"| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    ],
}


def trained_tokenizer(name):
    """A small one with merges, built as that family's are."""
    corpus = [*TEXTS[:3], Path(__file__).read_text(encoding="utf-8")]
    if name == "sentencepiece":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        core.train_from_iterator(
            corpus[::3], trainers.BpeTrainer(vocab_size=300, show_progress=False)
        )
        spec = json.loads(core.to_str())["model"]
        tokens = [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            *spec["vocab"],
        ]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        merges = [*map(tuple, spec["merges"])]
        tokenizer = transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True)
    else:
        core = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
        qwen = transformers.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX
        patterns = {"qwen2": [qwen], "llama-bpe": [TikTokenConverter().pattern]} | _PATTERNS
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns.get(name, ())]
        steps += [pre_tokenizers.Digits(individual_digits=True)] * (name == "smollm")
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in patterns)
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.Sequence([*steps, last]),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=560, initial_alphabet=alphabet, show_progress=False
        )
        core.train_from_iterator(corpus, trainer)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>"
        )
    tokenizer.chat_template = byte_tokenizer().chat_template
    return tokenizer
