"""Opens a GGUF file that may be damaged, or split into several parts."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType, ReaderTensor

from fewbits.compat.gguf_reader import CheckedReader, value_of
from fewbits.contents.fields import Array, numpy_dtype
from fewbits.contents.listing import Listing
from fewbits.errors import InputError
from fewbits.gguf.file import blocks, digests

_NEWEST = 3  # the latest version of GGUF that fewbits reads
_NUMBER, _PARTS, _TENSORS = "split.no", "split.count", "split.tensors.count"
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class _Part(NamedTuple):
    path: Path
    reader: CheckedReader
    values: dict[str, Any]


class GgufFile:
    """An open GGUF file, with its metadata in `values` and its tensors in `listing`.

    Any part of a split file opens the whole, whose parts are `paths`. `values` lacks the keys
    that describe the split.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        parts = _all_parts(_open(path))
        self.paths = [part.path for part in parts]
        self.values = {k: v for k, v in parts[0].values.items() if not k.startswith("split.")}
        self.alignment, self._first = int(parts[0].reader.alignment), parts[0].reader
        self._tensors = _tensors_of(parts)
        self.listing = Listing("gguf", [*map(blocks.listed, self._tensors.values())])

    def fetch(self, name: str) -> Array:
        """Returns a plain tensor's values, or a quantized tensor's rows of blocks as bytes."""
        tensor = self._tensors[name]
        return tensor.data.view(numpy_dtype(blocks.PLAIN.get(tensor.tensor_type, "uint8")))

    def kind(self, name: str) -> GGMLQuantizationType:
        return self._tensors[name].tensor_type

    def verify(self) -> None:
        """Reads all the tensors of a file that fewbits wrote, and raises if they have changed."""
        if digests.is_damaged(self.values, {x: self.kind(x) for x in self._tensors}, self.fetch):
            raise InputError(
                f"{self.path} is damaged: its tensors are not those that fewbits wrote. Copy or "
                f"write it again; if you changed them on purpose, remove its key {digests.DATA}"
            )

    def entries(self) -> dict[str, bytes]:
        """Returns each key of `values` with its entry's very bytes: the key, type and value."""
        return {key: data for key, data in self._first.entries.items() if key in self.values}


def _open(path: Path) -> _Part:
    try:
        _check_start(path)
        reader = CheckedReader(path)
        values = {key: value_of(field) for key, field in reader.fields.items()}
        _check_offsets(reader)
        for key in _NUMBER, _PARTS, _TENSORS:
            if type(values.get(key, 0)) is not int:
                raise InputError(f"its {key} is not a whole number")
    except (ValueError, KeyError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    return _Part(path, reader, values)


def _all_parts(given: _Part) -> list[_Part]:
    """Opens the other parts, which are found by their names as llama.cpp finds them."""
    count = given.values.get(_PARTS, 0)
    if count <= 1:  # Merging leaves a count of 0.
        return [given]
    named = _PART_NAME.fullmatch(given.path.name)
    if not named or int(named[3]) != count or not 1 <= int(named[2]) <= count:
        raise InputError(
            f"{given.path} is one of {count} parts, and its name does not lead to the others; "
            f"name them NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = []
    for number in range(1, count + 1):
        path = given.path.with_name(f"{named[1]}-{number:05}-of-{count:05}{named[4]}")
        if not path.is_file():
            raise InputError(f"{path} is missing; put all {count} parts in one folder")
        parts.append(part := given if path == given.path else _open(path))
        if any(part.values.get(key) != parts[0].values.get(key) for key in (_PARTS, _TENSORS)):
            raise InputError(
                f"{path} and {parts[0].path.name} are not parts of one file; download them again"
            )
        if (claimed := part.values.get(_NUMBER, -1) + 1) != number:
            holds = f"holds part {claimed}" if claimed else "has no part's number"
            raise InputError(f"{path} {holds}, and should be part {number}; download it again")
    return parts


def _tensors_of(parts: list[_Part]) -> dict[str, ReaderTensor]:
    """Gathers the parts' tensors, and raises unless each of the file's is there once."""
    tensors, homes = {}, dict[str, Path]()
    for part in parts:
        for tensor in part.reader.tensors:
            if (home := homes.setdefault(tensor.name, part.path)) != part.path:
                raise InputError(
                    f"{part.path} and {home.name} both hold {tensor.name}, so they are not parts "
                    "of one file; download them again"
                )
            tensors[tensor.name] = tensor
    if len(parts) > 1 and (wanted := parts[0].values.get(_TENSORS, len(tensors))) != len(tensors):
        counts = ", ".join(f"{len(part.reader.tensors)} in {part.path.name}" for part in parts)
        raise InputError(
            f"the parts of {parts[0].path} should hold {wanted} tensors, but there are {counts}; "
            "one is of another file, so download them again"
        )
    return tensors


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
