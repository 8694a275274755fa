"""The packed weights of a model, as they are made."""

import torch

from fewbits.algorithms.feedback import has_feedback
from fewbits.algorithms.methods import quantize_under, shared_outer_scale
from fewbits.checkpoints.foreign import vllm
from fewbits.execution.float_model import Original
from fewbits.execution.run_context import Worker
from fewbits.numeric.arithmetic import PLAIN, Arithmetic
from fewbits.numeric.formats import Format, as_format
from fewbits.numeric.recipes import Recipe
from fewbits.modules.plan import activations_of, arithmetic_of, settle_arithmetic
from fewbits.modules.parameters import Slot
from fewbits.tensors.core.tensor import Cell, Tensor, wrap


class Packer:
    """Records each block in the worker's journal once it is whole, and starts from those there."""

    def __init__(
        self, original: Original, recipe: Recipe, worker: Worker, shares_outer_scales: bool = True
    ) -> None:
        self.original, self.recipe, self.worker = original, recipe, worker
        self.formats = packed_formats(original.slots, recipe, original.device)
        self.chosen = [slot for slot in original.slots if slot.name in self.formats]
        self._sharing = [
            slot
            for slot in self.chosen
            if shares_outer_scales
            and slot.kind == "matrix"
            and self.formats[slot.name] == vllm.NVFP4
        ]
        self.done: dict[str, Tensor] = {}
        self._steps: dict[str, list[Slot]] = {}
        for slot in self.chosen:
            self._steps.setdefault(self._step_of(slot), []).append(slot)
        for step, members in self._steps.items():
            if recalled := worker.recall(step):
                for slot in members:
                    self._keep(slot, recalled.pop(slot.name).to(original.device))

    def _step_of(self, slot: Slot) -> str:
        block = self.original.block_of(slot)
        return f"weight-{self.original.slots.index(slot)}" if block is None else f"block-{block}"

    def pending(self) -> list[Slot]:
        return [slot for slot in self.chosen if slot.name not in self.done]

    def pack(self, slot: Slot, method: str, importance: torch.Tensor | None = None) -> None:
        matrix = slot.as_matrix(self.original.weight(slot))
        with slot.naming():
            format, outer_scale = self.formats[slot.name], self.outer_scale(slot)
            self.add(slot, quantize_under(outer_scale, matrix, format, method, importance))

    def outer_scale(self, slot: Slot) -> torch.Tensor | None:
        """NVFP4 layers that a runtime fuses share one, so that any such model can be exported."""
        name = vllm.fused_family(slot.names[0])
        family = [each for each in self._sharing if vllm.fused_family(each.names[0]) == name]
        if len(family) < 2 or slot not in family:
            return None
        matrices = (each.as_matrix(self.original.weight(each)) for each in family)
        return shared_outer_scale(matrices, vllm.NVFP4)

    def add(self, slot: Slot, matrix: torch.Tensor) -> None:
        self._keep(slot, slot.from_matrix(matrix))
        step = self._step_of(slot)
        if all(member.name in self.done for member in self._steps[step]):
            self.worker.record(step, {s.name: self.done[s.name] for s in self._steps[step]})

    def _keep(self, slot: Slot, weight: torch.Tensor) -> None:
        assert isinstance(weight, Tensor)
        arithmetic = arithmetic_of(slot, self.recipe, weight.format, self.original.device)
        self.done[slot.name] = as_weight(weight, slot.parameter.dtype, arithmetic)


def packed_formats(slots: list[Slot], recipe: Recipe, device: torch.device) -> dict[str, Format]:
    """A weight in the activations' dtype stays plain, unless it multiplies in another way."""
    wide = as_format(activations_of(recipe, device))
    plain = wide if settle_arithmetic(recipe, wide, device) is PLAIN else None
    formats = {slot.name: slot.format_in(recipe) for slot in slots}
    return {name: format for name, format in formats.items() if format and format != plain}


def as_weight(tensor: Tensor, dtype: torch.dtype, arithmetic: Arithmetic) -> Tensor:
    """Ready to multiply, and standing for a tensor of the activations' dtype."""
    encoded = tensor._cell.encoded
    is_convolution = len(tensor._view.size) > len(encoded.shape)  # which is decoded for torch
    held = encoded if is_convolution else encoded.tiled()
    return wrap(Cell(held), dtype, tensor._view, arithmetic)


def needs_calibration(original: Original, recipe: Recipe, method: str) -> bool:
    """Whether sample inputs would change any code."""
    formats = packed_formats(original.slots, recipe, original.device)
    used = [formats[s.name] for s in original.slots if s.name in formats and s.is_multiplied]
    return any(has_feedback(f) if method == "gptq" else f.is_scaled for f in used) and (
        method != "nearest"
    )
