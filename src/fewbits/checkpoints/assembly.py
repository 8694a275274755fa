"""Converts between a foreign layout's plain arrays and a packed tensor, changing no value."""

from typing import Any

import numpy as np
import torch

from fewbits.contents.fields import Array, Fields, is_exact_in, numpy_dtype
from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.interface import NEAREST
from fewbits.kernels.base.packing import pack, reinterpret
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.dtypes import FloatDType
from fewbits.numeric.parts import PartSpec, parts_of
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


def assemble(fields: Fields, shape: tuple[int, ...] | None = None) -> Tensor:
    """Packs plain arrays into a tensor. `shape` is given where the rows are a stack of matrices."""
    format, dtype = fields.format, fields.format.dtype
    shape = shape or fields.codes.shape
    if isinstance(dtype, FloatDType) and dtype.nan_code is not None:
        magnitudes = fields.codes & dtype.sign_bit - 1
        if magnitudes.max() > dtype.max_code:
            raise InputError("it holds NaN or infinity")
    given = {name: values for name, values in vars(fields).items() if values is not None}
    parts = {}
    for name, spec in parts_of(format, given).items():
        values = given[name]
        if spec.kind == "packed" and values.shape != spec.grid(shape):
            raise InputError(f"{list(values.shape)} scales do not fit {format} of {shape}")
        parts[name] = _encode_part(spec, values)
    return from_storage(Encoded(format, shape, parts=parts), torch.float32)


def _encode_part(spec: PartSpec, values: Array) -> torch.Tensor:
    if spec.kind != "packed":
        return torch.tensor(values, dtype=TORCH_DTYPES[spec.dtype], device="cpu")
    if not spec.holds_floats:
        return pack(to_torch(values), spec.bits)
    wide = to_torch(values.astype(np.float32))
    if not wide.isfinite().all():
        raise InputError("one of its scales is NaN or infinite")
    assert is_exact_in(wide.numpy(), spec.dtype.name)
    return backend_for(wide).encode(wide, spec.dtype, None, NEAREST)[0]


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
