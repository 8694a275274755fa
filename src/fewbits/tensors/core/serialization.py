"""Stored values as plain tensors and a description: what files and pickles hold.

docs/saved-format.md specifies this. What any release wrote must stay readable.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fewbits.errors import InputError
from fewbits.kernels.base.packing import reinterpret, row_bytes
from fewbits.kernels.base.torch_types import FLOATS, TORCH_DTYPES
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.formats import Format
from fewbits.tensors.core.tensor import Cell, Tensor, whole_view, wrap
from fewbits.tensors.core.views import View
from fewbits.utils.versions import VERSION, require_known_version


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
        scale_type = TORCH_DTYPES.get(format.scale_dtype, torch.uint8)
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


def _to_parts(encoded: Encoded) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    stored = encoded.packed().parts
    parts = {
        name: reinterpret(stored[name], dtype, shape)
        for name, (shape, dtype) in part_layout(encoded.blocks, "order" in stored).items()
    }
    description = {"format": str(encoded.format), "shape": list(encoded.shape), "parts": [*parts]}
    return description, parts


def _from_parts(description: Mapping[str, Any], parts: Mapping[str, torch.Tensor]) -> Encoded:
    shape = tuple(description["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise InputError(f"{list(shape)} is not a shape")
    blocks = Blocks(Format(description["format"]), shape)
    layout = part_layout(blocks, "order" in parts and blocks.format.is_scaled)
    if layout.keys() != parts.keys():
        raise InputError(f"{blocks.format} has the parts {[*layout]}, not {[*parts]}")
    stored = {}
    for name, part in parts.items():
        wanted_shape, wanted_dtype = layout[name]
        if (part.shape, part.dtype) != layout[name]:
            raise InputError(
                f"its {name} should be {wanted_dtype} of shape {list(wanted_shape)}, "
                f"but is {part.dtype} of shape {list(part.shape)}"
            )
        if part.is_floating_point() and not part.is_meta and not part.isfinite().all():
            raise InputError(f"its {name} is not finite")
        if name == "order" and not part.sort().values.equal(torch.arange(len(part)).to(part)):
            raise InputError("its order does not name each column once")
        as_bytes = (*wanted_shape[:1], *(n * part.itemsize for n in wanted_shape[1:2]))
        stored[name] = reinterpret(part, torch.uint8, as_bytes) if part.ndim > 1 else part
    return Encoded(blocks.format, shape, tiled_for=None, **stored)


def describe(tensor: Tensor) -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """A JSON description and plain parts; None for a view that its format cannot express."""
    is_folded = tensor._view.folds(tensor._cell.encoded)
    found = (tensor._cell.encoded, False) if is_folded else tensor._standalone()
    if found is None:
        return None
    description, plain = _to_parts(found[0])
    description |= {"dtype": str(tensor._dtype).removeprefix("torch."), "transposed": found[1]}
    if is_folded:
        description["folded"] = list(tensor._view.size)
    return description | tensor._arithmetic.names, plain


def restore(description: Mapping[str, Any], plain: Mapping[str, torch.Tensor]) -> Tensor:
    encoded = _from_parts(description, plain)
    dtypes = {str(d).removeprefix("torch."): d for d in (*FLOATS, torch.int8, torch.uint8)}
    view = whole_view(encoded, description["transposed"])
    if "folded" in description:
        view = View.contiguous(tuple(description["folded"]))
        if not (all(type(size) is int and size >= 0 for size in view.size) and view.folds(encoded)):
            raise InputError(f"{list(encoded.shape)} does not fold into {list(view.size)}")
    return wrap(
        Cell(encoded),
        dtypes[description["dtype"]],
        view,
        as_arithmetic(description.get("compute"), description.get("accumulate")),
    )


def pickled(tensor: Tensor, protocol: Any) -> Any:
    saved = describe(tensor)
    if saved is None:
        return tensor.detach().dequantize().__reduce_ex__(protocol)
    return _rebuild_tensor, (VERSION, *saved, tensor.requires_grad, tensor._attributes())


def _rebuild_tensor(
    version: int,
    description: dict[str, Any],
    plain: dict[str, torch.Tensor],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> torch.Tensor:
    require_known_version(version)
    tensor = restore(description, plain).requires_grad_(requires_grad)
    tensor.__dict__ = attributes | tensor.__dict__
    return tensor


# Pickles name this function, so its name must not depend on how the package is laid out.
_rebuild_tensor.__module__ = "fewbits"
torch.serialization.add_safe_globals([_rebuild_tensor])
