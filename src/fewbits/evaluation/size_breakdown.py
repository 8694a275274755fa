"""What a quantized model is made of: the types of each role, and what stayed wide."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from fewbits.checkpoints.native import narrowest
from fewbits.modules.parameters import ParameterRef, parameter_refs
from fewbits.numeric.formats import Format
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.serialization import saved_bytes
from fewbits.tensors.core.tensor import Tensor, stored
from fewbits.tensors.core.views import Stored
from fewbits.tensors.core.weights import arithmetic_of, storage_of
from fewbits.tensors.products.general import describe_product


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
    for ref in parameter_refs(model):
        tensor = ref.parameter
        entry: Packed | Wide
        if isinstance(tensor, Tensor):
            facts = ref.role or "weights", tensor.format, *_arithmetic(ref, tensor)
            entry = packed.setdefault(facts, Packed(*facts))
            entry.bytes += saved_bytes(storage_of(tensor))
        else:
            reason = ref.obstacle or (reasons or {}).get(ref.name) or "the recipe keeps them"
            entry = wide.setdefault(reason, Wide(reason, ref.name))
            entry.bytes += narrowest(tensor.detach()).nbytes
        entry.tensors += 1
        entry.elements += tensor.numel()
    return sorted(packed.values(), key=lambda e: (e.role != "weights", -e.bytes)), [*wide.values()]


def _arithmetic(ref: ParameterRef, weight: Tensor) -> tuple[str | None, str | None, str | None]:
    if not ref.is_multiplied:
        return None, None, None
    if ref.kind == "convolution":
        return str(as_dtype(weight.dtype)), "float32", "convolutions are decoded for torch's own"
    held, arithmetic = stored(weight), arithmetic_of(weight)
    assert isinstance(held, Stored)
    return str(arithmetic.compute or "float32"), *describe_product(held, arithmetic)


def held_bytes(model: nn.Module) -> int:
    """As saved, except that weights which could be packed count in the dtype that they run in."""
    packed, wide = inventory(model)
    plain = (
        s.parameter for s in parameter_refs(model) if s.role and not isinstance(s.parameter, Tensor)
    )
    widened = sum(weight.nbytes - narrowest(weight.detach()).nbytes for weight in plain)
    return sum(entry.bytes for entry in packed) + sum(entry.bytes for entry in wide) + widened
