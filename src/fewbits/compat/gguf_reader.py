"""A GGUF reader that checks every count, made by overriding private methods of gguf's reader.

tests/compat/test_gguf_reader.py checks each method that is overridden.
"""

import math
import struct
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderField

from fewbits.errors import InputError
from fewbits.utils.limits import GGUF_ENTRIES, GGUF_ITEMS, GGUF_TEXT_BYTES, require_at_most

_ARRAY_HEADER = 12  # bytes: the items' type as uint32, and their count as uint64


class CheckedReader(GGUFReader):
    """Refuses a damaged file, where the library's reader would trust it.

    It also reads an array in one step, where the library takes seconds over a vocabulary.
    """

    _items = 0  # in all the arrays read so far

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise InputError("it ends before its header says that it does; download it again")
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> Any:
        require_at_most(self._get(offset, np.uint64)[0], GGUF_TEXT_BYTES, "bytes in a string")
        return super()._get_str(offset)

    def _build_fields(self, offs: int, count: int) -> int:
        # A plain array slices faster than a memory map.
        self.data = np.asarray(self.data)  # type: ignore[assignment]
        require_at_most(self.fields["GGUF.tensor_count"].contents(), GGUF_ENTRIES, "tensors")
        end = super()._build_fields(offs, require_at_most(count, GGUF_ENTRIES, "keys"))
        self._metadata = range(offs, end)
        return end

    @property
    def entries(self) -> dict[str, bytes]:
        """The stored bytes of each metadata entry, by its key."""
        stored = [field for field in self.fields.values() if field.offset in self._metadata]
        ends = [*(field.offset for field in stored), self._metadata.stop][1:]
        spans = zip(stored, ends, strict=True)
        return {field.name: self.data[field.offset : end].tobytes() for field, end in spans}

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + _ARRAY_HEADER
        self._items = require_at_most(self._items + count, GGUF_ITEMS, "items in arrays")
        if kind == GGUFValueType.ARRAY:
            raise InputError("it has an array of arrays")
        if kind != GGUFValueType.STRING:
            items = self._get(at, self.gguf_scalar_to_np[kind], count)
            return _ARRAY_HEADER + items.nbytes, [items], [0], [GGUFValueType.ARRAY, kind]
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
        # A tensor has at most four axes, so a fifth size is enough to refuse it.
        sizes, kind, offset = field.parts[3][:5].tolist(), field.parts[4][0], field.parts[5][0]
        if kind not in GGML_QUANT_SIZES:
            raise InputError(f"{field.name} has type number {kind}; upgrade the gguf package")
        block, size = GGML_QUANT_SIZES[kind]
        if not 0 < len(sizes) <= 4 or 0 in sizes or sizes[0] % block:
            raise InputError(f"{field.name} cannot have the sizes {sizes}")
        if int(offset) + math.prod(sizes) // block * size > len(self.data):
            raise InputError(f"it ends before {field.name} does; download it again")
        return field


def value_of(field: ReaderField) -> Any:
    """Returns a metadata value that `CheckedReader` read, as a Python number, string or list."""
    return field.parts[-1].tolist() if field.types[0] == GGUFValueType.ARRAY else field.contents()
