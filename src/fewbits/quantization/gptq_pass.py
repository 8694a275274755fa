"""GPTQ over a whole model, one layer at a time, in the order that the layers run.

Each calibration batch makes two forward passes in step: the float pass, through the original
weights, and the quantized pass, through the layers quantized so far. Let X and Q be the inputs
that they give a layer with weights W. Quantizing the layer takes two steps:

1. Correct W for the error of the earlier layers, the aim of GPTAQ too. The change that brings
   Q W^T nearest to the original outputs X W^T is W (X - Q)^T Q H^-1, with the Hessian H = Q^T Q.
   If the outputs are added to the residual stream, that stream's error is added to (X - Q) W^T.
2. Round the corrected weights with error feedback under H (see `algorithms.feedback`).

Both passes wait in front of each layer, with all their activations in memory. So only the usual
number of tokens is paired in this way. Any further text makes the float pass alone, which adds to
the Hessians as it goes and waits only between blocks.

Several recipes can be quantized at once. Each has its quantized pass, and they share the float one.

An expert is calibrated on the tokens that the quantized pass routes to it (`expert_statistics`).
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from fewbits.algorithms.feedback import uses_feedback
from fewbits.algorithms.int8_products import int8_weight, suits_int8
from fewbits.execution.batches import joined, run
from fewbits.execution.layerwise import Call, LayerwiseRunner
from fewbits.execution.residual_stream import residual_additions
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.modules.replacements import replacing_weights
from fewbits.quantization.gptq_layer import LayerQuantizer
from fewbits.quantization.layer_inputs import LayerInputs, UnpairedInputs
from fewbits.quantization.packing import Packer
from fewbits.quantization.statistics import (
    Calibration,
)

# The float pass multiplies in int8 by a weight that will get at most this many bits, since the
# error of int8 is small beside that weight's own.
_MOST_BITS_FOR_INT8 = 5
_PASS_TOKENS = 1024  # Short windows share a pass, which makes its products more efficient.


def run_gptq(packers: Sequence[Packer], calibration: Calibration) -> None:
    """Quantizes the pending weights by GPTQ, or by scale search where GPTQ cannot work.

    packers: One for each recipe of the same original.
    """
    for packer in packers:
        for ref in packer.pending():
            if not (ref.is_multiplied and uses_feedback(packer.formats[ref.name])):
                packer.pack(ref, "search")
    if not (pending := [ref for packer in packers for ref in packer.pending()]):
        return
    passes = _Passes(packers, calibration)
    with closing(passes.steps()) as steps:
        for _ in packers[0].run_context.track(pending, "Quantizing"):
            next(steps, None)
    for each in passes.quantizers:
        each.finish()


class _Passes:
    """Runs the forward passes, and has each pending weight quantized when they reach it."""

    def __init__(self, packers: Sequence[Packer], calibration: Calibration) -> None:
        self._packers, self._original = packers, calibration.original
        self._ranks, self._unpaired = calibration.run_context.ranks, UnpairedInputs()
        self.quantizers = [LayerQuantizer(each, calibration, self._unpaired) for each in packers]
        self._in_int8: dict[ParameterRef, torch.Tensor | None] = {}  # of the current block
        shards = map(self._ranks.shard, calibration.divided())
        paired, unpaired = (joined(shard, _PASS_TOKENS) for shard in shards)
        # A paired batch's float pass is followed by its quantized pass for each packer.
        self._stride = 1 + len(packers)
        self._batches = [batch for batch in paired for _ in range(self._stride)]
        self._first_unpaired = len(self._batches)
        self._batches += unpaired
        pending = (ref for each in packers for ref in each.pending())
        has_blocks = any(self._original.block_of(ref) is not None for ref in pending)
        # A mixture of experts gains nothing from making up for the error of its stream.
        can_gain = has_blocks and not self._original.has_experts
        self._additions = (
            residual_additions(self._original, calibration.batches) if can_gain else {}
        )
        self._streams: dict[int, torch.Tensor] = {}  # the residual stream of each paired pass

    def _pending(self, module: nn.Module) -> dict[tuple[ParameterRef, Place], list[LayerQuantizer]]:
        """Returns the weights that `module` multiplies by, and who has yet to quantize each."""
        found: dict[tuple[ParameterRef, Place], list[LayerQuantizer]] = {}
        for each in self.quantizers:
            for use in each.pending(module):
                found.setdefault(use, []).append(each)
        return found

    def _unpacked(self, ref: ParameterRef) -> torch.Tensor | None:
        """Returns the weight as the float pass multiplies by it, or None if that is as it is."""
        formats = (each.formats.get(ref.name) for each in self._packers)
        is_narrow = all(each and each.dtype.bits <= _MOST_BITS_FOR_INT8 for each in formats)
        if is_narrow and (ref.kind, ref.role) == ("matrix", "weights") and ref not in self._in_int8:
            matrix = ref.as_matrix(self._original.weight(ref))
            in_int8 = ref.from_matrix(int8_weight(matrix)) if suits_int8(matrix) else None
            self._in_int8[ref] = in_int8
        return self._in_int8.get(ref)

    def steps(self) -> Generator[ParameterRef]:
        """Quantizes one weight of one packer for each iteration, and yields it."""
        model = self._original.model
        if not (remaining := {*filter(self._pending, model.modules())}):
            return
        passes = [partial(run, model, batch) for batch in self._batches]

        def runs_on(module: nn.Module, call: Call) -> bool:
            if runner.current_pass < self._first_unpaired:
                return False
            for use, (first, *_) in (pending := self._pending(module)).items():
                self._unpaired.add(first.inputs(*use, [call], [None]))
            # It waits at the head, whose logits nothing needs.
            return all(self._original.block_of(ref) is not None for ref, _ in pending)

        def weight_for_pass(ref: ParameterRef, *_: object) -> torch.Tensor | None:
            turn = runner.current_pass % self._stride * (runner.current_pass < self._first_unpaired)
            return self._packers[turn - 1].for_passes(ref) if turn else self._unpacked(ref)

        def keep_stream(_: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
            if runner.current_pass < self._first_unpaired:
                self._streams[runner.current_pass] = args[0]

        runner = LayerwiseRunner(self._original, passes, remaining, self._ranks, runs_on)
        chosen = [*dict.fromkeys(ref for each in self._packers for ref in each.chosen)]
        with ExitStack() as stack:
            stack.enter_context(one_expert_at_a_time(model))
            stack.enter_context(replacing_weights(chosen, weight_for_pass))
            for norm in {each.norm for each in self._additions.values()}:
                stack.enter_context(norm.register_forward_pre_hook(keep_stream))
            for module, calls in stack.enter_context(runner.started()):
                pending = self._pending(module)
                if not pending:  # A new block begins, so free the inputs of the last one.
                    self._in_int8 = {}
                    for each in self.quantizers:
                        each.cached = None
                for (ref, place), waiting in pending.items():
                    for each in waiting:
                        if each is waiting[-1]:
                            self._unpaired.release(ref)
                        with ref.naming():
                            each.quantize(self._waiting(each, ref, place, calls))
                        remaining -= {p.module for p in ref.places if not self._pending(p.module)}
                        yield ref
                self._unpaired.forget(module, [ref for ref, _ in pending])
                if module in self._additions:  # The passes are about to add to these.
                    self._streams = {i: x for i, x in self._streams.items() if i not in calls}
                if not remaining:
                    return

    def _waiting(
        self, quantizer: LayerQuantizer, ref: ParameterRef, place: Place, calls: Mapping[int, Call]
    ) -> LayerInputs:
        turn = 1 + self.quantizers.index(quantizer)
        arrived = [i for i in range(turn, self._first_unpaired, self._stride) if i in calls]
        inputs = quantizer.inputs(
            ref, place, [calls[i] for i in arrived], [calls.get(i - turn) for i in arrived]
        )
        if not (addition := self._additions.get(place.module)):
            return inputs
        kept = self._streams
        streams = [[kept[x] for x in (i - turn, i) if x in kept] for i in arrived]
        return replace(inputs, streams=streams, stream_factor=addition.factor)
