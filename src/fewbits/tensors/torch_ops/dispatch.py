"""How each torch operator treats a fewbits tensor.

A view shares the storage, a write encodes again, a few operators stay packed, all others decode.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fewbits.kernels.base.torch_types import FLOATS
from fewbits.kernels.base.tracing import is_traced
from fewbits.tensors.core import views
from fewbits.tensors.core.casting import cast, wrapped
from fewbits.tensors.core.tensor import Tensor, wrap
from fewbits.tensors.core.views import View
from fewbits.tensors.torch_ops import layers, shards
from fewbits.tensors.torch_ops.composites import require_same_shape

aten = torch.ops.aten
Operator = Any  # an overload, such as aten.add.Tensor
Arguments = tuple[Any, ...]
_SELECTIONS = {
    aten.flip, aten.gather, aten.index, aten.index_select, aten.masked_select, aten.repeat,
    aten.roll, aten.take,
}  # fmt: skip
# These are views that sizes and strides do not describe.
_REINTERPRETATIONS = {
    aten.view_as_complex, aten._neg_view, aten._nested_view_from_buffer,
    aten._nested_view_from_jagged,
}  # fmt: skip
# These take strides and an offset into the whole storage, and so reach past a view.
_STRIDED = {aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias_copy}
_STATISTICS = {"running_mean", "running_var"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LAZY_SIGNS = torch._C.DispatchKeySet(torch._C.DispatchKey.Conjugate).add(
    torch._C.DispatchKey.Negative
)


def dispatch(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if handler := _PACKED.get(operator):
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    route = _route(operator)
    if route is _view:
        return _view(operator, args, kwargs)
    # torch turns these keys off for a subclass, and a kernel's own lazy `conj` would be ignored.
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_SIGNS
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        return route(operator, args, kwargs)


@cache
def _route(operator: Operator) -> Callable[[Operator, Arguments, dict[str, Any]], Any]:
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
        return _decompose  # such operators arrive whole only in inference mode
    if operator is aten.view.dtype or torch.Tag.inplace_view in operator.tags:
        return _refuse
    if operator.overloadpacket in _REINTERPRETATIONS:
        return _refuse
    if operator.overloadpacket in _STRIDED:
        return _over_storage
    if operator.is_view or operator is aten._unsafe_view.default:
        return _view
    if operator.overloadpacket in _SELECTIONS and not operator._schema.is_mutable:
        return _select
    return _write if operator._schema.is_mutable or _updates_statistics(operator) else _decode


def _decompose(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    # `decompose` prefers the compiler's version, which takes symbolic sizes but rounds otherwise.
    if any(isinstance(t, Tensor) and is_traced(t._codes) for t in tree_leaves((args, kwargs))):
        return operator.decompose(*args, **kwargs)
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def _refuse(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        f"{operator} cannot reinterpret packed storage in place; use the operator that returns a "
        "new tensor, or call codes() or dequantize() first"
    )


def _decode(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, Tensor._decode, (args, kwargs))
    return operator(*args, **kwargs)


def _over_storage(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if isinstance(source := args[0], Tensor):
        args = source._view.apply(source._decode_storage()), *args[1:]
    return (_write if operator._schema.is_mutable else _decode)(operator, args, kwargs)


def _select(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Elements taken from an unscaled tensor keep its dtype."""
    source, result = args[0], _decode(operator, args, kwargs)
    if not isinstance(source, Tensor) or source.format.is_scaled:
        return result
    chosen = cast(result, source.storage_dtype)
    return source._like(chosen._cell.encoded) if isinstance(chosen, Tensor) else result


def _share(source: Tensor, view: View) -> Tensor:
    # torch wants a view to be an inference tensor exactly when its base is one.
    with torch.inference_mode(source.is_inference()):
        return wrap(source._cell, source._dtype, view, source._arithmetic)


