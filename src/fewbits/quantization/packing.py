"""Deciding which weights a recipe packs, and collecting them as they are quantized."""

from dataclasses import replace

import torch

from fewbits.algorithms.feedback import uses_feedback
from fewbits.algorithms.methods import quantize_with_outer_scale, shared_outer_scale
from fewbits.checkpoints.foreign.vllm import NVFP4, fused_family
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.plan import activations_of, arithmetic_for, settle_arithmetic
from fewbits.numeric.arithmetic import PLAIN
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.trellis import with_residual
from fewbits.tensors.core.weights import arithmetic_of, as_weight, from_storage, storage_of

_PRIOR_WEIGHT = 0.25  # of Zipf's law, where the calibration text has 1


class Packer:
    """Quantizes a model's weights and collects the results, without changing the model.

    Each block is saved to the journal as soon as all of its weights are done, and a new packer
    starts from the blocks that are there.

    With `shares_outer_scales`, NVFP4 layers that vLLM fuses into one, such as q_proj, k_proj and
    v_proj, get the same outer scale, so that the model can be exported without requantizing.
    """

    def __init__(
        self,
        original: FloatModel,
        recipe: Recipe,
        run_context: RunContext,
        shares_outer_scales: bool,
    ) -> None:
        self.original, self.recipe, self.run_context = original, recipe, run_context
        self.formats = packed_formats(original.parameter_refs, recipe, original.device)
        self.chosen = [ref for ref in original.parameter_refs if ref.name in self.formats]
        self.done: dict[str, Tensor] = {}
        self.token_shares: dict[str, torch.Tensor] = {}  # as `Sensitivity` has them, if measured
        self._steps: dict[str, list[ParameterRef]] = {}  # the weights of each journal step
        self._fused: dict[str, list[ParameterRef]] = {}  # the weights that share an outer scale
        self._outer_scales: dict[str, torch.Tensor | None] = {}
        for ref in self.chosen:
            self._steps.setdefault(self._step_of(ref), []).append(ref)
            if shares_outer_scales and ref.kind == "matrix" and self.formats[ref.name] == NVFP4:
                self._fused.setdefault(fused_family(ref.names[0]), []).append(ref)
        saved = {step: run_context.load_step(step) for step in self._steps}
        lacks_block = any(step.startswith("block-") and not saved[step] for step in saved)
        for step, members in self._steps.items():
            # A tied head comes last, and a block that is redone must see the embeddings unrounded.
            is_too_early = lacks_block and members[0].role == "embeddings"
            if (tensors := saved.pop(step)) and not is_too_early:
                for ref in members:
                    self._store(ref, tensors.pop(ref.name).to(original.device))

    def _step_of(self, ref: ParameterRef) -> str:
        """Returns the name of the journal step: the weight's block, or itself if it is in none."""
        if (block := self.original.block_of(ref)) is not None:
            return f"block-{block}"
        return f"weight-{self.original.parameter_refs.index(ref)}"

    def pending(self) -> list[ParameterRef]:
        return [ref for ref in self.chosen if ref.name not in self.done]

    def order(self, ref: ParameterRef) -> torch.Tensor | None:
        """Returns the order of columns along which the weight's groups run, if not their own."""
        order = self.original.column_orders.get(ref.name)
        if order is None or not self.formats[ref.name].is_scaled:
            return None
        return order.to(self.original.device)

    def matrix(self, ref: ParameterRef) -> torch.Tensor:
        """Returns the weight as the matrix to quantize, with its columns in that order."""
        matrix = ref.as_matrix(self.original.weight(ref))
        return matrix if (order := self.order(ref)) is None else matrix[:, order]

    def narrow(self, names: list[str]) -> list[str]:
        """Returns those of these weights that get under 8 bits, and so depend on calibration."""
        return [name for name in names if self.formats[name].dtype.bits < 8]

    def pack(self, ref: ParameterRef, method: str, importance: torch.Tensor | None = None) -> None:
        """Quantizes one weight by "nearest" or "search", and adds the result."""
        self.add(ref, self.rounded(ref, method, importance))

    def rounded(self, ref: ParameterRef, method: str, importance: torch.Tensor | None) -> Tensor:
        matrix = self.matrix(ref)
        if importance is not None and (order := self.order(ref)) is not None:
            importance = importance[order]
        with ref.naming():
            format, outer_scale = self.formats[ref.name], self.outer_scale(ref)
            plain = replace(format, residual=0)
            packed = quantize_with_outer_scale(outer_scale, matrix, plain, method, importance)
            if format.residual:
                rows = self.row_importance(ref)
                encoded = with_residual(storage_of(packed), format, matrix.detach(), rows)
                packed = from_storage(encoded, packed.dtype)
        return packed

    def for_passes(self, ref: ParameterRef) -> torch.Tensor | None:
        """Returns the weight as a quantized pass multiplies by it, or None if it is pending."""
        weight = self.done.get(ref.name)
        if weight is None or arithmetic_of(weight).accumulate is None:
            return weight
        return as_weight(weight, weight.dtype, PLAIN)  # Emulated sums would take hours.

    def row_importance(self, ref: ParameterRef) -> torch.Tensor | None:
        """Returns how often each token of a table is used. Other weights' rows count alike."""
        if ref not in self.original.tables:
            return None
        # Tokenizers number tokens roughly by frequency, so Zipf's law covers those not seen.
        zipf = 1 / torch.arange(1, len(ref.as_matrix(ref.parameter.detach())) + 1, device="cpu")
        return self.token_shares.get(ref.name, 0) + _PRIOR_WEIGHT * zipf / zipf.sum()

    def outer_scale(self, ref: ParameterRef) -> torch.Tensor | None:
        """Returns the outer scale that the weight shares with others, or None if it shares none."""
        name = fused_family(ref.names[0])
        members = self._fused.get(name, [])
        if len(members) < 2 or ref not in members:
            return None
        if name not in self._outer_scales:
            matrices = (each.as_matrix(self.original.weight(each)) for each in members)
            self._outer_scales[name] = shared_outer_scale(matrices, NVFP4)
        return self._outer_scales[name]

    def add(self, ref: ParameterRef, matrix: torch.Tensor) -> None:
        """Adds a weight's quantized `matrix`, and saves its step if that completes it."""
        assert isinstance(matrix, Tensor)
        self._store(ref, ref.from_matrix(with_order(matrix, self.order(ref))))
        step = self._step_of(ref)
        names = [member.name for member in self._steps[step]]
        if all(name in self.done for name in names):
            self.run_context.save_step(step, {name: self.done[name] for name in names})

    def _store(self, ref: ParameterRef, weight: torch.Tensor) -> None:
        assert isinstance(weight, Tensor)
        arithmetic = arithmetic_for(ref, self.recipe, weight.format, self.original.device)
        self.done[ref.name] = as_weight(weight, ref.parameter.dtype, arithmetic)


