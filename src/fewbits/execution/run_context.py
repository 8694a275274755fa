"""How long work is carried out: with what progress display, with whom, and where it is kept."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves

from fewbits.checkpoints.native import load_tensors, save_tensors
from fewbits.execution.distributed import Ranks

Track = Callable[[list[Any], str], Iterable[Any]]  # items and a label, to the same items
Tensors = dict[str, torch.Tensor]


def untracked(items: list[Any], label: str) -> Iterable[Any]:
    return items


def digest(*things: object) -> str:
    """Of tensors by their values, and of all else by its repr."""
    hashed = hashlib.sha256()
    for leaf in tree_leaves([dict(t) if isinstance(t, Mapping) else t for t in things]):
        if isinstance(leaf, torch.Tensor):
            hashed.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
            leaf = leaf.shape, leaf.dtype
        hashed.update(repr(leaf).encode())
    return hashed.hexdigest()[:16]


@dataclass(frozen=True)
class RunContext:
    """With a `journal` folder, finished steps are kept there, and are not done a second time."""

    track: Track = untracked
    ranks: Ranks = field(default_factory=Ranks)
    journal: Path | None = None

    def about(self, *facts: object) -> Self:
        """For steps whose results depend on these facts."""
        return replace(self, journal=self.journal and self.journal / digest(*facts))

    def recall(self, step: str) -> Tensors | None:
        if self.journal is None:
            return None
        file = self.journal / f"{step}.safetensors"
        return self.ranks.from_first(lambda: load_tensors(file) if file.exists() else None)

    def record(self, step: str, result: Mapping[str, torch.Tensor]) -> None:
        if self.journal and self.ranks.is_first:
            save_tensors(result, self.journal / f"{step}.safetensors", overwrite=True)

    def once(self, step: str, work: Callable[[], Tensors]) -> Tensors:
        result = self.recall(step)
        if result is None:
            result = work()
            self.record(step, result)
        return result


def journal_of(output: Path) -> Path:
    output = output.resolve()
    return output.with_name(f".{output.name}.fewbits-partial")


@contextmanager
def resumable(run_context: RunContext, output: Path) -> Iterator[RunContext]:
    """The journal is removed once `output` is written, and stays if the work is cut short."""
    journal = journal_of(output)
    yield replace(run_context, journal=journal)
    if run_context.ranks.is_first and journal.exists():
        shutil.rmtree(journal)
