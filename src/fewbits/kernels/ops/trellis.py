"""Viterbi's search for the codes of one trellis in each row, with error feedback.

Feedback needs a column's rounding error at once, but the search decides a column only some 45 steps
later. So each survivor feeds back the errors of its own path (per-survivor processing). At every
fourth step, the oldest four are decided as the best survivor has them, and survivors that disagree
are dropped. Waiting twice as long would gain 0.06 dB, and take twice the time.
"""

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.trellis import SIGN_DELAY, SUBSET_DELAYS
from fewbits.kernels.native import element_of
from fewbits.numeric.arithmetic import level_table
from fewbits.numeric.dtypes import TrellisDType

_STATES = 1 << max(SUBSET_DELAYS)
_PENDING = 48  # the most steps that are undecided
_OFFSET = 64  # The core adds this to a level, and the sum's rounding can break a tie.


def search_trellis(
    targets: torch.Tensor,
    values: torch.Tensor,
    dtype: TrellisDType,
    costs: torch.Tensor,
    feedback: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes that cost least, and `values` less their levels.

    targets, values: Float32, [steps, rows], in the units of the levels. A step's level should come
        near its target, plus what is fed back to it.
    costs: [steps], the cost of a unit of squared distance.
    feedback: [steps, steps]. Entry [j, k] is the share of step k's value less its level that is
        added to the target of step j, for k < j.
    """
    backend = backend_for(targets)
    if not isinstance(backend, cpu.CpuBackend):
        return _Viterbi(values, dtype).run(targets, costs, feedback)
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    errors = values.new_empty(values.shape)
    given = map(cpu.array_of, (targets, values))
    others = map(cpu.array_of, (costs, feedback, errors, codes))
    backend.kernels.search_trellis(*given, element_of(dtype), *others, torch.get_num_threads())  # type: ignore[call-arg]
    return codes, errors


class _Viterbi:
    """The search in plain torch. A state is the latest path bits, with the newest one lowest."""

    def __init__(self, values: torch.Tensor, dtype: TrellisDType) -> None:
        self._values, self._top, (steps, rows) = values, dtype.bits - 1, values.shape
        self._subsets = values.new_tensor(level_table(dtype)).view(2, -1)
        # A branch is a state with one more path bit below it.
        branches = torch.arange(2 * _STATES, device=values.device)
        self._source, self._path = branches >> 1, branches & 1
        self._subset = (branches ^ branches >> SUBSET_DELAYS[0] ^ branches >> SUBSET_DELAYS[1]) & 1
        self._sign = 1.0 - 2 * (branches >> SIGN_DELAY & 1)
        self._cost = values.new_full((rows, _STATES), torch.inf)
        self._cost[:, 0] = 0
        self._pending = values.new_zeros(rows, _STATES, 0, 2)  # each step's level and code
        self._decided = values.new_zeros(steps, rows, 2)

    def run(
        self, targets: torch.Tensor, costs: torch.Tensor, feedback: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values, first = self._values, 0
        for step, target in enumerate(targets):
            if step - first == _PENDING:
                self._decide(first, 4)
                first += 4
            wanted = target[:, None].expand(-1, _STATES)
            if feedback is not None:
                shares = feedback[step]
                decided = shares[:first] @ (values[:first] - self._decided[:first, :, 0])
                pending = values[first:step].T[:, None] - self._pending[..., 0]
                wanted = wanted + decided[:, None] + pending @ shares[first:step]
            self._advance(wanted[:, self._source] + _OFFSET, costs[step])
        self._decide(first, len(targets) - first)
        return self._decided[..., 1].to(torch.uint8), values - self._decided[..., 0]

    def _advance(self, wanted: torch.Tensor, weight: torch.Tensor) -> None:
        levels = self._subsets[self._subset] * self._sign[:, None]  # [branches, levels]
        # The middle of a cell of half a unit is never equally far from two integers.
        cell = (wanted * 2).floor().clamp(0, 4 * _OFFSET - 1) / 2 + 0.25 - _OFFSET
        index = (cell[..., None] - levels).abs().argmin(-1)
        level = levels.expand(len(wanted), -1, -1).gather(2, index[..., None])[..., 0]
        costs = self._cost[:, self._source] + (wanted - (level + _OFFSET)).square() * weight
        low, high = costs.chunk(2, 1)
        self._cost = torch.minimum(low, high)
        chosen = torch.arange(_STATES, device=low.device) + _STATES * (high < low)
        rows = torch.arange(len(wanted), device=low.device)[:, None]
        step = torch.stack([level, index + (self._path << self._top)], -1)[rows, chosen]
        self._pending = torch.cat([self._pending[rows, chosen >> 1], step[:, :, None]], 2)

    def _decide(self, first: int, count: int) -> None:
        least, best = self._cost.min(1)
        oldest, self._pending = self._pending[:, :, :count], self._pending[:, :, count:]
        chosen = oldest[torch.arange(len(best), device=best.device), best]
        agrees = (oldest[..., 0] == chosen[:, None, :, 0]).all(-1)
        self._cost = (self._cost - least[:, None]).where(agrees, torch.inf)
        self._decided[first : first + count] = chosen.transpose(0, 1)
