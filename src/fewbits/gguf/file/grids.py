"""The layouts of the GGUF types that fewbits reads and converts, but does not quantize to.

An IQ type stores 4 or 8 columns as one entry of a grid. Their values come from a short list, so
each column becomes a code: the value's place in that list, above one bit for its sign.
"""

from functools import cache, partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from fewbits.contents.bits import Array
from fewbits.gguf.file.places import ENTRY_BITS, Bits, Layout, Lookup, at
from fewbits.numeric.dtypes import codebook_dtype
from fewbits.numeric.formats import SUPER_BLOCK, Format, as_format


def _entries(digits: Array, bits: int) -> Array:
    """Packs each row of digits into one entry of a table."""
    entries: Array = (digits << np.arange(digits.shape[1]) * bits).sum(1).astype(np.uint16)
    return entries


@cache
def _grid(quant: Any, bits: int) -> Array:
    quant.init_grid()
    return _entries(np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape)), bits)


def _iq(
    quant: Any,
    unit: float,
    index: tuple[Bits, ...],
    signs: Bits | Lookup,
    scales: Bits,
    super_scale: tuple[Bits, ...] = (at("super_scale", 0, 16),),
) -> Layout:
    """Describes an IQ type, whose values are `unit` times a grid's, under odd integer scales."""
    if delta := getattr(quant, "delta", 0):  # IQ1's sign is that of a shift of the whole entry.
        values = [x + sign * delta for x in quant.grid_map for sign in (1, -1)]
    else:
        values = [x * sign for x in quant.grid_map for sign in (1, -1)]
    dtype, group = codebook_dtype(unit * x for x in values), SUPER_BLOCK // len(scales.starts)
    format = Format(dtype, f"g{group}", scale_dtype=f"uint{scales.width + 1}")
    bits, size = dtype.bits - 1, quant.grid_shape[1]
    places = at("codes", 0, bits, (SUPER_BLOCK // size, ENTRY_BITS), (size, bits), low=1)
    grid, stored = Lookup(index, partial(_grid, quant, bits), (places,)), scales._replace(low=1)
    if isinstance(signs, Lookup):
        return Layout(format, (stored, *super_scale), (grid, signs), has_odd_scales=True)
    return Layout(format, (stored, *super_scale, signs), (grid,), has_odd_scales=True)


def _sign_table() -> Array:
    return np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8).astype(np.uint16)


def _seven_signs(byte: int, *axes: tuple[int, int], shift: int = 0) -> Lookup:
    """Describes signs of which every eighth follows from the seven before it."""
    index = at("index", byte, 7, *axes, shift=shift)
    return Lookup((index,), _sign_table, (at("codes", 0, 1, (32, ENTRY_BITS), (8, 1)),))


def _ternary_table() -> Array:
    """Returns the first five digits in base 3 of each byte, read as a fraction of 256."""
    return _entries(np.arange(256)[:, None] * 3 ** np.arange(1, 6) // 256 % 3, 2)


def _unsigned_e4m3_table() -> Array:
    """Returns the E4M3 code of each of NVFP4's scales. ggml reads NaN's code as zero."""
    return np.concatenate([np.arange(127), [0], np.arange(128)]).astype(np.uint16)


LAYOUTS = {
    Type.IQ1_S: _iq(
        quants.IQ1_S, 1,
        (at("index", 2, 8, (32, 8)), at("index", 34, 3, (8, 16), (4, 3), low=8)),
        at("codes", 34, 1, (8, 16), (32, 0), shift=15),
        at("scale", 34, 3, (8, 16), shift=12),
    ),
    Type.IQ1_M: _iq(
        quants.IQ1_M, 1,
        (at("index", 0, 8, (32, 8)), at("index", 32, 3, (32, 4), low=8)),
        at("codes", 32, 1, (32, 4), (8, 0), shift=3),
        at("scale", 48, 3, (4, 16), (4, 3)),
        tuple(at("super_scale", 49 + 2 * i, 4, shift=4, low=4 * i) for i in range(4)),
    ),
    Type.IQ2_XXS: _iq(
        quants.IQ2_XXS, 1 / 8,
        (at("index", 2, 8, (8, 64), (4, 8)),),
        _seven_signs(6, (8, 64), (4, 7)),
        at("scale", 9, 4, (8, 64), shift=4),
    ),
    Type.IQ2_XS: _iq(
        quants.IQ2_XS, 1 / 8,
        (at("index", 2, 9, (32, 16)),),
        _seven_signs(3, (32, 16), shift=1),
        at("scale", 66, 4, (16, 4)),
    ),
    Type.IQ2_S: _iq(
        quants.IQ2_S, 1 / 8,
        (at("index", 2, 8, (32, 8)), at("index", 66, 2, (32, 2), low=8)),
        at("codes", 34, 1, (256, 1)),
        at("scale", 74, 4, (16, 4)),
    ),
    Type.IQ3_XXS: _iq(
        quants.IQ3_XXS, 1 / 4,
        (at("index", 2, 8, (64, 8)),),
        _seven_signs(66, (8, 32), (4, 7)),
        at("scale", 69, 4, (8, 32), shift=4),
    ),
    Type.IQ3_S: _iq(
        quants.IQ3_S, 1,
        (at("index", 2, 8, (64, 8)), at("index", 66, 1, (64, 1), low=8)),
        at("codes", 74, 1, (256, 1)),
        at("scale", 106, 4, (8, 4)),
    ),
    Type.TQ1_0: Layout(as_format("codebook[-1,0,1]:g256"), (at("scale", 52, 16),), (
        Lookup((at("index", 0, 8, (52, 8)),), _ternary_table, (
            at("codes", 0, 2, (5, 2), (32, ENTRY_BITS)),
            at("codes", 64, 2, (5, 2), (16, ENTRY_BITS), first=160),
            at("codes", 96, 2, (4, 2), (4, ENTRY_BITS), first=240),
        )),
    )),
    Type.TQ2_0: Layout(as_format("codebook[-1,0,1,2]:g256"), (
        at("codes", 0, 2, (2, 256), (4, 2), (32, 8)), at("scale", 64, 16),
    )),
    Type.NVFP4: Layout(as_format("e2m1:g16:scale=e4m3"), (
        at("codes", 4, 4, (4, 64), (2, 4), (8, 8)),
    ), (
        Lookup((at("index", 0, 8, (4, 8)),), _unsigned_e4m3_table, (
            at("scale", 0, 8, (4, ENTRY_BITS)),
        )),
    )),
}  # fmt: skip
