"""Stored values as plain tensors and a description: what files and pickles hold.

docs/saved-format.md specifies this. What any release wrote must stay readable.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fewbits.kernels.blocks import Blocks
from fewbits.kernels.encoded import Encoded
from fewbits.kernels.packing import reinterpret, row_bytes
from fewbits.numeric import dtypes
from fewbits.numeric.formats import Format

_SCALE_TYPES = {
    dtypes.float16: torch.float16,
    dtypes.bfloat16: torch.bfloat16,
    dtypes.float32: torch.float32,
}


def part_layout(
    blocks: Blocks, has_order: bool = False
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each part."""
    format, bits = blocks.format, blocks.format.dtype.storage_bits
    # The third axis makes a loader that does not know fewbits fail, even on one-byte codes.
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "codes": ((blocks.rows, row_bytes(blocks.cols, bits), 1), torch.uint8)
    }
    if format.scale_dtype is not None:
        scale_type = _SCALE_TYPES.get(format.scale_dtype, torch.uint8)
        layout["scale"] = (blocks.block_rows, blocks.groups), scale_type
    if format.asymmetric:
        layout["zero_point"] = (blocks.block_rows, row_bytes(blocks.groups, bits)), torch.uint8
    if format.offset:
        layout["offset"] = layout["scale"]
    if has_order:
        layout["order"] = (blocks.cols,), torch.int32
    if format.double_quant:
        layout["outer_scale"] = (), torch.float32
    return layout


def saved_bytes(encoded: Encoded) -> int:
    layout = part_layout(encoded.blocks, encoded.order is not None)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def to_parts(encoded: Encoded) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    stored = encoded.packed().parts
    parts = {
        name: reinterpret(stored[name], dtype, shape)
        for name, (shape, dtype) in part_layout(encoded.blocks, "order" in stored).items()
    }
    description = {"format": str(encoded.format), "shape": list(encoded.shape), "parts": [*parts]}
    return description, parts


def from_parts(description: Mapping[str, Any], parts: Mapping[str, torch.Tensor]) -> Encoded:
    shape = tuple(description["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{list(shape)} is not a shape")
    blocks = Blocks(Format(description["format"]), shape)
    layout = part_layout(blocks, "order" in parts and blocks.format.is_scaled)
    if layout.keys() != parts.keys():
        raise ValueError(f"{blocks.format} has the parts {[*layout]}, not {[*parts]}")
    stored = {}
    for name, part in parts.items():
        wanted_shape, wanted_dtype = layout[name]
        if (part.shape, part.dtype) != layout[name]:
            raise ValueError(
                f"its {name} should be {wanted_dtype} of shape {list(wanted_shape)}, "
                f"but is {part.dtype} of shape {list(part.shape)}"
            )
        if part.is_floating_point() and not part.is_meta and not part.isfinite().all():
            raise ValueError(f"its {name} is not finite")
        if name == "order" and not part.sort().values.equal(torch.arange(len(part)).to(part)):
            raise ValueError("its order does not name each column once")
        as_bytes = (*wanted_shape[:1], *(n * part.itemsize for n in wanted_shape[1:2]))
        stored[name] = reinterpret(part, torch.uint8, as_bytes) if part.ndim > 1 else part
    return Encoded(blocks.format, shape, tiled_for=None, **stored)
