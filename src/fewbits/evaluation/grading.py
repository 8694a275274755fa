"""Decides whether a freely worded reply gives the expected answer."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal

# A hyphen after a digit or a letter is no sign, and a comma only sets off thousands.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?[$€£]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)",
    re.ASCII,
)
_FINAL = re.compile(r"####[ \t]*(?=[-$€£]*\d)|\\boxed\{")
_MOST_LABELS = 10


def _plain(text: str) -> str:
    return " ".join(text.replace("\N{MINUS SIGN}", "-").replace("\u2019", "'").split())


def _value(number: str) -> Decimal:
    return Decimal(re.sub(r"[$€£,]", "", number))


def _final_number(reply: str) -> Decimal | None:
    """Returns the number that the reply marks as its answer, or else its last."""
    *before, rest = _FINAL.split(reply)
    numbers = _NUMBER.findall(_plain(rest).replace("{,}", ",").replace("\\$", "$"))
    return _value(numbers[0 if before else -1]) if numbers else None


def _place(answer: str, reply: str) -> int | None:
    """Finds an answer as whole words. A lone capital keeps its case, since "a" is a word too."""
    words = _plain(answer).rstrip(".") or answer
    # Only Latin letters and digits need a boundary, as Chinese has no spaces between words.
    edge = "[0-9A-Za-zÀ-ɏ]"
    flags = re.NOFLAG if len(words) == 1 and words.isupper() else re.IGNORECASE
    found = re.search(f"(?<!{edge}){re.escape(words)}(?!{edge})", _plain(reply), flags)
    return found.start() if found else None


def labels_among(expected: Sequence[Sequence[str]]) -> set[str]:
    """Returns a file's answers if they are a few that recur, such as yes and no, or A to D."""
    distinct = {answer for answers in expected for answer in answers}
    return distinct if len(distinct) <= min(_MOST_LABELS, len(expected) // 2) else set()


def is_right(reply: str, accepted: Sequence[str], labels: Collection[str] = ()) -> bool:
    """A number must be the reply's final one. A text must be in it, before any other label."""
    places = [place for label in labels if (place := _place(label, reply)) is not None]

    def gives(answer: str) -> bool:
        if _NUMBER.fullmatch(number := _plain(answer).rstrip("%.")):
            return _value(number) == _final_number(reply)
        place = _place(answer, reply)
        return place is not None and place <= min(places, default=place)

    return any(map(gives, accepted))
