"""Turns tokens into text as they come, and ends the text at a stop string."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from os.path import commonprefix
from typing import Any

# Byte-level BPE writes a byte as its Latin-1 letter or, if that is invisible, as the next free one.
_VISIBLE = *range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # of SentencePiece's byte fallback
_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4  # enough for the bytes of one character
# transformers' clean-up may still remove a space from a text that ends with one of these.
_UNSETTLED = " 'nrv"


def decoded(tokenizer: Any, ids: Sequence[int], skips_special: bool = True) -> str:
    options = {"skip_special_tokens": skips_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def token_text(tokenizer: Any, token: int) -> str:
    """Returns one token's text, with the space that SentencePiece drops at the start of a text."""
    once, twice = (decoded(tokenizer, [token] * count, False) for count in (1, 2))
    return f" {once}" if twice == f"{once} {once}" else once


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Returns one token's UTF-8 bytes, which may be only a part of a character."""
    text, name = token_text(tokenizer, token), tokenizer.convert_ids_to_tokens(token) or ""
    if _REPLACEMENT in text and _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(name[3:5])
    if _REPLACEMENT in text and {*name} <= _BYTES.keys():
        return bytes(map(_BYTES.__getitem__, name))
    return text.encode()


def all_token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """Returns the bytes that each token adds to a text. A special or unknown one adds none."""
    before = tokenizer.encode("a", add_special_tokens=False)
    start, pairs = len(decoded(tokenizer, before)), [[*before, token] for token in range(size)]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        texts = backend.decode_batch(pairs)
    else:
        texts = [decoded(tokenizer, pair) if pair[-1] < len(tokenizer) else "" for pair in pairs]
    return [
        token_bytes(tokenizer, token) if _REPLACEMENT in text else text[start:].encode()
        for token, text in enumerate(texts)
    ]


def cleans_up(tokenizer: Any) -> bool:
    """Tells whether `decode` takes the spaces out from before punctuation."""
    if not tokenizer.clean_up_tokenization_spaces:
        return False
    ids = tokenizer.encode("a ' a . a", add_special_tokens=False)
    return bool(tokenizer.decode(ids, skip_special_tokens=True) != decoded(tokenizer, ids))


