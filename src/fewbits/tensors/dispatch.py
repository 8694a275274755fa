"""How each torch operator treats a fewbits tensor.

A view shares the storage, a write encodes again, a few operators stay packed, all others decode.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fewbits.kernels.torch_types import FLOATS
from fewbits.kernels.tracing import is_traced
from fewbits.tensors import layers, shards, views
from fewbits.tensors.casting import cast, wrapped
from fewbits.tensors.tensor import Tensor, wrap
from fewbits.tensors.views import View

aten = torch.ops.aten
Operator = Any  # an overload, such as aten.add.Tensor
Arguments = tuple[Any, ...]
_SELECTIONS = {
    aten.flip, aten.gather, aten.index, aten.index_select, aten.masked_select, aten.repeat,
    aten.roll, aten.take,
}  # fmt: skip


def dispatch(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    if handler := _PACKED.get(operator):
        result = handler(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return _route(operator)(operator, args, kwargs)


@cache
def _route(operator: Operator) -> Callable[[Operator, Arguments, dict[str, Any]], Any]:
    if operator._can_decompose():  # such operators arrive whole only in inference mode
        return lambda operator, args, kwargs: operator.decompose(*args, **kwargs)
    if operator is aten.view.dtype or torch.Tag.inplace_view in operator.tags:
        return _refuse
    if operator.is_view or operator is aten._unsafe_view.default:
        return _view
    if operator.overloadpacket in _SELECTIONS and not operator._schema.is_mutable:
        return _select
    return _write if operator._schema.is_mutable else _decode


def _refuse(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        f"{operator} cannot reinterpret packed storage in place; use the operator that returns a "
        "new tensor, or call codes() or dequantize() first"
    )


def _decode(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, Tensor._decode, (args, kwargs))
    return operator(*args, **kwargs)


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
    return tree_map_only(torch.Tensor, lambda view: _share(source, View.of(view)), result)


def _write(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    targets = {id(t): t for t in tree_leaves(written) if isinstance(t, Tensor)}
    copies = {key: target._decode().clone() for key, target in targets.items()}

    def plain(tensor: Tensor) -> torch.Tensor:
        return copies[id(tensor)] if id(tensor) in copies else tensor._decode()

    args, kwargs = tree_map_only(Tensor, plain, (args, kwargs))
    result = operator(*args, **kwargs)
    for key, target in targets.items():
        target._assign(
            wrapped(copies[key], target.storage_dtype)
            if target._dtype.itemsize == 1
            else copies[key]
        )
    originals = {id(copies[key]): target for key, target in targets.items()}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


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
    aten.mm.default: layers.mm,
    aten.bmm.default: layers.bmm,
    aten.addmm.default: layers.addmm,
    aten.embedding.default: layers.embedding,
}
