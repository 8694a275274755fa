"""Reads a text that arrives in pieces. Each method is a generator, which yields to get more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]


class Reader:
    """A method that needs a character after the last one raises EOFError."""

    def __init__(self) -> None:
        self.text, self.has_ended = "", False

    def peek(self) -> Reading[str]:
        while not self.text:
            if self.has_ended:
                raise EOFError
            yield
        return self.text[0]

    def take(self) -> Reading[str]:
        first = yield from self.peek()
        self.text = self.text[1:]
        return first

    def ahead(self, choices: Sequence[str], skipped: str = "") -> Reading[str | None]:
        """Returns the longest of the choices that comes next, after any `skipped` characters."""
        while True:
            text = self.text.lstrip(skipped)
            if self.has_ended or not any(x != text and x.startswith(text) for x in choices):
                return max(filter(text.startswith, choices), key=len, default=None)
            yield

    def accept(self, choices: Sequence[str], skipped: str = "") -> Reading[str | None]:
        """Does what `ahead` does, and goes past what it finds."""
        if (found := (yield from self.ahead(choices, skipped))) is not None:
            self.text = self.text.lstrip(skipped)[len(found) :]
        return found

    def span(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Takes as much as a pattern matches, which must also match every start of that."""
        while (end := len(self._match(pattern))) == len(self.text) and not self.has_ended:
            yield
        found, self.text = self.text[:end], self.text[end:]
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        return found[0] if (found := pattern.match(self.text)) else ""

    def until(
        self, ends: Sequence[str], emit: Callable[[str], object], strips: bool = False
    ) -> Reading[str]:
        """Passes on the text before the first of the ends, and returns that end, unread.

        strips: whether whitespace before the end is dropped.
        """
        firsts = {end[0] for end in ends}
        while True:
            text, found, stop = self.text, None, len(self.text)
            for index in (i for i, character in enumerate(text) if character in firsts):
                rest = text[index:]
                found = next(filter(rest.startswith, ends), None)
                if found or (not self.has_ended and any(x.startswith(rest) for x in ends)):
                    stop = index
                    break
            is_last = self.has_ended and not found
            emit(shown := text[:stop].rstrip() if strips and not is_last else text[:stop])
            self.text = text[stop if found else len(shown) :]
            if found:
                return found
            if is_last:
                raise EOFError
            yield