def with_order(matrix: Tensor, order: torch.Tensor | None) -> Tensor:
    """Returns the matrix `x`, given a packed `x[:, order]`."""
    if order is None:
        return matrix
    stored = storage_of(matrix).packed().with_parts({"order": order.int()}, None)
    return from_storage(stored, matrix.dtype)


def packed_formats(
    parameter_refs: list[ParameterRef], recipe: Recipe, device: torch.device
) -> dict[str, Format]:
    """Returns the format of each weight that the recipe packs, by name.

    A weight whose format is the activations' dtype stays a plain tensor, unless the recipe also
    sets how it is multiplied.
    """
    wide = as_format(activations_of(recipe, device))
    plain = wide if settle_arithmetic(recipe, wide, device) is PLAIN else None
    formats = {ref.name: ref.format_in(recipe) for ref in parameter_refs}
    return {name: format for name, format in formats.items() if format and format != plain}


def needs_calibration(original: FloatModel, recipe: Recipe, method: str) -> bool:
    """Returns whether calibration data would change any code."""
    if method == "nearest":
        return False
    refs = [ref for ref in original.parameter_refs if ref.is_multiplied]
    formats = packed_formats(refs, recipe, original.device).values()
    return any(each.is_scaled if method == "search" else uses_feedback(each) for each in formats)
