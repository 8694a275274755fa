"""Builds a grammar in llguidance's dialect of Lark, in which markers may be tokens."""

import json
import re
from collections.abc import Iterable, Mapping

from fewbits.runtime.forms.table import MARKER

TEXT = "/(?s:.+)/"
_ANY = "/(?s:.*)/"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def quoted(text: str) -> str:
    """Returns the expression of a text in which no marker is a token."""
    return json.dumps(text)


def through_marker(text: str) -> str:
    """Returns a text up to the end of its first marker, which is where a reader knows it."""
    found = MARKER.search(text)
    return text[: found.end()] if found else text


class Lark:
    """tokens: the id of each marker that is a token."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens, self._rules = tokens, dict[str, str]()
        self._names: dict[object, str] = {}

    def name(self, key: object) -> tuple[str, bool]:
        """Returns the name of a rule, and whether it is new and must still be defined."""
        is_new = key not in self._names
        return self._names.setdefault(key, f"r{len(self._names)}"), is_new

    def define(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name

    def rule(self, body: str, is_lazy: bool = False) -> str:
        name = self.name((body, is_lazy))[0]
        self.define(f"{name}[lazy]" if is_lazy else name, body)
        return name

    def source(self, start: str) -> str:
        return "".join(f"{name}: {x}\n" for name, x in ({"start": start} | self._rules).items())

    def literal(self, text: str, verbatim: str = "", after: str = "") -> str:
        """Returns the expression of a part of a form, or of two around a user's text."""
        pieces = [""]
        before, later = (re.split(f"({MARKER.pattern})", x) for x in (text, after))
        for index, piece in enumerate([*before, verbatim, *later]):
            if piece in self._tokens and index != len(before):
                pieces += piece, ""
            else:
                pieces[-1] += piece
        written = (
            f"<[{self._tokens[x]}]>" if index % 2 else quoted(x)
            for index, x in enumerate(pieces)
            if x
        )
        return " ".join(written) or '""'

    def sized(self, text: str, least: int, most: int | None) -> str:
        """Does what `after` does, for a number of characters within these limits."""
        known = through_marker(text)
        marker = next((x for x in MARKER.findall(known) if known.endswith(x)), known)
        body = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if marker in self._tokens:
            known = known.removesuffix(marker)
        else:
            body = f"({body} & ~({_ANY} {quoted(marker)} {_ANY}))"
        body += f" {quoted(known)}" * bool(known)
        return f"{self.define(self.name(body)[0].upper(), body)} {self.literal(text[len(known) :])}"

    def after(self, text: str, known: str | None = None, before: str = _ANY) -> str:
        """Returns the expression of any text that runs up to the first `text`, and of that too.

        known: the start of `text` which must go on as `text` does. By default it ends at a marker.
        before: a regular expression to which the text before it is held.
        """
        known = known or through_marker(text)
        marker = next((x for x in MARKER.findall(known) if known.endswith(x)), "")
        if marker in self._tokens:
            return f"{before} {self.literal(text[len(known) - len(marker) :])}"
        first = self.rule(f"{before} {quoted(marker or known)}", is_lazy=True)
        return f"{first} {self.literal(text[len(known) :])}"
