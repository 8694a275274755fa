"""What a long job runs with: a progress display, its ranks, and a journal to resume from."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from fewbits.checkpoints.native import load_tensors, save_tensors
from fewbits.compat.torch_pytree import tree_leaves
from fewbits.errors import InputError
from fewbits.execution.distributed import Ranks
from fewbits.utils.files import beside, remove_abandoned, scratch_folder

# Takes items and a label, and yields the items while it shows progress.
Track = Callable[[list[Any], str], Iterable[Any]]
Tensors = dict[str, torch.Tensor]


def untracked(items: list[Any], label: str) -> Iterable[Any]:
    """The `Track` that shows no progress."""
    return items


def digest(*things: object) -> str:
    """Returns a short hash of nested values, taking tensors by content and all else by repr."""
    hashed = hashlib.sha256()
    for leaf in tree_leaves([dict(t) if isinstance(t, Mapping) else t for t in things]):
        if isinstance(leaf, torch.Tensor):
            hashed.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
            leaf = leaf.shape, leaf.dtype
        hashed.update(repr(leaf).encode())
    return hashed.hexdigest()[:16]


@dataclass(frozen=True)
class RunContext:
    """The progress display, the ranks and the journal of a job.

    The journal is a folder with the results of finished steps, from which an interrupted job
    resumes. If it is None, nothing is saved.
    """

    track: Track = untracked
    ranks: Ranks = field(default_factory=Ranks)
    journal: Path | None = None

    def keyed_by(self, *facts: object) -> Self:
        """Returns a context with a journal of its own for steps that depend on these facts."""
        return replace(self, journal=self.journal and self.journal / digest(*facts))

    def load_step(self, step: str) -> Tensors | None:
        """Returns the saved result of a step, or None if the journal has none that is whole."""
        if self.journal is None:
            return None
        file = self.journal / f"{step}.safetensors"
        return self.ranks.run_on_first(lambda: _read_step(file))

    def save_step(self, step: str, result: Mapping[str, torch.Tensor]) -> None:
        if self.journal and self.ranks.is_first:
            save_tensors(result, self.journal / f"{step}.safetensors", overwrite=True)

    def run_step(self, step: str, work: Callable[[], Tensors]) -> Tensors:
        """Returns the saved result of a step, or else runs `work` and saves its result."""
        if (result := self.load_step(step)) is None:
            result = work()
            self.save_step(step, result)
        return result


def _read_step(file: Path) -> Tensors | None:
    try:
        return load_tensors(file) or None
    except (FileNotFoundError, InputError):  # A damaged step is only work to be done again.
        return None


def journal_of(output: Path) -> Path:
    """Returns the journal folder of the job that writes `output`, which is hidden beside it."""
    return beside(output, "partial")


@contextmanager
def resumable(run_context: RunContext, output: Path) -> Iterator[RunContext]:
    """Gives a context with a journal, which is kept after an exception.

    Jobs with the same output share the journal, and the last of them to succeed removes it.
    """
    journal, running = journal_of(output), beside(output, "running-")
    with scratch_folder(running) if run_context.ranks.is_first else nullcontext():
        yield replace(run_context, journal=journal)
    if run_context.ranks.is_first and remove_abandoned(running):
        shutil.rmtree(journal, ignore_errors=True)
