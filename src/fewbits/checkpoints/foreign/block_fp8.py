"""FP8 with a scale for each block of rows and columns, as DeepSeek and transformers write it."""

from collections.abc import Iterator

import numpy as np

from fewbits.checkpoints.claims import FLOATS, Entry, Header, Settings
from fewbits.contents.fields import Fields, numpy_dtype
from fewbits.contents.listing import Fetch, Listed, Part, positive
from fewbits.numeric.formats import Format
from fewbits.numeric.parts import ceil_div

SETTINGS = {"weight_block_size": tuple[int, int] | None}
_CODES = "float8_e4m3fn", "float8_e5m2"
_SCALE = "_scale_inv"  # Despite the name, values are multiplied by it.


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    for name in header.stems(_SCALE):
        yield _layer(header, settings, name, name + _SCALE)
    for ending in ".scale", ".qscale_weight":  # DeepSeek and Mistral also use these names.
        for module in header.stems(ending):
            if (weight := header.left.get(f"{module}.weight")) and weight.dtype in _CODES:
                yield _layer(header, settings, f"{module}.weight", module + ending)


def _layer(header: Header, settings: Settings, name: str, scale_key: str) -> Listed:
    weight = header.take(name, _CODES, (None, None))
    grid, granularity, input_granularity = _blocks(settings, weight, header.left[scale_key])
    scale = header.take(scale_key, (*FLOATS, "float8_e8m0fnu", "uint8"), grid)
    scale_dtype = "float8_e8m0fnu" if scale.dtype == "uint8" else scale.dtype
    # GPTQModel writes this key, and stores divisors under the name that others give to scales.
    divides = "weight_scale_semantics" in settings
    format = Format(weight.dtype, granularity, scale_dtype="float32" if divides else scale_dtype)

    def read(fetch: Fetch) -> Fields:
        stored = fetch(scale_key).view(numpy_dtype(scale_dtype))
        scales = stored if stored.ndim == 2 else stored.reshape(-1, 1)
        if divides:  # A divisor of 0 gives infinity, which `assemble` refuses.
            with np.errstate(divide="ignore", over="ignore"):
                scales = np.reciprocal(scales.astype(np.float32))
        return Fields(format, fetch(name).view(np.uint8), scales)

    ending = "." + scale_key.rpartition(".")[2]
    scheme = str(settings.get("activation_scheme") or "").lower()
    inputs = Format(weight.dtype, input_granularity, scale_dtype="float32")
    return Listed(
        name,
        weight.shape,
        weight.dtype,
        header.taken_bytes(),
        granularity,
        (Part("divisor" if divides else "scale", scale_dtype, ending),),
        weight.dtype if scheme else None,
        activations=inputs if scheme == "dynamic" else None,
        read=read,
    )


def _blocks(settings: Settings, weight: Entry, scale: Entry) -> tuple[tuple[int, ...], str, str]:
    """Returns the shape that the scales should have, and the granularity of weights and inputs.

    The config gives the block size if it can: the shapes cannot, as the edges may be partial.
    """
    (rows, cols), configured = weight.shape, settings.get("weight_block_size")
    usual = (1, 32) if settings.get("quant_method") == "mxfp8" else (128, 128)
    height, width = (positive(size, "a block size") for size in configured or usual)
    grid = ceil_div(rows, height), ceil_div(cols, width)
    if scale.shape in ((), (1,)):
        return scale.shape, "tensor", "token"
    if not configured and scale.shape != grid:
        if scale.shape == (1, 1):
            return scale.shape, "tensor", "token"
        if scale.shape in ((rows,), (rows, 1)):
            return scale.shape, "channel", "token"
    return grid, f"g{width}" if height == 1 else f"{height}x{width}", f"g{width}"
