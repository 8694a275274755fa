"""Opens a GGUF file that may be damaged, or split into several parts."""

import copy
import mmap
import re
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewbits.contents.fields import Array, numpy_dtype
from fewbits.contents.listing import Listing
from fewbits.errors import InputError
from fewbits.gguf.file import blocks, digests
from fewbits.gguf.file.header import CutShortError, Header, tensor_bytes
from fewbits.utils.limits import GGUF_TEXT_BYTES
from fewbits.utils.schemas import check_keys

_NUMBER, _PARTS, _TENSORS = "split.no", "split.count", "split.tensors.count"
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_HUGE_PAGE = 1 << 21  # Reading one byte may map this many around it.
_FIRST_READ = 1 << 20  # of a remote file. A header with a vocabulary takes a few times this.

# Given a file, a start and a count, it returns those bytes and the size of the file.
Remote = Callable[[Path, int, int], tuple[bytes, int]]


class _Part(NamedTuple):
    path: Path
    header: Header
    data: mmap.mmap | bytes | Remote

    def bytes_at(self, offset: int, count: int) -> Array:
        """Returns some of the tensors' bytes, which stay resident only while the array is used."""
        start = self.header.size + offset
        if callable(self.data):
            return np.frombuffer(self.data(self.path, start, count)[0], np.uint8)
        stored = np.frombuffer(self.data, np.uint8, count, start)
        if isinstance(self.data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            first, end = start - start % _HUGE_PAGE, start + count + -(start + count) % _HUGE_PAGE
            weakref.finalize(stored, self.data.madvise, mmap.MADV_DONTNEED, first, end - first)
        return stored


class GgufFile:
    """An open GGUF file, with its metadata in `values` and its tensors in `listing`.

    Any part of a split file opens the whole, whose parts are `paths`. `values` lacks the keys
    that describe the split, and `entries` has the same keys with their very bytes.

    remote: Reads a file that is not on disk. Only its header is read until a tensor is fetched.
    """

    projector: "GgufFile | None" = None
    doubt: str | None = None  # why it has no projector, or why that may be another model's

    def __init__(self, path: str | PathLike[str], remote: Remote | None = None) -> None:
        self.path = Path(path)
        parts = _all_parts(_open(self.path, remote), remote)
        self.paths, first = [part.path for part in parts], parts[0].header
        self.values = {k: x for k, x in first.values.items() if not k.startswith("split.")}
        self.entries, self.alignment = {k: first.entries[k] for k in self.values}, first.alignment
        self.architecture = str(self.values.get("general.architecture"))
        self._homes = _homes_of(parts)
        self._tensors = {tensor.name: tensor for part in parts for tensor in part.header.tensors}
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.kinds = {name: tensor.kind for name, tensor in self._tensors.items()}
        self.listing = Listing("gguf", [*map(blocks.listed, self._tensors.values())])

    def with_projector(self, projector: "GgufFile | None", doubt: str | None = None) -> "GgufFile":
        """Returns a copy whose `paths`, `listing` and `fetch` cover a projector's file too."""
        both = copy.copy(self)
        both.projector, both.doubt = projector, doubt
        if projector:
            both.paths = self.paths + projector.paths
            both.listing = Listing("gguf", self.listing.tensors + projector.listing.tensors)
        return both

    def fetch(self, name: str) -> Array:
        """Returns a plain tensor's values, or a quantized tensor's rows of blocks as bytes."""
        if self.projector and name not in self._tensors:
            return self.projector.fetch(name)
        _, shape, kind, offset = self._tensors[name]
        stored = self._homes[name].bytes_at(offset, tensor_bytes(shape, kind))
        return stored.view(numpy_dtype(blocks.PLAIN.get(kind, "uint8"))).reshape(*shape[:-1], -1)

    def verify(self) -> None:
        """Raises if the tensors that fewbits wrote have changed, and warns of any `doubt`."""
        if self.doubt:
            warnings.warn(self.doubt, stacklevel=1)
        if self.projector:
            self.projector.verify()
        if digests.is_damaged(self.values, self.kinds, self.fetch):
            raise InputError(
                f"{self.path} is damaged: its tensors are not those that fewbits wrote. Copy or "
                f"write it again; if you changed them on purpose, remove its key {digests.DATA}"
            )


def _open(path: Path, remote: Remote | None) -> _Part:
    try:
        data = remote or _mapped(path)
        header = _remote_header(partial(data, path)) if callable(data) else Header.of(data)
        check_keys(header.values, dict.fromkeys((_NUMBER, _PARTS, _TENSORS), int))
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    return _Part(path, header, data)


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""


def _remote_header(read: Callable[[int, int], tuple[bytes, int]]) -> Header:
    """Reads twice as much each time, since a header does not say how long it is."""
    data = b""
    while True:
        more, size = read(len(data), len(data) or _FIRST_READ)
        try:
            return Header(data := data + more, size)
        except CutShortError:
            if not more or len(data) >= min(size, 2 * GGUF_TEXT_BYTES):
                raise


def _all_parts(given: _Part, remote: Remote | None) -> list[_Part]:
    """Opens the other parts, which are found by their names as llama.cpp finds them."""
    count = given.header.values.get(_PARTS, 0)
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
        if not (remote or path.is_file()):
            raise InputError(f"{path} is missing; put all {count} parts in one folder")
        parts.append(part := given if path == given.path else _open(path, remote))
        values, first = part.header.values, parts[0].header.values
        if any(values.get(key) != first.get(key) for key in (_PARTS, _TENSORS)):
            raise InputError(
                f"{path} and {parts[0].path.name} are not parts of one file; download them again"
            )
        if (claimed := values.get(_NUMBER, -1) + 1) != number:
            holds = f"holds part {claimed}" if claimed else "has no part's number"
            raise InputError(f"{path} {holds}, and should be part {number}; download it again")
    return parts


def _homes_of(parts: list[_Part]) -> dict[str, _Part]:
    """Finds each tensor's part, and raises unless each of the file's tensors is there once."""
    homes: dict[str, _Part] = {}
    for part in parts:
        for name, *_ in part.header.tensors:
            if homes.get(name) is part:
                raise InputError(f"cannot read {part.path}: it has the tensor {name} twice")
            if (home := homes.setdefault(name, part)) is not part:
                raise InputError(
                    f"{part.path} and {home.path.name} both hold {name}, so they are not parts "
                    "of one file; download them again"
                )
    wanted = parts[0].header.values.get(_TENSORS, len(homes))
    if len(parts) > 1 and wanted != len(homes):
        counts = ", ".join(f"{len(part.header.tensors)} in {part.path.name}" for part in parts)
        raise InputError(
            f"the parts of {parts[0].path} should hold {wanted} tensors, but there are {counts}; "
            "one is of another file, so download them again"
        )
    return homes
