"""The search of kernels/ops/trellis.py, with a warp for each row and a lane for each state.

A survivor's undecided steps are kept in a ring. Each entry is a level's float32 bits, whose lowest
five are free to hold the code.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import float_of
from fewbits.kernels.triton.launch import await_inputs

_RING = tl.constexpr(64)
_CHUNK = tl.constexpr(256)  # the decided steps whose errors are summed at once


@triton.jit
def _level(entry: tl.tensor) -> tl.tensor:
    return float_of(entry & -32)


@triton.jit
def _ring_steps(first: tl.tensor) -> tl.tensor:
    """Returns the step at each place of the ring, when the oldest undecided one is `first`."""
    return (first + (tl.arange(0, _RING) - first & _RING - 1))[:, None]


@triton.jit
def _decide(
    ring: tl.tensor,
    cost: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    errors: tl.tensor,
) -> tl.tensor:
    """Writes the best survivor's steps before `end`, and returns the costs of those that agree."""
    steps = _ring_steps(first)
    least, best = tl.min(cost, 0, return_indices=True)
    chosen = tl.sum(tl.where(tl.arange(0, cost.shape[0]) == best, ring, 0), 1, keep_dims=True)
    tl.store(codes + steps, (chosen & 31).to(tl.uint8), steps < end)
    tl.store(errors + steps, tl.load(values + steps, steps < end) - _level(chosen), steps < end)
    tl.debug_barrier()  # Other threads read these errors.
    differs = (_level(ring) != _level(chosen)) & (steps < end)
    return tl.where(tl.max(differs.to(tl.int32), 0) == 0, cost - least, float("inf"))


@triton.jit
def _fed_back(
    shares: tl.tensor,
    ring: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    values: tl.tensor,
    errors: tl.tensor,
) -> tl.tensor:
    """Returns what the errors before `step` add to its target, for each survivor."""
    decided, start = tl.zeros((_CHUNK,), tl.float32), first * 0
    while start < first:
        at = start + tl.arange(0, _CHUNK)
        decided += tl.load(shares + at, at < first, 0) * tl.load(errors + at, at < first, 0)
        start += _CHUNK
    steps = _ring_steps(first)
    pending = tl.load(values + steps, steps < step, 0) - _level(ring)
    return tl.sum(decided, 0) + tl.sum(pending * tl.load(shares + steps, steps < step, 0), 0)


@triton.jit
def _take_branches(
    branches: tl.tensor, wanted: tl.tensor, cost: tl.tensor, weight: tl.tensor, nearest: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the cost at the end of each branch, and its entry for the ring."""
    shifted = tl.gather(wanted, branches >> 1, 0) + OFFSET
    cells = tl.clamp(shifted * 2, 0, 4 * OFFSET - 1).to(tl.int32)
    entry = tl.load(nearest + branches * (4 * OFFSET) + cells)
    distance = shifted - (_level(entry) + OFFSET)
    return tl.gather(cost, branches >> 1, 0) + distance * distance * weight, entry


@triton.jit(do_not_specialize=["length"])
def search(
    targets: tl.tensor,
    values: tl.tensor,
    costs: tl.tensor,
    feedback: tl.tensor,
    nearest: tl.tensor,
    codes: tl.tensor,
    errors: tl.tensor,
    length: tl.tensor,
    STATES: tl.constexpr,
    PENDING: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Searches rows of `length` steps. `nearest` has an entry for each branch and cell."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * length
    targets, values, codes, errors = targets + row, values + row, codes + row, errors + row
    states = tl.arange(0, STATES)
    cost = tl.where(states == 0, 0.0, float("inf"))
    ring = tl.zeros((_RING, STATES), tl.int32)
    first, step = length * 0, length * 0
    while step < length:
        if step - first == PENDING:
            cost = _decide(ring, cost, first, first + 4, values, codes, errors)
            first += 4
        wanted = tl.zeros((STATES,), tl.float32) + tl.load(targets + step)
        if feedback is not None:
            wanted += _fed_back(feedback + step * length, ring, first, step, values, errors)
        weight = tl.load(costs + step)
        low, low_entry = _take_branches(states, wanted, cost, weight, nearest, OFFSET)
        high, high_entry = _take_branches(states + STATES, wanted, cost, weight, nearest, OFFSET)
        cost = tl.minimum(low, high)
        sources = tl.where(high < low, states + STATES, states) >> 1
        ring = tl.gather(ring, tl.broadcast_to(sources[None, :], ring.shape), 1)
        entry = tl.where(high < low, high_entry, low_entry)[None, :]
        ring = tl.where(_ring_steps(first) == step, entry, ring)
        step += 1
    _decide(ring, cost, first, length, values, codes, errors)
