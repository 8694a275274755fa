"""GGUF's blocks: each holds its scales and then the codes of 32 or 256 columns of a row."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, ReaderTensor

from fewbits.checkpoints.fields import (
    Array,
    Fields,
    is_exact_in,
    numpy_dtype,
    split_bytes,
    to_signed,
    to_unsigned,
)
from fewbits.checkpoints.listing import Fetch, Listed, Part
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format, as_format

Type = GGMLQuantizationType
PLAIN = {
    Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16", Type.F64: "float64",
    Type.I8: "int8", Type.I16: "int16", Type.I32: "int32", Type.I64: "int64",
}  # fmt: skip
Unpacked = tuple[Array, ...]  # the codes, scales and any offsets of a matrix of blocks


def _float16_at(blocks: Array, at: int) -> Array:
    """Returns the float16 at byte `at` of each block, as a float32 column."""
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _unpack_runs(packed: Array, bits: int, run: int) -> Array:
    """Unpacks runs of `run` bytes, whose low bits hold `run` codes, and higher bits the next."""
    return split_bytes(packed.reshape(len(packed), -1, run), bits, 2).reshape(len(packed), -1)


def _q5_0(blocks: Array) -> Unpacked:
    codes = _unpack_runs(blocks[:, 6:], 4, 16) | _unpack_runs(blocks[:, 2:6], 1, 1) << 4
    return to_signed(codes, 5), _float16_at(blocks, 0)


def _q5_1(blocks: Array) -> Unpacked:
    codes = _unpack_runs(blocks[:, 8:], 4, 16) | _unpack_runs(blocks[:, 4:8], 1, 1) << 4
    return codes, _float16_at(blocks, 0), _float16_at(blocks, 2)


def _iq4_xs(blocks: Array) -> Unpacked:
    scale = to_signed(
        _unpack_runs(blocks[:, 4:8], 4, 1) | _unpack_runs(blocks[:, 2:4], 2, 1) << 4, 6
    )
    return _unpack_runs(blocks[:, 8:], 4, 16), _float16_at(blocks, 0) * scale


def _q4_k_or_q5_k(blocks: Array) -> Unpacked:
    """Unpacks Q4_K or Q5_K, where twelve bytes hold a 6-bit scale and minimum for 8 groups."""
    scales, offsets, rest = (blocks[:, at : at + 4] for at in (4, 8, 12))
    scale = np.hstack([scales & 63, rest & 15 | scales >> 6 << 4])
    offset = np.hstack([offsets & 63, rest >> 4 | offsets >> 6 << 4])
    codes = _unpack_runs(blocks[:, -128:], 4, 32)
    if blocks.shape[1] == GGML_QUANT_SIZES[Type.Q5_K][1]:
        codes |= _unpack_runs(blocks[:, 16:48], 1, 32) << 4
    return codes, _float16_at(blocks, 0) * scale, -_float16_at(blocks, 2) * offset


def _q6_k(blocks: Array) -> Unpacked:
    codes = _unpack_runs(blocks[:, :128], 4, 64) | _unpack_runs(blocks[:, 128:192], 2, 32) << 4
    return to_signed(codes, 6), _float16_at(blocks, 208) * blocks[:, 192:208].view(np.int8)


class _Layout(NamedTuple):
    """Describes how fewbits reads one of GGUF's quantized types."""

    format: str  # the format that holds the type's values exactly
    unpack: Callable[[Array], Unpacked]
    scale: str = "float16"  # the dtype of the scales in the file


_LAYOUTS = {
    Type.Q8_0: _Layout("int8:g32", lambda b: (b[:, 2:].view(np.int8), _float16_at(b, 0))),
    Type.Q4_0: _Layout(
        "int4:g32", lambda b: (to_signed(_unpack_runs(b[:, 2:], 4, 16), 4), _float16_at(b, 0))
    ),
    Type.Q5_0: _Layout("int5:g32", _q5_0),
    Type.IQ4_NL: _Layout("iq4:g32", lambda b: (_unpack_runs(b[:, 2:], 4, 16), _float16_at(b, 0))),
    Type.Q4_1: _Layout(
        "uint4:g32:offset",
        lambda b: (_unpack_runs(b[:, 4:], 4, 16), _float16_at(b, 0), _float16_at(b, 2)),
    ),
    Type.Q5_1: _Layout("uint5:g32:offset", _q5_1),
    Type.MXFP4: _Layout(
        "mxfp4",
        lambda b: (_unpack_runs(b[:, 1:], 4, 16), b[:, :1].view(numpy_dtype("float8_e8m0fnu"))),
        "float8_e8m0fnu",
    ),
    # A scale times its block's scale is exact in float32.
    Type.Q4_K: _Layout("uint4:g32:offset:scale=float32", _q4_k_or_q5_k, "uint6"),
    Type.Q5_K: _Layout("uint5:g32:offset:scale=float32", _q4_k_or_q5_k, "uint6"),
    Type.Q6_K: _Layout("int6:g16:scale=float32", _q6_k, "int8"),
    Type.IQ4_XS: _Layout("iq4:g32:scale=float32", _iq4_xs, "int6"),
}


