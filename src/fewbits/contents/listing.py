"""What a checkpoint holds, as its headers say: each tensor, with the parts that scale it."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fewbits.contents.fields import Array, Fields
from fewbits.errors import InputError
from fewbits.numeric.formats import Format

Fetch = Callable[[str], Array]  # reads a stored tensor by name
Settings = Mapping[str, Any]  # a config's quantization_config
FLOATS = "float16", "bfloat16", "float32"


class Entry(NamedTuple):
    """Describes a tensor as the file stores it."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int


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
    """Holds a checkpoint's kind, its tensors, and remarks for the user."""

    kind: str  # "safetensors", "fewbits", "gptq", "gguf" ...
    tensors: list[Listed]
    notes: list[str] = field(default_factory=list)


class Header:
    """Tracks the stored tensors that no format has claimed yet.

    `peek` reads a tiny tensor that describes another. It is None for a model on the hub.
    """

    def __init__(self, entries: Mapping[str, Entry], peek: Fetch | None = None) -> None:
        self.left, self.peek, self._taken = dict(entries), peek, 0

    def stems(self, ending: str) -> list[str]:
        """Returns the unclaimed names that have this ending, without it."""
        return [name.removesuffix(ending) for name in self.left if name.endswith(ending)]

    def take(
        self,
        name: str,
        dtypes: Collection[str] | None = None,
        shape: tuple[int | None, ...] | None = None,
    ) -> Entry:
        """Claims a tensor, and checks its dtype and shape. None in `shape` is any size but 0."""
        if name not in self.left:
            raise InputError(f"{name} is missing")
        entry = self.left.pop(name)
        if dtypes is not None and entry.dtype not in dtypes:
            raise InputError(f"{name} should be {' or '.join(dtypes)}, but is {entry.dtype}")
        sizes = zip(entry.shape, shape or (), strict=False)
        fits = all(size == wanted or (size and wanted is None) for size, wanted in sizes)
        if shape is not None and not (fits and len(shape) == len(entry.shape)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(f"{name} should have shape [{wanted}], but has {list(entry.shape)}")
        self._taken += entry.bytes
        return entry

    def taken_bytes(self) -> int:
        """Returns the size of the tensors that were claimed since the last call."""
        taken, self._taken = self._taken, 0
        return taken


def require_enough(model: Any, listing: Listing, source: object) -> None:
    """Raises if the files are far too small for a skeleton, by which memory is allocated."""
    held = sum(tensor.elements for tensor in listing.tensors)
    if (wanted := model.num_parameters()) > 2 * held:
        raise InputError(f"{source} holds {held:,} values, but its config calls for {wanted:,}")


def wrong_shape(name: str, found: Iterable[int], wanted: Iterable[int]) -> InputError:
    return InputError(f"{name} has shape {list(found)}, but the config says {list(wanted)}")


def grouped(group: int, cols: int) -> str:
    """Returns the granularity for groups of this size in rows of `cols` elements."""
    return "channel" if group >= cols else f"g{group}"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def positive(value: object, what: str) -> int:
    """Returns a size that a file gave, and raises unless it is a plausible positive integer."""
    if type(value) is not int or not 0 < value < 1 << 40:
        raise InputError(f"{what} cannot be {value!r}")
    return value
