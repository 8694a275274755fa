"""The header of a GGUF file that has another file's metadata and tensor names."""

import struct
from typing import Any

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType, LlamaFileType

from fewbits.gguf.file.reader import GgufFile
from fewbits.gguf.file.writer import UNWRITTEN, Written, file_type, tensor_bytes

Type = GGMLQuantizationType
_VERSION = 3
_FILE_TYPE, _QUANTIZATION_VERSION = "general.file_type", "general.quantization_version"
# Keys that start so tell how the other file was made.
_OUTDATED = "quantize.", "general.quantized_by", _FILE_TYPE, _QUANTIZATION_VERSION, "fewbits."


def is_copied(key: str) -> bool:
    return not key.startswith(_OUTDATED)


def header(like: GgufFile, added: dict[str, Any], written: Written = UNWRITTEN) -> bytes:
    """Returns all that precedes the first tensor. Its length does not depend on `written`.

    added: More keys, each with a string or a whole number.
    """
    # gguf's writer would drop empty arrays, and mend tokens that are not UTF-8.
    entries = [data for key, data in like.entries().items() if is_copied(key)]
    shapes = {tensor.name: tensor.shape for tensor in like.listing.tensors}
    tensors, offset = [], 0
    for name, shape in shapes.items():
        kind, axes = written.kinds.get(name, Type.F32), len(shape)
        tensors.append(
            _string(name) + struct.pack(f"<I{axes}QIQ", axes, *shape[::-1], kind, offset)
        )
        offset += tensor_bytes(shape, kind)
        offset += -offset % like.alignment
    label = LlamaFileType.GUESSED
    if any("blk." in name and len(shape) > 1 for name, shape in shapes.items()):
        label = file_type(shapes, written.kinds)
    numbers = {_QUANTIZATION_VERSION: GGML_QUANT_VERSION, _FILE_TYPE: label}
    entries += [_entry(*each) for each in (numbers | added | written.digests).items()]
    counts = struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(entries))
    whole = b"".join([counts, *entries, *tensors])
    return whole + bytes(-len(whole) % like.alignment)


def _entry(key: str, value: str | int) -> bytes:
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", GGUFValueType.STRING) + _string(value)
    return _string(key) + struct.pack("<II", GGUFValueType.UINT32, value)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data