def listed(tensor: ReaderTensor) -> Listed:
    """Describes a GGUF tensor, with a reader for it or the reason why there is none."""
    kind, shape = tensor.tensor_type, tuple(reversed(tensor.shape.tolist()))
    facts = tensor.name, shape
    if kind in PLAIN:
        return Listed(*facts, PLAIN[kind], tensor.n_bytes)
    block, inside = GGML_QUANT_SIZES[kind][0], "each block"
    if kind not in _LAYOUTS:
        known = ", ".join(each.name for each in _LAYOUTS)
        refusal = f"is {kind.name}; of GGUF's quantized types, fewbits reads {known}"
        parts = [Part("scale", "its own", inside)]
        return Listed(*facts, kind.name, tensor.n_bytes, f"g{block}", (*parts,), refusal=refusal)
    layout = _LAYOUTS[kind]
    format = as_format(layout.format)
    parts = [Part("scale", layout.scale, inside)]
    if format.offset:
        parts.append(Part("offset", layout.scale, inside))
    if block > 32:
        parts.append(Part("scale of scales", "float16", f"each block of {block}"))
    if format.dtype == dtypes.iq4:
        parts.append(Part("codebook", "int8", "the runtime"))
    storage, read = f"{format.dtype} ({kind.name})", partial(_read, tensor.name, kind)
    return Listed(*facts, storage, tensor.n_bytes, format.granularity, (*parts,), read=read)


def _read(name: str, kind: Type, fetch: Fetch) -> Fields:
    stored, layout = fetch(name), _LAYOUTS[kind]
    unpacked = layout.unpack(stored.reshape(-1, GGML_QUANT_SIZES[kind][1]))
    codes, scale, *offset = (part.reshape(stored.size // stored.shape[-1], -1) for part in unpacked)
    return Fields(as_format(layout.format), codes, scale, offset=offset[0] if offset else None)


def _type_for(format: Format) -> Type | None:
    """Returns the GGUF type that can hold a format's codes, or None.

    A narrow integer fits a wider type, and so does a code from which its zero point is subtracted.
    """
    dtype = format.dtype
    if not isinstance(dtype, IntDType):
        if dtype == dtypes.float4_e2m1fn and format.scale_dtype == dtypes.float8_e8m0fnu:
            return Type.MXFP4
        return Type.IQ4_NL if dtype == dtypes.iq4 else None
    if format.offset:
        return Type.Q4_1 if dtype.bits <= 4 and not dtype.signed else None
    bits = dtype.bits + 1 if format.asymmetric or not dtype.signed else dtype.bits
    widths = (4, Type.Q4_0), (5, Type.Q5_0), (8, Type.Q8_0)
    return next((kind for width, kind in widths if bits <= width), None)


def holds(format: Format, cols: int) -> bool:
    """Tells whether a GGUF type stores exactly this format, in rows of `cols` elements."""
    kind = _type_for(format)
    return cols % 32 == 0 and kind is not None and format == as_format(_LAYOUTS[kind].format)


def nearest(format: Format, cols: int) -> Format:
    """Returns the closest format that GGUF stores, in rows of `cols` elements."""
    if cols % 32:
        return as_format("float16")
    if format.dtype.bits <= 4:
        return as_format("iq4:g32")
    return as_format("int5:g32" if format.dtype.bits == 5 else "int8:g32")


def write(fields: Fields) -> tuple[Type, Array] | None:
    """Returns a GGUF type and rows of blocks with exactly these values, or None if no type can."""
    fields = fields.signed()
    format, (rows, cols) = fields.format, fields.codes.shape
    kind, (height, group) = _type_for(format), (format.block[0], format.block[1] or cols)
    if kind is None or cols % 32 or (group % 32 and group < cols) or fields.order is not None:
        return None
    scale_index = np.ix_(np.arange(rows) // (height or rows), np.arange(0, cols, 32) // group)
    scale = fields.scales()
    codes = fields.codes.reshape(-1, 32)
    if fields.zero_point is not None:
        codes = codes - fields.zero_point[scale_index].reshape(-1, 1)
    stored = "float8_e8m0fnu" if kind == Type.MXFP4 else "float16"
    leading = [scale] if fields.offset is None else [scale, fields.offset]
    if not all(is_exact_in(values, stored) for values in leading):
        return None
    parts = [
        values[scale_index].astype(numpy_dtype(stored)).reshape(-1, 1).view(np.uint8)
        for values in leading
    ]
    if kind in (Type.Q4_0, Type.Q5_0):
        codes = to_unsigned(codes, 4 if kind == Type.Q4_0 else 5)
    if kind == Type.Q5_0:
        parts.append(np.packbits(codes >> 4, 1, "little"))
    codes = codes.view(np.uint8)
    parts.append(codes if kind == Type.Q8_0 else codes[:, :16] & 15 | codes[:, 16:] << 4)
    return kind, np.hstack(parts).reshape(rows, -1)


def write_floats(values: Array) -> tuple[Type, Array]:
    """Returns the narrowest float type that holds the values, and their data in it.

    Vectors stay float32, which llama.cpp requires.
    """
    for kind in (Type.F16, Type.BF16) if values.ndim > 1 else ():
        if is_exact_in(values, PLAIN[kind]):
            return kind, values.astype(numpy_dtype(PLAIN[kind])).view(np.uint8)
    return Type.F32, values
