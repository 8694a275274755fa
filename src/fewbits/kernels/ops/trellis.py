"""Viterbi's search for the codes of one trellis in each row, with error feedback.

Feedback needs a column's rounding error at once, but the search decides a column only some 45 steps
later. So each survivor feeds back the errors of its own path (per-survivor processing). At every
fourth step, the oldest four are decided as the best survivor has them, and survivors that disagree
are dropped. Waiting twice as long would gain 0.06 dB, and take twice the time.
"""

from functools import lru_cache

import torch

from fewbits.kernels import cpu
from fewbits.kernels.backends import TRITON, backend_for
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
    if backend.name == TRITON:
        return _search_with_triton(targets, values, dtype, costs, feedback)
    if not isinstance(backend, cpu.CpuBackend):
        return _Viterbi(values, dtype).run(targets, costs, feedback)
    codes = values.new_empty(values.shape, dtype=torch.uint8)
    errors = values.new_empty(values.shape)
    given = map(cpu.array_of, (targets, values))
    others = map(cpu.array_of, (costs, feedback, errors, codes))
    backend.kernels.search_trellis(*given, element_of(dtype), *others, torch.get_num_threads())  # type: ignore[call-arg]
    return codes, errors


@lru_cache(maxsize=16)
def _nearest(dtype: TrellisDType, device: torch.device) -> torch.Tensor:
    """Returns the nearest level and its code, as [branches, cells of half a unit, 2].

    A state is the latest path bits, with the newest one lowest. A branch has one more below them.
    """
    branches = torch.arange(2 * _STATES, device=device)[:, None]
    subset = (branches ^ branches >> SUBSET_DELAYS[0] ^ branches >> SUBSET_DELAYS[1]) & 1
    levels = torch.tensor(level_table(dtype), device=device).view(2, -1)[subset[:, 0]]
    levels = levels * (1 - 2 * (branches >> SIGN_DELAY & 1))
    # The middle of a cell is never equally far from two integers.
    middles = torch.arange(4 * _OFFSET, device=device).float() / 2 + 0.25 - _OFFSET
    index = (middles[:, None] - levels[:, None]).abs().argmin(-1)
    codes = index + ((branches & 1) << dtype.bits - 1)
    return torch.stack([levels.gather(1, index), codes], -1).float()


def _search_with_triton(
    targets: torch.Tensor,
    values: torch.Tensor,
    dtype: TrellisDType,
    costs: torch.Tensor,
    feedback: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    from fewbits.kernels.triton import launch, trellis  # Triton is optional.

    levels, level_codes = _nearest(dtype, values.device).unbind(-1)
    targets, values = targets.T.contiguous(), values.T.contiguous()
    codes, errors = torch.empty_like(values, dtype=torch.uint8), torch.empty_like(values)
    launch.launch(
        trellis.search,
        (len(values),),
        *(targets, values, costs.contiguous(), None if feedback is None else feedback.contiguous()),
        *(levels.view(torch.int32) | level_codes.int(), codes, errors, values.shape[1]),
        STATES=_STATES,
        PENDING=_PENDING,
        OFFSET=_OFFSET,
        num_warps=1,
        enable_fp_fusion=False,  # so that costs are rounded as the core rounds them
    )
    return codes.T, errors.T


class _Viterbi:
    """The search in plain torch."""

    def __init__(self, values: torch.Tensor, dtype: TrellisDType) -> None:
        self._values, (steps, rows) = values, values.shape
        self._nearest = _nearest(dtype, values.device)
        self._branches = torch.arange(2 * _STATES, device=values.device)
        self._source = self._branches >> 1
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
        found = self._nearest[self._branches, (wanted * 2).floor().clamp(0, 4 * _OFFSET - 1).long()]
        distances = wanted - (found[..., 0] + _OFFSET)
        costs = self._cost[:, self._source] + distances.square() * weight
        low, high = costs.chunk(2, 1)
        self._cost = torch.minimum(low, high)
        chosen = torch.arange(_STATES, device=low.device) + _STATES * (high < low)
        rows = torch.arange(len(wanted), device=low.device)[:, None]
        step = found[rows, chosen]
        self._pending = torch.cat([self._pending[rows, chosen >> 1], step[:, :, None]], 2)

    def _decide(self, first: int, count: int) -> None:
        least, best = self._cost.min(1)
        oldest, self._pending = self._pending[:, :, :count], self._pending[:, :, count:]
        chosen = oldest[torch.arange(len(best), device=best.device), best]
        agrees = (oldest[..., 0] == chosen[:, None, :, 0]).all(-1)
        self._cost = (self._cost - least[:, None]).where(agrees, torch.inf)
        self._decided[first : first + count] = chosen.transpose(0, 1)
