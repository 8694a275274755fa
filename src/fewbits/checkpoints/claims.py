"""The tensors in the headers of a safetensors checkpoint, of which each format claims its own."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from fewbits.contents.listing import Fetch
from fewbits.errors import InputError

Settings = Mapping[str, Any]  # a config's quantization_config
FLOATS = "float16", "bfloat16", "float32"


class Entry(NamedTuple):
    """Describes a tensor as the file stores it."""

    dtype: str
    shape: tuple[int, ...]
    bytes: int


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


def grouped(group: int, cols: int) -> str:
    """Returns the granularity for groups of this size in rows of `cols` elements."""
    return "channel" if group >= cols else f"g{group}"
