"""Lets FSDP2 shard a packed weight. Each rank holds some of its rows, which travel as bytes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fewbits.compat.torch_tensors import is_called_by_fsdp
from fewbits.errors import InputError
from fewbits.kernels.storage.encoded import Encoded
from fewbits.tensors.core import views
from fewbits.tensors.core.tensor import Cell, Tensor, add_methods
from fewbits.tensors.core.views import View


class _ShardCell(Cell):
    """Holds one rank's rows, padded to the length of the longest shard."""

    __slots__ = ("whole",)
    whole: tuple[int, ...]  # the shape of the weight
    is_sharded = True


class _GatheredCell(Cell):
    """Holds the whole weight in FSDP2's buffers, which it frees after each use."""

    __slots__ = ()
    is_own, is_sharded = False, True


def _stored_shape(size: tuple[int, ...], like: Encoded) -> tuple[int, ...]:
    """Returns the stored shape for a weight of `size`. A convolution's is stored as a matrix."""
    return (size[0], *like.shape[1:])


def _allocate_shard(weight: Tensor, size: tuple[int, ...]) -> Tensor:
    """Returns a packed tensor of `size` for FSDP2 to fill. Its rows repeat the weight's first."""
    cell = weight._cell
    if size[1:] != weight.shape[1:]:
        raise InputError("a packed weight can be sharded only along its first axis")
    shape = _stored_shape(size, cell.encoded)
    rows = torch.zeros(shape[:-1], dtype=torch.long, device=weight.device)
    shard = _ShardCell(cell.encoded.take_rows(rows))
    shard.whole = cell.whole if isinstance(cell, _ShardCell) else tuple(weight.shape)
    return weight._over(shard, View.contiguous(size))


def _row_range(tensor: Tensor) -> range | None:
    """Returns the stored rows that a view covers, or None unless it is a run of whole rows."""
    view, cols = tensor._view, tensor._cell.encoded.blocks.cols
    count = math.prod(view.size)
    if not count or not tensor.is_contiguous() or view.offset % cols or count % cols:
        return None
    return range(view.offset // cols, (view.offset + count) // cols)


def copy_rows(target: Tensor, source: Tensor) -> bool:
    """Copies packed rows into a shard. Returns False unless the two tensors are stored alike."""
    if not isinstance(target._cell, _ShardCell) or target.shape != source.shape:
        return False
    old = target._cell.encoded.packed()
    new, view = views.narrowed(source._cell.encoded, source._view)
    into, count = _row_range(target), new.blocks.rows
    if into is None or _row_range(source) is None or (count, view.offset) != (len(into), 0):
        return False
    new = new.take_rows(torch.arange(count, device=source.device))
    if (new.format, new.parts.keys()) != (old.format, old.parts.keys()):
        return False
    parts = {name: part.to(target.device) for name, part in new.parts.items()}
    for name in old.row_parts:
        parts[name] = old.parts[name].slice_scatter(parts[name], 0, into.start, into.stop)
    target._cell.encoded = old.with_parts(parts, None)
    return True


def _new_zeros(weight: Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    # FSDP2 allocates a shard with this method. Every other caller expects a plain tensor.
    if is_called_by_fsdp():
        return _allocate_shard(weight, tuple(*args))
    return torch.Tensor.new_zeros(weight, *args, **kwargs)


def _before_gathering(shard: Tensor, mesh: object) -> tuple[list[torch.Tensor], None]:
    encoded = shard._cell.encoded.packed()
    return [encoded.parts[part] for part in encoded.row_parts], None


def _after_gathering(
    shard: Tensor, gathered: Sequence[torch.Tensor], _: None, dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, list[torch.Tensor]] | None:
    """Wraps FSDP2's gathered buffers as the whole weight, without copying them."""
    if out is not None:
        return None
    cell, own = shard._cell, shard._cell.encoded
    if not isinstance(cell, _ShardCell):
        raise RuntimeError("a sharded packed weight was moved or replaced; do that before sharding")
    shape = _stored_shape(cell.whole, own)
    rows = math.prod(shape[:-1])
    parts = {name: part[:rows] for name, part in zip(own.row_parts, gathered, strict=True)}
    whole = Encoded(own.format, shape, parts=own.parts | parts)
    return shard._over(_GatheredCell(whole), View.contiguous(cell.whole), dtype), []


add_methods({
    "new_zeros": _new_zeros,
    "fsdp_pre_all_gather": _before_gathering,
    "fsdp_post_all_gather": _after_gathering,
})  # fmt: skip
