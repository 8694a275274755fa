"""The header of a GGUF file, from bytes and to bytes: its metadata, and its list of tensors.

The gguf package's reader trusts a damaged file and takes seconds over a vocabulary. Its writer
cannot copy another file's empty arrays, or tokens that are not UTF-8.
"""

import math
import struct
from collections.abc import Iterable, Mapping
from mmap import mmap
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType
from gguf import GGMLQuantizationType as Type

from fewbits.errors import InputError
from fewbits.utils.digests import digest_of
from fewbits.utils.limits import GGUF_ENTRIES, GGUF_ITEMS, GGUF_TEXT_BYTES, require_at_most

Entries = dict[str, bytes]  # each key's type and value, as the file stores them
_MAGIC, _VERSION = b"GGUF", 3
_UINT32, _STRING, _ARRAY = GGUFValueType.UINT32, GGUFValueType.STRING, GGUFValueType.ARRAY
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # struct's code for each type
# The type that llama.cpp reads for each of Python's. In an array, integers are signed.
_TYPES = {
    int: _UINT32, np.int32: GGUFValueType.INT32, float: GGUFValueType.FLOAT32,
    bool: GGUFValueType.BOOL, str: _STRING, list: _ARRAY, bytes: _ARRAY,
}  # fmt: skip
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in torch's order, so the last size is that of a row
    kind: Type
    offset: int  # from the start of the first tensor's data


def tensor_bytes(shape: tuple[int, ...], kind: Type, alignment: int = 1) -> int:
    """Returns the size of a tensor's data, padded to a multiple of `alignment`."""
    block, block_bytes = GGML_QUANT_SIZES[kind]
    size = math.prod(shape) // block * block_bytes
    return size + -size % alignment


def _identity(data: mmap | bytes, header_size: int) -> tuple[int, str]:
    """Returns all that a parsed header depends on."""
    return len(data), digest_of(memoryview(data)[:header_size])


class CutShortError(InputError):
    """The bytes end before the header does."""