def _view(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    source: Tensor = args[0]
    if operator in (aten.detach.default, aten.alias.default):
        return _share(source, source._view)
    base = torch.empty(source._cell.encoded.shape, dtype=source._dtype, device="meta")
    result = operator(source._view.apply(base), *args[1:], **kwargs)
    if operator is aten.as_strided.default and not is_traced(source._codes):
        count = math.prod(source._cell.encoded.shape)
        if result.numel() and View.of(result).last >= count:  # which the meta device lets pass
            raise RuntimeError(f"the view reaches past the {count} elements that are stored")
    return tree_map_only(torch.Tensor, lambda view: _share(source, View.of(view)), result)


@cache
def _updates_statistics(operator: Operator) -> bool:
    """Batch norm writes to its running statistics, though its schema does not say so."""
    names = {argument.name for argument in operator._schema.arguments}
    return names >= _STATISTICS and "backward" not in operator.name() and "momentum" in names


def _write(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    if _updates_statistics(operator) and given.get("training", "no_" not in operator.name()):
        written += [given.get(name) for name in _STATISTICS]
    targets = {id(t): t for t in tree_leaves(written) if isinstance(t, Tensor)}
    if any(target.is_leaf and target.grad is not None for target in targets.values()):
        warnings.warn(
            "a packed weight is rounded to its format after each step, so small updates are "
            "rounded away; train its dequantize(), or use fewbits.training.prepare",
            stacklevel=1,
        )
    # Views of one storage are decoded together, or the last one's write would undo the others'.
    owners = {target._cell: target for target in targets.values()}
    storages = {cell: owner._decode_storage().clone() for cell, owner in owners.items()}
    copies = {key: t._view.apply(storages[t._cell]) for key, t in targets.items()}

    def plain(tensor: Tensor) -> torch.Tensor:
        return copies[id(tensor)] if id(tensor) in copies else tensor._decode()

    args, kwargs = tree_map_only(Tensor, plain, (args, kwargs))
    result = operator(*args, **kwargs)
    for key, target in targets.items():
        require_same_shape(target, copies[key])
    for cell, owner in owners.items():
        values = storages[cell]
        owner._assign_storage(
            wrapped(values, owner.storage_dtype) if values.itemsize == 1 else values
        )
    for tensors in written:
        if isinstance(tensors, list):  # which torch leaves to the kernel to mark as changed
            torch.autograd.graph.increment_version([t for t in tensors if isinstance(t, Tensor)])
    originals = {id(copies[key]): target for key, target in targets.items()}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _resize(tensor: torch.Tensor, size: Any, *, memory_format: Any = None) -> Any:
    """Only a resize that changes nothing."""
    return tensor if tensor.shape == tuple(size) and memory_format is None else NotImplemented


def _is_set_to(a: torch.Tensor, b: torch.Tensor) -> bool:
    are_packed = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_packed and (a._cell, a._view) == (b._cell, b._view)  # type: ignore[attr-defined]


def _clone(source: Tensor, *, memory_format: Any = None) -> Any:
    encoded = source._cell.encoded
    is_in_order = memory_format == torch.contiguous_format
    if memory_format in (None, torch.preserve_format) or (
        is_in_order and source._view.folds(encoded)
    ):
        found = source._own_storage()
    else:
        upright = views.standalone(encoded, source._view) if is_in_order else None
        found = None if upright is None else (upright, View.contiguous(upright.shape))
    return source._like(found[0].map(torch.clone), found[1]) if found else NotImplemented


def _to_copy(
    source: Tensor,
    *,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    **rest: Any,
) -> Any:
    dtype, device = dtype or source._dtype, device or source.device
    stays_packed = dtype == source._dtype or (source.format.is_scaled and dtype in FLOATS)
    is_usual = rest.get("memory_format") in (None, torch.preserve_format)
    found = source._own_storage() if stays_packed and is_usual else None
    if found is None:
        return NotImplemented
    encoded, view = found
    if device != source.device:
        encoded = encoded.packed().map(lambda part: part.to(device, non_blocking=non_blocking))
    return source._like(encoded, view, dtype)


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """Between tensors of one format, the codes are copied as they are."""
    if not (isinstance(target, Tensor) and isinstance(source, Tensor)) or is_traced(target._codes):
        return NotImplemented
    if shards.copy_rows(target, source):
        return target
    old = target._cell.encoded
    are_folded = target._view.folds(old) and source._view.folds(source._cell.encoded)
    found = (source._cell.encoded, False) if are_folded else source._standalone()
    if found is None or target.shape != source.shape:
        return NotImplemented
    new, transposed = found
    view = target._view.transposed() if transposed else target._view
    # The scales' type may differ: one tensor's may have been too large or small for the usual one.
    kinds = {
        (e.format.dtype, e.format.block, e.format.is_scaled, e.format.asymmetric, e.format.offset)
        for e in (old, new)
    }
    if len(kinds) > 1 or not (are_folded or view.is_all_of(old)):
        return NotImplemented
    target._cell.encoded = new.packed().map(lambda part: part.to(target.device, copy=True))
    return target


_PACKED: dict[Operator, Callable[..., Any]] = {
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.detach_.default: lambda tensor: tensor,
    aten.is_set_to.default: _is_set_to,
    aten.resize_.default: _resize,
    aten.resize_as_.default: lambda tensor, like, **rest: _resize(tensor, like.shape, **rest),
    aten.mm.default: layers.mm,
    aten.bmm.default: layers.bmm,
    aten.addmm.default: layers.addmm,
    aten.embedding.default: layers.embedding,
}
