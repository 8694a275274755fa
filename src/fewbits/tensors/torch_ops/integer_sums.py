"""Products and sums of narrow integers, which give int32 as `matmul` does.

A packed integer decodes to int8 or uint8, and torch would also sum in those, and overflow.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F

from fewbits.compat.torch_pytree import tree_leaves, tree_map_only
from fewbits.tensors.core.inputs import as_plain
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor
from fewbits.tensors.torch_ops import layers as layers  # whose shortcuts come first

Function = Callable[..., Any]
_PRODUCTS = """
    matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner outer ger kron cross tensordot einsum
    addmm addbmm baddbmm addmv addr addcmul chain_matmul multi_dot linear bilinear conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution conv_tbc
"""
_SCATTERS = "index_add scatter_add scatter_reduce index_put put"


def _tensors_to_sum(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns a call's tensors if they need another dtype, and else none.

    They do if an unscaled one holds integers, or has another dtype than the rest.
    """
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    unscaled = [t for t in tensors if isinstance(t, Tensor) and not t.format.is_scaled]
    are_mixed = len({t.dtype for t in tensors}) > 1
    return tensors if any(are_mixed or not t.is_floating_point() for t in unscaled) else []


def _call_in(dtype: torch.dtype, function: Function, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda t: as_plain(t).to(dtype), (args, kwargs))
    return function(*args, **kwargs)


def _product(function: Function, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    """Runs a product in the promoted dtype of its operands, which is at least int32."""
    dtype = reduce(torch.promote_types, (t.dtype for t in tensors), torch.int32)
    if dtype != torch.int32:
        return _call_in(dtype, function, args, kwargs)
    if any(isinstance(kwargs.get(name), float) for name in ("alpha", "beta", "value")):
        raise RuntimeError("a factor must be an integer for integer tensors")
    # These sums are exact in float64, for which every device has kernels.
    return _call_in(torch.float64, function, args, kwargs).round().long().int()


def _scatter(function: Function, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
    """Does the same for a call that has indices, which stay as they are."""
    only_writes = "put" in str(function) and not kwargs.get("accumulate", args[-1] is True)
    if only_writes or any(t.is_floating_point() for t in tensors):
        return NotImplemented
    dtype = torch.promote_types(tensors[0].dtype, torch.int32)

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.dtype in (torch.int64, torch.bool) else as_plain(tensor).to(dtype)

    args, kwargs = tree_map_only(torch.Tensor, widened, (args, kwargs))
    return function(*args, **kwargs)


def _shortcut(run: Function, function: Function, other: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Widens narrow integers, unless the `other` shortcut that the function has takes the call."""
    result = other(*args, **kwargs) if other else NotImplemented
    if result is NotImplemented and (tensors := _tensors_to_sum(args, kwargs)):
        return run(function, args, kwargs, tensors)
    return result


def _spellings(name: str) -> list[Function]:
    """Returns the functions, methods and operators of this name."""
    owners = torch, torch.Tensor, torch.linalg, F, torch.ops.aten
    found = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
    return found + [each.default for each in found if hasattr(each, "default")]


for _run, _names in (_product, _PRODUCTS), (_scatter, _SCATTERS):
    for _function in {each for name in _names.split() for each in _spellings(name)}:
        SHORTCUTS[_function] = partial(_shortcut, _run, _function, SHORTCUTS.get(_function))
