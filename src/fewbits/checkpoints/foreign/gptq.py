"""GPTQ: unsigned codes packed down the inputs, and a group for each input in `g_idx`."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from fewbits.checkpoints.claims import FLOATS, Entry, Header, Settings, grouped
from fewbits.contents.bits import move_bits, moves_of, repeated, unpack_stream
from fewbits.contents.fields import Array, Fields, to_signed
from fewbits.contents.listing import Fetch, Listed, Part, positive
from fewbits.errors import InputError
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import ceil_div


class _Layer(TypedDict, total=False):
    bits: int
    group_size: int


SETTINGS = _Layer.__annotations__ | {"dynamic": dict[str, _Layer | Literal[False] | None] | None}
_WORDS = "int32", "int16", "int8", "int64"
_LAYOUTS = "gptq", "gptq_v2", "gptq_p"
# GPTQModel's earlier releases subtract these from every three words of 3-bit zero points. They
# are the words that hold a 1 in each field, but in reverse order.
_REVERSED_ONES = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?)$")
# With any of these keys of GPTQModel's, for GPTQ or AWQ, the weights alone are not the model.
_NOT_APPLIED = {
    "rotation": "rotates the inputs of some layers",
    "adapter": "adds a low-rank correction to each layer",
    "activation": "passes quantized activations between layers",
}


class _Packing(NamedTuple):
    layout: str
    bits: int
    rows: int
    cols: int
    group: int
    settings: Settings  # the config's settings with the layer's overrides

    @property
    def is_planar(self) -> bool:
        """Whether the codes are split into bit planes, and not packed as one stream."""
        return self.bits in (5, 6, 7) or (self.bits, self.layout) == (3, "gptq_p")

    def gather(self, words: Array, index: Array, flip: int = 0) -> Array:
        """Returns packed rows of these fields of each row of words, each XOR `flip`."""
        bits, targets = self.bits, np.arange(len(index)) * self.bits
        moves = [] if self.is_planar else [moves_of(index * bits, targets, bits)]
        # A run of 32 fields is stored as planes of 4, 2 and 1 bits, the lowest bits first.
        for width in (width for width in (4, 2, 1) if self.is_planar and bits & width):
            low = bits & -2 * width
            starts = 32 * (index // 32 * bits + low) + index % 32 * width
            moves.append(moves_of(starts, targets + low, width))
        return move_bits(words, moves, repeated(flip, bits, len(index)))

    def unpack(self, words: Array, count: int) -> Array:
        return unpack_stream(self.gather(words, np.arange(count)), self.bits, count)


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    require_weights_alone(header, settings)
    layout = _layout(settings)
    for module in header.stems(".qweight"):
        yield from _layer(header, settings, layout, module)


def _layout(settings: Settings) -> str:
    """Returns the name of the checkpoint's layout, and raises if fewbits does not read it."""
    keys = "format", "checkpoint_format"
    named = {str(settings[key]).lower() for key in keys if settings.get(key)}
    if settings.get("is_marlin_format"):
        named = {"marlin"}
    if named == {"gptq", "gptq_v2"} and settings.get("sym"):
        return "gptq"  # `_zero_points` tells the two apart by a symmetric layer's values.
    if len(named) > 1:
        raise InputError(f"its config gives both {' and '.join(sorted(named))} as the layout")
    layout = named.pop() if named else "gptq"
    if layout not in _LAYOUTS:
        raise InputError(f"fewbits reads the layouts {', '.join(_LAYOUTS)}, not {layout}")
    return layout


def require_weights_alone(header: Header, settings: Settings) -> None:
    """Raises if the model needs more than its weights to compute what its author meant."""
    for key, effect in _NOT_APPLIED.items():
        is_stored = key == "adapter" and settings and header.stems(".lora_A")
        if settings.get(key) or is_stored:
            raise InputError(f"fewbits does not apply its {key}, which {effect}")


def is_by_gptqmodel(settings: Settings) -> bool:
    return "gptqmodel" in str(settings.get("meta")).lower()


def choices(settings: Settings) -> list[Settings]:
    """Returns every combination of settings that a layer may have.

    A layer's shapes pick one, because the patterns in `dynamic` may know it by another name.
    """
    overrides = (settings.get("dynamic") or {}).values()
    return [settings, *({**settings, **each} for each in overrides if each)]


def _layer(header: Header, settings: Settings, layout: str, module: str) -> Iterator[Listed]:
    codes = header.take(f"{module}.qweight", _WORDS, (None, None))
    scale = header.take(f"{module}.scales", FLOATS, (None, codes.shape[1]))
    zeros = header.take(f"{module}.qzeros", [codes.dtype], (scale.shape[0], None))
    size, index_key, index = header.taken_bytes(), f"{module}.g_idx", None
    if index_key in header.left:
        index = header.take(index_key, ["int32", "int64"], (None,))
        yield Listed(index_key, index.shape, index.dtype, header.taken_bytes())
    packing = _packing(module, layout, settings, codes, zeros, index)
    dtype, granularity = f"uint{packing.bits}", grouped(packing.group, packing.cols)

    def read(fetch: Fetch) -> Fields:
        zero = _zero_points(fetch(f"{module}.qzeros"), packing)
        order = column_order(fetch(index_key), packing.group) if index else None
        columns = np.arange(packing.cols) if order is None else order
        values = packing.gather(fetch(f"{module}.qweight").T, columns, 1 << packing.bits - 1)
        scales = fetch(f"{module}.scales")
        fields = signed_fields(packing.bits, granularity, values, packing.cols, scales, zero)
        return replace(fields, order=order)

    parts = [Part("scale", scale.dtype, ".scales"), Part("zero point", dtype, ".qzeros")]
    if packing.settings.get("desc_act"):
        parts.append(Part("column order", "int32", ".g_idx"))
    yield Listed(
        f"{module}.weight",
        (packing.rows, packing.cols),
        dtype,
        size,
        granularity,
        tuple(parts),
        read=read,
        refusal=_refusal(module, packing),
    )


