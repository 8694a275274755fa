"""Allocates CPU memory in huge pages, which are faster to fill and a tenth faster to read."""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fewbits.kernels import _core

_HUGE_PAGE = 1 << 21
_SLAB = 32 * _HUGE_PAGE  # one allocation that many small weights share
_CACHE_LINE = 64
# Inside `contiguous_allocations`, a list of one item: the unused end of the current slab.
_spare: ContextVar[list[torch.Tensor] | None] = ContextVar("spare", default=None)
_spill: ContextVar[Path | None] = ContextVar("spill", default=None)


def empty(*shape: int, dtype: torch.dtype = torch.float32, replace: bool = False) -> torch.Tensor:
    """Returns an uninitialized CPU tensor, in huge pages if it is large enough.

    The allocator may reuse memory that has small pages already. `replace` drops those pages.
    """
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE:
        _core.prefer_huge_pages(to_dlpack(tensor), replace)
    return tensor


def release_free_memory(freed: int = _SLAB) -> None:
    """Gives freed memory back to the system, unless `freed` is too few bytes to be worth it."""
    if freed >= _HUGE_PAGE:
        _core.release_freed_memory()


def empty_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns an uninitialized contiguous tensor with the shape and device of `x`."""
    return empty(*x.shape, dtype=dtype) if x.is_cpu else x.new_empty(x.shape, dtype=dtype)


@contextmanager
def contiguous_allocations() -> Iterator[None]:
    """Makes the weights that are tiled inside the block share huge pages, and be freed together."""
    token = _spare.set([empty(0, dtype=torch.uint8)])
    try:
        yield
    finally:
        _spare.reset(token)


@contextmanager
def allocations_in_files(folder: Path) -> Iterator[None]:
    """Puts the weights that are tiled inside the block into mapped files without names.

    The system can then write them out, so they may take more than its memory.
    """
    token = _spill.set(folder)
    try:
        yield
    finally:
        _spill.reset(token)


def _weight_memory(count: int) -> torch.Tensor:
    if (folder := _spill.get()) and count >= _HUGE_PAGE:
        # On a full disk, the model may still fit in memory. Keeping it will fail, and say why.
        with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(count)
            if hasattr(os, "posix_fallocate"):  # A full disk is then an error here, and no SIGBUS.
                os.posix_fallocate(file.fileno(), 0, count)
            return torch.frombuffer(mmap.mmap(file.fileno(), count), dtype=torch.uint8)
    return empty(count, dtype=torch.uint8, replace=True)


def allocate_weight_bytes(count: int) -> torch.Tensor:
    """Allocates bytes for a long-lived weight, from a shared slab if there is one."""
    spare = _spare.get()
    if spare is None or count > _SLAB // 4:
        return _weight_memory(count)
    if len(spare[0]) < count:
        spare[0] = _weight_memory(_SLAB)
    taken = spare[0][:count]
    spare[0] = spare[0][count + -count % _CACHE_LINE :]
    # Going through DLPack gives a tensor with a storage of its own, not a view of the slab.
    return torch.from_dlpack(taken)  # type: ignore[attr-defined]
