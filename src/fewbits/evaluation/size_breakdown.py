"""Breaks a quantized model's size down by role and format, and lists what was not quantized."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fewbits.checkpoints.native import narrowest
from fewbits.modules.carried import carried_of
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.arithmetic import PLAIN
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.serialization import saved_bytes
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import arithmetic_of, storage_of
from fewbits.tensors.products.plan import plan_of

CARRIED = "carried"  # the role of the tensors that the model's class does not use
_CARRIED_REASON = "carried from the checkpoint as it was"


@dataclass
class Packed:
    """The tensors of one role that are stored and multiplied alike."""

    role: str
    format: Format
    compute: str | None  # None for a table that is only looked up
    accumulate: str | None
    kernel: str | None
    tensors: int = 0
    elements: int = 0
    bytes: int = 0


@dataclass
class Wide:
    """The tensors that were all left unquantized for the same reason."""

    reason: str
    example: str
    tensors: int = 0
    elements: int = 0
    bytes: int = 0


def inventory(
    model: nn.Module, reasons: Mapping[str, str] | None = None
) -> tuple[list[Packed], list[Wide]]:
    """Totals a model's packed and its plain tensors, in groups that a report shows as rows.

    reasons: why some weights were left plain, by parameter name.
    """
    packed: dict[object, Packed] = {}
    wide: dict[str, Wide] = {}
    refs = {ref.name: ref for ref in parameter_refs(model)}
    tensors = {name: ref.parameter for name, ref in refs.items()} | dict(carried_of(model))
    for name, tensor in tensors.items():
        entry: Packed | Wide
        ref = refs.get(name)
        if isinstance(tensor, Tensor):
            role = (ref.role or "weights") if ref else CARRIED
            facts = role, tensor.format, *_describe_product(ref, tensor)
            entry = packed.setdefault(facts, Packed(*facts))
            entry.bytes += saved_bytes(storage_of(tensor))
        else:
            reason = ref.obstacle or (reasons or {}).get(name) if ref else _CARRIED_REASON
            reason = reason or "the recipe keeps them"
            entry = wide.setdefault(reason, Wide(reason, name))
            entry.bytes += narrowest(tensor.detach()).nbytes
        entry.tensors += 1
        entry.elements += tensor.numel()
    return sorted(packed.values(), key=lambda e: (e.role != "weights", -e.bytes)), [*wide.values()]


def _describe_product(
    ref: ParameterRef | None, weight: Tensor
) -> tuple[str | None, str | None, str | None]:
    """Returns the names of a weight's compute type, its accumulation type and its kernel."""
    if not (ref and ref.is_multiplied):
        return None, None, None
    if ref.kind == "convolution" or (ref.kind == "recurrent" and arithmetic_of(weight) is PLAIN):
        layers = "convolutions" if ref.kind == "convolution" else "recurrent layers"
        return str(as_dtype(weight.dtype)), "float32", f"{layers} are decoded for torch's own"
    plan = plan_of(weight)
    return str(plan.arithmetic.compute or "float32"), plan.forward.sums, plan.forward.name


def element_count(model: nn.Module) -> int:
    """Returns the number of values in a model's parameters and its carried tensors."""
    return sum(each.numel() for each in (*model.parameters(), *carried_of(model).values()))


def held_bytes(model: nn.Module) -> int:
    """Returns the saved size, but counts unquantized weights in the dtype that they run in."""
    packed, wide = inventory(model)
    weights = (ref.parameter for ref in parameter_refs(model) if ref.role)
    plain = (weight for weight in weights if not isinstance(weight, Tensor))
    widened = sum(weight.nbytes - narrowest(weight.detach()).nbytes for weight in plain)
    return sum(entry.bytes for entry in packed) + sum(entry.bytes for entry in wide) + widened
