"""Small random embedding models in sentence-transformers' files, for GGUF's tests."""

import json
import string

import torch
import transformers
from gguf_models import float_model, saved
from safetensors.torch import save_file
from tiny import byte_tokenizer
from tokenizers import processors

TEXTS = ["The Quick brown fox", "A much Longer text, which goes on and On " * 3]
_FLAGS = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken", "max": "max_tokens"}
_GEMMA = {"use_bidirectional_attention": True, "sliding_window": 16}
# The model, changes to its config, and the arguments of `saved_embedder`.
EMBEDDERS = {
    "cased bert": ("bert", {}, {"max_seq_length": 24, "do_lower_case": True}),
    "roberta": ("roberta", {}, {"pooling": "cls", "max_seq_length": 30}),
    "modernbert": ("modernbert with silu", {}, {"max_seq_length": 40}),
    "qwen3": ("qwen3", {}, {"pooling": "lasttoken", "prompts": {"query": "Find: "}}),
    "llama": ("llama", {}, {"max_seq_length": 40}),
    "bidirectional qwen3": ("qwen3", {"is_causal": False}, {"dense": [(48, True), (32, True)]}),
    "truncated qwen3": ("qwen3", {}, {"pooling": "lasttoken", "truncate_dim": 16}),
    "lfm2": ("lfm2", {}, {"dense": [(32, True)]}),
    "lfm2_moe": ("lfm2_moe", {}, {"dense": [(32, True)]}),
    "qwen3_5": ("qwen3_5", {}, {"dense": [(32, True)]}),
    "gemma": ("gemma3", _GEMMA, {"dense": [(96, False), (64, False)]}),
}


def _tokenizer(name):
    if name == "bert":
        letters = string.ascii_letters + ","
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
        tokens += [f"##{letter}" for letter in letters]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        return transformers.BertTokenizer(vocabulary, do_lower_case=False)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "</s>", None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 257)]
    )
    return tokenizer


def saved_embedder(
    folder, name, changes=(), *, pooling="mean", dense=(), activation="Identity", **settings
):
    """dense: The number of outputs of each Dense module, and whether it has a bias."""
    model = float_model(name, **dict(changes))
    folder, width = saved(model, folder, _tokenizer(name)), model.config.hidden_size
    modules = {"": "Transformer", "1_Pooling": "Pooling"}

    def write(path, document):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(document))

    flags = {f"pooling_mode_{flag}": mode == pooling for mode, flag in _FLAGS.items()}
    flags["include_prompt"] = settings.pop("include_prompt", True)
    write("1_Pooling/config.json", flags | {"word_embedding_dimension": width})
    for rows, has_bias in dense:
        modules[path := f"{len(modules)}_Dense"] = "Dense"
        config = {"in_features": width, "out_features": rows, "bias": has_bias}
        write(f"{path}/config.json", config | {"activation_function": f"torch.nn.{activation}"})
        tensors = {"linear.weight": torch.randn(rows, width) / 8}
        tensors |= {"linear.bias": torch.randn(rows)} if has_bias else {}
        save_file(tensors, folder / path / "model.safetensors")
        width = rows
    modules[f"{len(modules)}_Normalize"] = "Normalize"
    entries = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(modules.items())
    ]
    write("modules.json", entries)
    own = {key: settings.pop(key) for key in ("max_seq_length", "do_lower_case") if key in settings}
    write("sentence_bert_config.json", own)
    write("config_sentence_transformers.json", settings)
    return folder


def embedder(name, folder):
    kind, changes, settings = EMBEDDERS[name]
    return saved_embedder(folder, kind, changes, **settings)


def vectors(folder):
    """Returns sentence-transformers' vectors of `TEXTS`, at length 1."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(TEXTS, batch_size=1, convert_to_tensor=True, normalize_embeddings=True)
