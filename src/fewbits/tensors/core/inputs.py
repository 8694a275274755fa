"""Converts what users may pass in place of a tensor: arrays, lists and numbers."""

import numpy as np
import torch

from fewbits.errors import InputTypeError
from fewbits.kernels.base.packing import reinterpret
from fewbits.kernels.base.torch_types import FLOATS
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric import dtypes
from fewbits.numeric.formats import unscaled
from fewbits.numeric.names import as_dtype
from fewbits.tensors.core.encoding import encode_unscaled
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.tensor import Cell, Tensor, wrap
from fewbits.tensors.core.transformed import Transformed


def as_plain(x: object) -> torch.Tensor:
    """Returns a dense tensor with the same values, in a dtype that torch computes in."""
    tensor = as_tensor(x)
    return tensor.dequantize() if isinstance(tensor, Tensor | Transformed) else tensor


def as_tensor(x: object, python_floats: torch.dtype | None = None) -> torch.Tensor:
    """Returns a dense tensor, which is packed if its dtype is too narrow for torch to compute in.

    `python_floats` is the dtype in which Python's floats are read, by default torch's.
    """
    if isinstance(x, Tensor):
        return x
    if isinstance(x, np.ndarray | np.generic):
        x = _from_numpy(np.asarray(x))
    elif isinstance(x, list | tuple | float | int):
        tensor = torch.tensor(x)
        if python_floats and tensor.is_floating_point():
            tensor = torch.tensor(x, dtype=python_floats)
        x = tensor
    if not isinstance(x, torch.Tensor):
        raise InputTypeError(f"expected a tensor, a NumPy array or a list, not {type(x).__name__}")
    if x.is_complex():
        raise InputTypeError("complex numbers have no narrow type; try torch.view_as_real first")
    if x.layout != torch.strided:
        x = x.to_dense()
    is_narrow_float = x.is_floating_point() and x.dtype not in FLOATS
    return straight_through(x, _from_bytes) if is_narrow_float else x


def _from_bytes(x: torch.Tensor) -> Tensor:
    """Wraps one of torch's narrow floats without a copy. A packed tensor never writes to it."""
    shape, rows = tuple(x.shape), x.shape[:-1].numel()
    codes = reinterpret(x, torch.uint8, (rows, shape[-1] if shape else 1))
    if is_pairs := x.dtype == torch.float4_e2m1fn_x2:
        shape = *shape[:-1], 2 * codes.shape[1]
    dtype = dtypes.float4_e2m1fn if is_pairs else as_dtype(x.dtype)
    return wrap(Cell(Encoded(unscaled(dtype), shape, {"codes": codes})))


def _from_numpy(array: np.ndarray[tuple[int, ...], np.dtype[np.generic]]) -> torch.Tensor:
    if array.dtype.type.__module__ == "ml_dtypes":
        dtype, wide = as_dtype(array), torch.from_numpy(array.astype(np.float32, order="C"))
        if dtype == dtypes.bfloat16:
            return wide.bfloat16()
        return wrap(Cell(encode_unscaled(wide, dtype)))
    # torch takes neither negative strides, nor foreign byte order, nor read-only memory.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
