"""The interpreter's `Scan`, which takes a block of tokens in a few matrix products.

The core takes one token at a time, which would leave a GPU waiting for launches. All tensors here
are [heads, tokens, dimensions], except for a state.
"""

import torch
import torch.nn.functional as F

from fewbits.runtime.steps import Scan

BLOCK = 64


def scan_block(
    step: Scan,
    state: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    times: torch.Tensor,
    strengths: torch.Tensor | None = None,
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Returns the tokens' results, and the arguments of `updated` that add them to the state."""
    if strengths is not None:
        queries, keys = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (queries, keys))
        queries = queries * step.key_dims**-0.5
    queries, keys = (x.repeat_interleave(step.heads // step.key_heads, 0) for x in (queries, keys))
    times = F.softplus(times + step.time_bias[:, None, None]).clamp(step.least_step, step.most_step)
    log_decays = (-step.log_rates.float().exp()[:, None, None] * times).cumsum(1)
    # This is how much of each token's change is left at each later token.
    left = (log_decays - log_decays.mT).clamp(max=0).exp().tril()
    if strengths is None:
        changes = times * values
    else:  # Each change corrects what the state and the earlier changes give for its key.
        gains = strengths.sigmoid()
        wanted = gains * (values - log_decays.exp() * (keys @ state))
        overlaps = gains * left * (keys @ keys.mT)
        changes = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    results = log_decays.exp() * (queries @ state) + (left * (queries @ keys.mT)) @ changes
    skipped = 0 if step.skips is None else step.skips[:, None, None] * values
    return results + skipped, (keys, changes, log_decays)


def updated(
    state: torch.Tensor, keys: torch.Tensor, changes: torch.Tensor, log_decays: torch.Tensor
) -> torch.Tensor:
    """log_decays: from before the first token to each."""
    last = log_decays[:, -1:]
    return last.exp() * state + (keys * (last - log_decays).exp()).mT @ changes
