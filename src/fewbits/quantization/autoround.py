"""Learning the codes by gradient, one block at a time, as AutoRound does.

Each block starts from the scale search. It is given the inputs that the quantized blocks before it
produce, and is fitted to the original block's outputs. A step moves each unrounded code by the sign
of its gradient, and all the steps together move it by at most half a level. Adam tunes the scales.

Starting from GPTQ's codes gains less, and so does learning all blocks at once from the KL.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits.algorithms.int8_products import with_int8_linears
from fewbits.execution.batches import joined, run, subsample
from fewbits.execution.distributed import Ranks
from fewbits.execution.layerwise import Call, LayerwiseRunner
from fewbits.execution.multimodal import by_kind
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.replacements import replaced_forward, replaced_weight, replacing_weights
from fewbits.numeric.choices import LEAST_LEARNING_STEPS, SEARCH_TOKENS, STEP_TOKENS
from fewbits.numeric.formats import Format
from fewbits.quantization.packing import Packer, with_order
from fewbits.quantization.statistics import Calibration, require_finite
from fewbits.quantization.tunable import TunableCodes

_SCALE_RATE = 4e-3  # Adam's learning rate is this, divided by the number of levels.


def is_learnable(format: Format | None) -> bool:
    """The products are in int8, whose noise would drown the error of over 6 bits."""
    return format is not None and format.is_scaled and format.dtype.bits <= 6


def learn_codes(packer: Packer, calibration: Calibration, batches: list[object]) -> None:
    """Quantizes the pending weights of the blocks, unless none is learnable. Each rank does all."""
    original, learned = packer.original, dict[nn.Module, list[ParameterRef]]()
    if not any(is_learnable(format) for format in packer.formats.values()):
        return
    text, images = by_kind(calibration.batches)
    few = subsample(text, SEARCH_TOKENS[0], 0) + images
    importance = Calibration(original, few, calibration.run_context).importance
    for ref in packer.pending():
        block = original.block_of(ref)
        if block is not None and ref.is_multiplied and is_learnable(packer.formats[ref.name]):
            learned.setdefault(original.blocks[block], []).append(ref)
        elif block is not None or not ref.is_multiplied:
            packer.pack(ref, "search", importance.get(ref.name))
    if not learned:
        return
    batches = joined(random.Random(0).sample(batches, len(batches)), STEP_TOKENS)
    # Each batch has a float pass, followed by a quantized one.
    passes = [partial(run, original.model, batch) for batch in batches for _ in range(2)]
    runner = LayerwiseRunner(original, passes, set(), Ranks())
    progress = iter(packer.run_context.track([*learned], "Learning"))
    next(progress)

    def weight_for_pass(ref: ParameterRef, *_: object) -> torch.Tensor | None:
        return packer.for_passes(ref) if runner.current_pass % 2 else None

    def forward(own: Callable[..., Any], outputs: dict[int, Any], *args: Any, **kwargs: Any) -> Any:
        """Spares the float passes a block whose outputs are known."""
        known = outputs.pop(runner.current_pass, None)
        return own(*args, **kwargs) if known is None else known

    with ExitStack() as stack:
        stack.enter_context(one_expert_at_a_time(original.model))
        stack.enter_context(replacing_weights(packer.chosen, weight_for_pass))
        for block, calls in stack.enter_context(runner.started()):
            paired = [index for index in calls if index % 2 == 0 and index + 1 in calls]
            if not (paired and (refs := learned.pop(block, None))):
                continue
            runner.current_pass = 0  # While a block learns, its other weights are the original's.
            codes = {ref: _starting_codes(packer, ref, importance) for ref in refs}
            outputs = {index: _call(block, calls[index]) for index in paired}
            _learn(block, codes, [(calls[index + 1], outputs[index]) for index in paired])
            while codes:
                ref, each = codes.popitem()
                with ref.naming():
                    require_finite(each.unrounded.sum(), "it")
                # Ranks may round differently, and all must go on with the same model.
                packer.add(ref, packer.run_context.ranks.broadcast(each.matrix()))
            next(progress, None)
            if not learned:
                return
            stack.enter_context(replaced_forward(block, partial(forward, block.forward, outputs)))


def _starting_codes(
    packer: Packer, ref: ParameterRef, importance: Mapping[str, torch.Tensor]
) -> TunableCodes:
    packed = packer.rounded(ref, "search", importance.get(ref.name))
    weight = ref.from_matrix(with_order(packed, packer.order(ref)))
    return TunableCodes(ref, weight, packer.matrix(ref))


def _call(block: nn.Module, call: Call) -> Any:
    return with_int8_linears(block.forward, *call.args, **call.kwargs)


def _hidden_states(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else _hidden_states(output[0])


def _epochs(count: int) -> Iterator[int]:
    rng = random.Random(0)
    while True:
        yield from rng.sample(range(count), count)


def _learn(
    block: nn.Module, codes: Mapping[ParameterRef, TunableCodes], samples: list[tuple[Call, Any]]
) -> None:
    """Fits the block to samples, each of which is a call and the output that it should give."""
    steps = max(LEAST_LEARNING_STEPS, len(samples))
    groups = [{"params": each.variables, "levels": 2**each.bits} for each in codes.values()]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-14)
    variables = [variable for each in codes.values() for variable in each.variables]
    for step, index in zip(range(steps), _epochs(len(samples)), strict=False):
        (call, wanted), decay = samples[index], 1 - step / steps
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            # In a GPU's own autograd thread, cuBLAS would warn that it has no context yet.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for ref, each in codes.items():
                each.rate, weight = decay / steps, each.differentiable()
                for place in ref.places:
                    stack.enter_context(replaced_weight(place.module, place.attribute, weight))
            values, wanted = _hidden_states(_call(block, call)), _hidden_states(wanted).float()
            # Each token's error counts relative to its size, or a few huge ones would decide.
            sizes = wanted.square().mean(-1, keepdim=True)
            gradient = (values.detach() - wanted) / sizes.where(sizes > 0, torch.inf)
            if values.requires_grad:
                values.backward(gradient.to(values.dtype), inputs=variables)
        for group in optimizer.param_groups:
            group["lr"] = _SCALE_RATE / group["levels"] * min(1, 10 * (step + 1) / steps) * decay
        optimizer.step()
        optimizer.zero_grad()
