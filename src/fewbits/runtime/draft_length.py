"""Decides how many proposed tokens to check, from measured acceptance and measured time."""

from collections.abc import Hashable
from typing import NamedTuple

_FIRST_ROW_COST = 0.12  # an extra row's share of a pass, until that is measured
_LEAST_ROW_COST = 0.01
# One pass can be slow by chance, so it moves an estimate only so far.
_MOST_SURPRISE, _LEARNING_RATE = 1.4, 0.25
# A row's cost is measured only while rows are added, so a high estimate must fade by itself.
_FADING = 0.998
_PRIOR_TRIALS, _MEMORY = 6, 0.98


class Guess(NamedTuple):
    """A proposed token."""

    token: int
    kind: Hashable  # Guesses of one kind, such as after a match of 4 tokens, share their counts.
    prior: float  # how often such a guess is right, until that is measured


class Acceptance:
    """How often each kind of guess has lately been right, if those before it were."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def chance(self, guess: Guess) -> float:
        right, trials = self._counts.get(guess.kind, (0, 0))
        return (right + _PRIOR_TRIALS * guess.prior) / (trials + _PRIOR_TRIALS)

    def record(self, guess: Guess, is_right: bool) -> None:
        right, trials = self._counts.get(guess.kind, (0, 0))
        self._counts[guess.kind] = _MEMORY * right + is_right, _MEMORY * trials + 1

    def chances(self, guesses: list[Guess]) -> list[float]:
        """Returns the chance that each guess is accepted, which needs all before it to be."""
        found, chance = [], 1.0
        for guess in guesses:
            found.append(chance := chance * self.chance(guess))
        return found


class PassTime:
    """The time of a model's pass: that of one row, and a share of it for each further row."""

    def __init__(self) -> None:
        self.one_row, self.row_cost = 0.0, _FIRST_ROW_COST

    def ratio(self, rows: int) -> float:
        return 1 + self.row_cost * (rows - 1)

    def seconds(self, rows: int) -> float:
        """Returns 0 until a pass has been recorded."""
        return self.one_row * self.ratio(rows)

    def record(self, rows: int, seconds: float) -> None:
        """Takes a step of gradient descent on the error of the time's logarithm."""
        if not self.one_row:
            self.one_row = seconds / self.ratio(rows)
            return
        surprise = min(max(seconds / self.seconds(rows), 1 / _MOST_SURPRISE), _MOST_SURPRISE)
        share = 1 / self.ratio(rows)
        self.one_row *= surprise ** (_LEARNING_RATE * share)
        self.row_cost *= surprise ** (3 * _LEARNING_RATE * (1 - share))
        if rows == 1 and self.row_cost > _FIRST_ROW_COST:
            self.row_cost *= _FADING
        self.row_cost = max(self.row_cost, _LEAST_ROW_COST)


def worth_checking(chances: list[list[float]], time: PassTime, spent: float = 0) -> list[int]:
    """Returns how many of each sequence's guesses give the most tokens a second.

    chances: those of each sequence's guesses, which fall.
    spent: the seconds that drafting took.
    """
    counts, rows, tokens = [0] * len(chances), len(chances), float(len(chances))
    fixed = spent / time.one_row if time.one_row else 0
    ranked = sorted(((p, i) for i, each in enumerate(chances) for p in each), reverse=True)
    for chance, index in ranked:
        if chance / time.row_cost <= tokens / (fixed + time.ratio(rows)):
            break
        counts[index], rows, tokens = counts[index] + 1, rows + 1, tokens + chance
    return counts
