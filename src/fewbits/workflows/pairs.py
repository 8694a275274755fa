"""Queries with passages to rank, on which a cross-encoder is calibrated and measured."""

import re
import tomllib
from importlib.resources import files
from typing import Literal

from fewbits.errors import InputError

_PASSAGES = 8  # for each query, unless the user's file says which they are
_QUERY_WORDS = 6
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")

Query = tuple[str, list[str]]  # its text, and its passages


def sentences_of(text: str) -> list[str]:
    return [*filter(None, map(str.strip, _SENTENCE_END.split(text)))]


def built_in_queries(use: Literal["evaluation", "calibration"]) -> list[Query]:
    """Returns one of two sets that share no text. A query also gets the next ones' passages."""
    table = tomllib.loads((files(__package__) / "pairs.toml").read_text(encoding="utf-8"))[use]
    passages = [passage for own in table.values() for passage in own]
    return [(text, _from(passages, passages.index(own[0]))) for text, own in table.items()]


def queries_in(text: str) -> list[Query]:
    """Reads lines of a query, a tab and a passage, or else makes pairs of any text's sentences.

    A sentence's first words are then the query, and it and the next sentences are the passages.
    """
    rows = [line.strip().split("\t") for line in text.split("\n") if line.strip()]
    if rows and all(len(row) > 1 for row in rows[:-1] or rows):  # The last line may be cut.
        grouped: dict[str, list[str]] = {}
        for query, *passages in rows:
            grouped.setdefault(query, []).extend(passages)
        return [*grouped.items()]
    if len(sentences := sentences_of(text)) < 2:
        raise InputError(
            "this model takes pairs of texts; give several sentences, or on each line a query, "
            "a tab and a passage"
        )
    return [
        (" ".join(sentences[start].split()[:_QUERY_WORDS]), _from(sentences, start))
        for start in range(0, len(sentences), _PASSAGES // 2)
    ]


def _from(passages: list[str], start: int) -> list[str]:
    count = len(passages)
    return [passages[(start + step) % count] for step in range(min(_PASSAGES, count))]
