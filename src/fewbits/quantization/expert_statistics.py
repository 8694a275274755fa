"""Each expert's Hessian and corrected weights, for the two steps of `gptq_pass`.

An expert's down_proj is corrected for the error of its own gate_up_proj, but no expert is corrected
for the error of earlier layers. That brings the experts' outputs nearer to the original's, yet it
raises the whole model's loss.
"""

from collections.abc import Iterator

import torch

from fewbits.algorithms.hessians import Basis, HessianFactor
from fewbits.algorithms.stack_feedback import ExpertStatistics
from fewbits.execution.distributed import Ranks
from fewbits.execution.expert_inputs import ExpertInputs
from fewbits.quantization.statistics import accumulate_hessian, require_finite

# Routing is uneven, and many experts get fewer tokens than they have columns. So each also counts
# the mean of all the layer's tokens, with the weight of this many tokens for each column.
_POOLED_TOKENS = 1.0
# That mean is far less noisy than so few tokens would be, so for the damping it counts as up to
# this many for each column. Both figures are empirical.
_POOLED_SAMPLES = 4


def expert_statistics(
    inputs: ExpertInputs, stack: torch.Tensor, basis: Basis, ranks: Ranks, unreached: list[int]
) -> Iterator[ExpertStatistics]:
    """Yields each expert's statistics, and adds to `unreached` the experts that get no input."""
    cols = stack.shape[-1]
    pooled, pooled_samples = accumulate_hessian(inputs.shared(), stack, ranks)

    def statistics(expert: int, weight: torch.Tensor) -> ExpertStatistics:
        covariance = torch.zeros_like(weight)  # W (X - Q)^T Q

        def rows() -> Iterator[torch.Tensor]:  # Rows are costly, so both sums take one pass.
            for x, q in inputs.of(expert):
                if x is not None:
                    covariance.add_(torch.linalg.multi_dot([weight, (x - q).T, q]))
                yield q

        hessian, samples = accumulate_hessian(rows(), stack, ranks)
        if not hessian.diagonal().any():
            unreached.append(expert)
        if pooled_samples:
            hessian.add_(pooled, alpha=min(1.0, _POOLED_TOKENS * cols / pooled_samples))
            samples += min(pooled_samples, _POOLED_SAMPLES * cols)
        require_finite(hessian.diagonal(), "it")  # `ParameterRef.naming` adds the weight's name.
        factor = HessianFactor.of(hessian, samples, basis)
        if factor is None or not inputs.packed:
            return ExpertStatistics(factor, None)
        # The whole correction is applied, since an expert's heavy damping already holds it back.
        return ExpertStatistics(factor, factor.solve(ranks.all_reduce(covariance)).add_(weight))

    for expert, weight in enumerate(stack):
        yield statistics(expert, weight)


def pooled_importance(inputs: ExpertInputs, stack: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """Returns the sum of squares of each input column, over all the experts."""
    total = stack.new_zeros(stack.shape[-1])
    for _, q in (pair for expert in range(len(stack)) for pair in inputs.of(expert)):
        total += q.square().sum(0)
    require_finite(ranks.all_reduce(total), "it")
    return total
