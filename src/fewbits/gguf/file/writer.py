"""Writes a GGUF file one tensor at a time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGUF_DEFAULT_ALIGNMENT, LlamaFileType
from gguf import GGMLQuantizationType as Type

from fewbits.contents.fields import Array
from fewbits.gguf.file import digests
from fewbits.gguf.file.header import Entries, TensorInfo, entries_for, header_bytes, tensor_bytes
from fewbits.utils.digests import digest_of

FILE_TYPE, VERSION = "general.file_type", {digests.VERSION: GGML_QUANT_VERSION}
# About how many bits a weight each of llama.cpp's file types takes in a model's layers.
_BITS = {
    "Q2_K": 2.9, "Q3_K_S": 3.44, "Q3_K_M": 3.8, "Q3_K_L": 4.1, "IQ4_XS": 4.27, "Q4_K_S": 4.53,
    "Q4_K_M": 4.8, "Q5_K_S": 5.5, "Q5_K_M": 5.65, "Q6_K": 6.56, "Q8_0": 8.5,
}  # fmt: skip
_NAMED_BY_TYPE = {Type.F32: "ALL_F32", Type.MXFP4: "MOSTLY_MXFP4_MOE"}
_MOST = 0.8  # A file takes the name of a type that has this share of its layers' weights.


@dataclass(frozen=True)
class Writer:
    """Writes a file of this metadata, and adds its file type and its digests."""

    entries: Entries
    shapes: Mapping[str, tuple[int, ...]]  # by GGUF's names, in the order of the file
    alignment: int = GGUF_DEFAULT_ALIGNMENT

    @property
    def header_size(self) -> int:
        """The bytes before the first tensor's data, which depend on no tensor's type or values."""
        return len(self._header(dict.fromkeys(self.shapes, Type.F32), {}, b""))

    def write(self, path: Path, tensors: Iterable[tuple[Type, Array]], recipe: bytes) -> str:
        """Writes each tensor's data, and then the header, which depends on their types and values.

        It returns the digest of the data.

        recipe: The contents of the recipe file that goes beside it, if any.
        """
        kinds, hashed = {}, {}
        with path.open("wb") as file:
            file.seek(self.header_size)
            for (name, shape), (kind, data) in zip(self.shapes.items(), tensors, strict=True):
                assert data.nbytes == tensor_bytes(shape, kind), name
                file.write(stored := digests.as_bytes(data))
                file.write(bytes(-data.nbytes % self.alignment))
                kinds[name], hashed[name] = kind, digest_of(stored)
            file.seek(0)
            file.write(self._header(kinds, hashed, recipe))
        return digests.values_for(kinds, hashed, recipe)[digests.DATA]

    def _header(self, kinds: dict[str, Type], hashed: dict[str, str], recipe: bytes) -> bytes:
        own = {FILE_TYPE: int(self._file_type(kinds))} | digests.values_for(kinds, hashed, recipe)
        sizes = (tensor_bytes(self.shapes[name], kinds[name], self.alignment) for name in kinds)
        offsets = accumulate(sizes, initial=0)
        tensors = map(TensorInfo, kinds, self.shapes.values(), kinds.values(), offsets)
        return header_bytes(self.entries | entries_for(own), tensors, self.alignment)

    def _file_type(self, kinds: dict[str, Type]) -> LlamaFileType:
        """Returns llama.cpp's file type that is nearest to these types, for programs to show."""
        sizes = Counter[Type]()
        for name, shape in self.shapes.items():
            if "blk." in name and len(shape) > 1:
                sizes[kinds[name]] += math.prod(shape)
        if not sizes:
            return LlamaFileType.GUESSED
        commonest, most = sizes.most_common(1)[0]
        name = _NAMED_BY_TYPE.get(commonest, f"MOSTLY_{commonest.name}")
        bits = 8 * sum(tensor_bytes((size,), kind) for kind, size in sizes.items()) / sizes.total()
        is_mixed = any(GGML_QUANT_SIZES[kind][0] > 32 for kind in sizes)
        if name in LlamaFileType.__members__ and (not is_mixed or most > _MOST * sizes.total()):
            return LlamaFileType[name]
        return LlamaFileType["MOSTLY_" + min(_BITS, key=lambda each: abs(_BITS[each] - bits))]
