"""Converts packed tensors to and from what files and pickles hold: plain parts and a description.

docs/saved-format.md specifies both. What any release wrote must stay readable.
"""

import math
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch

from fewbits.errors import InputError
from fewbits.kernels.base.packing import reinterpret
from fewbits.kernels.base.torch_types import FLOATS, TORCH_DTYPES
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.dtypes import DType, FloatDType
from fewbits.numeric.formats import Format, require_width
from fewbits.numeric.parts import parts_of, version_for
from fewbits.tensors.core.tensor import Cell, Tensor, add_methods, whole_view, wrap
from fewbits.tensors.core.views import View
from fewbits.utils.versions import require_known_version


def part_layout(
    blocks: Blocks, present: Container[str] = ()
) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Returns the saved shape and dtype of each part. An optional one counts if it is `present`."""
    layout = {}
    for name, spec in parts_of(blocks.format, present).items():
        shape, dtype = spec.in_files(blocks.shape)
        layout[name] = shape, TORCH_DTYPES[dtype]
    return layout


def saved_bytes(encoded: Encoded) -> int:
    layout = part_layout(encoded.blocks, encoded.parts)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


def _from_parts(description: Mapping[str, Any], parts: Mapping[str, torch.Tensor]) -> Encoded:
    shape = tuple(description["shape"])
    if not _is_shape(shape):
        raise InputError(f"{list(shape)} is not a shape")
    format = Format(description["format"])
    require_width(format, Blocks(format, shape).cols)
    specs = parts_of(format, parts)
    if specs.keys() != parts.keys():
        raise InputError(f"{format} has the parts {[*specs]}, not {[*parts]}")
    stored = {}
    for name, part in parts.items():
        _require_intact(name, part, *specs[name].in_files(shape))
        sizes, dtype = specs[name].in_memory(shape)
        stored[name] = reinterpret(part, TORCH_DTYPES[dtype], sizes)
    encoded = Encoded(format, shape, parts=stored)
    if encoded.transform is not None:
        encoded.transform.require_valid()
    if (rows := stored.get("residual_rows")) is not None and not rows.is_meta:
        ends = rows.new_tensor([-1, encoded.blocks.rows])
        if not (torch.cat([ends[:1], rows, ends[1:]]).long().diff() > 0).all():
            raise InputError("its residual_rows are not distinct rows in rising order")
    return encoded


def _is_shape(sizes: tuple[object, ...]) -> bool:
    return all(type(size) is int and size >= 0 for size in sizes)


def _require_intact(name: str, part: torch.Tensor, shape: tuple[int, ...], dtype: DType) -> None:
    if (part.shape, part.dtype) != (shape, TORCH_DTYPES[dtype]):
        raise InputError(
            f"its {name} should be {TORCH_DTYPES[dtype]} of shape {list(shape)}, "
            f"but is {part.dtype} of shape {list(part.shape)}"
        )
    if not part.is_floating_point() or part.is_meta:
        return
    if not is_finite(reinterpret(part.detach().cpu(), torch.uint8, (part.nbytes,)).numpy(), dtype):
        raise InputError(f"its {name} is not finite")


def is_finite(packed: np.ndarray[Any, np.dtype[np.uint8]], dtype: DType) -> bool:
    """Tells whether packed floats of whole bytes hold no NaN or infinity, without decoding them."""
    if not isinstance(dtype, FloatDType) or dtype.nan_code is None or dtype.bits % 8:
        return True
    # Read as signed, the largest code is a positive float's, and read as unsigned a negative one's.
    size = dtype.bits // 8
    signed, unsigned = (int(packed.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return signed <= dtype.max_code and unsigned <= dtype.max_code + dtype.signed * dtype.sign_bit


def describe(tensor: Tensor) -> tuple[dict[str, Any], dict[str, torch.Tensor]] | None:
    """Returns a JSON description and plain parts, or None for a view that cuts through groups."""
    view, encoded = tensor._view, tensor._cell.encoded
    is_folded = view.folds(encoded)
    is_kernel = view.is_in_order and (view.size[:1], len(encoded.shape)) == (encoded.shape[:1], 2)
    splits_rows = view.size[-1:] != encoded.shape[-1:]
    found = None if is_folded and (is_kernel or splits_rows) else tensor._standalone()
    if not (found or is_folded):
        return None
    encoded, transposed = found or (encoded, False)
    stored = encoded.packed().parts
    plain = {
        name: reinterpret(stored[name], dtype, shape)
        for name, (shape, dtype) in part_layout(encoded.blocks, stored).items()
    }
    description = {
        "format": str(encoded.format),
        "shape": list(encoded.shape),
        "parts": [*plain],
        "dtype": str(tensor._dtype).removeprefix("torch."),
        "transposed": transposed,
    }
    if not found:
        description["folded"] = list(view.size)
        description |= {} if is_kernel else {"strides": list(view.stride)}
    return description | tensor._arithmetic.names, plain


def version_of(description: Mapping[str, Any]) -> int:
    """Returns the oldest version of the saved format that has all that a description says."""
    formats = filter(None, map(description.get, ("format", "compute")))
    return 3 if "strides" in description else version_for(map(Format, formats))


def restore(description: Mapping[str, Any], plain: Mapping[str, torch.Tensor]) -> Tensor:
    """Rebuilds the tensor that `describe` took apart, and refuses damaged parts."""
    encoded = _from_parts(description, plain)
    dtypes = {str(d).removeprefix("torch."): d for d in (*FLOATS, torch.int8, torch.uint8)}
    view = whole_view(encoded, description["transposed"])
    if "folded" in description:
        view = View.contiguous(tuple(description["folded"]))
        view = view._replace(stride=tuple(description.get("strides", view.stride)))
        is_view = _is_shape(view.size + view.stride) and len(view.size) == len(view.stride)
        if not (is_view and view.folds(encoded)):
            raise InputError(f"{list(encoded.shape)} does not fold into {list(view.size)}")
    arithmetic = as_arithmetic(description.get("compute"), description.get("accumulate"))
    return wrap(Cell(encoded), dtypes[description["dtype"]], view, arithmetic)


def _reduce(tensor: Tensor, protocol: Any) -> Any:
    saved = describe(tensor)
    if saved is None:
        return tensor.detach().dequantize().__reduce_ex__(protocol)
    version = version_of(saved[0])
    return _rebuild_tensor, (version, *saved, tensor.requires_grad, tensor._attributes())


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


add_methods({"__reduce_ex__": _reduce})
# Pickles name this function, so its name must not depend on how the package is laid out.
_rebuild_tensor.__module__ = "fewbits"
torch.serialization.add_safe_globals([_rebuild_tensor])
