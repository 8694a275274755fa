"""From a foreign layout's plain arrays to a packed tensor, and back. No value changes."""

import numpy as np
import torch

from fewbits.checkpoints.fields import Array, Fields, is_exact_in, numpy_dtype
from fewbits.errors import InputError
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.interface import NEAREST
from fewbits.kernels.base.packing import pack, reinterpret
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.dtypes import FloatDType
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.weights import from_storage, is_whole, storage_of


def to_numpy(tensor: torch.Tensor) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    raw = reinterpret(tensor.detach().cpu(), torch.uint8, (tensor.nbytes,)).numpy()
    return raw.view(numpy_dtype(name)).reshape(tensor.shape)


def to_torch(array: Array) -> torch.Tensor:
    raw = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return reinterpret(raw, getattr(torch, array.dtype.name), array.shape)


def assemble(fields: Fields, shape: tuple[int, ...] | None = None) -> Tensor:
    """`shape`: that of a stack of matrices, whose rows these are."""
    format, dtype = fields.format, fields.format.dtype
    blocks = Blocks(format, shape or fields.codes.shape)
    if isinstance(dtype, FloatDType) and dtype.nan_code is not None:
        magnitudes = fields.codes & dtype.sign_bit - 1
        if magnitudes.max() > dtype.max_code:
            raise InputError("it holds NaN or infinity")

    def per_group(values: Array) -> torch.Tensor:
        if values.shape != (blocks.block_rows, blocks.groups):
            raise InputError(f"{list(values.shape)} scales do not fit {format} of {blocks.shape}")
        return to_torch(values)

    def floats(values: Array) -> torch.Tensor:
        wide = per_group(values.astype(np.float32))
        if not wide.isfinite().all():
            raise InputError("one of its scales is NaN or infinite")
        assert format.scale_dtype is not None
        assert is_exact_in(wide.numpy(), format.scale_dtype.name)
        return backend_for(wide).encode(wide, format.scale_dtype, None, NEAREST)[0]

    zero, outer, order = fields.zero_point, fields.outer_scale, fields.order
    encoded = Encoded(
        format,
        blocks.shape,
        pack(to_torch(fields.codes), dtype.bits),
        floats(fields.scale),
        None if zero is None else pack(per_group(zero), dtype.bits),
        None if outer is None else torch.tensor(outer, dtype=torch.float32),
        None if fields.offset is None else floats(fields.offset),
        None if order is None else to_torch(order.astype(np.int32)),
    )
    return from_storage(encoded, torch.float32)


def take_apart(matrix: Tensor) -> Fields:
    """Of all of a scaled tensor."""
    encoded = storage_of(matrix).packed().map(torch.Tensor.cpu)
    assert is_whole(matrix)
    return Fields(
        encoded.format,
        encoded.unpacked("codes").numpy(),
        encoded.values_of("scale").numpy(),
        None if encoded.zero_point is None else encoded.unpacked("zero_point").numpy(),
        None if encoded.offset is None else encoded.offsets().numpy(),
        None if encoded.outer_scale is None else float(encoded.outer_scale),
        None if encoded.order is None else encoded.order.numpy(),
    )
