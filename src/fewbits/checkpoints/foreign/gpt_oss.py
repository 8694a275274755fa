"""Stacks of experts in MXFP4, as gpt-oss stores them.

A stack NAME is two tensors of bytes. NAME_blocks is [experts, outputs, groups, 16], with two codes
in each byte, the low one first. NAME_scales is [experts, outputs, groups], in E8M0.
"""

from collections.abc import Iterator

from fewbits.checkpoints.claims import Header, Settings
from fewbits.contents.fields import Fields, numpy_dtype
from fewbits.contents.listing import Fetch, Listed, Part
from fewbits.numeric.formats import as_format

_FORMAT = as_format("mxfp4")
_GROUP = 32
_SCALE_DTYPE = "float8_e8m0fnu"


def find(header: Header, settings: Settings) -> Iterator[Listed]:
    for name in header.stems("_blocks"):
        # The ending is a common word, so without a config it is not evidence enough.
        is_packed = header.left[f"{name}_blocks"].dtype == "uint8"
        if settings or (is_packed and f"{name}_scales" in header.left):
            yield _stack(header, name)


def _stack(header: Header, name: str) -> Listed:
    blocks = header.take(f"{name}_blocks", ["uint8"], (None, None, None, _GROUP // 2))
    experts, outputs, groups, _ = blocks.shape
    header.take(f"{name}_scales", ["uint8", _SCALE_DTYPE], (experts, outputs, groups))

    def read(fetch: Fetch) -> Fields:
        rows = fetch(f"{name}_blocks").reshape(experts * outputs, -1)
        scales = fetch(f"{name}_scales").view(numpy_dtype(_SCALE_DTYPE)).reshape(-1, groups)
        return Fields(_FORMAT, rows, scales, packed=("codes",), packed_cols=groups * _GROUP)

    return Listed(
        name,
        (experts, outputs, groups * _GROUP),
        _FORMAT.dtype.name,
        header.taken_bytes(),
        _FORMAT.granularity,
        (Part("scale", _SCALE_DTYPE, "_scales"),),
        read=read,
    )
