"""Finds, for each row of a stored matrix, the row of ours that it was made of.

One search covers every way in which converters permute, split, join and pad rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fewbits.gguf.export.like.tolerance import Tolerance, gather, squares

_PROBES = 32  # the rows that are searched for before any order is tried
_TIE = 1.5  # Rows within this factor of the least squared distance cannot be told apart by value.
_CANCELLATION = 1e-5  # the error of a squared distance from a matrix product, over the squared norm
_NEIGHBOURS = 512  # how far away a row may be whose place says where a tied row belongs
_ROWS_AT_ONCE, _POOL_AT_ONCE = 1024, 8192


class Found(NamedTuple):
    order: torch.Tensor | None  # the pool's row for each of theirs, or -1 for padding with zeros
    failed: torch.Tensor  # without an order, some rows that are not in the pool, if any are known
    is_ambiguous: bool = False  # whether the order is missing since rows cannot be told apart


def probes_of(theirs: torch.Tensor) -> torch.Tensor:
    """Picks some rows that are not zero, at irregular steps so as to miss no periodic pattern."""
    rows = squares(theirs).nonzero()[:, 0]
    if len(rows) <= _PROBES:
        return rows
    places = torch.arange(_PROBES - 1).double() * (5**0.5 - 1) / 2 % 1 * len(rows)
    probes: torch.Tensor = torch.cat([rows[places.long()], rows[-1:]]).unique()
    return probes


def nearest(rows: torch.Tensor, pool: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the pool's nearest row to each, and the two least squared distances."""
    least = torch.full((len(rows), 2), torch.inf)
    index = torch.zeros(len(rows), 2, dtype=torch.long)
    for start in range(0, len(pool), _POOL_AT_ONCE):
        part = pool[start : start + _POOL_AT_ONCE]
        distances = torch.addmm(squares(part), rows, part.T, alpha=-2)
        values, places = distances.topk(min(2, len(part)), largest=False)
        least, chosen = torch.cat([least, values], 1).topk(2, largest=False)
        index = torch.cat([index, places + start], 1).gather(1, chosen)
    return index[:, 0], (least + squares(rows)[:, None]).clamp(min=0)


