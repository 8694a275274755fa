"""Loads the tokenizer that came with a model."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

from fewbits.checkpoints import headers, sources
from fewbits.checkpoints.gguf import tokenizer
from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.checkpoints.sources import Source
from fewbits.errors import InputError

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
    if source and sources.is_gguf(source):
        file = GgufFile(Path(source))
        with headers.reading(source):
            return tokenizer.read(file.values)
    if source and any(find_file(str(source), name) for name in _TOKENIZER_FILES):
        try:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises the base class itself.
            raise InputError(
                f"transformers cannot load the tokenizer of {source}: {error}"
            ) from None
    return None


def load_tokenizer(source: Source) -> Any:
    if (tokenizer := find_tokenizer(source)) is None:
        raise FileNotFoundError(f"{source} has no tokenizer; save one there with save_pretrained")
    return tokenizer


def find_file(source: str | None, name: str) -> str | None:
    """Returns the local path of one of a model's files, or None if it cannot be had."""
    with suppress(OSError):
        return cached_file(source, name) if source and not sources.is_gguf(source) else None
    return None
