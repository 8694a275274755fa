"""The private names of torch that the tensor subclass rests on.

tests/compat/test_torch_tensors.py checks each of them. Where a name is on a hot path it is an
alias, which costs no call.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import _tensor_str
from torch.utils import _pytree

Operator = Any  # an overload, such as aten.add.Tensor
_aten = torch.ops.aten

register_pytree_node = _pytree.register_pytree_node

# Makes a tensor that has sizes, strides, a dtype and a device, but no memory.
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
# Makes native code that asks for a tensor's memory, as `to_dlpack` does, get an error and not null.
forbid_data_pointer = torch._C._set_throw_on_mutable_data_ptr
# Within this context, torch does not call a subclass's `__torch_function__`.
without_override = torch._C.DisableTorchFunctionSubclass
# As a subclass's `__torch_function__`, this leaves every call to its `__torch_dispatch__`.
no_torch_function: Any = torch._C._disabled_torch_function_impl
# Takes a tensor and an indentation, and returns the values as `repr` prints them.
format_values: Callable[[torch.Tensor, int], str] = _tensor_str._tensor_str

# Tells whether the call is inside one of torch.func's transforms.
in_transform = torch._C._are_functorch_transforms_active

# The attribute by which a tensor subclass counts as an nn.Parameter.
PARAMETER_MARK = "_is_param"
# The method by which torch.compile's cache tells tensors of a subclass apart.
CACHE_KEY_METHOD = "_stable_hash_for_caching"
# A module calls this function before it sets a parameter's `.data`.
can_share_storage = torch._has_compatible_shallow_copy_type

TO_COPY = _aten._to_copy.default
UNSAFE_VIEW = _aten._unsafe_view.default
# These operators make views that sizes and strides do not describe.
REINTERPRETING_OPERATORS = {
    _aten.view_as_complex, _aten._neg_view, _aten._nested_view_from_buffer,
    _aten._nested_view_from_jagged,
}  # fmt: skip
# These operators take strides and an offset into the whole storage, and so reach past a view.
STRIDED_OPERATORS = {_aten.as_strided_copy, _aten.as_strided_scatter, _aten._reshape_alias_copy}
# `plain.data = source` calls the first, and `plain.set_(source, ...)` the second. Both take the
# storage of their second argument without asking its class.
STORAGE_TAKING_OPERATORS = "_has_compatible_shallow_copy_type", "set_.source_Tensor_storage_offset"

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LAZY_SIGNS = torch._C.DispatchKeySet(torch._C.DispatchKey.Conjugate).add(
    torch._C.DispatchKey.Negative
)
# Only a call with a tensor subclass or under a mode has this key, and it comes before autograd.
_FIRST_SUBCLASS_KEY = "PythonTLSSnapshot"
_LIBRARY = torch.library.Library("aten", "IMPL")


def in_forward_mode() -> bool:
    """Tells whether the call is inside `torch.autograd.forward_ad.dual_level`."""
    return torch.autograd.forward_ad._current_level >= 0


def levels_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields a tensor as each of torch.func's transforms sees it, from the innermost out."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        yield tensor
        tensor = torch._C._functorch.get_unwrapped(tensor)
    yield tensor


def schema_of(operator: Operator) -> Any:
    """Returns the operator's schema, which has `is_mutable` and `arguments`."""
    return operator._schema


def is_composite(operator: Operator) -> bool:
    """Tells whether torch implements the operator by calling other operators."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


def call_composite(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the C++ kernel of a composite operator, and never the compiler's decomposition."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def with_lazy_signs() -> AbstractContextManager[Any]:
    """Returns a context in which operators honour the lazy `conj` and `neg` of their operands.

    torch ignores both inside `__torch_dispatch__`, although some kernels use them internally.
    """
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_SIGNS
    return torch._C._ForceDispatchKeyGuard(included, excluded)


def check_before(name: str, check: Callable[..., None]) -> None:
    """Passes the arguments of an aten operator to `check` first, whenever one is a subclass.

    Calls on plain tensors pay nothing for it.
    """
    original = torch.library.get_kernel(f"aten::{name}", _FIRST_SUBCLASS_KEY)

    def kernel(keys: Any, *args: Any) -> Any:
        check(*args)
        return original.call_boxed(keys, *args)

    _LIBRARY.impl(name, kernel, _FIRST_SUBCLASS_KEY, with_keyset=True)


def raw_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Returns torch's own storage object, whatever the tensor's class overrides."""
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.untyped_storage(tensor)


def is_called_by_fsdp() -> bool:
    """Tells a tensor's method whether FSDP2 called it.

    FSDP2 allocates a shard with `new_zeros`, and has no hook that tells this call from any other.
    """
    return _module_on_stack(3).startswith("torch.distributed.fsdp")


def is_called_by_masked() -> bool:
    """Tells a function that `__torch_function__` called whether torch.masked made the call."""
    return _module_on_stack(4).startswith("torch.masked")


def _module_on_stack(depth: int) -> str:
    """Returns the name of the module that runs `depth` frames above this function."""
    try:
        return str(sys._getframe(depth).f_globals.get("__name__", ""))
    except ValueError:  # the stack is not that deep
        return ""
