"""What a quantized model is made of: the types of each role, and what stayed wide."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fewbits.io.hf_quantizer import narrowest
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.modules.parameters import Slot, slots
from fewbits.tensors.core.serialization import saved_bytes
from fewbits.tensors.products.general import describe_product
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.views import Stored


@dataclass
class Packed:
    """The tensors of one role that are stored and multiplied alike."""

    role: str
    format: Format
    compute: str | None  # None: only looked up, never multiplied
    accumulate: str | None
    kernel: str | None
    tensors: int = 0
    elements: int = 0
    bytes: int = 0


@dataclass
class Wide:
    """The tensors that were not quantized for one reason."""

    reason: str
    example: str
    tensors: int = 0
    elements: int = 0
    bytes: int = 0


def inventory(
    model: nn.Module, reasons: Mapping[str, str] | None = None
) -> tuple[list[Packed], list[Wide]]:
    """`reasons`: why some weights were left plain, by name."""
    packed: dict[object, Packed] = {}
    wide: dict[str, Wide] = {}
    for slot in slots(model):
        tensor = slot.parameter
        entry: Packed | Wide
        if isinstance(tensor, Tensor):
            facts = slot.role or "weights", tensor.format, *_arithmetic(slot, tensor)
            entry = packed.setdefault(facts, Packed(*facts))
            entry.bytes += saved_bytes(tensor._cell.encoded)
        else:
            reason = slot.obstacle or (reasons or {}).get(slot.name) or "the recipe keeps them"
            entry = wide.setdefault(reason, Wide(reason, slot.name))
            entry.bytes += narrowest(tensor.detach()).nbytes
        entry.tensors += 1
        entry.elements += tensor.numel()
    return sorted(packed.values(), key=lambda e: (e.role != "weights", -e.bytes)), [*wide.values()]


def _arithmetic(slot: Slot, weight: Tensor) -> tuple[str | None, str | None, str | None]:
    if not slot.is_multiplied:
        return None, None, None
    if slot.kind == "convolution":
        return str(as_dtype(weight.dtype)), "float32", "convolutions are decoded for torch's own"
    held, arithmetic = Stored(weight._cell.encoded, weight._view, weight._dtype), weight._arithmetic
    return str(arithmetic.compute or "float32"), *describe_product(held, arithmetic)


def held_bytes(model: nn.Module) -> int:
    """As saved, except that weights which could be packed count in the dtype that they run in."""
    packed, wide = inventory(model)
    plain = (s.parameter for s in slots(model) if s.role and not isinstance(s.parameter, Tensor))
    widened = sum(weight.nbytes - narrowest(weight.detach()).nbytes for weight in plain)
    return sum(entry.bytes for entry in packed) + sum(entry.bytes for entry in wide) + widened
