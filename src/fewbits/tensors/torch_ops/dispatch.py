"""How each torch operator treats a fewbits tensor.

A view shares the storage, and a write encodes the values again. A few operators work on the packed
bytes. All others decode their operands first.
"""

import math
import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fewbits.compat import torch_tensors
from fewbits.compat.torch_pytree import tree_leaves, tree_map_only
from fewbits.compat.torch_tensors import Operator, schema_of, without_override
from fewbits.kernels.base.torch_types import FLOATS
from fewbits.kernels.base.tracing import is_traced
from fewbits.numeric.dtypes import DType
from fewbits.tensors.core import views, writes
from fewbits.tensors.core.casting import cast, wrap_around
from fewbits.tensors.core.tensor import SHORTCUTS, Tensor, add_methods
from fewbits.tensors.core.views import View
from fewbits.tensors.torch_ops import layers, shards
from fewbits.tensors.torch_ops.composites import require_same_shape, with_out

aten = torch.ops.aten
Arguments = tuple[Any, ...]
_SELECTIONS = {
    aten.flip, aten.gather, aten.index, aten.index_select, aten.masked_select, aten.repeat,
    aten.roll, aten.take,
}  # fmt: skip
# The names of the operators that change values, where the others replace them.
_UPDATES = re.compile("add|sub|mul_|div|lerp|fused")
_STATISTICS = {"running_mean", "running_var"}


def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Receives each call of a torch function, and runs its shortcut if it has one."""
    if len(types) > 1 and any(issubclass(kind, DType) for kind in types):
        return NotImplemented  # The dtype's own hook then takes the call.
    with without_override():
        if kwargs and kwargs.get("out") is not None:
            return with_out(func, args, kwargs)
        shortcut = SHORTCUTS.get(func)
        result = shortcut(*args, **kwargs or {}) if shortcut else NotImplemented
        return func(*args, **kwargs or {}) if result is NotImplemented else result


def _torch_dispatch(
    cls: type, func: Operator, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Receives each operator below autograd, and runs it on packed or on decoded operands."""
    kwargs = kwargs or {}
    with without_override():
        if handler := _PACKED.get(func):
            result = handler(*args, **kwargs)
            if result is not NotImplemented:
                return result
        route = _route(func)
        if route is _view:
            return _view(func, args, kwargs)
        with torch_tensors.with_lazy_signs():
            return route(func, args, kwargs)


add_methods({
    "__torch_function__": classmethod(_torch_function),
    "__torch_dispatch__": classmethod(_torch_dispatch),
})  # fmt: skip


@cache
def _route(operator: Operator) -> Callable[[Operator, Arguments, dict[str, Any]], Any]:
    """Chooses the function that runs an operator, from its schema and tags."""
    if torch_tensors.is_composite(operator):
        return _decompose  # Such an operator arrives whole only in inference mode.
    if operator is aten.view.dtype or torch.Tag.inplace_view in operator.tags:
        return _refuse
    if operator.overloadpacket in torch_tensors.REINTERPRETING_OPERATORS:
        return _refuse
    if operator.overloadpacket in torch_tensors.STRIDED_OPERATORS:
        return _over_storage
    if operator.is_view or operator is torch_tensors.UNSAFE_VIEW:
        return _view
    if schema_of(operator).is_mutable or _updates_statistics(operator):
        return _write
    return _select if operator.overloadpacket in _SELECTIONS else _decode


