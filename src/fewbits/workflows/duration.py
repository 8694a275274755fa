"""Predicts how long `fewbits quantize` will take on this processor."""

import time
from typing import Any, NamedTuple

import torch

from fewbits.execution.batches import text_config
from fewbits.modules.parameters import parameter_refs
from fewbits.quantization.sensitivity import SENSITIVITY_TOKENS


class Workload(NamedTuple):
    """The tokens that each stage takes."""

    written: float
    by_gptq: float
    by_search: float
    weighed: float
    distilled: float
    evaluated: float


# What a token costs in each stage, in float32 forward passes. These are fitted to whole commands.
_PASSES = Workload(written=2.5, by_gptq=4, by_search=1.2, weighed=9, distilled=6, evaluated=2.5)
_ROUNDING = 8000  # Rounding and saving a weight take as long as this many multiplications.


def expected_seconds(skeleton: Any, workload: Workload) -> float:
    """Returns the time that these stages should take, from a short timing of torch's matmul."""
    refs = [ref for ref in parameter_refs(skeleton) if ref.role]
    routed = getattr(text_config(skeleton), "num_experts_per_tok", None) or 1
    a_token = sum(
        ref.parameter.numel() * (min(1, routed / ref.parts) if ref.kind == "experts" else 1)
        for ref in refs
        if ref.is_multiplied
    )
    tokens = workload._replace(weighed=min(workload.weighed, SENSITIVITY_TOKENS))
    passes = sum(count * cost for count, cost in zip(tokens, _PASSES, strict=True))
    weights = sum(ref.parameter.numel() for ref in refs)
    return (a_token * passes + weights * _ROUNDING) / _multiplications_a_second()


def _multiplications_a_second() -> float:
    x, times = torch.ones(768, 768, dtype=torch.float32, device="cpu"), []
    for _ in range(5):
        start = time.perf_counter()
        torch.mm(x, x)
        times.append(time.perf_counter() - start)
    return len(x) ** 3 / min(times)


def in_words(seconds: float) -> str:
    """Rounds a duration as coarsely as it is known."""
    minutes = seconds / 60
    if minutes < 1.5:
        return "under a minute" if minutes < 0.75 else "about a minute"
    if minutes < 90:
        return f"about {round(minutes) if minutes < 15 else 5 * round(minutes / 5)} minutes"
    return f"about {round(minutes / 60)} hours"
