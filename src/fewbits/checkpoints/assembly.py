"""Converts between a foreign layout's plain arrays and a packed tensor, changing no value."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fewbits.contents.fields import Array, Fields, is_exact_in, numpy_dtype
from fewbits.contents.listing import Listed
from fewbits.errors import InputError
from fewbits.kernels.base.packing import reinterpret
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.parts import parts_of
from fewbits.tensors.core.serialization import is_finite
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import from_storage, is_whole, storage_of


def to_numpy(tensor: torch.Tensor) -> Array:
    """Returns a plain tensor as an array of the same dtype, even one that only ml_dtypes has."""
    name = str(tensor.dtype).removeprefix("torch.")
    raw = reinterpret(tensor.detach().cpu(), torch.uint8, (tensor.nbytes,)).numpy()
    return raw.view(numpy_dtype(name)).reshape(tensor.shape)


def to_torch(array: Array) -> torch.Tensor:
    raw = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return reinterpret(raw, getattr(torch, array.dtype.name), array.shape)


def fields_of(tensor: Listed, read: Callable[[str], torch.Tensor]) -> Fields:
    """Reads the codes and scales of a tensor that another program quantized."""
    assert tensor.read is not None
    return tensor.read(lambda name: to_numpy(read(name)))


def assemble(fields: Fields, shape: tuple[int, ...] | None = None) -> Tensor:
    """Packs plain arrays into a tensor. `shape` is given where the rows are a stack of matrices."""
    format, shape = fields.format, shape or fields.shape
    given = {name: values for name, values in vars(fields).items() if values is not None}
    parts = {}
    for name, spec in parts_of(format, given).items():
        values = given[name]
        if spec.kind != "packed":
            parts[name] = torch.tensor(values, dtype=TORCH_DTYPES[spec.dtype], device="cpu")
            continue
        if values.shape != (
            spec.in_memory(shape)[0] if name in fields.packed else spec.grid(shape)
        ):
            raise InputError(f"{list(values.shape)} scales do not fit {format} of {shape}")
        packed = fields.bytes_of(name)
        if not is_finite(packed, spec.dtype):
            own = "it holds NaN or infinity"
            raise InputError(own if name == "codes" else "one of its scales is NaN or infinite")
        assert (
            name in fields.packed or not spec.holds_floats or is_exact_in(values, spec.dtype.name)
        )
        parts[name] = torch.from_numpy(np.require(packed, requirements="W"))
    return from_storage(Encoded(format, shape, parts=parts), torch.float32)


def take_apart(matrix: Tensor) -> Fields:
    """Unpacks a scaled tensor into plain arrays. The tensor must not be a slice or a transpose."""
    assert is_whole(matrix)
    encoded = storage_of(matrix).packed().map(torch.Tensor.cpu)
    fields: dict[str, Any] = {}
    for name, spec in encoded.specs.items():
        holds_codes = spec.kind == "packed" and not spec.holds_floats
        values = encoded.unpacked(name) if holds_codes else encoded.values_of(name)
        fields[name] = values.item() if spec.kind == "scalar" else values.numpy()
    return Fields(encoded.format, **fields)
