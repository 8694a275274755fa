"""Data parallelism over the processes of torch.distributed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from fewbits.errors import InputError

_T = TypeVar("_T")
# The other ranks wait at a collective for as long as the first takes to save and time a model.
_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class Ranks:
    """This process's rank, and the collectives among all ranks.

    The default is a single process, for which nothing is communicated or copied.
    """

    index: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> Self:
        """Returns the ranks of the default process group, or one rank if there is no group."""
        has_group = dist.is_available() and dist.is_initialized()
        return cls(dist.get_rank(), dist.get_world_size()) if has_group else cls()

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def shard(self, items: Sequence[_T]) -> list[_T]:
        """Returns this rank's items, dealt out round-robin."""
        return list(items[self.index :: self.count])

    def unshard(self, results: list[_T]) -> list[_T]:
        """Takes this rank's results for its shard, and returns all results in the items' order."""
        every = self.all_gather(results)
        return [every[i % self.count][i // self.count] for i in range(sum(map(len, every)))]

    def all_gather(self, value: _T) -> list[_T]:
        """Returns every rank's `value`, in order of rank."""
        every = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(every, value)
        return every

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums `tensor` over the ranks in place, and returns it."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def run_on_first(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on the first rank. Every rank returns its result, or raises its error."""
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

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the first rank's `tensor`, on the device of this rank's."""
        return tensor if self.count == 1 else self.run_on_first(tensor.cpu).to(tensor.device)

    def require_same(self, digest: Callable[[], str], what: str) -> None:
        """Raises unless `digest` gives the same on all ranks. `what` names the digested inputs."""
        if self.count > 1 and len(set(self.all_gather(digest()))) > 1:
            raise InputError(
                f"the ranks were given different {what}; give each all of them, "
                "or pass distributed=False"
            )


@contextmanager
def under_torchrun() -> Iterator[Ranks]:
    """Sets up a process group for the duration, if torchrun started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or dist.is_initialized():
        yield Ranks.current()
        return
    if torch.cuda.is_available():  # This makes "cuda" mean this rank's own GPU.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # transformers imports this module, whose functions take the default group as a default
    # argument. Imported later, it would keep the group's threads alive after the group is
    # destroyed, and one that frees a tensor while Python shuts down aborts the process.
    import_module("torch.distributed.nn")
    dist.init_process_group("gloo", timeout=_TIMEOUT)
    try:
        yield Ranks.current()
    finally:
        dist.destroy_process_group()
