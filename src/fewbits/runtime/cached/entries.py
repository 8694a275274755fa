"""One file of the cache: a prefix, a label, the nodes, and then the arrays, which are mapped.

Checking the arrays' digest would mean reading every weight. So an entry that is known to be whole
and on the disk gets a seal beside it, which holds its size, its inode and its times. Any write
changes those, and an entry whose seal does not match is checked in full before it is used.
"""

import json
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from fewbits.kernels import _core
from fewbits.runtime.cached.model import CompiledModel
from fewbits.runtime.cached.nodes import Flattened, restored
from fewbits.runtime.steps import Array
from fewbits.utils.files import file_stamp

_MAGIC = b"fewbits1"  # It changes with the prefix or the label, which every release reads.
# The magic, the bytes of the label and of the nodes, the digest of both, and that of the arrays.
_PREFIX = struct.Struct("<8s4Q")
_HUGE_PAGE = 1 << 21
_PAGE = 4096


class DamagedError(Exception):
    """An entry is not as it was written."""


class Label(NamedTuple):
    """What an entry was made from."""

    source: str
    options: str
    stamp: str  # a digest of the source's files and of the code
    is_offline: bool  # whether the hub could not be asked for files that its cache lacked


def seal_of(path: Path) -> Path:
    """Returns the path of an entry's seal, whose own time is that of the entry's last use."""
    return path.with_suffix(".seal")


def private(path: str, flags: int) -> int:
    """Is an opener that lets only the owner read a new file."""
    return os.open(path, flags, 0o600)


def _start_of_arrays(header_bytes: int) -> int:
    return -(-(_PREFIX.size + header_bytes) // _PAGE) * _PAGE


class NewEntry:
    """A model that is ready to be written. The constructor raises if it is not plain data."""

    def __init__(self, label: Label, model: CompiledModel) -> None:
        self._flat = Flattened(model)
        texts = (json.dumps(x, separators=(",", ":")) for x in (label, self._flat.nodes))
        self._texts = [*map(str.encode, texts)]
        self._start = _start_of_arrays(sum(map(len, self._texts)))
        self.nbytes = self._start + self._flat.nbytes

    def write(self, path: Path) -> None:
        header, digest = b"".join(self._texts), xxhash.xxh3_64()
        with open(path, "xb", opener=private) as file:
            for block in self._blocks(header):
                digest.update(block[max(0, self._start - file.tell()) :].data)
                file.write(block.data)
            digests = xxhash.xxh3_64_intdigest(header), digest.intdigest()
            file.seek(0)
            file.write(_PREFIX.pack(_MAGIC, *map(len, self._texts), *digests))

    def _blocks(self, header: bytes) -> Iterator[Array]:
        """Yields the file a huge page at a time, so that the page cache holds it in those."""
        pieces = {_PREFIX.size: np.frombuffer(header, np.uint8)}
        pieces |= {self._start + offset: x for offset, x in self._flat.arrays.items()}
        block, first = np.zeros(_HUGE_PAGE, np.uint8), 0
        for offset, array in {**pieces, self.nbytes: block[:0]}.items():
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            while offset + len(data) >= first + _HUGE_PAGE:
                count = max(0, first + _HUGE_PAGE - offset)
                block[_HUGE_PAGE - count :] = data[:count]
                data, offset = data[count:], offset + count
                yield block
                first += _HUGE_PAGE
                block.fill(0)
            block[offset - first : offset - first + len(data)] = data
        yield block[: self.nbytes - first]


class Entry:
    """An open entry, whose label and nodes have been checked."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._stat = file, os.fstat(file.fileno())
        self.nbytes = self._stat.st_size
        prefix = file.read(_PREFIX.size).ljust(_PREFIX.size)
        magic, label_bytes, node_bytes, digest, self._digest = _PREFIX.unpack(prefix)
        self._start = _start_of_arrays(label_bytes + node_bytes)
        if magic != _MAGIC or self._start > self.nbytes:
            raise DamagedError
        if xxhash.xxh3_64_intdigest(header := file.read(label_bytes + node_bytes)) != digest:
            raise DamagedError
        self.label, self._nodes = Label(*json.loads(header[:label_bytes])), header[label_bytes:]

    def mapped(self, path: Path, kernels: _core.Kernels, is_new: bool = False) -> CompiledModel:
        """Returns the model, without reading its arrays if they are sealed or were just written."""
        data = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):  # Only Linux has huge pages for files.
            data.madvise(mmap.MADV_HUGEPAGE)
        arrays, seal = memoryview(data)[self._start :], repr(file_stamp(self._stat)).encode()
        is_sealed = False
        with suppress(OSError):  # The folder may be read-only.
            is_sealed = seal_of(path).read_bytes() == seal
            os.utime(seal_of(path))
        if not is_sealed:
            if not is_new and xxhash.xxh3_64_intdigest(arrays) != self._digest:
                raise DamagedError
            # The first token need not wait for the disk.
            Thread(target=_seal, args=(path, seal), name="fewbits cache").start()
        model: CompiledModel = restored(json.loads(self._nodes), arrays, kernels)
        return model


def _seal(path: Path, seal: bytes) -> None:
    with suppress(OSError), path.open("r+b") as file:  # Without a seal, it is checked again.
        os.fsync(file.fileno())
        with open(seal_of(path), "wb", opener=private) as sealed:
            sealed.write(seal)
