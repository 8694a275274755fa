"""Predicts the time, memory and disk space that `fewbits quantize` will take on this processor."""

import timeit
from collections import Counter
from functools import cache
from operator import mul
from typing import Any, NamedTuple

import torch

from fewbits.algorithms.int8_products import int8_weight
from fewbits.execution.batches import text_config
from fewbits.execution.float_model import FloatModel
from fewbits.execution.multimodal import tower_modules
from fewbits.kernels.native import chosen_isa
from fewbits.modules.parameters import parameter_refs
from fewbits.numeric.choices import Effort
from fewbits.numeric.recipes import Recipe
from fewbits.quantization.sensitivity import tokens_in_a_batch
from fewbits.quantization.tunable import step_tokens
from fewbits.utils.limits import memory_limit
from fewbits.workflows.calibration_plan import CalibrationPlan, Workload, usual_method


class Cost(NamedTuple):
    """What a whole command takes. The memory is its peak, and both sizes are in bytes."""

    seconds: float
    memory: int
    disk: int


# What a token costs in each stage, in forward passes. These are fitted to whole commands. The
# products of statistics are in int8 or in float32, whichever is faster.
_INT8 = Workload(written=1, by_gptq=1, by_search=0, weighed=0, distilled=0, evaluated=1.2)
_STATISTICS = Workload(written=1, by_gptq=2.5, by_search=0, weighed=6, distilled=8, evaluated=0)
_FLOAT32 = Workload(written=0.3, by_gptq=0.6, by_search=1.2, weighed=2, distilled=0, evaluated=1)
_ATTENTION = Workload(written=4, by_gptq=2, by_search=1, weighed=4, distilled=4, evaluated=2)
# The share of each stage that is repeated for a further size.
_AGAIN = Workload(written=0, by_gptq=0.75, by_search=0, weighed=0, distilled=1, evaluated=0.5)
# Reading, rounding and saving a weight take as long as this many multiplications.
_ROUNDING = {"nearest": 800, "search": 10_000, "gptq": 10_000, "autoround": 10_000}
# A gradient step decodes every expert, used or not, which takes this many for each weight.
_DECODING = 600
_BUILT_IN_TOKENS = 2000  # of the text that the loss is measured on
_START = 500 * 10**6  # the bytes that Python and torch take
_STREAMING_THRESHOLD = 2 * 10**9  # bytes of the original in float32


