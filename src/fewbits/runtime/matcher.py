"""Holds a reply to a grammar, with llguidance."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from fewbits.errors import InputError
from fewbits.runtime.forms.compiler import LIMITS, on_deep_stack, refusal
from fewbits.runtime.forms.table import ALL_MARKERS
from fewbits.runtime.steps import Array
from fewbits.runtime.text.detokenizer import all_token_bytes
from fewbits.runtime.text.escapes import AddedTokens

_NO_TEXT = b"\xff"  # llguidance takes a token that starts so for a special one.


class _Tokens:
    """A tokenizer as llguidance takes one.

    Left to itself, llguidance would take every added token in angle brackets for a special one,
    and so keep Gemma's HTML tags out of a string.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int, ends: list[int]) -> None:
        self._added, self.eos_token_id = AddedTokens(tokenizer), ends[0] if ends else None
        self.tokens = [x or _NO_TEXT + b"<>" for x in all_token_bytes(tokenizer, size)]
        added = self._added.tokens.items()
        special = [*ends, *(i for i, x in added if x.special or x.content in ALL_MARKERS)]
        for token in {token for token in special if token < size}:
            name = tokenizer.convert_ids_to_tokens(token) or f"<{token}>"
            self.tokens[token] = _NO_TEXT + name.encode()

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.tokens)}

    def __call__(self, text: str) -> list[int]:
        """Returns the usual tokens of a text, or else any that have exactly its bytes."""
        ids, data = self._added.encode_plain(text), text.encode()
        if b"".join(self.tokens[x] for x in ids if x < len(self.tokens)) == data:
            return ids
        ids = []
        while data:
            lengths = range(min(len(data), 32), 0, -1)
            if not (length := next((n for n in lengths if data[:n] in self._ids), 0)):
                break
            ids, data = [*ids, self._ids[data[:length]]], data[length:]
        return ids


class Vocabulary:
    """size: the number of the model's logits. ends: the tokens that end a reply."""

    def __init__(self, tokenizer: Any, size: int, ends: Sequence[int]) -> None:
        ends = [token for token in ends if 0 <= token < size]
        own = _Tokens(tokenizer, size, ends)
        self._tokens = LLTokenizer(TokenizerWrapper(own), None, ends or None)
        groups = defaultdict[bytes, list[int]](list)
        for token, data in enumerate(own.tokens):
            if b'"' in data:
                groups[data.partition(b'"')[0]].append(token)
        self._alike = {token: group for group in groups.values() for token in group}

    def matcher(self, grammar: str) -> "Matcher":
        """Compiles a grammar, and raises unless a reply can start with some token."""
        compiled = on_deep_stack(
            lambda: LLMatcher(self._tokens, grammar, log_level=0, limits=LIMITS)
        )
        if warnings := compiled.get_grammar_warnings():
            raise refusal("the grammar", warnings[0])
        compiled.compute_bitmask()
        return Matcher(compiled, self._alike)


class Matcher:
    """One reply's place in its grammar.

    alike: for each token with a quote, those that are the same up to and including it.
    """

    def __init__(self, compiled: LLMatcher, alike: dict[int, list[int]]) -> None:
        self._compiled, self._alike = compiled, alike
        self._check()

    def copy(self) -> Self:
        return type(self)(self._compiled.deep_copy(), self._alike)

    @property
    def can_end(self) -> bool:
        return self._compiled.is_accepting()

    @property
    def is_whole(self) -> bool:
        """Whether the grammar is satisfied, and allows nothing more."""
        return self._compiled.is_stopped() and self._compiled.is_accepting()

    def allowed(self, tokens: list[int]) -> int:
        """Returns how many of these tokens can come next."""
        return self._compiled.validate_tokens(tokens) if tokens else 0

    def masked(self, logits: Array, wanted: int) -> Array:
        """Rules out the tokens that do not fit, after the model has wanted such a one."""
        bits = np.frombuffer(self._compiled.compute_bitmask(), np.uint8)
        self._check()
        is_allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        # A token such as `","` ends a string, and only the spacing after that is wrong. Then the
        # string must still end, though each token that ends it may be less likely than going on.
        if (alike := self._alike.get(wanted)) and is_allowed[alike].any():
            kept, is_allowed = is_allowed[alike], np.zeros_like(is_allowed)
            is_allowed[alike] = kept
        if (masked := np.where(is_allowed, logits, -np.inf)).max() == -np.inf:
            raise InputError("the grammar allows no token that the model and the settings do")
        return masked

    def consume(self, tokens: list[int]) -> None:
        if tokens:
            self._compiled.consume_tokens(tokens)
            self._check()

    def forced(self, most: int) -> list[int]:
        """Consumes and returns the tokens that alone can come next. It stops soon after `most`."""
        tokens: list[int] = []
        while len(tokens) < most and not self.is_whole:
            if not (more := self._compiled.compute_ff_tokens()):
                break
            self.consume(more)
            tokens += more
        return tokens

    def _check(self) -> None:
        if self._compiled.is_error():
            raise refusal("the grammar", self._compiled.get_error())
