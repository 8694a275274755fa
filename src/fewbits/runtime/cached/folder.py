"""The cache's folder: where it is, what it holds, and what goes when it is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import platformdirs

from fewbits.errors import InputError
from fewbits.kernels import _core
from fewbits.numeric.budgets import format_size, parse_size
from fewbits.runtime.cached.entries import DamagedError, Entry, Label, NewEntry, seal_of
from fewbits.runtime.cached.model import CompiledModel, NotCacheableError
from fewbits.utils.digests import DIGEST_LENGTH
from fewbits.utils.files import WORKING, remove_abandoned, scratch_folder

FOLDER_VARIABLE, LIMIT_VARIABLE = "FEWBITS_CACHE", "FEWBITS_CACHE_SIZE"
_DEFAULT_LIMIT = "64GB"
_SUFFIX = ".compiled"
_LEFT_FREE = 10**9  # bytes of the disk


class Mapped(NamedTuple):
    model: CompiledModel
    nbytes: int


class Listed(NamedTuple):
    path: Path
    nbytes: int
    last_use: float
    label: Label | None  # None if it is damaged, or of another release


class ModelCache(NamedTuple):
    """An entry is only ever renamed into place or unlinked, so a process that maps one keeps it."""

    folder: Path
    limit: int

    @classmethod
    def from_environment(cls) -> Self | None:
        """Returns the user's cache, or None if it is turned off."""
        if (given := os.environ.get(FOLDER_VARIABLE, "")).strip().lower() in ("off", "0"):
            return None
        size = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
        try:
            limit = parse_size(size)
        except InputError:
            raise InputError(
                f"{LIMIT_VARIABLE} must be a size such as 20GB, not {size!r}"
            ) from None
        usual = platformdirs.user_cache_path("fewbits", appauthor=False)
        return cls(Path(given).expanduser().absolute() if given else usual, limit)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"

    def find(self, name: str, wanted: Label, kernels: _core.Kernels) -> Mapped | None:
        """Maps an entry if it is current. Raises `DamagedError` after removing a damaged one."""
        try:
            with (path := self._path(name)).open("rb") as file:
                # In a shared folder, another user could otherwise choose what a model says.
                if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid != os.geteuid():
                    return None
                label = (entry := Entry(file)).label
                if label.stamp != wanted.stamp or label.is_offline > wanted.is_offline:
                    return None
                return Mapped(entry.mapped(path, kernels), entry.nbytes)
        except OSError:  # If the folder is at fault, `keep` says so.
            return None
        except DamagedError:
            _remove(path)
            raise

    def keep(self, name: str, label: Label, model: CompiledModel, kernels: _core.Kernels) -> Mapped:
        """Writes an entry and maps it. Raises `OSError` or `NotCacheableError` if it cannot."""
        new, path = NewEntry(label, model), self._path(name)
        if new.nbytes > self.limit:
            raise NotCacheableError(
                f"its {format_size(new.nbytes)} are more than the limit of "
                f"{format_size(self.limit)}, which {LIMIT_VARIABLE} sets"
            )
        self.create()
        with suppress(DamagedError):  # Two processes that start together then share one file.
            if found := self.find(name, label, kernels):
                return found
        _remove(path)
        with scratch_folder(self.folder / WORKING) as scratch:
            evicted = self._oldest(self.limit - new.nbytes)
            free = shutil.disk_usage(self.folder).free + sum(each.nbytes for each in evicted)
            if free < new.nbytes + min(new.nbytes, _LEFT_FREE):
                raise NotCacheableError(
                    f"the disk of {self.folder} has too little room for {format_size(new.nbytes)}"
                )
            for each in evicted:
                _remove(each.path)
            new.write(written := scratch / "new")
            inode = written.stat().st_ino
            written.replace(path)
        for each in self._oldest(self.limit, path):  # Another process may have written meanwhile.
            _remove(each.path)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_ino == inode:
                return Mapped(Entry(file).mapped(path, kernels, is_new=True), new.nbytes)
        if found := self.find(name, label, kernels):
            return found
        raise NotCacheableError("another process replaced its entry")

    def create(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _oldest(self, room: int, spared: Path | None = None) -> list[Listed]:
        """Returns the entries that must go, for the rest to fit in `room` bytes."""
        entries, oldest = self.entries(), []
        total = sum(each.nbytes for each in entries)
        for each in reversed(entries):
            if total > room and each.path != spared:
                oldest.append(each)
                total -= each.nbytes
        return oldest

    def entries(self) -> list[Listed]:
        """Returns the entries, from the one that was used last."""
        found = []
        for path in self.folder.glob("[0-9a-f]" * DIGEST_LENGTH + _SUFFIX):
            with suppress(OSError), path.open("rb") as file:  # Another process may remove it.
                stat, label = os.fstat(file.fileno()), None
                with suppress(DamagedError):
                    label = Entry(file).label
                used = seal_of(path).stat() if seal_of(path).exists() else stat
                found.append(Listed(path, stat.st_size, used.st_mtime, label))
        return sorted(found, key=lambda each: -each.last_use)

    def clear(self) -> None:
        """Removes every entry, and what killed writers have left. Other files stay."""
        for each in self.entries():
            each.path.unlink(missing_ok=True)
            seal_of(each.path).unlink(missing_ok=True)
        remove_abandoned(self.folder / WORKING)


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is mapped.
        path.unlink()
        seal_of(path).unlink()
