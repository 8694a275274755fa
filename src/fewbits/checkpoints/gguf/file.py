"""Opening a GGUF file that may be damaged. The gguf library's reader trusts every count."""

import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField

from fewbits.checkpoints.fields import Array, numpy_dtype
from fewbits.checkpoints.gguf import blocks
from fewbits.checkpoints.listing import Listing
from fewbits.errors import InputError
from fewbits.utils.limits import GGUF_ENTRIES, GGUF_ITEMS, GGUF_TEXT_BYTES, require_at_most

_NEWEST = 3


class _Reader(GGUFReader):
    """It also reads an array in one step, where the library takes seconds over a vocabulary."""

    _items = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise InputError("it ends before its header says that it does; download it again")
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        require_at_most(self._get(offset, np.uint64)[0], GGUF_TEXT_BYTES, "bytes in a string")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        self.data = np.asarray(self.data)  # type: ignore[assignment]  # which slices faster
        require_at_most(self.fields["GGUF.tensor_count"].contents(), GGUF_ENTRIES, "tensors")
        return super()._build_fields(offs, require_at_most(count, GGUF_ENTRIES, "keys"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        self._items = require_at_most(self._items + count, GGUF_ITEMS, "items in arrays")
        if kind == GGUFValueType.ARRAY:
            raise InputError("it has an array of arrays")
        if kind != GGUFValueType.STRING:
            items = self._get(at, self.gguf_scalar_to_np[kind], count)
            return 12 + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]
        data, texts, length = self.data.data, [], struct.Struct("<Q")
        for _ in range(count):
            start = at + length.size
            at = start + (length.unpack_from(data, at)[0] if start <= len(data) else 0)
            if at > len(data) or at - orig_offs > GGUF_TEXT_BYTES:
                raise InputError("it ends within an array of strings; download it again")
            texts.append(str(data[start:at], "utf-8", "replace"))
        return at - orig_offs, [np.array(texts, object)], [0], [GGUFValueType.ARRAY, kind]

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        sizes, kind, offset = field.parts[3][:5].tolist(), field.parts[4][0], field.parts[5][0]
        if kind not in GGML_QUANT_SIZES:
            raise InputError(f"{field.name} has type number {kind}; upgrade the gguf package")
        block, size = GGML_QUANT_SIZES[kind]
        if not 0 < len(sizes) <= 4 or 0 in sizes or sizes[0] % block:
            raise InputError(f"{field.name} cannot have the sizes {sizes}")
        if int(offset) + math.prod(sizes) // block * size > len(self.data):
            raise InputError(f"it ends before {field.name} does; download it again")
        return field


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            _check_start(path)
            reader = _Reader(path)
            self.values: dict[str, Any] = {k: _value(v) for k, v in reader.fields.items()}
            _check_places(reader)
        except (ValueError, KeyError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.listing = Listing("gguf", [*map(blocks.listed, reader.tensors)])

    def fetch(self, name: str) -> Array:
        """A float's values, or else the rows of blocks."""
        tensor = self._tensors[name]
        return tensor.data.view(numpy_dtype(blocks.PLAIN.get(tensor.tensor_type, "uint8")))


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        magic, version = file.read(4), int.from_bytes(file.read(4), "little")
    if magic != b"GGUF":
        raise InputError("it does not start as a GGUF file does")
    if version and version % (1 << 16) == 0:
        raise InputError("it is big-endian")
    if not 2 <= version <= _NEWEST:
        raise InputError(f"it is GGUF version {version}, and fewbits reads 2 and {_NEWEST}")


def _value(field: ReaderField) -> Any:
    return field.parts[-1].tolist() if field.types[0] == GGUFValueType.ARRAY else field.contents()


def _check_places(reader: GGUFReader) -> None:
    for first, second in pairwise(sorted(reader.tensors, key=lambda each: each.data_offset)):
        if first.data_offset + first.n_bytes > second.data_offset:
            raise InputError(f"the bytes of {first.name} and {second.name} overlap")
    for tensor in reader.tensors:
        if tensor.data_offset % int(reader.alignment):
            raise InputError(f"the offset of {tensor.name} is not aligned")
