"""A model's accuracy on a task, and its paired difference from the original's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
CLOSE = 0.02  # An interval within this of zero shows that a model is about as accurate.


class Example(NamedTuple):
    question: str
    expected: str


class Answer(NamedTuple):
    text: str
    is_right: bool
    is_cut: bool = False  # whether the reply reached its limit of tokens


class Flip(NamedTuple):
    """An example that only one of the two models gets right."""

    question: str
    expected: str
    original: Answer
    quantized: Answer


class TaskFacts(NamedTuple):
    name: str
    metric: str
    examples: Sequence[Example]
    available: int  # the examples that those were drawn from
    uses_chat: bool


def paired_interval(lost: int, gained: int, count: int) -> tuple[float, float]:
    """Returns Bonett and Price's 95% interval for a difference of paired proportions.

    It adds one flip each way, so it keeps its coverage where there are few flips, or none.
    """
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    margin = _Z * math.sqrt((down + up - (up - down) ** 2) / (count + 2))
    return max(-1, up - down - margin), min(1, up - down + margin)


def share_right(answers: Sequence[Answer]) -> float:
    return sum(answer.is_right for answer in answers) / len(answers)


@dataclass(frozen=True)
class Accuracy:
    """One model's answers to a task. Without the original's, the paired figures are None."""

    task: TaskFacts
    answers: Sequence[Answer]
    reference: Sequence[Answer] = ()

    @property
    def accuracy(self) -> float:
        return share_right(self.answers)

    @property
    def original_accuracy(self) -> float | None:
        return share_right(self.reference) if self.reference else None

    def _flips(self, was_right: bool) -> list[Flip]:
        triples = zip(self.task.examples, self.reference, self.answers, strict=False)
        return [
            Flip(*example, before, after)
            for example, before, after in triples
            if before.is_right == was_right != after.is_right
        ]

    @property
    def lost(self) -> list[Flip]:
        return self._flips(True)

    @property
    def gained(self) -> list[Flip]:
        return self._flips(False)

    @property
    def difference(self) -> float | None:
        return (len(self.gained) - len(self.lost)) / len(self.answers) if self.reference else None

    @property
    def flipped(self) -> float | None:
        return (len(self.gained) + len(self.lost)) / len(self.answers) if self.reference else None

    @property
    def interval(self) -> tuple[float, float] | None:
        counts = len(self.lost), len(self.gained), len(self.answers)
        return paired_interval(*counts) if self.reference else None

    @property
    def verdict(self) -> str | None:
        if self.interval is None:
            return None
        low, high = self.interval
        if high < 0 or low > 0:
            return "worse" if high < 0 else "better"
        if not self.original_accuracy:
            return "too hard to tell"
        return "about the same" if max(-low, high) <= CLOSE else "too few to tell"