def are_near(rows: torch.Tensor, ours: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    """Tells which rows may be those of ours. It is a looser test than `Tolerance.holds`."""
    return squares(rows - ours) <= tolerance.row_limit(squares(ours), rows.shape[1])


class RowFinder:
    """Remembers the orders that it has found, since a converter treats every layer alike."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], list[torch.Tensor]] = {}

    def find(
        self, theirs: torch.Tensor, pool: torch.Tensor, probes: torch.Tensor, tolerance: Tolerance
    ) -> Found:
        sample = theirs[probes]
        places, least = nearest(sample, pool)
        if not (is_near := are_near(sample, pool[places], tolerance)).all():
            return Found(None, probes[~is_near])
        known = self._known.setdefault((len(theirs), len(pool)), [])
        scale = least[:, 0] + _slack(sample, tolerance)
        order, pending = torch.full((len(theirs),), -1), torch.arange(len(theirs))
        for guess in *known, *_evenly_spaced(probes, places, len(theirs), len(pool)):
            # In a coarse type a wrong row can be within the tolerance, but it is not the nearest.
            excess = squares(sample - gather(pool, guess[probes])) / scale - 1
            if len(probes) and excess.clamp(min=0).mean() > 0.02:
                continue
            failed, is_close = tolerance.failures(theirs, pool, guess)
            if not len(failed):
                return Found(_remembered(guess, known) if is_close else None, failed)
            if len(failed) < len(pending):
                order, pending = guess.clone(), failed
        found = _search(theirs, pool, order, pending, tolerance)
        return found if found.order is None else Found(_remembered(order, known), found.failed)


def _remembered(order: torch.Tensor, known: list[torch.Tensor]) -> torch.Tensor:
    if not any(each is order for each in known):
        known.append(order)
    return order


def _slack(rows: torch.Tensor, tolerance: Tolerance) -> torch.Tensor:
    return _CANCELLATION * squares(rows) + tolerance.noise(rows.shape[1])


def _evenly_spaced(
    probes: torch.Tensor, places: torch.Tensor, count: int, available: int
) -> Iterator[torch.Tensor]:
    """Yields the pool's rows as they are, and then a run of them that passes through the probes."""
    runs = [(0, 1)]
    if len(probes) > 1:
        step = int((places.diff() / probes.diff()).median().round())
        runs.append((int((places - step * probes).median()), step))
    for start, step in dict.fromkeys(runs):
        order = start + step * torch.arange(count)
        yield order.where((order >= 0) & (order < available), -1)


def _search(
    theirs: torch.Tensor,
    pool: torch.Tensor,
    order: torch.Tensor,
    pending: torch.Tensor,
    tolerance: Tolerance,
) -> Found:
    """Fills in `order` at the `pending` rows, by comparing each with the whole pool."""
    tied = []
    for index in pending.split(_ROWS_AT_ONCE):
        rows = theirs[index]
        places, least = nearest(rows, pool)
        is_near = are_near(rows, pool[places], tolerance)
        if (is_missing := ~is_near & rows.any(1)).any():
            return Found(None, index[is_missing][:_PROBES])
        order[index] = places.where(is_near, -1)
        tied.append(index[is_near & (least[:, 1] <= _TIE * least[:, 0] + _slack(rows, tolerance))])
    is_decided = _break_ties(theirs, pool, order, torch.cat(tied), tolerance)
    failed, is_close = tolerance.failures(theirs, pool, order)
    if len(failed) or not is_close:
        return Found(None, failed[:_PROBES])
    return Found(order if is_decided else None, failed, not is_decided)


def _break_ties(
    theirs: torch.Tensor,
    pool: torch.Tensor,
    order: torch.Tensor,
    tied: torch.Tensor,
    tolerance: Tolerance,
) -> bool:
    """Places the rows that are about as near to several of ours. Returns whether all could be.

    A converter moves rows in regular steps, so the rows around a tied one say where it belongs.
    """
    placed = order.index_fill(0, tied, -1)
    is_free = torch.ones(len(pool) + 1, dtype=torch.bool)  # The last entry takes the -1s.
    is_free[placed] = False
    regularity = _regularity(placed)

    def plausible(row: int, options: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        target, ours = theirs[row, None], pool[options]
        distances = squares(ours - target)
        limit = _TIE * squares(pool[order[row], None] - target) + _slack(target, tolerance)
        keep = (distances <= limit) & tolerance.holds(target.expand_as(ours), ours)
        return options[keep], distances[keep]

    left = []
    for row in tied.tolist():
        votes = _extrapolations(placed, row, regularity, len(pool))
        options, _ = plausible(row, votes[is_free[votes]][:8])
        if len(options):
            order[row] = placed[row] = options[0]
            is_free[options[0]] = False
        else:
            left.append(row)
    for row in left:
        options, distances = plausible(row, is_free[:-1].nonzero()[:, 0])
        if not len(options):  # The file repeats a row.
            continue
        best = options[distances.argmin()]
        # Noise moves a squared distance by a share that falls with the length of the row.
        rivals = pool[options[distances <= (1 + 64 / pool.shape[1]) * distances.min()]]
        if not are_near(rivals, pool[best, None], Tolerance(floor=tolerance.floor)).all():
            return False
        order[row], is_free[best] = best, False
    return True


def _regularity(order: torch.Tensor) -> torch.Tensor:
    """Returns, for each step from 1 up, how often rows that far apart are evenly spaced in ours."""
    shares = torch.zeros(_NEIGHBOURS)
    for step in range(1, min(_NEIGHBOURS, (len(order) - 1) // 2) + 1):
        first, second, third = order[: -2 * step], order[step:-step], order[2 * step :]
        is_known = (first >= 0) & (second >= 0) & (third >= 0)
        shares[step - 1] = (is_known & (first + third == 2 * second)).sum() / (is_known.sum() + 1)
    return shares


def _extrapolations(
    order: torch.Tensor, row: int, regularity: torch.Tensor, available: int
) -> torch.Tensor:
    """Returns the places that continue an even progression to this row, the likeliest first."""
    steps = (regularity > 0.5).nonzero()[:, 0] + 1
    steps = torch.cat([steps[row + 2 * steps < len(order)], -steps[row >= 2 * steps]])
    near, far = order[row + steps], order[row + 2 * steps]
    places = 2 * near - far
    is_vote = (near >= 0) & (far >= 0) & (places >= 0) & (places < available)
    places, index = places[is_vote].unique(return_inverse=True)
    # One step that nearly always holds, such as a head's size, outweighs many that often do.
    votes = torch.zeros(len(places)).index_add(0, index, regularity[steps[is_vote].abs() - 1] ** 8)
    ranked: torch.Tensor = places[votes.argsort(descending=True, stable=True)]
    return ranked
