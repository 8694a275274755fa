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

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

from fewbits.algorithms.feedback import basis_for, quantize_with_feedback, uses_feedback
from fewbits.algorithms.hessians import Basis, HessianFactor
from fewbits.algorithms.int8_products import int8_matmul, int8_weight, suits_int8
from fewbits.algorithms.methods import stored_format
from fewbits.algorithms.stack_feedback import has_one_scale, quantize_stack_with_feedback
from fewbits.algorithms.trellis_feedback import search_with_feedback
from fewbits.execution.batches import is_causal, joined, run
from fewbits.execution.expert_inputs import ExpertInputs
from fewbits.execution.layerwise import Call, LayerwiseRunner
from fewbits.execution.multimodal import tower_modules
from fewbits.execution.residual_stream import residual_additions
from fewbits.kernels.base.hardware import widest_float
from fewbits.modules.experts import one_expert_at_a_time
from fewbits.modules.parameters import ParameterRef, Place
from fewbits.modules.replacements import replacing_weights
from fewbits.numeric.formats import Format
from fewbits.quantization.expert_statistics import expert_statistics, pooled_importance
from fewbits.quantization.layer_inputs import LayerInputs, UnpairedInputs
from fewbits.quantization.packing import Packer
from fewbits.quantization.sensitivity import measure_sensitivity
from fewbits.quantization.statistics import (
    Calibration,
    HessianSum,
    joined_pairs,
    require_finite,
    warn_of_unreached,
)
from fewbits.tensors.core.tensor import Tensor

# The fraction of the correction in step 1 that is applied. 0 is plain GPTQ, and 1 is the least
# squares fit, which also fits the noise of a small calibration set. A half is a compromise between
# them, and not a derived optimum.
_CORRECTION_FRACTION = 0.5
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


@dataclass
class _InputStatistics:
    """The statistics of one input, which layers such as q_proj, k_proj and v_proj share."""

    key: object
    inputs: LayerInputs  # This keeps the tensors alive whose ids are in the key.
    hessian: torch.Tensor | None  # None once it is factored, if no other layer is to share it
    samples: int
    unpaired: int  # how many of those samples the error's covariance lacks
    is_shared: bool
    factors: dict[int, HessianFactor | None] = field(default_factory=dict)  # by group size
    solved: torch.Tensor | None = None  # (X - Q)^T Q H^-1, which is the same by every factor

    @property
    def correction_fraction(self) -> float:
        """Unpaired samples shrink the correction. Undoing all of that would let in much noise."""
        return _CORRECTION_FRACTION * math.sqrt(self.samples / max(1, self.samples - self.unpaired))

    def factor(self, basis: Basis) -> HessianFactor | None:
        if not isinstance(basis, int):  # A rotation belongs to one weight.
            return self._factored(basis)
        if basis not in self.factors:
            self.factors[basis] = self._factored(basis)
        return self.factors[basis]

    def _factored(self, basis: Basis) -> HessianFactor | None:
        hessian, self.hessian = self.hessian, self.hessian if self.is_shared else None
        assert hessian is not None
        return HessianFactor.of(hessian.clone() if self.is_shared else hessian, self.samples, basis)


class _Passes:
    """Runs the forward passes, and has each pending weight quantized when they reach it."""

    def __init__(self, packers: Sequence[Packer], calibration: Calibration) -> None:
        self._packers, self._original, batches = packers, calibration.original, calibration.batches
        self._ranks, self._unpaired = calibration.run_context.ranks, UnpairedInputs()
        self.quantizers = [_Quantizer(each, calibration, self._unpaired) for each in packers]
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
        self._additions = residual_additions(self._original, batches) if can_gain else {}
        self._streams: dict[int, torch.Tensor] = {}  # the residual stream of each paired pass

    def _pending(self, module: nn.Module) -> dict[tuple[ParameterRef, Place], list["_Quantizer"]]:
        """Returns the weights that `module` multiplies by, and who has yet to quantize each."""
        found: dict[tuple[ParameterRef, Place], list[_Quantizer]] = {}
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
        self, quantizer: "_Quantizer", ref: ParameterRef, place: Place, calls: Mapping[int, Call]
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


