"""Loads the tokenizer that came with a model."""

from typing import Any

from transformers import AutoTokenizer

from fewbits.checkpoints import headers, sources
from fewbits.checkpoints.companions import TOKENIZER, folder_with
from fewbits.checkpoints.sources import Source
from fewbits.errors import InputError
from fewbits.gguf.file import pairing, tokenizer
from fewbits.utils.schemas import read_json

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)


def find_tokenizer(source: Source | None) -> Any:
    """Returns the model's tokenizer, or None where transformers would make up an empty one."""
    if not source:
        return None
    if file := sources.gguf_file(source := sources.on_hub(source) or source):
        with headers.reading(source):
            return tokenizer.read(file.values, pairing.image_tokens(file))
    if not (names := [x for x in _TOKENIZER_FILES if sources.file_of(source, x)]):
        return None
    if names == ["tokenizer_config.json"]:  # From that alone, transformers makes an empty one.
        sources.require_reachable(source, "tokenizer.json")
    folder = folder_with(source, "config.json", *TOKENIZER)
    try:
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises the base class itself.
        raise InputError(f"transformers cannot load the tokenizer of {source}: {error}") from None
    found.chat_template = found.chat_template or _processor_template(source)
    return found


def _processor_template(source: Source) -> Any:
    """Returns the chat template that only a processor would find, or None."""
    for name in "processor_config.json", "chat_template.json":
        path = sources.file_of(source, name)
        if template := path and read_json(path).get("chat_template"):
            return template
    return None


def load_tokenizer(source: Source) -> Any:
    if (tokenizer := find_tokenizer(source)) is None:
        sources.require_reachable(source, "tokenizer_config.json")
        raise FileNotFoundError(f"{source} has no tokenizer; save one there with save_pretrained")
    return tokenizer
