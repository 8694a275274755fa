"""Reads and writes GGUF's tensors, whose blocks each hold 32 or 256 columns of a row."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from fewbits.contents.fields import Array, Fields, is_exact_in, numpy_dtype
from fewbits.contents.listing import Fetch, Listed, Part
from fewbits.gguf.file.header import TensorInfo, tensor_bytes
from fewbits.gguf.file.layouts import FORMATS, LAYOUTS, TYPES, pack_blocks, unpack_blocks
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, IntDType
from fewbits.numeric.formats import SUPER_BLOCK, Format, as_format

PLAIN = {
    Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16", Type.F64: "float64",
    Type.I8: "int8", Type.I16: "int16", Type.I32: "int32", Type.I64: "int64",
}  # fmt: skip
# One scale serves a square of weights, so these are Q8_0's blocks along either axis.
SQUARES = as_format("int8:32x32:scale=float16")
HELD = TYPES | {SQUARES: Type.Q8_0}


def listed(tensor: TensorInfo) -> Listed:
    """Describes a GGUF tensor, with a reader for it or the reason why there is none."""
    name, shape, kind, _ = tensor
    size = tensor_bytes(shape, kind)
    if kind in PLAIN:
        return Listed(name, shape, PLAIN[kind], size)
    block, inside = GGML_QUANT_SIZES[kind][0], "each block"
    if kind not in LAYOUTS:
        other = Listed(
            name, shape, kind.name, size, f"g{block}", (Part("scale", "its own", inside),)
        )
        if _has_decoder(kind):
            return replace(other, read=partial(_decode, name, kind))
        return replace(other, refusal=f"is {kind.name}, which the gguf package cannot decode")
    format = LAYOUTS[kind].format
    parts = [Part("scale", str(format.scale_dtype), inside)]
    if format.offset:
        parts.append(Part("offset", str(format.scale_dtype), inside))
    if format.has_super_blocks:
        parts.append(Part("scale of scales", "float16", f"each block of {block}"))
    if isinstance(format.dtype, CodebookDType):
        parts.append(Part("codebook", "int8", "the runtime"))
    dtype = "codebook" if format.dtype.name.startswith("codebook") else format.dtype.name
    storage, read = f"{dtype} ({kind.name})", partial(_read, name, kind)
    return Listed(name, shape, storage, size, format.granularity, (*parts,), read=read)


def _read(name: str, kind: Type, fetch: Fetch) -> Fields:
    return unpack_blocks(kind, fetch(name))


def _has_decoder(kind: Type) -> bool:
    try:
        gguf.dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _decode(name: str, kind: Type, fetch: Fetch) -> Fields:
    """Reads a type that a newer gguf package has added, as the float32 values it stands for."""
    warnings.warn(
        f"fewbits has no kernel for {kind.name}, so it holds those tensors in float32", stacklevel=1
    )
    stored = fetch(name)
    return Fields.of_floats(as_floats(stored.reshape(-1, stored.shape[-1]), kind))


def as_floats(stored: Array, kind: Type) -> Array:
    """Returns a tensor's values, which may not be finite, as a new float32 array."""
    with np.errstate(all="ignore"):
        return stored.astype(np.float32) if kind in PLAIN else gguf.dequantize(stored, kind)


def _type_for(format: Format) -> Type | None:
    """Returns the GGUF type of 32 columns that can hold a format's codes, or None.

    A narrow integer fits a wider type, and so does a code from which its zero point is subtracted.
    """
    dtype = format.dtype
    if not isinstance(dtype, IntDType):
        if dtype == dtypes.float4_e2m1fn and format.scale_dtype == dtypes.float8_e8m0fnu:
            return Type.MXFP4
        return Type.IQ4_NL if dtype == dtypes.iq4 else None
    if format.offset:
        widths = () if dtype.signed else ((4, Type.Q4_1), (5, Type.Q5_1))
        return next((kind for width, kind in widths if dtype.bits <= width), None)
    bits = dtype.bits + 1 if format.asymmetric or not dtype.signed else dtype.bits
    signed_widths = (4, Type.Q4_0), (5, Type.Q5_0), (8, Type.Q8_0)
    return next((kind for width, kind in signed_widths if bits <= width), None)


