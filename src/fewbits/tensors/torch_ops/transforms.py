"""Gives a result of `cast` the same arithmetic inside a torch.func transform as outside."""

from collections.abc import Callable
from typing import Any

import torch

from fewbits.compat.torch_pytree import tree_leaves, tree_map_only
from fewbits.compat.torch_tensors import without_override
from fewbits.numeric.dtypes import DType
from fewbits.tensors.core.tensor import SHORTCUTS
from fewbits.tensors.core.transformed import Transformed

# The functions whose results have the type of their first argument, since they only pick elements.
_PICKING = {
    "__getitem__", "T", "chunk", "clone", "contiguous", "detach", "diagonal", "expand", "expand_as",
    "flatten", "flip", "gather", "index_select", "mT", "movedim", "narrow", "permute", "repeat",
    "reshape", "roll", "select", "split", "squeeze", "swapaxes", "t", "take", "transpose", "unbind",
    "unflatten", "unfold", "unsqueeze", "view", "view_as", "H", "adjoint", "as_strided",
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "dsplit", "fliplr", "flipud",
    "hsplit", "mH", "masked_select", "moveaxis", "ravel", "reshape_as", "rot90", "split_with_sizes",
    "swapdims", "take_along_dim", "tensor_split", "tile", "vsplit",
}  # fmt: skip
_OF_ELEMENTS = "operators", "comparisons", "integer_sums"  # the modules whose shortcuts apply


def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if any(issubclass(kind, DType) for kind in types):
        return NotImplemented  # The dtype's own hook then takes the call.
    kwargs, name = kwargs or {}, func.__name__
    name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
    is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if is_write and isinstance(args[0], Transformed):
        raise RuntimeError("torch.func cannot write to a fewbits tensor; make a new one")
    with without_override():
        shortcut: Any = SHORTCUTS.get(func)
        module = getattr(getattr(shortcut, "func", shortcut), "__module__", "")
        result = shortcut(*args, **kwargs) if module.endswith(_OF_ELEMENTS) else NotImplemented
        if result is not NotImplemented:
            return result
        source = next(iter(tree_leaves((args, kwargs))))
        given = *args[1:], *kwargs.values()
        only_moves = name == "to" and not any(
            isinstance(x, torch.dtype | torch.Tensor) for x in given
        )
        if (name in _PICKING or only_moves) and isinstance(source, Transformed):
            results = func(*args, **kwargs)
            return tree_map_only(torch.Tensor, lambda x: Transformed.of(x, source.format), results)
        if name in ("to", "float", "type"):  # These return the tensor itself if nothing changes.
            args = tree_map_only(Transformed, Transformed.dequantize, args)
        return func(*args, **kwargs)


Transformed.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
