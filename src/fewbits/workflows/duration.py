"""Predicts how long `fewbits quantize` will take on this processor."""

import timeit
from functools import cache
from operator import mul
from typing import Any, NamedTuple

import torch

from fewbits.algorithms.int8_products import int8_weight
from fewbits.execution.batches import text_config
from fewbits.execution.multimodal import tower_modules
from fewbits.kernels.native import chosen_isa
from fewbits.modules.parameters import parameter_refs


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
_ATTENTION = Workload(written=4, by_gptq=2, by_search=1, weighed=4, distilled=4, evaluated=2)
_ROUNDING = 10_000  # Rounding and saving a weight take as long as this many multiplications.


def expected_seconds(skeleton: Any, tokens: Workload, patches: Workload, an_image: float) -> float:
    """Returns the time that these stages should take, from a short timing of two products.

    patches: What a vision tower takes in each stage, with `an_image` of them to an image.
    """
    refs, towers = [ref for ref in parameter_refs(skeleton) if ref.role], tower_modules(skeleton)
    routed = getattr(text_config(skeleton), "num_experts_per_tok", None) or 1
    a_token = sum(
        ref.parameter.numel() * (min(1, routed / ref.parts) if ref.kind == "experts" else 1)
        for ref in refs
        if ref.is_multiplied and ref.places[0].module not in towers
    )
    in_int8, in_float32 = (a_token * sum(map(mul, tokens, costs)) for costs in (_INT8, _FLOAT32))
    if an_image:
        a_patch = sum(each.numel() for each in skeleton.get_encoder("image").parameters())
        patches = patches._replace(
            written=patches.written / _INT8.written
        )  # An image is a prefill.
        in_int8 += a_patch * sum(map(mul, patches, _INT8))
        in_float32 += a_patch * sum(map(mul, patches, _FLOAT32))
        # Each patch attends to all of its image's, in float32.
        config = skeleton.config.vision_config
        width = getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
        in_float32 += 2 * width * an_image * sum(map(mul, patches, _ATTENTION))
    in_float32 += _ROUNDING * sum(ref.parameter.numel() for ref in refs)
    int8_rate, float32_rate = _rates(chosen_isa(), torch.get_num_threads())
    return in_int8 / int8_rate + in_float32 / float32_rate


@cache
def _rates(_isa: str, _threads: int) -> tuple[float, float]:
    """Times int8 and float32 products, once for each choice of kernels and number of threads."""
    x = torch.ones(768, 768, dtype=torch.float32, device="cpu")
    return _rate(x, int8_weight(x)), _rate(x, x)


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