def holds(format: Format, cols: int) -> bool:
    """Tells whether a GGUF type stores exactly this format, in rows of `cols` elements."""
    return format in HELD and cols % GGML_QUANT_SIZES[HELD[format]][0] == 0


def nearest(format: Format, cols: int) -> Format:
    """Returns the closest format that GGUF stores, in rows of `cols` elements."""
    if cols % 32:
        return as_format("float16")
    bits = format.dtype.bits
    if cols % SUPER_BLOCK == 0 and bits in (2, 3, 6):
        return as_format(f"q{bits}_k")
    if bits <= 4:
        return as_format("iq4:g32")
    if bits == 5:
        return as_format("q5_1" if format.offset else "int5:g32")
    return as_format("int8:g32")


def write(fields: Fields | None, order: Array | None = None) -> tuple[Type, Array] | None:
    """Returns a GGUF type and rows of blocks with exactly these values, or None if no type can.

    order: The matrix's column that each of the file's is, if they differ.
    """
    if fields is not None and order is not None:
        is_so = fields.order is not None and np.array_equal(fields.order, order)
        fields = replace(fields, order=None) if is_so else moved(fields, lambda x: x[:, order])
    if fields is None or fields.order is not None:
        return None
    if written := _in_own_type(fields):
        return written
    exact = _in_blocks_of_32(fields)
    return None if exact is None else _in_own_type(exact)


def _in_own_type(fields: Fields) -> tuple[Type, Array] | None:
    """Writes the first type that has the fields' own format, and holds their values."""
    for kind, layout in LAYOUTS.items():
        if layout.format == fields.format and (rows := pack_blocks(kind, fields)) is not None:
            return kind, rows
    return None


def moved(fields: Fields, move: Callable[[Array], Array]) -> Fields | None:
    """Rearranges a matrix's elements, or returns None if that would mix scales in a block of 32."""
    exact = _in_blocks_of_32(fields) if fields.order is None else None
    if exact is None or (codes := move(exact.codes)).shape[-1] % 32:
        return None
    parts: dict[str, Any] = {"codes": codes.reshape(-1, codes.shape[-1])}
    for name in "scale", "offset":
        if (values := getattr(exact, name)) is not None:
            spread = move(values.repeat(32, 1)).reshape(len(parts["codes"]), -1, 32)
            if (spread != spread[..., :1]).any():
                return None
            parts[name] = spread[..., 0]
    return replace(exact, **parts)


def _in_blocks_of_32(fields: Fields) -> Fields | None:
    """Returns the same values in a type with one level of scales, or None if none holds them."""
    fields = fields.unpacked().signed()
    format, (rows, cols) = fields.format, fields.codes.shape
    kind, (height, group) = _type_for(format), (format.block[0], format.block[1] or cols)
    if kind is None or cols % 32 or (group % 32 and group < cols) or format.has_super_blocks:
        return None
    index = np.ix_(np.arange(rows) // (height or rows), np.arange(0, cols, 32) // group)
    codes, format = fields.codes, FORMATS[kind]
    if fields.zero_point is not None:
        codes = codes - fields.zero_point[index].repeat(32, 1)
    scale, offset = fields.scales(), fields.offset
    if not all(x is None or is_exact_in(x, str(format.scale_dtype)) for x in (scale, offset)):
        return None
    return Fields(format, codes, scale[index], offset=None if offset is None else offset[index])


def write_floats(values: Array) -> tuple[Type, Array]:
    """Returns the narrowest float type that holds the values, and their data in it.

    Vectors stay float32, which llama.cpp requires.
    """
    for kind in (Type.F16, Type.BF16) if values.ndim > 1 else ():
        if is_exact_in(values, PLAIN[kind]):
            return kind, values.astype(numpy_dtype(PLAIN[kind])).view(np.uint8)
    return Type.F32, values