def signed_fields(
    bits: int, granularity: str, codes: Array, cols: int, scales: Array, zero: Array
) -> Fields:
    """Joins packed signed codes with scales and unsigned zero points, which have a row a group."""
    format = Format(f"int{bits}", granularity, asymmetric=True, scale_dtype=scales.dtype.name)
    zero = to_signed(zero, bits).T
    return Fields(format, codes, scales.T, zero, packed=("codes",), packed_cols=cols).signed()


def _packing(
    module: str, layout: str, settings: Settings, codes: Entry, zeros: Entry, index: Entry | None
) -> _Packing:
    """Returns the packing for the first of the config's choices that gives the stored shapes."""
    (code_words, rows), (groups, zero_words) = codes.shape, zeros.shape
    word_bits = 8 * np.dtype(codes.dtype).itemsize
    for choice in choices(settings):
        bits = positive(choice.get("bits", word_bits * zero_words // rows), f"the bits of {module}")
        # The last word may be padded, so only g_idx is sure to give the number of inputs.
        cols = index.shape[0] if index else word_bits * code_words // bits
        group = choice.get("group_size", ceil_div(cols, groups))
        group = positive(cols if group == -1 else group, "group_size")
        words = ceil_div(cols * bits, word_bits), ceil_div(rows * bits, word_bits)
        if words != (code_words, zero_words) or ceil_div(cols, group) != groups:
            continue
        # Widths that do not divide a word are packed 32 fields at a time.
        is_in_runs = word_bits == 32 and rows % 32 == cols % 32 == 0
        if not (bits in (2, 4, 8) or (bits in (3, 5, 6, 7) and is_in_runs)):
            raise InputError(f"GPTQ has no {bits}-bit layout of {rows} by {cols} in {codes.dtype}")
        return _Packing(layout, bits, rows, cols, group, choice)
    raise InputError(f"{module} has a shape, bits or groups which the config does not say")


def _refusal(module: str, packing: _Packing) -> str | None:
    """Returns the reason why fewbits cannot read a layer, or None if it can."""
    if _EMBEDDING.search(module):
        return "is an embedding with groups of tokens, which fewbits does not read"
    if packing.is_planar and packing.layout != "gptq_p" and not is_by_gptqmodel(packing.settings):
        return f"has {packing.bits} bits, which fewbits reads only as GPTQModel packs them"
    return None


def _zero_points(words: Array, packing: _Packing) -> Array:
    """Unpacks the zero points.

    The original layout stores each one minus one, and its writers disagree on what becomes of 0.
    """
    stored, bits = packing.unpack(words, packing.rows), packing.bits
    if packing.layout != "gptq":
        return stored
    if packing.settings.get("sym") and (stored == 1 << bits - 1).all():
        return stored  # Some symmetric models name this layout, yet have nothing subtracted.
    zero: Array = stored + 1 & (1 << bits) - 1
    if is_by_gptqmodel(packing.settings):
        return _gptqmodel_zero_points(words, packing, zero)
    if not zero.all():
        warnings.warn(
            "this GPTQ model has zero points of 0, which its layout stores ambiguously; each is "
            "read on its own, so check the model's loss",
            stacklevel=1,
        )
    return zero


def _gptqmodel_zero_points(words: Array, packing: _Packing, by_field: Array) -> Array:
    """Undoes GPTQModel's subtraction. `by_field` has one added to each field on its own."""
    unsigned = words.view(f"u{words.itemsize}")
    if 8 % packing.bits == 0:
        # It subtracts from whole words, where a field that holds 0 borrows from the next.
        ones = unsigned.dtype.type(256**words.itemsize // ((1 << packing.bits) - 1))
        return packing.unpack(unsigned + ones, packing.rows)
    if packing.bits != 3:
        return by_field
    # Zero points lie about the middle of the range, and the wrong reading moves a third of them
    # by 3 and another third by 1. So the values tell which release wrote them.
    restored = (unsigned.reshape(-1, 3) + _REVERSED_ONES).reshape(words.shape)
    earlier = packing.unpack(restored, packing.rows)
    return min(by_field, earlier, key=lambda each: np.abs(each - np.float32(3.5)).sum())


def column_order(groups: Array, size: int) -> Array | None:
    """Returns the order that puts each group's columns together, or None if they already are."""
    order, usual = groups.argsort(kind="stable"), np.arange(len(groups)) // size
    if (groups[order] != usual).any():
        raise InputError(f"its g_idx does not put {size} columns in each group")
    return None if (groups == usual).all() else order