def is_large(skeleton: Any) -> bool:
    """Tells whether the original is streamed, unless the user says otherwise."""
    return bool(4 * skeleton.num_parameters() > min(_STREAMING_THRESHOLD, memory_limit() // 4))


def usual_cost(
    skeleton: Any, recipe: Recipe, effort: Effort, is_mixed: bool, saved: int, writes: bool
) -> Cost:
    """Returns the cost of a command that is given no calibration or evaluation data.

    is_mixed: Whether a budget chooses the formats.
    saved: The bytes of the quantized model.
    writes: Whether the model writes its own calibration text.
    """
    budget_for = "fewbits" if is_mixed else None
    method = usual_method(skeleton, effort, recipe, budget_for) if writes else "search"
    plan = CalibrationPlan(effort, method, effort.distills and writes, writes)
    calibrates = plan.is_needed(FloatModel(skeleton), recipe, is_mixed)
    written = plan.wanted_tokens(is_mixed) * (calibrates and writes)
    tokens = plan.in_use(plan.of_text(is_mixed, written, 0, _BUILT_IN_TOKENS), recipe, is_mixed)
    seconds = expected_seconds(skeleton, method if calibrates else "nearest", tokens)
    # The journal that an interrupted command resumes from is a second copy of the weights.
    return Cost(seconds, _expected_memory(skeleton, tokens, saved), 2 * saved)


def sizes_at_once(skeleton: Any, tokens: Workload, saved: int, count: int) -> int:
    """Returns how many of `count` models, of up to `saved` bytes, GPTQ has the memory to round."""
    most = max(memory_limit() // 2, _expected_memory(skeleton, tokens, saved))
    counts = range(count, 0, -1)
    return next(each for each in counts if _expected_memory(skeleton, tokens, saved, each) <= most)


def _expected_memory(skeleton: Any, tokens: Workload, saved: int, at_once: int = 1) -> int:
    """Returns the original's bytes, plus the most that any one stage holds beside it."""
    original, config = FloatModel(skeleton), text_config(skeleton)
    by_block = Counter[int | None]()
    for ref in original.parameter_refs:
        by_block[original.block_of(ref)] += 4 * ref.parameter.numel()
    whole, outside = by_block.total(), by_block.pop(None, 0)
    block = max(by_block.values(), default=0)
    held = outside + 1.5 * block if is_large(skeleton) else whole  # A block is read in 16 bits.
    matrices = [ref.as_matrix(ref.parameter) for ref in original.parameter_refs if ref.role]
    widest, largest = max(x.shape[-1] for x in matrices), 4 * max(x.numel() for x in matrices)
    hidden, vocabulary = (getattr(config, name, 0) for name in ("hidden_size", "vocab_size"))
    layers, hessian = len(original.blocks), 4 * widest**2
    batch = min(tokens.weighed, tokens_in_a_batch(skeleton))
    logits = 8 * batch * vocabulary + 2 * largest  # with their softmax, and the head's gradient
    backward = 4 * batch * ((layers + 12) * hidden + 6 * widest) + max(logits, 3 * hessian + block)
    waiting = 2 * (1 + at_once) * tokens.by_gptq * (12 * hidden + 2 * widest)
    learning = 6 * block + 6 * tokens.distilled * hidden  # Half of those tokens wait, three times.
    stages = (
        (tokens.written, whole / 4 + 2 * largest),
        (tokens.weighed, backward),
        (tokens.by_gptq, at_once * saved + 3 * hessian + waiting),
        (tokens.distilled, saved + max(3 * largest + 2 * held, learning)),
        (tokens.evaluated, saved + 3 * largest),
    )
    return round(_START + held + max(size for count, size in stages if count))


def expected_seconds(
    skeleton: Any,
    method: str,
    tokens: Workload,
    patches: Workload | None = None,
    an_image: float = 0,
    sizes: int = 1,
) -> float:
    """Returns the time that these stages should take, from a short timing of two products.

    patches: What a vision tower takes in each stage, with `an_image` of them to an image.
    sizes: The number of models that are made from one calibration.
    """
    refs, towers = [ref for ref in parameter_refs(skeleton) if ref.role], tower_modules(skeleton)
    routed = getattr(text_config(skeleton), "num_experts_per_tok", None) or 1
    a_token = sum(
        ref.parameter.numel() * (min(1, routed / ref.parts) if ref.kind == "experts" else 1)
        for ref in refs
        if ref.is_multiplied and ref.places[0].module not in towers
    )
    int8_rate, float32_rate = _rates(chosen_isa(), torch.get_num_threads())
    rates = (
        (_INT8, int8_rate),
        (_STATISTICS, max(int8_rate, float32_rate)),
        (_FLOAT32, float32_rate),
    )

    def seconds(weights: float, counts: Workload) -> float:
        counts = Workload._make(
            count * (1 + (sizes - 1) * x) for count, x in zip(counts, _AGAIN, strict=True)
        )
        return weights * sum(sum(map(mul, counts, costs)) / rate for costs, rate in rates)

    total = seconds(a_token, tokens)
    in_float32: float = sizes * _ROUNDING[method] * sum(ref.parameter.numel() for ref in refs)
    in_experts = sum(ref.parameter.numel() for ref in refs if ref.kind == "experts")
    steps = tokens.distilled / step_tokens(FloatModel(skeleton))
    in_float32 += sizes * _DECODING * in_experts * steps
    if patches and an_image:
        a_patch = sum(each.numel() for each in skeleton.get_encoder("image").parameters())
        total += seconds(a_patch, patches._replace(written=patches.written / 2))  # It is a prefill.
        # Each patch attends to all of its image's, in float32.
        config = skeleton.config.vision_config
        width = getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
        in_float32 += 2 * width * an_image * sum(map(mul, patches, _ATTENTION))
    return total + in_float32 / float32_rate


@cache
def _rates(_isa: str, _threads: int) -> tuple[float, float]:
    """Times int8 and float32 products, once for each choice of kernels and number of threads."""
    x = torch.ones(768, 768, dtype=torch.float32, device="cpu")
    return _rate(x, int8_weight(x)), _rate(x, x)


def _rate(x: torch.Tensor, weight: torch.Tensor) -> float:
    """Returns the multiplications a second in a product of two square matrices."""
    times = timeit.repeat(lambda: torch.nn.functional.linear(x, weight), number=1, repeat=5)
    return len(x) ** 3 / min(times)
