"""GPTQ: unsigned codes packed down the inputs, and a group for each input in `g_idx`."""

import warnings
from collections.abc import Iterator

import numpy as np

from fewbits.checkpoints.fields import Array, Fields, unpack_stream
from fewbits.checkpoints.listing import (
    FLOATS,
    Fetch,
    Header,
    Listed,
    Part,
    Settings,
    ceil_div,
    grouped,
    positive,
)
from fewbits.numeric.formats import Format


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    for module in header.stems(".qweight"):
        yield from _layer(header, settings, module)


def _layer(header: Header, settings: Settings, module: str) -> Iterator[Listed]:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise ValueError(f"fewbits reads the layouts gptq and gptq_v2, not {layout}")
    words, rows = header.take(f"{module}.qweight", ["int32"], (None, None)).shape
    scale = header.take(f"{module}.scales", FLOATS, (None, rows))
    groups, zero_words = header.take(f"{module}.qzeros", ["int32"], (scale.shape[0], None)).shape
    bits = 32 * zero_words // rows
    if not 2 <= bits <= 8 or (32 * zero_words % rows, 32 * words % bits) != (0, 0):
        raise ValueError(f"the shapes of {module}.qweight and .qzeros fit no width of 2 to 8 bits")
    cols, size = 32 * words // bits, header.taken_bytes()
    group = ceil_div(cols, groups)
    if not settings.get("dynamic"):  # which gives some layers other settings
        said = settings.get("group_size", group)
        group = cols if said == -1 else positive(said, "group_size")
        if (settings.get("bits", bits), ceil_div(cols, group)) != (bits, groups):
            raise ValueError(
                f"{module} has {bits} bits and {groups} groups, which the config does not say"
            )
    index = f"{module}.g_idx"
    has_index = index in header.left
    if has_index:
        entry = header.take(index, ["int32", "int64"], (cols,))
        yield Listed(index, entry.shape, entry.dtype, header.taken_bytes())
    granularity = grouped(group, cols)
    format = Format(f"uint{bits}", granularity, asymmetric=True, scale_dtype=scale.dtype)

    def read(fetch: Fetch) -> Fields:
        codes = unpack_stream(fetch(f"{module}.qweight").T, bits, cols)
        zero = _zero_points(fetch(f"{module}.qzeros"), bits, rows, layout, settings)
        order = column_order(fetch(index), group) if has_index else None
        codes = codes if order is None else codes[:, order]
        return Fields(format, codes, fetch(f"{module}.scales").T, zero.T, order=order).signed()

    parts = Part("scale", scale.dtype, ".scales"), Part("zero point", f"uint{bits}", ".qzeros")
    order = (Part("column order", "int32", ".g_idx"),) * bool(settings.get("desc_act"))
    name = f"{module}.weight"
    yield Listed(name, (rows, cols), f"uint{bits}", size, granularity, parts + order, read=read)


def _zero_points(words: Array, bits: int, count: int, layout: str, settings: Settings) -> Array:
    """The first layout stores each less one, and its writers disagree on what becomes of 0."""
    if layout == "gptq_v2":
        return unpack_stream(words, bits, count)
    mask = (1 << bits) - 1
    if 32 % bits == 0 and "gptqmodel" in str(settings.get("meta")).lower():
        ones = np.uint32(0xFFFFFFFF // mask)  # it subtracts from whole words, which may borrow
        return unpack_stream(words.view(np.uint32) + ones, bits, count)
    zero: Array = unpack_stream(words, bits, count) + 1 & mask
    if not zero.all():
        warnings.warn(
            "this GPTQ model has zero points of 0, which its layout stores ambiguously; each is "
            "read on its own, so check the model's loss",
            stacklevel=1,
        )
    return zero


def column_order(groups: Array, size: int) -> Array | None:
    """The order that puts each group's columns together. None if they are already."""
    order, usual = groups.argsort(kind="stable"), np.arange(len(groups)) // size
    if (groups[order] != usual).any():
        raise ValueError(f"its g_idx does not put {size} columns in each group")
    return None if (groups == usual).all() else order
