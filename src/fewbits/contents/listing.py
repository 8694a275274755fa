"""What a checkpoint holds, as its headers say: each tensor, with the parts that scale it."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from fewbits.contents.fields import Array, Fields
from fewbits.errors import InputError
from fewbits.numeric.formats import Format

Fetch = Callable[[str], Array]  # reads a stored tensor by name
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class Part(NamedTuple):
    """Describes one of a tensor's scaling parts for `fewbits inspect`."""

    kind: str  # "scale", "zero point", "codebook" ...
    dtype: str
    where: str  # the ending of a stored tensor's name, or a phrase such as "each block"


@dataclass(frozen=True)
class Listed:
    """Describes a tensor as the model uses it, which may take several stored tensors."""

    name: str
    shape: tuple[int, ...]
    storage: str
    bytes: int
    granularity: str = "none"
    parts: tuple[Part, ...] = ()
    compute: str | None = None  # None where the file does not say
    accumulate: str | None = None
    activations: Format | None = None  # `compute` as a format, if fewbits can apply it
    read: Callable[[Fetch], Fields] | None = None  # None for a tensor that is not quantized
    refusal: str | None = None  # why it cannot be read

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Listing:
    kind: str  # "safetensors", "fewbits", "gptq", "gguf" ...
    tensors: list[Listed]
    notes: list[str] = field(default_factory=list)


def require_enough(model: Any, listing: Listing, source: object) -> None:
    """Raises if the files are far too small for a skeleton, by which memory is allocated."""
    held = sum(tensor.elements for tensor in listing.tensors)
    if (wanted := model.num_parameters()) > 2 * held:
        raise InputError(f"{source} holds {held:,} values, but its config calls for {wanted:,}")


def wrong_shape(name: str, found: Iterable[int], wanted: Iterable[int]) -> InputError:
    return InputError(f"{name} has shape {list(found)}, but the config says {list(wanted)}")


def positive(value: object, what: str) -> int:
    """Returns a size that a file gave, and raises unless it is a plausible positive integer."""
    if type(value) is not int or not 0 < value < 1 << 40:
        raise InputError(f"{what} cannot be {value!r}")
    return value