class StopStrings:
    """Holds back text that may begin a stop string. One may name special tokens among its text."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.held = stops, ""
        self.found: str | None = None  # the one that has ended the text
        self._specials: list[tuple[int, str]] = []  # each with its place in `held`

    def add(self, text: str, special: str = "") -> str:
        """Takes some text and perhaps a special token after it. Returns what can be shown."""
        self.held += text
        self._specials += [(len(self.held), special)] * bool(special)
        matches = [(*self._match(stop), stop) for stop in self.stops]
        whole = [(place, stop) for place, is_whole, stop in matches if is_whole]
        self.found = min(whole)[1] if whole else None
        end = min((match[0] for match in whole or matches), default=len(self.held))
        shown, self.held = self.held[:end], "" if whole else self.held[end:]
        self._specials = [(place - end, name) for place, name in self._specials if place >= end]
        # No stop string spans more of them than it has characters.
        del self._specials[: -max(map(len, self.stops), default=1)]
        return shown

    def _match(self, stop: str) -> tuple[int, bool]:
        """Returns the place in `held` where the string starts or may start, and if it is whole."""
        specials = [(place, name) for place, name in self._specials if name in stop]
        text = self.held
        for place, name in reversed(specials):
            text = text[:place] + name + text[place:]
        start = text.find(stop)
        if not (is_whole := start >= 0):
            places = range(max(0, len(text) - len(stop)), len(text) + 1)
            start = next(i for i in places if stop.startswith(text[i:]))
        for place, name in specials:
            start = max(place, start - len(name)) if start > place else start
        return start, is_whole


class Detokenizer:
    """Gives pieces that join to the tokenizer's own decoding, without its special tokens.

    Only the last few tokens are decoded each time. Text is held back for as long as a later token
    could change it: a part of a character, and a whole run of SentencePiece's byte tokens, all of
    which decode as U+FFFD if any is invalid.

    context: the tokens that the text goes on from.
    markers: the text to give for some tokens, in place of their own.
    is_exact: whether the text is just its tokens' bytes, as a grammar has seen them. No space is
        then dropped, at its start or before punctuation.
    """

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str] = (),
        context: Sequence[int] = (),
        markers: Mapping[int, str] | None = None,
        is_exact: bool = False,
    ) -> None:
        self._tokenizer, self._stops, self._markers = tokenizer, StopStrings(stops), markers or {}
        self._cleans_up, self._unclean = not is_exact and cleans_up(tokenizer), ""
        self._run = bytearray()
        context = tokenizer.encode("a", add_special_tokens=False) if is_exact else context
        self._window = self._end_of(context)
        self._given = decoded(tokenizer, self._window)  # the window's text that is accounted for

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the text."""
        return self._stops.found

    def add(self, token: int) -> str:
        """Returns the text that can be shown after this token."""
        name = self._tokenizer.convert_ids_to_tokens(token)
        if marker := self._markers.get(token):
            shown = self._stops.add(self._new_text(True), name)
            return shown if self.stop else shown + self._stops.add(marker)
        if self._is_skipped(token):
            is_named = name and any(name in stop for stop in self._stops.stops)
            return self._stops.add(self._new_text(True), name) if is_named else ""
        self._window.append(token)
        if self._is_byte(token):
            self._run.append(int(name[3:5], 16))
            return self._stops.add(self._new_text(True)) if self._run_completes_a_stop() else ""
        self._run.clear()
        return self._stops.add(self._new_text(False))

    def end(self) -> str:
        """Returns what was held back."""
        return "" if self.stop else self._stops.add(self._new_text(True)) + self._stops.held

    def _is_skipped(self, token: int) -> bool:
        """Tells whether the token is special, or is beyond the tokenizer's vocabulary."""
        if decoded(self._tokenizer, [token]):
            return False
        # A lone space decodes to nothing too, at the start of a text.
        is_known = self._tokenizer.convert_ids_to_tokens(token) is not None
        return not is_known or bool(decoded(self._tokenizer, [token], False))

    def _is_byte(self, token: int) -> bool:
        name = self._tokenizer.convert_ids_to_tokens(token)
        return bool(_BYTE_TOKEN.fullmatch(name)) and decoded(self._tokenizer, [token]) != name

    def _end_of(self, context: Sequence[int]) -> list[int]:
        """Returns the last tokens of the context, which decide how the text after it starts."""
        backwards = (token for token in reversed(context) if not self._is_skipped(token))
        last = [*islice(backwards, _CONTEXT_TOKENS)][::-1]
        if not (last and self._is_byte(last[-1])):
            return last
        # A run of bytes must not reach back into the context, which an invalid byte would spoil.
        data = b"".join(token_bytes(self._tokenizer, token) for token in last)
        unfinished = re.search(rb"[\xc2-\xf4][\x80-\xbf]*\Z", data)
        is_whole = not unfinished or unfinished[0].decode(errors="ignore")
        kept = [] if not unfinished or is_whole else last[-len(unfinished[0]) :]
        return [*self._tokenizer.encode("a", add_special_tokens=False), *kept]

    def _run_completes_a_stop(self) -> bool:
        """A stop string such as a newline must end the reply at its last byte, and no later."""
        for stop in map(str.encode, self._stops.stops):
            if (self._stops.held.encode() + self._run[-len(stop) :]).endswith(stop):
                return self._run.decode(errors="ignore").encode() == self._run
        return False

    def _new_text(self, is_final: bool) -> str:
        whole = decoded(self._tokenizer, self._window)
        text = whole if is_final else whole.removesuffix(_REPLACEMENT)
        if new := text[len(commonprefix([self._given, text])) :]:  # noqa: RUF071  # It is no path.
            self._given = text
        if not is_final and len(self._window) > 4 * _CONTEXT_TOKENS:
            self._shorten(len(whole) - len(self._given))
        if not self._cleans_up:
            return new
        new = self._unclean + new
        settled = new if is_final else new.rstrip(_UNSETTLED)
        self._unclean = new[len(settled) :]
        return str(self._tokenizer.clean_up_tokenization(settled))

    def _shorten(self, held: int) -> None:
        window = self._window[-_CONTEXT_TOKENS:]
        if text := decoded(self._tokenizer, window):
            self._window, self._given = window, text[: len(text) - held]
