"""Keeps torch from reading the memory of a packed tensor, whose address is null.

Some torch functions take a tensor's storage without asking its class, and would crash the process.
"""

from functools import partial
from typing import Any

import torch

from fewbits.compat import torch_tensors
from fewbits.kernels.base.tracing import is_traced
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor, add_methods


def _refuse_packed_source(target: torch.Tensor, source: torch.Tensor, *strides: Any) -> None:
    """Raises if `target` would take a packed tensor's storage, other than by our `.data` setter."""
    if isinstance(source, Tensor) and (strides or not isinstance(target, Tensor)):
        raise RuntimeError(
            "another tensor cannot take over the storage of a fewbits tensor; call "
            "dequantize() first, or replace a parameter with nn.Parameter(packed, False)"
        )


def _can_share_storage(input: Any, *rest: Any, **named: Any) -> Any:
    """Answers no for a plain parameter, so that a module replaces it and does not set `.data`."""
    return NotImplemented if isinstance(input, Tensor) else False


class _NoStorage(torch.UntypedStorage):
    """Stands in for a packed tensor's storage, with a size and an identity but no bytes.

    It is on the meta device, so no real tensor can be set to it.
    """

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise RuntimeError("a fewbits tensor has no plain storage; call dequantize() first")

    data_ptr = copy_ = fill_ = resize_ = byteswap = share_memory_ = _refuse
    __getitem__ = __setitem__ = __reduce__ = _refuse


def _untyped_storage(tensor: Tensor) -> torch.UntypedStorage:
    storage = torch_tensors.raw_storage(tensor)
    if is_traced(tensor._codes) or tensor.is_meta:
        return storage
    # Callers tell tensors apart by their storages, so the stand-in lasts as long as torch's own.
    if "stand_in" not in vars(storage):
        vars(storage)["stand_in"] = _NoStorage(storage.nbytes(), device="meta")  # type: ignore[no-untyped-call]
    return vars(storage)["stand_in"]  # type: ignore[no-any-return]


def _data_ptr(tensor: Tensor) -> int:
    """Returns null, as a meta tensor does. Libraries ask for the address only to compare it."""
    return 0


def _call_override(name: str, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Makes `torch.Tensor.name(packed)` call the packed tensor's own method."""
    return getattr(tensor, name)(*args, **kwargs) if isinstance(tensor, Tensor) else NotImplemented


def _decode_first(name: str) -> None:
    """Makes a conversion to a Python number decode the tensor itself.

    `torch.tensor([q[0], q[1]])` converts each element with the dispatch to subclasses turned off.
    """
    method = getattr(torch.Tensor, name)
    SHORTCUTS[method] = lambda t: NotImplemented if is_traced(t._codes) else method(t._decode())


add_methods({"untyped_storage": _untyped_storage, "data_ptr": _data_ptr})
SHORTCUTS[torch.Tensor.data_ptr] = _data_ptr
SHORTCUTS[torch_tensors.can_share_storage] = _can_share_storage
for _name in torch_tensors.STORAGE_TAKING_OPERATORS:
    torch_tensors.check_before(_name, _refuse_packed_source)
for _name in "share_memory_", "apply_", "untyped_storage":
    SHORTCUTS[getattr(torch.Tensor, _name)] = partial(_call_override, _name)
for _name in "__float__", "__int__", "__index__", "__bool__", "__complex__":
    _decode_first(_name)
