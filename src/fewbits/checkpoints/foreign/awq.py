"""AWQ's GEMM layout: unsigned codes packed across the outputs, shuffled where they have 4 bits."""

from collections.abc import Iterator

import numpy as np

from fewbits.checkpoints.claims import FLOATS, Header, Settings, grouped
from fewbits.checkpoints.foreign import gptq
from fewbits.contents.bits import move_bits, moves_of, repeated, unpack_stream
from fewbits.contents.fields import Array, Fields
from fewbits.contents.listing import Fetch, Listed, Part
from fewbits.errors import InputError
from fewbits.numeric.parts import ceil_div

_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the one that holds each of a word's outputs


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    gptq.require_weights_alone(header, settings)
    named = (settings.get(key) for key in ("version", "format", "checkpoint_format"))
    layout = str(next(filter(None, named), "gemm")).lower()
    layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout
    widths = [each.get("bits", 4) for each in gptq.choices(settings)]
    # vLLM shuffles 8-bit codes too and GPTQModel does not, so other widths need a known writer.
    known = range(2, 9) if gptq.is_by_gptqmodel(settings) else [4]
    for bits in widths:
        if layout != "gemm" or bits not in known:
            raise InputError(f"fewbits reads AWQ's 4-bit gemm layout, not {bits}-bit {layout}")
    for module in header.stems(".qweight"):
        # Without a config, only the shapes tell it from GPTQ, whose tensors have the same names.
        codes, zero = (header.left.get(f"{module}.{end}") for end in ("qweight", "qzeros"))
        if settings or (codes and zero and codes.shape[1:] == zero.shape[1:]):
            yield _layer(header, module, widths)
    for module in header.stems(".scales") if settings else ():
        entry = header.take(name := f"{module}.scales")
        refusal = "divides an activation function's outputs, which fewbits does not do"
        yield Listed(name, entry.shape, entry.dtype, header.taken_bytes(), refusal=refusal)


def _layer(header: Header, module: str, widths: list[int]) -> Listed:
    cols, words = header.take(f"{module}.qweight", ["int32"], (None, None)).shape
    scale = header.take(f"{module}.scales", FLOATS, (None, None))
    groups, rows = scale.shape
    header.take(f"{module}.qzeros", ["int32"], (groups, words))
    bits = next((bits for bits in widths if ceil_div(rows * bits, 32) == words), None)
    if bits is None:
        raise InputError(f"{words} words of {module}.qweight do not hold its {rows} outputs")
    if cols % groups:
        raise InputError(f"the {cols} inputs of {module} do not make {groups} equal groups")
    granularity, dtype = grouped(cols // groups, cols), f"uint{bits}"

    def read(fetch: Fetch) -> Fields:
        codes = _by_output(fetch(f"{module}.qweight"), bits, rows, 1 << bits - 1)
        zero = unpack_stream(_by_output(fetch(f"{module}.qzeros"), bits, rows), bits, groups)
        return gptq.signed_fields(bits, granularity, codes, cols, fetch(f"{module}.scales"), zero.T)

    parts = Part("scale", scale.dtype, ".scales"), Part("zero point", dtype, ".qzeros")
    name = f"{module}.weight"
    return Listed(name, (rows, cols), dtype, header.taken_bytes(), granularity, parts, read=read)


def _by_output(words: Array, bits: int, count: int, flip: int = 0) -> Array:
    """Returns a packed row for each of the `count` outputs that every row of words holds."""
    # Eight outputs fill `bits` bytes of each row, and those bytes of all rows are one record.
    size, stored, index = ceil_div(count, 8) * bits, words.view(np.uint8), np.arange(len(words))
    if size != stored.shape[1]:
        stored = np.ascontiguousarray(np.pad(stored, ((0, 0), (0, bits)))[:, :size])
    row, outputs = repeated(flip, bits, len(words)), np.arange(8)
    sources = (8 * index[:, None] + (_NIBBLES if bits == 4 else outputs)) * bits
    moves = moves_of(sources, index[:, None] * bits + outputs * 8 * len(row), bits)
    moved = move_bits(stored.view(f"V{bits}").T, [moves], np.tile(row, 8))
    return moved.reshape(-1, len(row))[:count]
