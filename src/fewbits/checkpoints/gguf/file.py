"""Opens a GGUF file that may be damaged."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from fewbits.checkpoints.fields import Array, numpy_dtype
from fewbits.checkpoints.gguf import blocks
from fewbits.checkpoints.listing import Listing
from fewbits.compat.gguf_reader import CheckedReader, value_of
from fewbits.errors import InputError

_NEWEST = 3  # the latest version of GGUF that fewbits reads


class GgufFile:
    """An open GGUF file, with its metadata in `values` and its tensors in `listing`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            _check_start(path)
            reader = CheckedReader(path)
            self.values: dict[str, Any] = {k: value_of(v) for k, v in reader.fields.items()}
            _check_offsets(reader)
        except (ValueError, KeyError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.listing = Listing("gguf", [*map(blocks.listed, reader.tensors)])

    def fetch(self, name: str) -> Array:
        """Returns a plain tensor's values, or a quantized tensor's rows of blocks as bytes."""
        tensor = self._tensors[name]
        return tensor.data.view(numpy_dtype(blocks.PLAIN.get(tensor.tensor_type, "uint8")))


def _check_start(path: Path) -> None:
    """Raises unless the file starts as little-endian GGUF of a known version."""
    with path.open("rb") as file:
        magic, version = file.read(4), int.from_bytes(file.read(4), "little")
    if magic != b"GGUF":
        raise InputError("it does not start as a GGUF file does")
    if version and version % (1 << 16) == 0:
        raise InputError("it is big-endian")
    if not 2 <= version <= _NEWEST:
        raise InputError(f"it is GGUF version {version}, and fewbits reads 2 and {_NEWEST}")


def _check_offsets(reader: CheckedReader) -> None:
    """Raises if tensors overlap, or if one is not aligned."""
    for first, second in pairwise(sorted(reader.tensors, key=lambda each: each.data_offset)):
        if first.data_offset + first.n_bytes > second.data_offset:
            raise InputError(f"the bytes of {first.name} and {second.name} overlap")
    for tensor in reader.tensors:
        if tensor.data_offset % int(reader.alignment):
            raise InputError(f"the offset of {tensor.name} is not aligned")
