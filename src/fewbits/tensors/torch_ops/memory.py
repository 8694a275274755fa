"""Keeps torch from reading the memory of a packed tensor, whose address is null.

Some of torch takes a tensor's storage without asking its class, and would end the process.
"""

from typing import Any

import torch

from fewbits.kernels.base.tracing import is_traced
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor

_LIBRARY = torch.library.Library("aten", "IMPL")
# Only a call with a tensor subclass or under a mode has this key, so plain tensors pay nothing.
# It comes before autograd, where the operators below would take the storage.
_KEY = "PythonTLSSnapshot"


def _refuse_packed_source(name: str) -> None:
    original = torch.library.get_kernel(f"aten::{name}", _KEY)

    def kernel(keys: Any, target: torch.Tensor, source: torch.Tensor, *rest: Any) -> Any:
        if isinstance(source, Tensor) and not (isinstance(target, Tensor) and not rest):
            raise RuntimeError(
                "another tensor cannot take over the storage of a fewbits tensor; call "
                "dequantize() first, or replace a parameter with nn.Parameter(packed, False)"
            )
        return original.call_boxed(keys, target, source, *rest)

    _LIBRARY.impl(name, kernel, _KEY, with_keyset=True)


_refuse_packed_source("_has_compatible_shallow_copy_type")  # which `plain.data = packed` asks
_refuse_packed_source("set_.source_Tensor_storage_offset")


def _can_share(input: Any, *rest: Any, **named: Any) -> Any:
    """A module asks this before it sets `.data`, and has another way if the answer is no."""
    return NotImplemented if isinstance(input, Tensor) else False


SHORTCUTS[torch._has_compatible_shallow_copy_type] = _can_share


class _NoStorage(torch.UntypedStorage):
    """It has a size and an identity. Being on the meta device, no real tensor can be set to it."""

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise RuntimeError("a fewbits tensor has no plain storage; call dequantize() first")

    data_ptr = copy_ = fill_ = resize_ = byteswap = share_memory_ = _refuse
    __getitem__ = __setitem__ = __reduce__ = _refuse


def _untyped_storage(tensor: Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        storage = torch._C.TensorBase.untyped_storage(tensor)
    if is_traced(tensor._codes) or tensor.is_meta:
        return storage
    # It lasts as long as torch's own, since callers tell tensors apart by their storages.
    if "stand_in" not in vars(storage):
        vars(storage)["stand_in"] = _NoStorage(storage.nbytes(), device="meta")  # type: ignore[no-untyped-call]
    return vars(storage)["stand_in"]  # type: ignore[no-any-return]


Tensor.untyped_storage = _untyped_storage  # type: ignore[method-assign, assignment]

# The address is null, as a meta tensor's is. Libraries ask for it only to compare it.
Tensor.data_ptr = SHORTCUTS[torch.Tensor.data_ptr] = lambda self: 0  # type: ignore[method-assign]


def _as_own_method(name: str) -> None:
    def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = isinstance(tensor, Tensor)
        return getattr(tensor, name)(*args, **kwargs) if is_ours else NotImplemented

    SHORTCUTS[getattr(torch.Tensor, name)] = call


for _name in "share_memory_", "apply_", "untyped_storage":
    _as_own_method(_name)


def _as_number(name: str) -> None:
    # `torch.tensor([q[0], q[1]])` converts each element with the dispatch to subclasses off.
    method = getattr(torch.Tensor, name)
    SHORTCUTS[method] = lambda t: NotImplemented if is_traced(t._codes) else method(t._decode())


for _name in "__float__", "__int__", "__index__", "__bool__", "__complex__":
    _as_number(_name)
