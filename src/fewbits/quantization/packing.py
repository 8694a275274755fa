"""The packed weights of a model, as they are made."""

import torch

from fewbits.algorithms.feedback import has_feedback
from fewbits.algorithms.methods import quantize_under, shared_outer_scale
from fewbits.checkpoints.foreign import vllm
from fewbits.execution.float_model import FloatModel
from fewbits.execution.run_context import RunContext
from fewbits.modules.parameters import ParameterRef
from fewbits.modules.plan import activations_of, arithmetic_for, settle_arithmetic
from fewbits.numeric.arithmetic import PLAIN
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import as_weight


class Packer:
    """Records each block in the worker's journal once it is whole, and starts from those there."""

    def __init__(
        self,
        original: FloatModel,
        recipe: Recipe,
        run_context: RunContext,
        shares_outer_scales: bool = True,
    ) -> None:
        self.original, self.recipe, self.run_context = original, recipe, run_context
        self.formats = packed_formats(original.parameter_refs, recipe, original.device)
        self.chosen = [ref for ref in original.parameter_refs if ref.name in self.formats]
        self._sharing = [
            ref
            for ref in self.chosen
            if shares_outer_scales and ref.kind == "matrix" and self.formats[ref.name] == vllm.NVFP4
        ]
        self.done: dict[str, Tensor] = {}
        self._steps: dict[str, list[ParameterRef]] = {}
        for ref in self.chosen:
            self._steps.setdefault(self._step_of(ref), []).append(ref)
        for step, members in self._steps.items():
            if recalled := run_context.recall(step):
                for ref in members:
                    self._keep(ref, recalled.pop(ref.name).to(original.device))

    def _step_of(self, ref: ParameterRef) -> str:
        block = self.original.block_of(ref)
        return (
            f"weight-{self.original.parameter_refs.index(ref)}"
            if block is None
            else f"block-{block}"
        )

    def pending(self) -> list[ParameterRef]:
        return [ref for ref in self.chosen if ref.name not in self.done]

    def pack(self, ref: ParameterRef, method: str, importance: torch.Tensor | None = None) -> None:
        matrix = ref.as_matrix(self.original.weight(ref))
        with ref.naming():
            format, outer_scale = self.formats[ref.name], self.outer_scale(ref)
            self.add(ref, quantize_under(outer_scale, matrix, format, method, importance))

    def outer_scale(self, ref: ParameterRef) -> torch.Tensor | None:
        """NVFP4 layers that a runtime fuses share one, so that any such model can be exported."""
        name = vllm.fused_family(ref.names[0])
        family = [each for each in self._sharing if vllm.fused_family(each.names[0]) == name]
        if len(family) < 2 or ref not in family:
            return None
        matrices = (each.as_matrix(self.original.weight(each)) for each in family)
        return shared_outer_scale(matrices, vllm.NVFP4)

    def add(self, ref: ParameterRef, matrix: torch.Tensor) -> None:
        self._keep(ref, ref.from_matrix(matrix))
        step = self._step_of(ref)
        if all(member.name in self.done for member in self._steps[step]):
            self.run_context.record(step, {s.name: self.done[s.name] for s in self._steps[step]})

    def _keep(self, ref: ParameterRef, weight: torch.Tensor) -> None:
        assert isinstance(weight, Tensor)
        arithmetic = arithmetic_for(ref, self.recipe, weight.format, self.original.device)
        self.done[ref.name] = as_weight(weight, ref.parameter.dtype, arithmetic)


def packed_formats(
    parameter_refs: list[ParameterRef], recipe: Recipe, device: torch.device
) -> dict[str, Format]:
    """A weight in the activations' dtype stays plain, unless it multiplies in another way."""
    wide = as_format(activations_of(recipe, device))
    plain = wide if settle_arithmetic(recipe, wide, device) is PLAIN else None
    formats = {ref.name: ref.format_in(recipe) for ref in parameter_refs}
    return {name: format for name, format in formats.items() if format and format != plain}


def needs_calibration(original: FloatModel, recipe: Recipe, method: str) -> bool:
    """Whether sample inputs would change any code."""
    formats = packed_formats(original.parameter_refs, recipe, original.device)
    used = [
        formats[s.name] for s in original.parameter_refs if s.name in formats and s.is_multiplied
    ]
    return any(has_feedback(f) if method == "gptq" else f.is_scaled for f in used) and (
        method != "nearest"
    )
