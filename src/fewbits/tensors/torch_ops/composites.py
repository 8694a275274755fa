"""Runs torch functions that are made of several operators so that they round a packed tensor once.

Left to torch, each step that writes would round again, even a write to the function's private copy.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.compat.torch_pytree import tree_leaves, tree_map_only
from fewbits.kernels.base.tracing import is_traced
from fewbits.tensors.core.casting import wrap_around
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor

Function = Callable[..., Any]


def require_same_shape(target: Tensor, values: torch.Tensor) -> None:
    if target.shape != values.shape:
        raise RuntimeError(
            f"cannot resize a fewbits tensor from {list(target.shape)} to {list(values.shape)}; "
            "write to one of the result's shape, or to a plain tensor"
        )


def with_out(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Computes what a call would return without `out=`, and writes that to `out` once."""
    out, rest = kwargs["out"], {name: value for name, value in kwargs.items() if name != "out"}
    shortcut = SHORTCUTS.get(function) if isinstance(out, torch.Tensor) else None
    result = shortcut(*args, **rest) if shortcut else NotImplemented
    if result is not NotImplemented:
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"a result of type {result.dtype} cannot be written to {out.dtype}")
        if not isinstance(out, Tensor):
            return out.resize_(result.shape).copy_(result)
        require_same_shape(out, result)
        return out.copy_(result)
    # Given a tensor subclass, some torch functions misshape or ignore `out`, so they get plain
    # copies. `as_strided_copy` cannot, because it reads past its argument.
    if function is not torch.as_strided_copy:
        result = _on_copies(function, *args, **kwargs)
    return function(*args, **kwargs) if result is NotImplemented else result


def _on_copies(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on plain copies, and writes back those that it changes."""
    if torch.compiler.is_dynamo_compiling():
        return NotImplemented
    packed = {id(t): t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
    if any(is_traced(t._codes) or t.is_meta for t in packed.values()):
        return NotImplemented
    written = args[0] if kwargs.get("inplace") else kwargs.get("out")
    targets = {id(t) for t in tree_leaves(written)}
    # The strides are kept, since they decide which element gets which random number.
    copies = {key: torch.empty_like(t).copy_(t.dequantize()) for key, t in packed.items()}
    args, kwargs = tree_map_only(Tensor, lambda t: copies[id(t)], (args, kwargs))
    result = function(*args, **kwargs)
    # All are compared before any is written, since two may be views of one storage.
    changed = [key for key, t in packed.items() if key in targets or _differs(t, copies[key])]
    for key in changed:  # A call that is refused must write nothing.
        require_same_shape(packed[key], copies[key])
    for key in changed:
        target, values = packed[key], copies[key]
        target.copy_(wrap_around(values, target.storage_dtype) if target.itemsize == 1 else values)
    originals = {id(copies[key]): tensor for key, tensor in packed.items()}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _matrix_power(input: Tensor, n: int) -> torch.Tensor:
    """Raises a plain copy to a power. Narrow integers give int32, as in any other product."""
    values = input.dequantize()
    return torch.linalg.matrix_power(values if values.is_floating_point() else values.int(), n)  # type: ignore[no-any-return]


def _differs(tensor: Tensor, values: torch.Tensor) -> bool:
    return not torch.allclose(values.detach(), tensor._decode(), rtol=0, atol=0, equal_nan=True)


# These functions write several times, or to a clone of an argument.
for _function in (
    F.alpha_dropout, F.feature_alpha_dropout, F.dropout1d, F.dropout3d, F.gaussian_nll_loss,
    F.instance_norm, torch.instance_norm, torch.alpha_dropout_, torch.feature_alpha_dropout_,
):  # fmt: skip
    SHORTCUTS[_function] = partial(_on_copies, _function)
for _owner in torch.linalg, torch, torch.Tensor:
    SHORTCUTS[_owner.matrix_power] = _matrix_power
