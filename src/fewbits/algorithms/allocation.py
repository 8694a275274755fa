"""Choosing one option for each tensor, so that the loss is least for the bytes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from fewbits.numeric.formats import Format


class Option(NamedTuple):
    format: Format
    bytes: int
    loss: float


Choice = dict[str, Option]


def together(members: Sequence[Sequence[Option]]) -> list[Option]:
    """The options of tensors that must all have one format."""
    tables = [{option.format: option for option in member} for member in members]
    return [
        Option(f, sum(t[f].bytes for t in tables), sum(t[f].loss for t in tables))
        for f in tables[0]
        if all(f in table for table in tables)
    ]


class ParetoFrontier:
    """Choices from the smallest to the least lossy; each step buys the most for its bytes.

    Every rung is the best choice of its size, provided that losses add up.
    """

    def __init__(self, options: Mapping[str, Sequence[Option]]) -> None:
        self._options = options
        hulls = {name: _lower_hull(each) for name, each in options.items()}
        self._bottom = {name: hull[0] for name, hull in hulls.items()}
        steps = [(name, *pair) for name, hull in hulls.items() for pair in pairwise(hull)]
        self._steps = sorted(steps, key=lambda step: -_gain(*step[1:]))
        self.sizes = [sum(option.bytes for option in self._bottom.values())]
        self.losses = [sum(hull[-1].loss for hull in hulls.values())]
        for (_, low, high), (_, worse, better) in zip(
            self._steps, reversed(self._steps), strict=True
        ):
            self.sizes.append(self.sizes[-1] + high.bytes - low.bytes)
            self.losses.append(self.losses[-1] + worse.loss - better.loss)
        self.losses.reverse()  # summed from the top, where they are smallest

    def rung(self, index: int) -> Choice:
        return self._bottom | {name: option for name, _, option in self._steps[:index]}

    def within(self, limit: int) -> Choice:
        """The next step may be a large tensor's, so this also tries making room for it."""
        index = max(i for i, size in enumerate(self.sizes) if size <= limit)
        choices = [self._filled(self.rung(index), limit)]
        if index < len(self._steps):
            name, _, option = self._steps[index]
            others = ParetoFrontier({**self._options, name: [option]})
            fitting = [i for i, size in enumerate(others.sizes) if size <= limit]
            choices += [self._filled(others.rung(i), limit) for i in fitting[-1:]]
        return min(choices, key=lambda choice: sum(option.loss for option in choice.values()))

    def _filled(self, choice: Choice, limit: int) -> Choice:
        while True:
            spare = limit - sum(option.bytes for option in choice.values())
            moves = [
                (name, option)
                for name, held in choice.items()
                for option in self._options[name]
                if option.loss < held.loss and 0 < option.bytes - held.bytes <= spare
            ]
            if not moves:
                return choice
            name, option = max(moves, key=lambda move: _gain(choice[move[0]], move[1]))
            choice[name] = option


def _gain(low: Option, high: Option) -> float:
    return (low.loss - high.loss) / (high.bytes - low.bytes)


def _lower_hull(options: Sequence[Option]) -> list[Option]:
    hull: list[Option] = []
    for option in sorted(options, key=lambda option: (option.bytes, option.loss)):
        if hull and option.loss >= hull[-1].loss:
            continue
        while len(hull) > 1 and _gain(hull[-2], hull[-1]) <= _gain(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull
