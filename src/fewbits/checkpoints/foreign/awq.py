"""AWQ's GEMM layout: unsigned 4-bit codes packed across the outputs, in a shuffled order."""

from collections.abc import Iterator

from fewbits.checkpoints.fields import Array, Fields, unpack_stream
from fewbits.checkpoints.listing import FLOATS, Fetch, Header, Listed, Part, Settings, grouped
from fewbits.numeric.formats import Format

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # that hold each of a word's eight outputs


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm" or settings.get("bits", 4) != 4:
        bits = settings.get("bits", 4)
        raise ValueError(f"fewbits reads AWQ's 4-bit gemm layout, not {bits}-bit {layout}")
    for module in header.stems(".qweight"):
        # Without a config, only the shapes tell it from GPTQ, whose tensors have the same names.
        codes, zero = (header.left.get(f"{module}.{end}") for end in ("qweight", "qzeros"))
        if settings or (codes and zero and codes.shape[1:] == zero.shape[1:]):
            yield _layer(header, module)


def _layer(header: Header, module: str) -> Listed:
    cols, words = header.take(f"{module}.qweight", ["int32"], (None, None)).shape
    scale = header.take(f"{module}.scales", FLOATS, (None, 8 * words))
    groups = header.take(f"{module}.qzeros", ["int32"], (scale.shape[0], words)).shape[0]
    if cols % groups:
        raise ValueError(f"the {cols} inputs of {module} do not make {groups} equal groups")
    granularity = grouped(cols // groups, cols)
    format = Format("uint4", granularity, asymmetric=True, scale_dtype=scale.dtype)

    def read(fetch: Fetch) -> Fields:
        codes, zero = (_unpack(fetch(f"{module}.{end}")) for end in ("qweight", "qzeros"))
        return Fields(format, codes, fetch(f"{module}.scales").T, zero).signed()

    parts = Part("scale", scale.dtype, ".scales"), Part("zero point", "uint4", ".qzeros")
    name, shape = f"{module}.weight", (8 * words, cols)
    return Listed(name, shape, "uint4", header.taken_bytes(), granularity, parts, read=read)


def _unpack(words: Array) -> Array:
    nibbles = unpack_stream(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 8)
    return nibbles[..., _NIBBLES].reshape(len(words), -1).T
