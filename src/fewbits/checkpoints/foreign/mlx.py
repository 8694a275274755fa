"""MLX's quantized layers, for reading and writing.

A layer's `weight` holds each row's codes as one little-endian stream of bits, in uint32. In the
affine mode, a value is its unsigned code times the group's entry in `scales`, plus that in
`biases`. The other modes have float codes, scales of one byte, and no `biases`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fewbits.checkpoints.claims import FLOATS, Header, Settings
from fewbits.contents.fields import Array, Fields, is_exact_in, numpy_dtype
from fewbits.contents.listing import Fetch, Listed, Part
from fewbits.errors import InputError
from fewbits.numeric.dtypes import IntDType
from fewbits.numeric.formats import Format, as_format

METHOD = "mlx"
BITS, GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)
# MLX's nvfp4 lacks the second level of scales that NVIDIA's has.
NVFP4 = as_format("e2m1:g16:scale=e4m3")
_FLOAT_MODES = {"mxfp4": as_format("mxfp4"), "mxfp8": as_format("mxfp8"), "nvfp4": NVFP4}
_NVFP4_RANGE = 6 * 448  # A stack of experts may map each one's largest magnitude to this.


def affine(bits: int, group: int, scale_dtype: str = "float16") -> Format:
    return Format(f"uint{bits}:g{group}:offset:scale={scale_dtype}")


def settings_of(format: Format) -> dict[str, Any] | None:
    """Returns the config's entry for a layer in this format, or None if MLX has no mode for it."""
    (rows, group), bits = format.block, format.dtype.bits
    mode = next((name for name, each in _FLOAT_MODES.items() if each == format), None)
    is_integer = isinstance(format.dtype, IntDType) and not format.has_super_blocks
    if is_integer and rows == 1 and group in GROUPS and bits in BITS:
        mode = "affine"
    return {"group_size": group, "bits": bits, "mode": mode} if mode else None


def _format_of(settings: Any, layer: str) -> Format:
    given = settings if isinstance(settings, dict) else {}
    mode, bits, group = given.get("mode", "affine"), given.get("bits"), given.get("group_size")
    if mode == "affine" and bits in BITS and group in GROUPS:
        return affine(int(bits), int(group))
    if str(mode) in _FLOAT_MODES:
        return _FLOAT_MODES[mode]
    raise InputError(
        f"MLX has no format with mode {mode}, {bits} bits and groups of {group}: {layer}"
    )


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    # Without a config, the shapes do not tell 4 bits in groups of 64 from 8 in groups of 32.
    for layer in header.stems(".scales") if settings else ():
        own = settings.get(layer, True)
        yield _layer(header, layer, _format_of(dict(settings) if own is True else own, layer))


def _layer(header: Header, layer: str, format: Format) -> Listed:
    scales = header.take(f"{layer}.scales", FLOATS if format.offset else ["uint8"])
    if len(scales.shape) < 2 or 0 in scales.shape:
        raise InputError(f"{layer}.scales cannot have shape {list(scales.shape)}")
    *rows, groups = scales.shape
    cols = groups * (format.block[1] or 0)
    header.take(f"{layer}.weight", ["uint32"], (*rows, cols * format.dtype.bits // 32))
    scale_dtype = scales.dtype if format.offset else str(format.scale_dtype)
    parts = [Part("scale", scale_dtype, ".scales")]
    if format.offset:
        offsets = header.take(f"{layer}.biases", FLOATS, scales.shape)
        parts.append(Part("offset", offsets.dtype, ".biases"))
    if has_outer_scale := format == NVFP4 and f"{layer}.global_scale" in header.left:
        header.take(f"{layer}.global_scale", ["float32"], scales.shape[:-2])
        parts.append(Part("outer scale", "float32", ".global_scale"))

    def read(fetch: Fetch) -> Fields:
        codes, scale = fetch(f"{layer}.weight").view(np.uint8), fetch(f"{layer}.scales")
        scale, offset, own = scale.view(numpy_dtype(scale_dtype)).astype(np.float32), None, format
        if format.offset:
            offset = fetch(f"{layer}.biases").astype(np.float32).reshape(-1, groups)
        if has_outer_scale:
            scale *= fetch(f"{layer}.global_scale")[..., None, None] / _NVFP4_RANGE
            own = Format(format, scale_dtype="float32")
        codes, scale = codes.reshape(-1, codes.shape[-1]), scale.reshape(-1, groups)
        fields = Fields(own, codes, scale, offset=offset, packed=("codes",), packed_cols=cols)
        return with_exact_scales(fields)

    facts = format.dtype.name, header.taken_bytes(), format.granularity, tuple(parts)
    return Listed(f"{layer}.weight", (*rows, cols), *facts, read=read)


def with_exact_scales(fields: Fields) -> Fields:
    """Gives affine fields float16 scales if those hold their values, and otherwise float32."""
    if fields.offset is None:
        return fields
    is_narrow = is_exact_in(fields.scale, "float16") and is_exact_in(fields.offset, "float16")
    format = Format(fields.format, scale_dtype="float16" if is_narrow else "float32")
    return replace(fields, format=format)


def as_affine(fields: Fields) -> Fields:
    """Returns integer fields as unsigned codes with offsets, and any others as they are."""
    dtype = fields.format.dtype
    if not isinstance(dtype, IntDType):
        return fields
    scale, lowest = fields.scales(), int(dtype.min)
    zero = 0 if fields.zero_point is None else fields.zero_point.astype(np.float32)
    offset = (lowest - zero) * scale + (0 if fields.offset is None else fields.offset)
    codes = fields.codes.astype(np.uint8) + np.uint8(-lowest)
    return Fields(
        affine(dtype.bits, fields.format.block[1] or 0, "float32"), codes, scale, None, offset
    )


def in_one_format(layers: Sequence[Fields]) -> Sequence[Fields]:
    """Returns the same values with the most bits and the shortest groups that any layer has."""
    if len({each.format for each in layers}) == 1:
        return layers
    if not all(each.format.offset for each in layers):
        raise InputError("transformers joins it from layers that have different modes")
    groups = max(each.scale.shape[1] for each in layers)
    bits = max(each.format.dtype.bits for each in layers)
    format = affine(bits, layers[0].shape[1] // groups, "float32")

    def widened(fields: Fields) -> Fields:
        times, parts = groups // fields.scale.shape[1], (fields.scale, fields.arrays["offset"])
        scale, offset = (part.repeat(times, 1) for part in parts)
        return Fields(format, fields.unpacked().codes, scale, None, offset)

    return [*map(widened, layers)]


def write(fields: Fields) -> dict[str, Array]:
    """Returns a layer's stored tensors, with affine scales and biases in float32."""
    fields = as_affine(fields)
    stored = {"weight": fields.bytes_of("codes").view(np.uint32)}
    if fields.offset is None:
        return stored | {"scales": fields.bytes_of("scale")}
    return stored | {"scales": fields.scale, "biases": fields.offset}
