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
from itertools import islice
from typing import Any

import torch
from torch import nn

from fewbits.algorithms.descent import Descent
from fewbits.algorithms.int8_products import with_int8_linears
from fewbits.compat.torch_pytree import tree_leaves
from fewbits.execution.batches import joined, recording_gradients, run
from fewbits.execution.distributed import Ranks
from fewbits.execution.layerwise import Call, LayerwiseRunner
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.replacements import replaced_forward, replaced_weight, replacing_weights
from fewbits.numeric.choices import LEAST_LEARNING_STEPS, SEARCH_TOKENS
from fewbits.numeric.formats import Format
from fewbits.quantization.packing import Packer, with_order
from fewbits.quantization.statistics import Calibration, warn_of_unreached
from fewbits.quantization.tunable import TunableCodes, step_tokens

_SCALE_RATE = 4e-3  # Adam's learning rate is this, divided by the number of levels.


def is_learnable(format: Format | None) -> bool:
    """The products are in int8, whose noise would drown the error of over 6 bits."""
    return format is not None and format.is_scaled and format.dtype.bits <= 6


def learnable_weights(packer: Packer) -> list[ParameterRef]:
    in_blocks = (ref for ref in packer.chosen if packer.original.block_of(ref) is not None)
    return [
        ref for ref in in_blocks if ref.is_multiplied and is_learnable(packer.formats[ref.name])
    ]


def learn_codes(packer: Packer, calibration: Calibration, batches: list[object]) -> None:
    """Quantizes the pending weights of the blocks. Every rank does all of the work."""
    original, learned = packer.original, dict[nn.Module, list[ParameterRef]]()
    learnable = set(learnable_weights(packer))
    importance = calibration.thinned(SEARCH_TOKENS[0]).importance
    for ref in packer.pending():
        index = original.block_of(ref)
        if index is not None and ref in learnable:
            learned.setdefault(original.blocks[index], []).append(ref)
        elif index is not None or not ref.is_multiplied:
            packer.pack(ref, "search", importance.get(ref.name))
    if not learned:
        return
    batches = joined(random.Random(0).sample(batches, len(batches)), step_tokens(original))
    # Each batch has a float pass, followed by a quantized one.
    passes = [partial(run, original.model, batch) for batch in batches for _ in range(2)]
    runner = LayerwiseRunner(original, passes, set(), Ranks())
    progress = iter(packer.run_context.track([*learned], "Learning"))
    next(progress)

    def weight_for_pass(ref: ParameterRef, *_: object) -> torch.Tensor | None:
        return packer.for_passes(ref) if runner.current_pass % 2 else None

    known: dict[int, Any] = {}  # the outputs of the block that has just learned, by float pass

    def forward(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = known.pop(runner.current_pass, None)
        return own(*args, **kwargs) if output is None else output

    unreached: list[str] = []
    with ExitStack() as stack:
        stack.enter_context(one_expert_at_a_time(original.model))
        stack.enter_context(replacing_weights(packer.chosen, weight_for_pass))
        for block in learned:  # A call that is paused has looked up its `forward` already.
            stack.enter_context(replaced_forward(block, partial(forward, block.forward)))
        for block, calls in stack.enter_context(runner.started()):
            paired = [index for index in calls if index % 2 == 0 and index + 1 in calls]
            if not (paired and (refs := learned.pop(block, None))):
                continue
            runner.current_pass = 0  # While a block learns, its other weights are the original's.
            unreached += [ref.name for ref in refs if ref.name not in importance]
            codes = {ref: _starting_codes(packer, ref, importance) for ref in refs}
            outputs = {index: _call(block, calls[index]) for index in paired}
            with refs[0].naming():
                _learn(block, codes, [(calls[index + 1], outputs[index]) for index in paired])
            while codes:
                ref, each = codes.popitem()
                # Ranks may round differently, and all must go on with the same model.
                packer.add(ref, packer.run_context.ranks.broadcast(each.matrix()))
            next(progress, None)
            if not learned:
                break
            known |= outputs
            del outputs
    warn_of_unreached(unreached, "they are quantized by search")


def _starting_codes(
    packer: Packer, ref: ParameterRef, importance: Mapping[str, torch.Tensor]
) -> TunableCodes:
    packed = packer.rounded(ref, "search", importance.get(ref.name))
    weight = ref.from_matrix(with_order(packed, packer.order(ref)))
    return TunableCodes(ref, weight, packer.matrix(ref))


def _call(block: nn.Module, call: Call) -> Any:
    def copy(value: Any) -> Any:  # A block may change its input in place.
        return value.clone() if isinstance(value, torch.Tensor) else value

    kwargs = {name: copy(value) for name, value in call.kwargs.items()}
    return with_int8_linears(block.forward, *map(copy, call.args), **kwargs)


def _backward(output: Any, wanted: Any, variables: list[torch.Tensor]) -> None:
    """Backpropagates the error of the first output that the weights change, and of any like it."""
    pairs = zip(tree_leaves(output), tree_leaves(wanted), strict=True)
    changed = [(x, y.float()) for x, y in pairs if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs, gradients = [], []
    for values, target in (pair for pair in changed if pair[0].shape == changed[0][0].shape):
        # Each token's error counts relative to its size, or a few huge ones would decide.
        sizes = target.square().mean(-1, keepdim=True)
        gradient = (values.detach() - target) / sizes.where(sizes > 0, torch.inf)
        if values.dtype == torch.float16:  # Its sums would overflow, and the scale does not matter.
            gradient /= gradient.norm().clamp(min=1)
        outputs.append(values)
        gradients.append(gradient.to(values.dtype))
    if outputs:
        torch.autograd.backward(outputs, gradients, inputs=variables)


def _epochs(count: int) -> Iterator[int]:
    rng = random.Random(0)
    while True:
        yield from rng.sample(range(count), count)


def _learn(
    block: nn.Module, codes: Mapping[ParameterRef, TunableCodes], samples: list[tuple[Call, Any]]
) -> None:
    """Fits the block to samples, each of which is a call and the output that it should give."""
    steps = max(LEAST_LEARNING_STEPS, len(samples))
    by_rate: dict[float, list[torch.Tensor]] = {}
    for each in codes.values():
        by_rate.setdefault(_SCALE_RATE / 2**each.bits, []).extend(each.variables)
    failure = "autoround met gradients that are not finite in this block; use gptq"
    descent = Descent(by_rate, steps, 1e-14, failure)
    variables = [variable for each in codes.values() for variable in each.variables]
    for index in islice(_epochs(len(samples)), steps):
        call, wanted = samples[index]
        with ExitStack() as stack:
            stack.enter_context(recording_gradients())
            for ref, each in codes.items():
                each.rate, weight = descent.decay / steps, each.differentiable()
                for place in ref.places:
                    stack.enter_context(replaced_weight(place.module, place.attribute, weight))
            _backward(_call(block, call), wanted, variables)
        descent.step()
