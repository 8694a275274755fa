"""Operators between a packed tensor and a NumPy array, which work alike on either side."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fewbits.tensors.core.inputs import as_tensor
from fewbits.tensors.core.tensor import Tensor, add_methods

_UFUNCS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift,
    "rshift": np.right_shift,
}  # fmt: skip


def _with_arrays(name: str, compute: Callable[[Tensor, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """Returns torch's method of this name, but with `compute` for an array."""
    own = getattr(torch.Tensor, name)

    def method(self: Tensor, other: Any) -> Any:
        return compute(self, other) if isinstance(other, np.ndarray) else own(self, other)

    return method


def _array_first(ufunc: Any) -> Callable[[Tensor, Any], Any]:
    return lambda tensor, array: ufunc(array, tensor)


def _comparison(name: str) -> Callable[[Tensor, Any], Any]:
    return lambda tensor, array: getattr(operator, name)(tensor, as_tensor(array))


for _name, _ufunc in _UFUNCS.items():
    add_methods({f"__r{_name}__": _with_arrays(f"__r{_name}__", _array_first(_ufunc))})
for _name in "lt", "le", "gt", "ge":
    add_methods({f"__{_name}__": _with_arrays(f"__{_name}__", _comparison(_name))})
