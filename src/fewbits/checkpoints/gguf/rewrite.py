"""Writes a GGUF file that has another file's metadata, holding one tensor at a time."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType, LlamaFileType

from fewbits.checkpoints.fields import Array
from fewbits.checkpoints.gguf.file import GgufFile
from fewbits.checkpoints.gguf.writer import file_type

Type = GGMLQuantizationType
_VERSION = 3
_FILE_TYPE, _QUANTIZATION_VERSION = "general.file_type", "general.quantization_version"
# Keys that start so tell how the other file was quantized.
_OUTDATED = "quantize.", "general.quantized_by", _FILE_TYPE, _QUANTIZATION_VERSION


def is_copied(key: str) -> bool:
    return not key.startswith(_OUTDATED)


def header_bytes(like: GgufFile) -> int:
    """Returns the size of all that precedes the first tensor, which no choice of types changes."""
    return len(_header(like, {tensor.name: (Type.F32, 0) for tensor in like.listing.tensors}))


def rewrite(like: GgufFile, path: Path, data_of: Callable[[str], tuple[Type, Array]]) -> None:
    """Writes the tensors of `like`, each with the type and the data that `data_of` gives."""
    start, places = header_bytes(like), {}
    with path.open("wb") as file:
        file.seek(start)  # The header has the tensors' types, so it is written last.
        for tensor in like.listing.tensors:
            kind, data = data_of(tensor.name)
            places[tensor.name] = kind, file.tell() - start
            file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
            file.write(bytes(-file.tell() % like.alignment))
        file.seek(0)
        file.write(_header(like, places))


def _header(like: GgufFile, places: dict[str, tuple[Type, int]]) -> bytes:
    # gguf's writer would drop empty arrays, and mend tokens that are not UTF-8.
    entries = [data for key, data in like.entries().items() if is_copied(key)]
    tensors = []
    for tensor in like.listing.tensors:
        (kind, offset), axes = places[tensor.name], len(tensor.shape)
        facts = struct.pack(f"<I{axes}QIQ", axes, *tensor.shape[::-1], kind, offset)
        tensors.append(_string(tensor.name) + facts)
    shapes = {tensor.name: tensor.shape for tensor in like.listing.tensors}
    label = LlamaFileType.GUESSED
    if any("blk." in name and len(shape) > 1 for name, shape in shapes.items()):
        label = file_type(shapes, {name: kind for name, (kind, _) in places.items()})
    numbers = {_QUANTIZATION_VERSION: GGML_QUANT_VERSION, _FILE_TYPE: label}
    entries += [
        _string(k) + struct.pack("<II", GGUFValueType.UINT32, v) for k, v in numbers.items()
    ]
    counts = struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(entries))
    header = b"".join([counts, *entries, *tensors])
    return header + bytes(-len(header) % like.alignment)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data
