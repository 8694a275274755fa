"""Bit allocation: choosing a format for each tensor, for the least total loss at a given size.

This is the multiple-choice knapsack problem, solved greedily over each tensor's convex hull.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from fewbits.numeric.formats import Format

# With these, a price can move by a factor of a million, and its last step is 2%.
_PRICE_ROUNDS, _STEP_DECAY = 40, 0.9


class Option(NamedTuple):
    """A candidate format for a tensor, with its size and its predicted loss."""

    format: Format
    bytes: int
    loss: float


Allocation = dict[str, Option]  # the option chosen for each tensor, by name


class Limit(NamedTuple):
    """A limit on a cost other than bytes, such as time, which adds up over the tensors."""

    costs: Mapping[str, Mapping[Format, float]]  # by the tensor's name
    most: float

    def share_used(self, allocation: Allocation) -> float:
        return sum(self.costs[name][each.format] for name, each in allocation.items()) / self.most


def joint_options(members: Sequence[Sequence[Option]]) -> list[Option]:
    """Returns the options of a set of tensors that must share a format, given those of each."""
    tables = [{option.format: option for option in member} for member in members]
    return [
        Option(f, sum(t[f].bytes for t in tables), sum(t[f].loss for t in tables))
        for f in tables[0]
        if all(f in table for table in tables)
    ]


class ParetoFrontier:
    """A sequence of allocations, from the smallest to the one with the least loss.

    Each point upgrades one tensor of the point before it, namely the one that saves the most loss
    for its extra bytes. If losses add up, no allocation of a point's size has less loss.
    `sizes[i]` and `losses[i]` are the totals at point `i`.
    """

    def __init__(self, options: Mapping[str, Sequence[Option]]) -> None:
        self._options = options
        hulls = {name: _lower_hull(each) for name, each in options.items()}
        self._smallest = {name: hull[0] for name, hull in hulls.items()}
        upgrades = [(name, *pair) for name, hull in hulls.items() for pair in pairwise(hull)]
        self._upgrades = sorted(upgrades, key=lambda upgrade: -_gain(*upgrade[1:]))
        extra_bytes = (new.bytes - old.bytes for _, old, new in self._upgrades)
        self.sizes = [*accumulate(extra_bytes, initial=sum(h[0].bytes for h in hulls.values()))]
        # Losses are summed from the small end, where subtracting from the large one would cancel.
        self.losses = [sum(hull[-1].loss for hull in hulls.values())]
        for _, old, new in reversed(self._upgrades):
            self.losses.append(self.losses[-1] + old.loss - new.loss)
        self.losses.reverse()

    def allocation_at(self, point: int) -> Allocation:
        return self._smallest | {name: option for name, _, option in self._upgrades[:point]}

    def best_within(self, limit: int) -> Allocation:
        """Returns a low-loss allocation of at most `limit` bytes, which the smallest must fit."""
        point = bisect_right(self.sizes, limit) - 1
        candidates = [self._spend_spare_bytes(self.allocation_at(point), limit)]
        if point < len(self._upgrades):
            # The upgrade that did not fit may be a large tensor's, so try making room for it.
            name, _, option = self._upgrades[point]
            forced = ParetoFrontier({**self._options, name: [option]})
            if forced.sizes[0] <= limit:
                allocation = forced.allocation_at(bisect_right(forced.sizes, limit) - 1)
                candidates.append(self._spend_spare_bytes(allocation, limit))
        return min(candidates, key=lambda each: sum(option.loss for option in each.values()))

    def best_within_all(self, limit: int, others: Sequence[Limit]) -> Allocation:
        """Does what `best_within` does, but also keeps to other limits as nearly as it can.

        Each other cost is added to the loss at a price, its Lagrange multiplier. A price rises
        while its limit is exceeded and falls otherwise, in steps that shrink.
        """

        def rank(allocation: Allocation) -> tuple[float, float]:
            excess = max([1.0, *(other.share_used(allocation) for other in others)])
            return excess, sum(option.loss for option in allocation.values())

        def priced(name: str, option: Option) -> Option:
            costs = (other.costs[name][option.format] for other in others)
            return option._replace(loss=option.loss + sum(map(mul, prices, costs)))

        best = self.best_within(limit)
        excess, loss = rank(best)
        prices, step = [(loss or 1.0) / other.most for other in others], 4.0
        for _ in range(_PRICE_ROUNDS if excess > 1 else 0):
            options = {name: [priced(name, o) for o in own] for name, own in self._options.items()}
            chosen = ParetoFrontier(options).best_within(limit)
            trial = {
                name: next(o for o in self._options[name] if o.format == option.format)
                for name, option in chosen.items()
            }
            best = min(best, trial, key=rank)
            for index, other in enumerate(others):
                prices[index] *= step if other.share_used(trial) > 1 else 1 / step
            step **= _STEP_DECAY
        return best

    def _spend_spare_bytes(self, allocation: Allocation, limit: int) -> Allocation:
        """Applies the best upgrade that still fits, on the hull or off it, until none does."""
        while True:
            spare = limit - sum(option.bytes for option in allocation.values())
            upgrades = [
                (name, old, new)
                for name, old in allocation.items()
                for new in self._options[name]
                if new.loss < old.loss and 0 < new.bytes - old.bytes <= spare
            ]
            if not upgrades:
                return allocation
            name, _, option = max(upgrades, key=lambda upgrade: _gain(*upgrade[1:]))
            allocation[name] = option


def _gain(old: Option, new: Option) -> float:
    """Returns the loss that an upgrade saves for each extra byte."""
    return (old.loss - new.loss) / (new.bytes - old.bytes)


def _lower_hull(options: Sequence[Option]) -> list[Option]:
    """Returns the options on the lower convex hull of loss against bytes, the smallest first."""
    hull: list[Option] = []
    for option in sorted(options, key=lambda option: (option.bytes, option.loss)):
        if hull and option.loss >= hull[-1].loss:
            continue
        while len(hull) > 1 and _gain(hull[-2], hull[-1]) <= _gain(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull
