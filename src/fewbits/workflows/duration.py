"""Predicts how long `fewbits quantize` will take on this processor."""

import timeit
from operator import mul
from typing import Any, NamedTuple

import torch

from fewbits.algorithms.int8_products import int8_weight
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


# What a token costs in each stage, in forward passes. These are fitted to whole commands.
_INT8 = Workload(written=4, by_gptq=4, by_search=0, weighed=8, distilled=0, evaluated=1.5)
_FLOAT32 = Workload(written=0, by_gptq=0.4, by_search=1.2, weighed=2, distilled=6, evaluated=1.5)
_ROUNDING = 10_000  # Rounding and saving a weight take as long as this many multiplications.


def expected_seconds(skeleton: Any, workload: Workload) -> float:
    """Returns the time that these stages should take, from a short timing of two products."""
    refs = [ref for ref in parameter_refs(skeleton) if ref.role]
    routed = getattr(text_config(skeleton), "num_experts_per_tok", None) or 1
    a_token = sum(
        ref.parameter.numel() * (min(1, routed / ref.parts) if ref.kind == "experts" else 1)
        for ref in refs
        if ref.is_multiplied
    )
    tokens = workload._replace(weighed=min(workload.weighed, SENSITIVITY_TOKENS))
    in_int8, in_float32 = (a_token * sum(map(mul, tokens, costs)) for costs in (_INT8, _FLOAT32))
    in_float32 += _ROUNDING * sum(ref.parameter.numel() for ref in refs)
    x = torch.ones(768, 768, dtype=torch.float32, device="cpu")
    return in_int8 / _rate(x, int8_weight(x)) + in_float32 / _rate(x, x)


def _rate(x: torch.Tensor, weight: torch.Tensor) -> float:
    """Returns the multiplications a second in a product of two square matrices."""
    times = timeit.repeat(lambda: torch.nn.functional.linear(x, weight), number=1, repeat=5)
    return len(x) ** 3 / min(times)


def in_words(seconds: float) -> str:
    """Rounds a duration as coarsely as it is known."""
    minutes = seconds / 60
    if minutes < 1.5:
        return "under a minute" if minutes < 0.75 else "about a minute"
    if minutes < 90:
        return f"about {round(minutes) if minutes < 15 else 5 * round(minutes / 5)} minutes"
    return f"about {round(minutes / 60)} hours"
