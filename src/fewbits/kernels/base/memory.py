"""CPU memory in huge pages, which is quicker to fill and, by a tenth, to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fewbits.kernels import _core

_HUGE_PAGE = 1 << 21
_SLAB = 32 * _HUGE_PAGE
_spare: ContextVar[list[torch.Tensor] | None] = ContextVar("spare", default=None)


def empty(*shape: int, dtype: torch.dtype = torch.float32, replace: bool = False) -> torch.Tensor:
    """`replace`: also where the allocator hands back small pages that it has used before."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE:
        _core.prefer_huge_pages(to_dlpack(tensor), replace)
    return tensor


def release_free_memory(freed: int = _SLAB) -> None:
    """Gives freed memory back to the system. It is not worth the time after freeing little."""
    if freed >= _HUGE_PAGE:
        _core.release_freed_memory()


def empty_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous."""
    return empty(*x.shape, dtype=dtype) if x.is_cpu else x.new_empty(x.shape, dtype=dtype)


@contextmanager
def contiguous_allocations() -> Iterator[None]:
    """The weights that are tiled meanwhile share huge pages, and are freed together."""
    token = _spare.set([empty(0, dtype=torch.uint8)])
    try:
        yield
    finally:
        _spare.reset(token)


def lasting_bytes(count: int) -> torch.Tensor:
    spare = _spare.get()
    if spare is None or count > _SLAB // 4:
        return empty(count, dtype=torch.uint8, replace=True)
    if len(spare[0]) < count:
        spare[0] = empty(_SLAB, dtype=torch.uint8, replace=True)
    taken, spare[0] = spare[0][:count], spare[0][-(-count // 64) * 64 :]
    return torch.from_dlpack(taken)  # a tensor of its own, not a view  # type: ignore[attr-defined]
