"""Small embedders and cross-encoders, saved by sentence-transformers itself."""

import json
import string

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tiny import tiny_model, trained_tokenizer
from tokenizers import processors

WIDTH = 64
TEXTS = ["A cat sits on the Mat.", "  shares FELL on monday\n", "naïve 中文", "It is far. " * 60]


def word_pieces():
    letters = string.ascii_letters + string.digits
    words = "the", "is", "of", "a", "how", "to", "in", "and", "query", "cat", "far"
    tokens = [*letters, *string.punctuation, *(f"##{each}" for each in letters), *words]
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *tokens])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocabulary, do_lower_case=False)


def save_bert(folder, name="BertModel", **settings):
    kind, tokenizer = getattr(transformers, name), word_pieces()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 128, "initializer_range": 0.2}
    torch.manual_seed(1)
    kind(kind.config_class(vocab_size=len(tokenizer), **sizes, **settings)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_decoder(folder, has_template=False):
    """A Qwen3 language model, whose tokenizer ends each text as Qwen3-Embedding's does."""
    tokenizer = trained_tokenizer("qwen2")
    tokenizer.pad_token, end = "</s>", ("</s>", tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A $B </s>", [end]
    )
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>so"
    tokenizer.chat_template = template if has_template else None
    tiny_model("qwen3", vocab_size=len(tokenizer), head_dim=16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, base, pooling=None, steps=(), transformer=None, **settings):
    first = modules.Transformer(str(base), **transformer or {})
    pooled = modules.Pooling(WIDTH, **pooling or {})
    SentenceTransformer(modules=[first, pooled, *steps], device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    return folder


def classic(folder):
    return save_bert(folder, "BertForSequenceClassification", num_labels=1)


def pooled(folder):
    head = modules.Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    base = save_bert(folder.with_name("base"))
    parts = modules.Transformer(str(base)), modules.Pooling(WIDTH, "cls"), head
    CrossEncoder(modules=[*parts]).save(str(folder), create_model_card=False)
    return folder


def generative(folder):
    base = save_decoder(folder.with_name("base"), has_template=True)
    parts = modules.Transformer(str(base), transformer_task="text-generation"), LogitScore(5, 9)
    settings = {"prompts": {"judge": "Judge."}, "default_prompt_name": "judge"}
    CrossEncoder(modules=[*parts], **settings).save(str(folder), create_model_card=False)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def their_vectors(folder, texts=TEXTS, **options):
    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, batch_size=1, convert_to_tensor=True, **options)
