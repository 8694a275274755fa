"""bitsandbytes: 4-bit codes into a codebook, with plain or nested scales; and int8 by rows."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
from msgspec import Struct

from fewbits.checkpoints.claims import FLOATS, Header, Settings
from fewbits.contents.bits import unpack_stream
from fewbits.contents.fields import Array, Fields, numpy_dtype
from fewbits.contents.listing import Fetch, Finite, Listed, Part, positive
from fewbits.errors import InputError
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import ceil_div
from fewbits.utils.schemas import checked, parse_json

_STATE = ".quant_state.bitsandbytes__"


class _State(Struct):
    """A weight's quant_state. Only double quantization has the nested keys."""

    shape: list[int]
    blocksize: int
    nested_blocksize: int | None = None
    nested_offset: Finite | None = None
    nested_dtype: Literal["float16", "bfloat16", "float32"] = "float32"


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    """Claims and lists the 4-bit and 8-bit layers of a bitsandbytes checkpoint."""
    if settings and (header.stems(".weight_quant_state") or header.stems(".weight_scb")):
        raise InputError("fewbits does not read bitsandbytes' tensors as GPTQModel names them")
    for kind in "nf4", "fp4":
        for name in header.stems(_STATE + kind):
            yield _four_bits(header, settings, name, kind)
    for module in header.stems(".SCB"):
        yield _eight_bits(header, module)


def _four_bits(header: Header, settings: Settings, name: str, kind: str) -> Listed:
    """Lists a 4-bit weight. Without `peek` its shape is unknown, and its block size is inferred."""
    state = name + _STATE + kind
    header.take(state, ["uint8"], (None,))
    count, is_nested = 2 * header.take(name).bytes, f"{name}.nested_absmax" in header.left
    if (stored := header.left.get(f"{name}.absmax")) and len(stored.shape) == 2:
        # bitsandbytes does not restore the scales that it rearranged, and misreads them itself.
        raise InputError(
            f"{name}.absmax is in the layout of bitsandbytes' CPU kernel; "
            "quantize the model again, and save it before it runs"
        )
    scale = header.take(f"{name}.absmax", ["uint8" if is_nested else "float32"], (None,))
    header.take(f"{name}.quant_map", ["float32"], (16,))
    parts = [Part("scale", scale.dtype, ".absmax"), Part("codebook", "float32", ".quant_map")]
    if is_nested:
        header.take(f"{name}.nested_absmax", ["float32"], (None,))
        header.take(f"{name}.nested_quant_map", ["float32"], (256,))
        parts.append(Part("scale of scales", "float32", ".nested_absmax"))
    shape: tuple[int, ...] = (count,)
    block = 1 << (ceil_div(count, scale.shape[0]) - 1).bit_length()
    if header.peek:
        stated = _read_state(header.peek, state, count, scale.shape[0])
        shape, block = tuple(stated.shape), stated.blocksize
    return Listed(
        name,
        shape,
        kind if kind == "nf4" else "fp4 codebook",
        header.taken_bytes(),
        f"g{block}",
        tuple(parts),
        str(settings.get("bnb_4bit_compute_dtype") or "") or None,
        read=partial(_read_four_bits, name, state, is_nested),
    )


def _read_state(fetch: Fetch, key: str, codes: int, scales: int) -> _State:
    """Returns a weight's quant_state, checked against the stored counts."""
    state: _State = parse_json(fetch(key).tobytes(), _State, key)
    shape = tuple(positive(size, f"a size in {key}") for size in state.shape)
    count, block = math.prod(shape), positive(state.blocksize, f"the block size in {key}")
    if (count + count % 2, ceil_div(count, block)) != (codes, scales):
        raise InputError(
            f"{key} says {list(shape)} in blocks of {block}, but there are {codes} codes and "
            f"{scales} scales"
        )
    return state


def _read_four_bits(name: str, state_key: str, is_nested: bool, fetch: Fetch) -> Fields:
    packed, scale = fetch(name).reshape(-1).view(np.uint8), fetch(f"{name}.absmax")
    state = _read_state(fetch, state_key, 2 * len(packed), len(scale))
    if is_nested:
        scale = _nested_scales(name, scale, state, fetch)
    count, cols, block = math.prod(state.shape), state.shape[-1], state.blocksize
    # Blocks run on from one row into the next, so smaller groups may have to repeat their scales.
    group = math.gcd(block, cols)
    scale = scale[np.arange(0, count, group) // block].reshape(count // cols, -1)
    # The fp4 table has zero twice, and a codebook's values must be distinct.
    values, indices = np.unique(fetch(f"{name}.quant_map"), return_inverse=True)
    format = Format(dtypes.codebook_dtype(values.tolist()), f"g{group}", scale_dtype="float32")
    # The first of a byte's two codes is in its high nibble.
    codes = (indices[:, None] | indices << 4).astype(np.uint8).reshape(-1)[packed]
    if cols % 2 or format.dtype.bits != 4:
        unpacked = unpack_stream(codes[:, None], 4, 2).reshape(-1)[:count]
        return Fields(format, unpacked.reshape(-1, cols), scale)
    return Fields(format, codes.reshape(-1, cols // 2), scale, packed=("codes",), packed_cols=cols)


def _nested_scales(name: str, codes: Array, state: _State, fetch: Fetch) -> Array:
    """Decodes the 8-bit scales of double quantization to float32."""
    offset = checked(state.nested_offset, float, "the nested_offset of its quant_state")
    outer = fetch(f"{name}.nested_absmax")
    span = positive(state.nested_blocksize, "the nested block size")
    if len(outer) != ceil_div(len(codes), span):
        raise InputError(f"{len(outer)} nested scales do not fit {len(codes)} scales")

    def rounded(values: Array) -> Array:
        """Rounds as bitsandbytes does: a model saved after it ran on a CPU decodes in 16 bits."""
        return values.astype(numpy_dtype(state.nested_dtype)).astype(np.float32)

    centered = fetch(f"{name}.nested_quant_map")[codes] * outer[np.arange(len(codes)) // span]
    return rounded(rounded(centered) + np.float32(offset))


def _eight_bits(header: Header, module: str) -> Listed:
    name, layout = f"{module}.weight", f"{module}.weight_format"
    shape = header.take(name, ["int8"], (None, None)).shape
    largest = header.take(f"{module}.SCB", FLOATS, shape[:1])
    has_layout = layout in header.left and header.take(layout, ["uint8"])

    def read(fetch: Fetch) -> Fields:
        if has_layout and fetch(layout).any():
            raise InputError("it is in one of bitsandbytes' GPU layouts, not in rows")
        scale = fetch(f"{module}.SCB").astype(np.float32)[:, None] / np.float32(127)
        return Fields(Format("int8:channel"), fetch(name), scale)

    scale = Part("scale", largest.dtype, ".SCB")
    arithmetic = "int8, outliers float16", "int32"
    return Listed(
        name, shape, "int8", header.taken_bytes(), "channel", (scale,), *arithmetic, read=read
    )