class _Quantizer:
    """Quantizes one packer's weights, given their inputs."""

    def __init__(self, packer: Packer, calibration: Calibration, unpaired: UnpairedInputs) -> None:
        self._unreached: list[str] = []  # the weights and groups that got no input but zeros
        self._unreached_experts: list[str] = []
        self._packer, self._original, self._unpaired = packer, packer.original, unpaired
        self._ranks = packer.run_context.ranks
        self.cached: _InputStatistics | None = None
        # Only the trellis search feeds back between rows, and that needs a backward pass.
        self._row_feedback = {}
        if any(packer.formats[ref.name].has_trellis for ref in packer.pending()):
            self._row_feedback = measure_sensitivity(calibration, True).row_feedback
        self._towers = tower_modules(self._original.model)
        self._uses: dict[nn.Module, list[tuple[ParameterRef, Place]]] = {}
        for ref in packer.chosen:
            for place in ref.places:
                if not isinstance(place.module, nn.Embedding):
                    self._uses.setdefault(place.module, []).append((ref, place))

    def pending(self, module: nn.Module) -> list[tuple[ParameterRef, Place]]:
        """Returns the weights that `module` multiplies by and that are not quantized yet."""
        uses = self._uses.get(module, ())
        return [(ref, place) for ref, place in uses if ref.name not in self._packer.done]

    def finish(self) -> None:
        """Quantizes the weights that no pass reached."""
        packer = self._packer
        self._unreached += packer.narrow([ref.name for ref in packer.pending()])
        for ref in packer.pending():
            packer.pack(ref, "search")
        warn_of_unreached(self._unreached, "they are quantized by search, without error feedback")
        warn_of_unreached(
            self._unreached_experts, "they are rounded without statistics of their own"
        )

    def inputs(
        self, ref: ParameterRef, place: Place, calls: list[Call], float_calls: list[Call | None]
    ) -> LayerInputs:
        has_sinks = is_causal(self._original.model) and place.module not in self._towers
        return LayerInputs(ref, place, self._packer.order(ref), has_sinks, calls, float_calls)

    def quantize(self, inputs: LayerInputs) -> None:
        ref, format = inputs.ref, self._packer.formats[inputs.ref.name]
        matrix = self._packer.matrix(ref)
        weight = matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        is_stack = ref.kind == "experts"
        packed = (self._round_stack if is_stack else self._round_matrix)(inputs, weight, format)
        # Ranks may round differently, and all must go on with the same model.
        self._packer.add(ref, self._ranks.broadcast(packed))

    def _round_stack(self, inputs: LayerInputs, stack: torch.Tensor, format: Format) -> Tensor:
        ref, place, ranks = inputs.ref, inputs.place, self._ranks
        weights = {
            at.attribute: self._packer.for_passes(each) for each, at in self._uses[place.module]
        }
        done = {attribute: weight for attribute, weight in weights.items() if weight is not None}
        rows = ExpertInputs(ref, place, inputs.calls + self._unpaired.calls(place.module), done)
        importance = pooled_importance(rows, stack, ranks) if has_one_scale(format) else None
        unreached: list[int] = []
        basis = basis_for(stack, format)
        statistics = expert_statistics(rows, stack, basis, ranks, unreached)
        if isinstance(basis, int):
            packed = quantize_stack_with_feedback(stack, format, statistics, importance)
        else:
            experts = (
                (matrix if corrected is None else corrected, factor)
                for matrix, (factor, corrected) in zip(stack, statistics, strict=True)
            )
            packed = search_with_feedback(experts, tuple(stack.shape), format, basis)
        self._unreached_experts += [f"{ref.name}[{expert}]" for expert in unreached]
        return packed

    def _round_matrix(self, inputs: LayerInputs, weight: torch.Tensor, format: Format) -> Tensor:
        ref, basis = inputs.ref, basis_for(weight, format)
        if ref.parts > 1:
            importance, factors = self._statistics_by_part(inputs, weight, basis)
        else:
            statistics = self._statistics(inputs, weight)
            factor = self._noting_unreached(statistics.factor(basis), ref.name)
            importance, factors = factor.pivots if factor else None, [factor]
            # A tied embedding is not corrected, since its lookups have used the weights already.
            if factor and ref.role == "weights":
                correction = self._correction(statistics, factor, inputs, weight)
                corrected = correction.mul_(statistics.correction_fraction).add_(weight)
                # If the correction widened the scales, the weight would exceed its planned size.
                if stored_format(corrected, format) == stored_format(weight, format):
                    weight = corrected
        if not isinstance(basis, int):
            ranges = zip(weight.chunk(ref.parts), factors, strict=True)
            by_rows = self._row_feedback.get(ref.name)
            shape, importance = tuple(weight.shape), self._packer.row_importance(ref)
            return search_with_feedback(ranges, shape, format, basis, by_rows, importance)
        outer_scale = self._packer.outer_scale(ref)
        return quantize_with_feedback(weight, format, importance, factors, ref.parts, outer_scale)

    def _statistics_by_part(
        self, inputs: LayerInputs, weight: torch.Tensor, basis: Basis
    ) -> tuple[torch.Tensor | None, Iterable[HessianFactor | None]]:
        """Returns the columns' importance, and a Hessian factor for each convolution group.

        The factors are computed as they are iterated over, so that they need not all be in memory.
        """
        batches, ref = [*map(inputs.rows, inputs.calls)], inputs.ref
        importance = weight.new_zeros(weight.shape[-1], dtype=widest_float(weight.device))
        for q in (q for parts in batches for q in parts):
            importance += q.square().sum(0)
        require_finite(self._ranks.all_reduce(importance), "it")
        hessians = (
            self._hessian(HessianSum(weight), (q[part] for q in batches))
            for part in range(ref.parts)
        )
        return importance, (
            self._noting_unreached(HessianFactor.of(*each, basis), f"{ref.name}[{part}]")
            for part, each in enumerate(hessians)
        )

    def _hessian(
        self, so_far: HessianSum, rows: Iterator[torch.Tensor]
    ) -> tuple[torch.Tensor, int]:
        hessian, samples = so_far.finish(rows, self._ranks)
        require_finite(hessian.diagonal(), "it")  # `ParameterRef.naming` adds the weight's name.
        return hessian, samples

    def _noting_unreached(self, factor: HessianFactor | None, name: str) -> HessianFactor | None:
        if factor is None:
            self._unreached.append(name)
        return factor

    def _statistics(self, inputs: LayerInputs, weight: torch.Tensor) -> _InputStatistics:
        """Returns the statistics of `inputs`, reusing the last layer's if its inputs were these."""
        tensors_key = inputs.key()
        key = tensors_key, weight.shape[-1]
        is_hit = tensors_key is not None and self.cached is not None and self.cached.key == key
        # All ranks must agree, because computing the statistics takes collectives.
        if all(self._ranks.all_gather(is_hit)) and self.cached:
            return self.cached
        self.cached = None  # The old statistics may be large, so free them first.
        so_far = self._unpaired.sum(inputs.ref, weight)
        unpaired = sum(self._ranks.all_gather(so_far.rows))
        hessian = self._hessian(so_far, inputs.for_hessian())
        statistics = _InputStatistics(key, inputs, *hessian, unpaired, not _is_wide(weight))
        if statistics.is_shared:
            self.cached = statistics
        return statistics

    def _correction(
        self,
        statistics: _InputStatistics,
        factor: HessianFactor,
        inputs: LayerInputs,
        weight: torch.Tensor,
    ) -> torch.Tensor:
        """Returns W (X - Q)^T Q H^-1, with its products in the order that takes least work."""
        if _is_wide(weight) or inputs.streams is not None:
            rounded = int8_weight(weight) if suits_int8(weight) else weight
            return factor.solve(self._covariance(inputs, weight, rounded))
        if statistics.solved is None:
            statistics.solved = factor.solve(self._covariance(inputs, weight, None))
        return int8_matmul(weight, statistics.solved)

    def _covariance(
        self, inputs: LayerInputs, like: torch.Tensor, weight: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns (X - Q)^T Q, or the outputs' errors times Q if a weight is given."""
        cols = like.shape[1]
        rows = cols if weight is None else len(weight)
        total = like.new_zeros(rows, cols)
        for errors, q in joined_pairs(inputs.errors(weight)):
            total += int8_matmul(errors.T, q)
        return self._ranks.all_reduce(total)


def _is_wide(weight: torch.Tensor) -> bool:
    """Returns whether a layer has over twice as many inputs as outputs, as a down_proj has.

    Such a layer's statistics are too large to cache. It also multiplies by W before summing, which
    takes 2 * outputs * inputs operations for a sample, where (X - Q)^T Q takes inputs * inputs.
    """
    return weight.shape[1] > 2 * weight.shape[0]
