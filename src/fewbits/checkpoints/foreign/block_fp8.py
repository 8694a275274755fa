"""FP8 with a scale for each block of rows and columns, as DeepSeek and transformers write it."""

from collections.abc import Iterator

import numpy as np

from fewbits.checkpoints.fields import Fields
from fewbits.checkpoints.listing import (
    FLOATS,
    Fetch,
    Header,
    Listed,
    Part,
    Settings,
    ceil_div,
    positive,
)
from fewbits.numeric.formats import Format

_SCALE = "_scale_inv"  # despite which, values are multiplied by it


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    for name in header.stems(_SCALE):
        yield _layer(header, settings, name)


def _layer(header: Header, settings: Settings, name: str) -> Listed:
    weight = header.take(name, ["float8_e4m3fn", "float8_e5m2"], (None, None))
    # The shapes cannot tell the block's size, since those at the edges may be partial.
    block = [positive(n, "a block size") for n in settings.get("weight_block_size") or (128, 128)]
    is_single = name + _SCALE in header.left and header.left[name + _SCALE].shape in ((), (1,))
    grid = tuple(map(ceil_div, weight.shape, block))
    scale = header.take(name + _SCALE, (*FLOATS, "float8_e8m0fnu"), None if is_single else grid)
    granularity = "tensor" if is_single else f"{block[0]}x{block[1]}"
    format = Format(weight.dtype, granularity, scale_dtype=scale.dtype)
    scheme = settings.get("activation_scheme")
    inputs = Format(weight.dtype, "token" if is_single else f"g{block[1]}", scale_dtype="float32")

    def read(fetch: Fetch) -> Fields:
        return Fields(format, fetch(name).view(np.uint8), np.atleast_2d(fetch(name + _SCALE)))

    return Listed(
        name,
        weight.shape,
        weight.dtype,
        header.taken_bytes(),
        granularity,
        (Part("scale", scale.dtype, ".weight" + _SCALE),),
        weight.dtype if scheme else None,
        activations=inputs if scheme == "dynamic" else None,
        read=read,
    )
