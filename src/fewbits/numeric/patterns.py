"""Matches module names with the patterns of a recipe's overrides, of which there can be many."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from fewbits.errors import InputError, InputTypeError

# Each pattern with a wildcard is tried on each name, where any other costs nothing. One for each
# projection of each layer of the largest models would make about a thousand.
MOST_WILDCARD_PATTERNS = 4096
LONGEST_PATTERN = 1024
_WILDCARD = re.compile(r"[*?[]")


def require_few_wildcards(patterns: Iterable[object]) -> None:
    """Raises if the patterns are not text, or if matching them would take long."""
    count = 0
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise InputTypeError(f"an override's key is a module's name, not {pattern!r:.60}")
        if len(pattern) > LONGEST_PATTERN:
            raise InputError(
                f"the override {pattern!r:.60} has over {LONGEST_PATTERN:,} characters"
            )
        count += bool(_WILDCARD.search(pattern))
    if count > MOST_WILDCARD_PATTERNS:
        raise InputError(
            f"{count:,} overrides have wildcards, and at most {MOST_WILDCARD_PATTERNS:,} may; "
            "use broader patterns, or the modules' full names"
        )


def _fixed_text(pattern: str) -> str:
    """Returns the longest text that every name which matches the pattern contains."""
    return max(re.split(r"[*?]|\[.*\]", pattern, flags=re.DOTALL), key=len)


class Patterns:
    """Patterns in their order. It remembers which of them each name matches."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._places = {pattern: place for place, pattern in enumerate(patterns)}
        self._wild = {each: _fixed_text(each) for each in self._places if _WILDCARD.search(each)}
        self._known: dict[str, list[str]] = {}

    def _matching(self, name: str) -> list[str]:
        if name not in self._known:
            # Looking for the fixed text first saves compiling and trying most of the patterns.
            found = [p for p, text in self._wild.items() if text in name and fnmatchcase(name, p)]
            is_named = name in self._places and name not in self._wild
            self._known[name] = found + [name] * is_named
        return self._known[name]

    def last_match(self, names: Iterable[str]) -> str | None:
        """Returns the last pattern that matches any of the names, if one does."""
        found = (pattern for name in names for pattern in self._matching(name))
        return max(found, key=self._places.__getitem__, default=None)

    def unmatched(self, names: Iterable[str]) -> list[str]:
        matched = {pattern for name in names for pattern in self._matching(name)}
        return [pattern for pattern in self._places if pattern not in matched]
