"""What users may pass where a tensor is expected."""

import numpy as np
import torch

from fewbits.tensors.tensor import FLOATS, Tensor


def as_plain(x: object) -> torch.Tensor:
    """A dense tensor with the same values, in a dtype that torch computes in."""
    if isinstance(x, Tensor):
        return x.dequantize()
    if isinstance(x, np.ndarray | np.generic):
        x = _from_numpy(np.asarray(x))
    elif isinstance(x, list | tuple | float | int):
        x = torch.tensor(x)
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"expected a tensor, a NumPy array or a list, not {type(x).__name__}")
    if x.is_complex():
        raise TypeError("complex numbers have no narrow type; try torch.view_as_real first")
    if x.layout != torch.strided:
        x = x.to_dense()
    return x.float() if x.is_floating_point() and x.dtype not in FLOATS else x


def as_tensor(x: object) -> torch.Tensor:
    """As `as_plain`, but a fewbits tensor stays packed."""
    return x if isinstance(x, Tensor) else as_plain(x)


def _from_numpy(array: np.ndarray[tuple[int, ...], np.dtype[np.generic]]) -> torch.Tensor:
    name = array.dtype.name
    if array.dtype.type.__module__ == "ml_dtypes":
        wide = torch.from_numpy(array.astype(np.int8 if "int" in name else np.float32))
        return wide.bfloat16() if name == "bfloat16" else wide
    # torch takes neither negative strides, nor foreign byte order, nor read-only memory.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
