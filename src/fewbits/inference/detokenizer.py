"""Turns tokens into text as they come, and ends the text at a stop string."""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import ByteLevel, DecodeStream
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fewbits.compat.model_internals import decodes_by_backend_alone

_CONTEXT_TOKENS = 4
_BYTES = {letter: byte for byte, letter in bytes_to_unicode().items()}  # of byte-level BPE


def decoded(tokenizer: Any, ids: Sequence[int], skips_special: bool = True) -> str:
    options = {"skip_special_tokens": skips_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def _decodes_incrementally(tokenizer: Any) -> bool:
    """Tells whether `DecodeStream` gives the same text as decoding all the tokens again.

    That holds for byte-level BPE. With SentencePiece's byte fallback, a later byte can change the
    text before it, and `DecodeStream` then raises.
    """
    if not decodes_by_backend_alone(tokenizer):
        return False
    return isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)


def token_text(tokenizer: Any, token: int) -> str:
    """Returns one token's text, with the space that SentencePiece drops at the start of a text."""
    once, twice = (decoded(tokenizer, [token] * count, False) for count in (1, 2))
    return f" {once}" if twice == f"{once} {once}" else once


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns one token's UTF-8 bytes, which may be only a part of a character."""
    text, name = token_text(tokenizer, token), tokenizer.convert_ids_to_tokens(token) or ""
    if "\ufffd" in text and re.fullmatch(r"<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    if "\ufffd" in text and {*name} <= _BYTES.keys():
        return bytes(map(_BYTES.__getitem__, name))
    return text.encode()


class Detokenizer:
    """Holds back a character until its bytes are complete, and text that may begin a stop string.

    context: the tokens that the text goes on from, which decide whether it starts with a space.
    """

    def __init__(
        self, tokenizer: Any, stops: Sequence[str] = (), context: Sequence[int] = ()
    ) -> None:
        self.text, self.has_stopped = "", False
        self._tokenizer, self._stops, self._whole = tokenizer, stops, ""
        is_incremental = _decodes_incrementally(tokenizer)
        self._stream = DecodeStream(skip_special_tokens=True) if is_incremental else None
        self._ids = [] if is_incremental else [*context[-_CONTEXT_TOKENS:]]
        self._start = len(decoded(tokenizer, self._ids))

    def add(self, token: int) -> str:
        """Returns the text that this token adds to `text`."""
        self._ids.append(token)
        if self._stream is None:
            return self._advance(self._decoded().rstrip("\ufffd"), False)
        piece = self._stream.step(self._tokenizer.backend_tokenizer, token)
        return self._advance(self._whole + (piece or ""), False)

    def end(self) -> str:
        """Returns what was held back."""
        return "" if self.has_stopped else self._advance(self._decoded(), True)

    def _decoded(self) -> str:
        return decoded(self._tokenizer, self._ids)[self._start :]

    def _advance(self, whole: str, is_last: bool) -> str:
        self._whole += whole[len(self._whole) :]
        new = self._whole[len(self.text) :]
        if found := [place for stop in self._stops if (place := new.find(stop)) >= 0]:
            new, self.has_stopped = new[: min(found)], True
        elif self._stops and not is_last:
            held = (i for i in range(len(new)) if any(s.startswith(new[i:]) for s in self._stops))
            new = new[: next(held, len(new))]
        self.text += new
        return new
