"""Sharing samples among the processes of torch.distributed. Alone, each step changes nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from fewbits.errors import InputError

_T = TypeVar("_T")
_PATIENCE = timedelta(hours=12)  # the others wait while the first rank saves and times


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> Self:
        is_shared = dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if is_shared else cls()

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[_T]) -> list[_T]:
        return list(items[self.index :: self.count])

    def join(self, results: list[_T]) -> list[_T]:
        """Every rank's results for its share, in the order of the items."""
        every = self.gather(results)
        return [every[i % self.count][i // self.count] for i in range(sum(map(len, every)))]

    def gather(self, value: _T) -> list[_T]:
        every = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(every, value)
        return every

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def from_first(self, work: Callable[[], _T]) -> _T:
        """Only the first rank does the work; all get its result, or its complaint."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_first else None
        except (ValueError, OSError) as error:
            outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]

    def first_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's, on this one's device, so that their roundings cannot drift apart."""
        return tensor if self.count == 1 else self.from_first(tensor.cpu).to(tensor.device)

    def require_same(self, digest: Callable[[], str], what: str) -> None:
        if self.count > 1 and len(set(self.gather(digest()))) > 1:
            raise InputError(
                f"the ranks were given different {what}; give each all of them, "
                "or pass distributed=False"
            )


@contextmanager
def under_torchrun() -> Iterator[Ranks]:
    """Joins the other ranks, if torchrun started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or dist.is_initialized():
        yield Ranks.current()
        return
    if torch.cuda.is_available():  # so that "cuda" is this rank's own
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks.current()
    finally:
        dist.destroy_process_group()
