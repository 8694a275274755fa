"""Operators between a packed tensor and a NumPy array, which work alike on either side."""

import operator
from typing import Any

import numpy as np

from fewbits.tensors.core.inputs import as_tensor
from fewbits.tensors.core.tensor import Tensor, add_methods

_COMPARISONS = {
    np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt,
    np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
}  # fmt: skip
_ARITHMETIC = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.true_divide: operator.truediv, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.power: operator.pow,
}  # fmt: skip


def _array_ufunc(self: Tensor, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    """NumPy computes with an array, but fewbits compares, and computes with a NumPy number."""
    if any(isinstance(x, Tensor) for x in options.get("out", ())):
        return NotImplemented
    is_operator = method == "__call__" and not options
    if is_operator and ufunc in _COMPARISONS:
        return _COMPARISONS[ufunc](
            *(as_tensor(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs)
        )
    if is_operator and ufunc in _ARITHMETIC and any(isinstance(x, np.generic) for x in inputs):
        return _ARITHMETIC[ufunc](*(x.item() if isinstance(x, np.generic) else x for x in inputs))
    arrays = [x.numpy() if isinstance(x, Tensor) else x for x in inputs]
    result = getattr(ufunc, method)(*arrays, **options)
    # NumPy has summed a product of narrow integers in 8 bits, where `matmul` takes 32.
    if is_operator and ufunc.signature and result.dtype.kind in "iu" and result.itemsize < 4:
        return ufunc(*(np.asarray(x, np.int32) for x in arrays))
    return result


add_methods({"__array_ufunc__": _array_ufunc})