def _decompose(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    # `decompose` prefers the compiler's version, which takes symbolic sizes but rounds differently.
    if any(isinstance(t, Tensor) and is_traced(t._codes) for t in tree_leaves((args, kwargs))):
        return operator.decompose(*args, **kwargs)
    return torch_tensors.call_composite(operator, *args, **kwargs)


def _refuse(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        f"{operator} cannot reinterpret packed storage in place; use the operator that returns a "
        "new tensor, or call codes() or dequantize() first"
    )


def _decode(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, Tensor._decode, (args, kwargs))
    return operator(*args, **kwargs)


def _over_storage(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that may read past its operand, on a view of the whole decoded storage."""
    if isinstance(source := args[0], Tensor):
        args = source._view.apply(source._decode_storage()), *args[1:]
    route = _write if schema_of(operator).is_mutable else _decode
    return route(operator, args, kwargs)


def _select(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that picks elements. Those of an unscaled tensor keep its dtype."""
    source, result = args[0], _decode(operator, args, kwargs)
    if not isinstance(source, Tensor) or source.format.is_scaled:
        return result
    chosen = cast(result, source.storage_dtype)
    return source._like(chosen._cell.encoded) if isinstance(chosen, Tensor) else result


def _share(source: Tensor, view: View) -> Tensor:
    # torch wants a view to be an inference tensor exactly when its base is one.
    with torch.inference_mode(source.is_inference()):
        return source._over(source._cell, view)


def _view(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs a view operator on the meta device, and gives its strides to the shared storage."""
    source: Tensor = args[0]
    if operator in (aten.detach.default, aten.alias.default):
        return _share(source, source._view)
    base = torch.empty(source._cell.encoded.shape, dtype=source._dtype, device="meta")
    result = operator(source._view.apply(base), *args[1:], **kwargs)
    if operator is aten.as_strided.default and not is_traced(source._codes):
        count = math.prod(source._cell.encoded.shape)
        # The meta device does not check bounds.
        if result.numel() and View.of(result).last >= count:
            raise RuntimeError(f"the view reaches past the {count} elements that are stored")
    return tree_map_only(torch.Tensor, lambda view: _share(source, View.of(view)), result)


@cache
def _updates_statistics(operator: Operator) -> bool:
    """Recognizes batch norm, which writes to its running statistics though its schema omits it."""
    names = {argument.name for argument in schema_of(operator).arguments}
    return names >= _STATISTICS and "backward" not in operator.name() and "momentum" in names


def _written_arguments(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that a call writes to. Each is a tensor, a list of them or None."""
    schema = schema_of(operator).arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    written = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    if _updates_statistics(operator) and given.get("training", "no_" not in operator.name()):
        written += [given.get(name) for name in _STATISTICS]
    return written


def _is_trained_unscaled(tensor: Tensor) -> bool:
    is_narrow = not tensor.format.is_scaled and tensor.storage_dtype.bits < 8 * tensor.itemsize
    return is_narrow and not tensor._is_weight and tensor.is_leaf and tensor.grad is not None


def _write(operator: Operator, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on decoded copies of the tensors that it writes, and encodes them again."""
    written = _written_arguments(operator, args, kwargs)
    targets = {id(t): t for t in tree_leaves(written) if isinstance(t, Tensor)}
    if any(_is_trained_unscaled(target) for target in targets.values()):
        warnings.warn(
            "a parameter from `cast` is rounded to its dtype after each step, so small updates are "
            "rounded away; to keep them, train its dequantize(), and cast that in each pass",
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
    is_update, encoded = bool(_UPDATES.search(operator.name())), {}
    for cell, owner in owners.items():
        values = storages[cell]
        values = wrap_around(values, owner.storage_dtype) if values.itemsize == 1 else values
        encoded[cell] = owner._written(values, is_update)
        owner._announce(encoded[cell].format)
    for cell in owners:  # A call that is refused must write nothing.
        cell.encoded = encoded[cell]
    for tensors in written:
        # torch leaves it to the kernel to mark the tensors of a list as changed.
        if isinstance(tensors, list):
            torch.autograd.graph.increment_version([t for t in tensors if isinstance(t, Tensor)])
    originals = {id(copies[key]): target for key, target in targets.items()}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _resize(tensor: torch.Tensor, size: Any, *, memory_format: Any = None) -> Any:
    """Allows a resize that changes nothing. Any other goes on to be refused."""
    return tensor if tensor.shape == tuple(size) and memory_format is None else NotImplemented


def _is_set_to(a: torch.Tensor, b: torch.Tensor) -> bool:
    are_packed = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_packed and (a._cell, a._view) == (b._cell, b._view)  # type: ignore[attr-defined]


def _clone(source: Tensor, *, memory_format: Any = None) -> Any:
    """Copies the packed parts, if the format can hold the view in the requested memory format."""
    encoded = source._cell.encoded
    keeps_strides = memory_format in (None, torch.preserve_format)
    is_contiguous = memory_format == torch.contiguous_format
    if keeps_strides or (
        is_contiguous and source._view.folds(encoded) and source._view.is_in_order
    ):
        if found := source._own_storage():
            own, view = found
            return source._like(own.map(torch.clone), view)
    elif is_contiguous and (upright := views.standalone(encoded, source._view)):
        return source._like(upright.map(torch.clone))
    return NotImplemented


def _to_copy(
    source: Tensor,
    *,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    **rest: Any,
) -> Any:
    """Moves a tensor to another device, or a scaled one to another float dtype, still packed."""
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
    """Copies the codes as they are. A weight or a scaled tensor takes the source's format too."""
    if not (isinstance(target, Tensor) and isinstance(source, Tensor)) or is_traced(target._codes):
        return NotImplemented
    if shards.copy_rows(target, source):
        return target
    old = target._cell.encoded
    is_alike = (source._view, source._cell.encoded.shape) == (target._view, old.shape)
    are_folded = is_alike and target._view.folds(old)
    found = (source._cell.encoded, False) if are_folded else source._standalone()
    if found is None or target.shape != source.shape:
        return NotImplemented
    new, transposed = found
    view = target._view.transposed() if transposed else target._view
    are_scaled = old.format.is_scaled and new.format.is_scaled
    takes_any_format = are_scaled or (target._is_weight and source.is_floating_point())
    takes_format = takes_any_format or writes.are_alike(old.format, new.format)
    if not takes_format or not (are_folded or view.is_all_of(old)):
        return NotImplemented
    target._announce(new.format)
    target._cell.encoded = new.packed().map(lambda part: part.to(target.device, copy=True))
    return target


# These operators can work without decoding. Each returns NotImplemented where it cannot.
_PACKED: dict[Operator, Callable[..., Any]] = {
    aten.clone.default: _clone,
    torch_tensors.TO_COPY: _to_copy,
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