class Header:
    """Parses the start of a file, and checks every count in it before relying on that.

    length: The size of the file, if `data` is only its start.
    """

    _last: ClassVar["Header | None"] = None

    @classmethod
    def of(cls, data: mmap | bytes) -> "Header":
        """Parses a header, or reuses the last one with a vocabulary, which a load opens often."""
        if (last := cls._last) and last.identity == _identity(data, last.size):
            return last
        if "tokenizer.ggml.tokens" in (header := cls(data)).values:
            cls._last = header
        return header

    def __init__(self, data: mmap | bytes, length: int | None = None) -> None:
        self._data, self._at, self._items = data, len(_MAGIC), 0
        if data[: self._at] != _MAGIC:
            raise InputError("it does not start as a GGUF file does")
        (version,) = self._numbers("I")
        if version and version % (1 << 16) == 0:
            raise InputError("it is big-endian")
        if not 2 <= version <= _VERSION:
            raise InputError(f"it is GGUF version {version}, and fewbits reads 2 and {_VERSION}")
        tensors, keys = self._numbers("Q", 2)
        require_at_most(tensors, GGUF_ENTRIES, "tensors")
        self.values: dict[str, Any] = {}
        self.entries: Entries = {}
        for _ in range(require_at_most(keys, GGUF_ENTRIES, "keys")):
            if (key := self._string()) in self.values:
                raise InputError(f"it has the key {key} twice")
            start, self.values[key] = self._at, self._value()
            self.entries[key] = data[start : self._at]
        self.tensors = [self._tensor() for _ in range(tensors)]
        self.alignment = size = self.values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(size) is not int or not 0 < size < 1 << 32 or size & size - 1:
            raise InputError(f"its general.alignment cannot be {size!r:.60}")
        self.size = self._at + -self._at % size
        self._check_offsets(length or len(data))
        self.identity = _identity(data, self.size)
        self._data = b""  # A header that is kept must not keep its file open.

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise CutShortError("it ends before its header says that it does; download it again")
        return self._data[start : self._at]

    def _numbers(self, code: str, count: int = 1) -> list[Any]:
        return [*struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))]

    def _string(self) -> str:
        size = require_at_most(self._numbers("Q")[0], GGUF_TEXT_BYTES, "bytes in a string")
        return self._take(size).decode()

    def _value(self) -> Any:
        if (kind := GGUFValueType(*self._numbers("I"))) != _ARRAY:
            return self._string() if kind == _STRING else self._numbers(_NUMBERS[kind])[0]
        kind, (count,) = GGUFValueType(*self._numbers("I")), self._numbers("Q")
        self._items = require_at_most(self._items + count, GGUF_ITEMS, "items in arrays")
        if kind == _ARRAY:
            raise InputError("it has an array of arrays")
        return self._strings(count) if kind == _STRING else self._numbers(_NUMBERS[kind], count)

    def _strings(self, count: int) -> list[str]:
        """Reads a vocabulary or its merges, which is most of the time that a header takes."""
        data, at, texts, length_at = self._data, self._at, [], _LENGTH.unpack_from
        limit = min(len(data), at + GGUF_TEXT_BYTES)
        for _ in range(count):
            if (start := at + 8) > limit or (at := start + length_at(data, at)[0]) > limit:
                raise CutShortError("it ends within an array of strings; download it again")
            texts.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return texts

    def _tensor(self) -> TensorInfo:
        name, (axes,) = self._string(), self._numbers("I")
        sizes = np.frombuffer(self._take(8 * axes), "<u8")[:5].tolist()  # Five are too many.
        (kind,), (offset,) = self._numbers("I"), self._numbers("Q")
        if kind not in GGML_QUANT_SIZES:
            raise InputError(f"{name} has type number {kind}; upgrade the gguf package")
        if not 0 < axes <= 4 or 0 in sizes or sizes[0] % GGML_QUANT_SIZES[kind][0]:
            raise InputError(f"{name} cannot have the sizes {sizes}")
        return TensorInfo(name, (*reversed(sizes),), Type(kind), offset)

    def _check_offsets(self, length: int) -> None:
        last, end = "", 0
        for name, shape, kind, offset in sorted(self.tensors, key=lambda each: each.offset):
            if offset < end:
                raise InputError(f"the bytes of {last} and {name} overlap")
            last, end = name, offset + tensor_bytes(shape, kind)
            if self.size + end > length:
                raise InputError(f"it ends before {name} does; download it again")
            if offset % self.alignment:
                raise InputError(f"the offset of {name} is not aligned")


def entries_for(values: Mapping[str, Any]) -> Entries:
    return {key: struct.pack("<I", _TYPES[type(x)]) + _encoded(x) for key, x in values.items()}


def _encoded(value: Any) -> bytes:
    if isinstance(value, str):
        return _LENGTH.pack(len(data := value.encode())) + data
    if isinstance(value, bytes):
        return struct.pack("<IQ", GGUFValueType.UINT8, len(value)) + value
    if not isinstance(value, list):
        return struct.pack(f"<{_NUMBERS[_TYPES[type(value)]]}", value)
    kind = GGUFValueType.get_type(value[0])
    if kind == _STRING:
        return struct.pack("<IQ", kind, len(value)) + b"".join(map(_encoded, value))
    return struct.pack(f"<IQ{len(value)}{_NUMBERS[kind]}", kind, len(value), *value)


def header_bytes(entries: Entries, tensors: Iterable[TensorInfo], alignment: int) -> bytes:
    """Returns all that precedes the first tensor's data."""
    infos = [
        _encoded(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        for name, shape, kind, offset in tensors
    ]
    counts = struct.pack("<IQQ", _VERSION, len(infos), len(entries))
    whole = b"".join([_MAGIC, counts, *(_encoded(key) + x for key, x in entries.items()), *infos])
    return whole + bytes(-len(whole) % alignment)
