"""Naming and checking the experts of a compressed-tensors export, which stores them one by one."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fewbits.checkpoints.foreign import compressed_tensors_writer as writer
from fewbits.checkpoints.foreign import vllm
from fewbits.compat.transformers_converters import revert_weight_conversion
from fewbits.errors import InputError
from fewbits.models.export.target import scaled_weight
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.formats import Format
from fewbits.tensors.core.weights import arithmetic_of


class Layout(NamedTuple):
    """How one module's stacks of experts are stored."""

    module: str
    stored: str  # the module's name in the file
    projections: dict[str, tuple[str, ...]]  # for each stack, the layers that one expert has in it
    is_usual: bool  # whether transformers itself stores these experts one by one

    def layers(self, stack: ParameterRef) -> list[str]:
        """Returns the names of the layers that make up a stack, in the order of its rows."""
        names = self.projections[stack.places[0].attribute]
        return [f"{self.module}.{index}.{name}" for index in range(stack.parts) for name in names]

    def targets(self, in_any_block: bool) -> list[str]:
        """Returns patterns for its layers, under the module's two names."""
        names = [re.escape(name) for name in (self.module, self.stored)]
        if in_any_block:
            names = [re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", name) for name in names]
        return [rf"re:^{name}\.\d+\..*" for name in names]


def layouts(skeleton: Any) -> dict[str, Layout]:
    """Returns the layout of each module of experts, or raises if vLLM is not known to read one."""
    stacks = defaultdict(list)
    for ref in parameter_refs(skeleton):
        if ref.kind == "experts":
            stacks[ref.places[0].module_name].append(ref)
    if not stacks:
        return {}
    usual_keys = {*revert_weight_conversion(skeleton, skeleton.state_dict())}
    # Saving renames these as it will rename the packed layers.
    firsts = {
        f"{module}.0.{name}.weight": torch.empty(0)
        for module in stacks
        for spellings in vllm.PROJECTIONS.values()
        for names in spellings
        for name in names
    }
    saved = revert_weight_conversion(skeleton, firsts)
    renamed: dict[int, str] = {id(tensor): key for key, tensor in saved.items()}
    kind = skeleton.config.get_text_config().model_type

    def saved_as(module: str, name: str) -> str:
        return renamed.get(id(firsts[f"{module}.0.{name}.weight"]), "")

    def projections(ref: ParameterRef) -> tuple[str, ...]:
        place = ref.places[0]
        spellings = vllm.PROJECTIONS.get(place.attribute, ())
        has_only_stacks = all(each.ndim == 3 for each in place.module.parameters())
        for names in spellings if has_only_stacks else ():
            if kind in vllm.STORED_AS_STACKS or saved_as(place.module_name, names[0]) in usual_keys:
                return names
        raise InputError(
            f"fewbits cannot write the experts of {kind} models, such as {ref.name}, in a layout "
            "that vLLM reads; use --to fewbits or float"
        )

    found = {}
    for module, refs in stacks.items():
        names = {ref.places[0].attribute: projections(ref) for ref in refs}
        first = saved_as(module, next(iter(names.values()))[0])
        found[module] = Layout(module, first.rpartition(".0.")[0], names, first in usual_keys)
    return found


def require_runnable(stack: ParameterRef, format: Format, compute: Format | None) -> None:
    """Raises unless vLLM runs these experts. A stack that is packed already has its own compute."""
    if (weight := scaled_weight(stack)) is not None:
        compute = arithmetic_of(weight).compute
    _, hidden, inner = stack.places[0].module.get_parameter("down_proj").shape
    rounds_inputs = bool(compute and writer.carries(format, compute))
    if need := vllm.experts_need(format, rounds_inputs, hidden, inner):
        raise InputError(
            f"vLLM cannot run {stack.name} in {format}: experts need {need}. "
            "Quantize them so, or use --to fewbits"
        )


def trouble_in_transformers(
    layouts: Mapping[str, Layout], schemes: Mapping[str, dict[str, Any]]
) -> str | None:
    """Says what transformers would get wrong. It decodes experts with simpler code of its own."""
    if not any(module in schemes or layout.is_usual for module, layout in layouts.items()):
        return None
    if not all(layout.is_usual for layout in layouts.values()):
        return "this architecture's experts when they are packed"
    first, *others = (schemes.get(module) for module in layouts)
    if first is None or any(other != first for other in others):
        return "experts unless those of every layer are packed in one format"
    is_symmetric = first["format"] == "pack-quantized" and first["weights"]["symmetric"]
    is_by_row = first["format"] == "float-quantized" and first["weights"]["strategy"] == "channel"
    return None if is_symmetric or is_by_row else "experts in this format"
