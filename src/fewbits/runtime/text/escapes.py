"""Keeps the text of a special token as text, on its way through a chat template.

Such text is swapped for digits, which no template alters and no tokenizer takes for a special
token. It is put back when the rendered conversation is tokenized.
"""

import re
import secrets
from collections.abc import Container, Iterator
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from fewbits.errors import InputError

# It is random so that no text can forge an escape. It never reaches the model.
_FENCE = f"9{secrets.randbelow(10**30):030}9"
_ESCAPE = re.compile(f"{_FENCE}([0-9]*?){_FENCE}")
_DIGITS = 7  # of a code point
_MOST_SPELLED = 50_000


def whole_escape(text: str) -> str:
    return "".join([_FENCE, *(f"{ord(x):0{_DIGITS}}" for x in text), _FENCE])


def _unescaped(match: re.Match[str]) -> str:
    digits = match[1]
    return "".join(chr(int(digits[i : i + _DIGITS])) for i in range(0, len(digits), _DIGITS))


class AddedTokens:
    """The tokens that a tokenizer finds in a text before it applies its model to the rest."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.tokens: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # Its model has one token for all other text, so that a search takes little time.
        self._finder = Tokenizer(models.WordLevel({_FENCE: 0}, _FENCE))
        if self._backend:
            self._finder.normalizer = self._backend.normalizer
            self._plain = Tokenizer(self._backend.model)
            self._plain.normalizer = self._backend.normalizer
            self._plain.pre_tokenizer = self._backend.pre_tokenizer
            self._plain.add_special_tokens([_FENCE])
        self._finder.add_tokens([*self.tokens.values()])
        self._ids = {self._finder.token_to_id(x.content): i for i, x in self.tokens.items()}

    def find(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Yields the id, start and end of each added token in the text."""
        found = self._finder.encode(text)
        for own, (start, end) in zip(found.ids, found.offsets, strict=True):
            if own:
                yield self._ids[own], start, end

    def require_few(self, text: str, context: int) -> None:
        """Raises early if a text spells so many added tokens that escaping them would be slow."""
        most, count = max(context, _MOST_SPELLED), 0
        for start in range(0, len(text) if len(text) > most else 0, _MOST_SPELLED):
            piece = text[start : start + _MOST_SPELLED].encode(errors="replace").decode()
            if (count := count + sum(map(bool, self._finder.encode(piece).ids))) > most:
                raise InputError(f"the messages spell more than {most:,} special tokens")

    def escape(self, text: str, tokens: Container[int]) -> str:
        """Returns the text with an escape wherever it spells one of these tokens."""
        pieces, done = list[str](), 0
        for token, start, end in self.find(text):
            if token in tokens:
                # A token may take in the spaces around it, which a template must be able to trim.
                name = text[start:end].strip()
                start = text.index(name, start)
                pieces += text[done:start], whole_escape(name)
                done = start + len(name)
        return "".join([*pieces, text[done:]])

    def encode(self, text: str) -> list[int]:
        """Tokenizes a text, and takes each escape in it for the ordinary text that it replaced."""
        if _FENCE not in text:
            return [*self._tokenizer.encode(text, add_special_tokens=False, verbose=False)]
        return self.encode_after_token(text, True)

    def encode_after_token(self, text: str, is_first: bool = False) -> list[int]:
        """Tokenizes a text as a part of a longer one, unless it `is_first`."""
        ids, done = list[int](), 0
        for token, start, end in self.find(text):
            ids += *self.encode_plain(text[done:start], is_first and not done), token
            done = end
        return ids + self.encode_plain(text[done:], is_first and not done)

    def encode_plain(self, text: str, is_first: bool = False) -> list[int]:
        """Tokenizes a text in which nothing is an added token."""
        text = _ESCAPE.sub(_unescaped, text)
        if not self._backend:
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            return [*self._tokenizer.encode(text, **options)]
        # SentencePiece may put a space before a whole text, but none after an added token.
        found = self._plain.encode(text).ids if is_first else self._plain.encode(_FENCE + text).ids
        return [each for token in found[not is_first :] for each in self._spelled(token)]

    def _spelled(self, token: int) -> list[int]:
        """Spells out a special token that the model itself made of text, as Unigram can."""
        added = self.tokens.get(token)
        if added is None or not added.special or token == self._tokenizer.unk_token_id:
            return [token]
        return [
            piece.id for letter in added.content for piece in self._plain.model.tokenize(letter)
        ]
