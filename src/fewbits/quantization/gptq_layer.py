"""The two steps of `gptq_pass` for one layer: correcting its weights, and rounding them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from fewbits.algorithms.feedback import basis_for, quantize_with_feedback
from fewbits.algorithms.hessians import Basis, HessianFactor
from fewbits.algorithms.int8_products import int8_matmul, int8_weight, suits_int8
from fewbits.algorithms.methods import stored_format
from fewbits.algorithms.stack_feedback import has_one_scale, quantize_stack_with_feedback
from fewbits.algorithms.trellis_feedback import search_with_feedback
from fewbits.execution.batches import is_causal
from fewbits.execution.expert_inputs import ExpertInputs
from fewbits.execution.layerwise import Call
from fewbits.execution.multimodal import tower_modules
from fewbits.kernels.base.hardware import widest_float
from fewbits.modules.parameters import ParameterRef, Place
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


class LayerQuantizer:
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
