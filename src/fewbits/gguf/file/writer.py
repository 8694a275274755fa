"""Writes a GGUF file one tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType, LlamaFileType
from gguf import GGMLQuantizationType as Type

from fewbits.contents.fields import Array
from fewbits.gguf.file import digests
from fewbits.utils.digests import digest_of

Shapes = Mapping[str, tuple[int, ...]]  # by GGUF's names, in the order of the file
# About how many bits a weight each of llama.cpp's file types takes in a model's layers.
_BITS = {
    "Q2_K": 2.9, "Q3_K_S": 3.44, "Q3_K_M": 3.8, "Q3_K_L": 4.1, "IQ4_XS": 4.27, "Q4_K_S": 4.53,
    "Q4_K_M": 4.8, "Q5_K_S": 5.5, "Q5_K_M": 5.65, "Q6_K": 6.56, "Q8_0": 8.5,
}  # fmt: skip
_NAMED_BY_TYPE = {Type.F32: "ALL_F32", Type.MXFP4: "MOSTLY_MXFP4_MOE"}
_MOST = 0.8  # A file takes the name of a type that has this share of its layers' weights.
_VALUE_TYPES = {
    int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, bool: GGUFValueType.BOOL,
    str: GGUFValueType.STRING, list: GGUFValueType.ARRAY, bytes: GGUFValueType.ARRAY,
}  # fmt: skip


class Written(NamedTuple):
    """What a header says that is known only once the tensors have been written."""

    kinds: Mapping[str, Type]  # A tensor that is not listed is float32.
    digests: dict[str, str]  # the keys that end the metadata


UNWRITTEN = Written({}, digests.values_for({}, {}, b""))


def add_values(writer: gguf.GGUFWriter, values: dict[str, Any], prefix: str = "") -> None:
    """Adds keys to a file's metadata, each in the type that llama.cpp reads for such a value."""
    for key, value in values.items():
        writer.add_key_value(prefix + key, value, _VALUE_TYPES[type(value)])


def header(writer: gguf.GGUFWriter, shapes: Shapes, written: Written = UNWRITTEN) -> bytes:
    """Returns all that comes before the tensors' data. Its length does not depend on `written`.

    writer: It holds the metadata alone, and is used up.
    """
    kinds = written.kinds
    writer.add_file_type(file_type(shapes, kinds))
    add_values(writer, written.digests)
    for name, shape in shapes.items():
        kind = kinds.get(name, Type.F32)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), tensor_bytes(shape, kind), kind)
    with TemporaryDirectory(prefix="fewbits-") as scratch:
        try:
            writer.write_header_to_file(path := Path(scratch, "header"))
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        data = path.read_bytes()
    return data + bytes(-len(data) % GGUF_DEFAULT_ALIGNMENT)


def write_file(
    path: Path,
    header_for: Callable[[Written], bytes],
    shapes: Shapes,
    tensors: Iterable[tuple[Type, Array]],
    recipe: bytes,
    alignment: int = GGUF_DEFAULT_ALIGNMENT,
) -> None:
    """Writes each tensor's data, and then the header, which depends on their types and values.

    recipe: The contents of the recipe file that goes beside it, if any.
    """
    kinds, hashed = {}, {}
    with path.open("wb") as file:
        file.seek(len(header_for(UNWRITTEN)))
        for (name, shape), (kind, data) in zip(shapes.items(), tensors, strict=True):
            assert data.nbytes == tensor_bytes(shape, kind), name
            file.write(stored := digests.as_bytes(data))
            file.write(bytes(-data.nbytes % alignment))
            kinds[name], hashed[name] = kind, digest_of(stored)
        file.seek(0)
        file.write(header_for(Written(kinds, digests.values_for(kinds, hashed, recipe))))


def file_type(shapes: Shapes, kinds: Mapping[str, Type]) -> LlamaFileType:
    """Returns the file type of llama.cpp's that is nearest to these types, for programs to show."""
    sizes = Counter[Type]()
    for name, shape in shapes.items():
        if "blk." in name and len(shape) > 1:
            sizes[kinds.get(name, Type.F32)] += math.prod(shape)
    commonest, most = sizes.most_common(1)[0]
    name = _NAMED_BY_TYPE.get(commonest, f"MOSTLY_{commonest.name}")
    bits = 8 * sum(tensor_bytes((count,), kind) for kind, count in sizes.items()) / sizes.total()
    is_mixed = any(GGML_QUANT_SIZES[kind][0] > 32 for kind in sizes)
    if name in LlamaFileType.__members__ and (not is_mixed or most > _MOST * sizes.total()):
        return LlamaFileType[name]
    return LlamaFileType["MOSTLY_" + min(_BITS, key=lambda each: abs(_BITS[each] - bits))]


def tensor_bytes(shape: tuple[int, ...], kind: Type) -> int:
    block, size = GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block * size
