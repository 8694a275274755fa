"""Replacing a model's files within a folder that also holds the user's, safely against a kill.

The user's files never move. The new model is written in full, and one rename makes it the folder's
pending save. From then on `finish` moves its files into place, and whoever opens the folder next
can carry on from any step. This module loads neither torch nor weights.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from fewbits.checkpoints.integrity import has_digest, is_weight_file
from fewbits.utils.digests import file_digest
from fewbits.utils.files import WORKING, is_inner_path, locked, set_aside
from fewbits.utils.schemas import read_json, write_json

# For each file of the earlier model, the digests that show it to be as fewbits wrote it. None is
# for a file that goes whatever it holds.
Earlier = Mapping[str, list[str] | None]
CONFIG, INDEX = "config.json", "model.safetensors.index.json"
_PENDING, _LOCK = f"{WORKING}pending", f"{WORKING}lock"
# What a pending save holds:
NEW = "new"  # the files that are still to be moved; the config goes last
_PLAN = "plan.json"
_INTERIM, _WEIGHTS = "interim.json", "weights"  # a config, and the links to weights that it names


class _Plan(TypedDict):
    earlier: Earlier
    stale: list[str]  # those of them that the new model lacks


def finish_saving(folder: Path) -> None:
    """Completes a save that a kill interrupted, or waits for one that is being completed."""
    if os.path.lexists(folder / _PENDING):
        with exclusively(folder):
            pass


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Keeps other saves away from a folder, which has no pending save within the block."""
    with locked(folder / _LOCK):
        _finish(folder)
        yield


def commit(save: Path, folder: Path, earlier: Earlier) -> None:
    """Makes the files in `save / NEW` the folder's model. Call it within `exclusively`."""
    stale = [name for name in earlier if not (save / NEW / name).exists()]
    if (folder / CONFIG).exists():
        known = earlier.get(CONFIG) or []
        earlier = {**earlier, CONFIG: [*known, file_digest(_write_interim(save))]}
    write_json(save / _PLAN, {"earlier": earlier, "stale": stale})
    save.rename(folder / _PENDING)
    _finish(folder)


def _write_interim(save: Path) -> Path:
    """Writes a config that leads to the new weights while the folder's own are being replaced.

    With it, transformers finds a config and weights that agree at every step, without fewbits.
    """
    new, where = save / NEW, f"{_PENDING}/{_WEIGHTS}"
    (save / _WEIGHTS).mkdir()
    for path in new.iterdir():
        if is_weight_file(path.name):
            try:
                os.link(path, save / _WEIGHTS / path.name)
            except OSError:  # FAT and many network file systems have no hard links.
                shutil.copyfile(path, save / _WEIGHTS / path.name)
    entry = "model.safetensors"
    if (new / INDEX).exists():
        entry, index = INDEX, read_json(new / INDEX)
        index["weight_map"] = {key: f"{where}/{name}" for key, name in index["weight_map"].items()}
        write_json(save / _WEIGHTS / INDEX, index)
    config = read_json(new / CONFIG)
    write_json(save / _INTERIM, config | {"transformers_weights": f"{where}/{entry}"})
    return save / _INTERIM


def _finish(folder: Path) -> None:
    """Takes the steps that remain of a pending save. Each is safe to repeat."""
    pending = folder / _PENDING
    new = pending / NEW
    if not _is_linked(folder, f"{_PENDING}/{NEW}/{CONFIG}") and (new / CONFIG).exists():
        plan: _Plan = read_json(pending / _PLAN, _Plan)
        earlier = plan["earlier"]
        if (pending / _INTERIM).exists():
            _place(pending / _INTERIM, folder, CONFIG, earlier)
        for path in sorted(filter(Path.is_file, new.rglob("*"))):
            if (name := path.relative_to(new).as_posix()) != CONFIG:
                _place(path, folder, name, earlier)
        for name in filter(is_inner_path, plan["stale"]):
            _remove(folder, name, earlier)
        _place(new / CONFIG, folder, CONFIG, earlier)
    if os.path.lexists(pending):
        shutil.rmtree(pending)


def _place(new: Path, folder: Path, name: str, earlier: Earlier) -> None:
    """Moves a new file to its name in the folder, and keeps whatever of the user's is there."""
    for parent in reversed(Path(name).parents[:-1]):
        path = folder / parent
        if path.is_symlink() or (path.exists() and not path.is_dir()):
            set_aside(path)
        path.mkdir(exist_ok=True)
    path = folder / name
    if os.path.lexists(path) and not _is_unchanged(folder, name, earlier):
        if name != CONFIG and path.is_file() and filecmp.cmp(new, path, shallow=False):
            return
        if name != CONFIG or not path.is_file():
            set_aside(path)
        elif not filecmp.cmp(new, path, shallow=False):
            set_aside(path, by_copying=True)  # The folder must never lack a config.
    new.replace(path)


def _remove(folder: Path, name: str, earlier: Earlier) -> None:
    """Takes a file of the earlier model out of use."""
    if _is_linked(folder, name) or not os.path.lexists(path := folder / name):
        return
    if _is_unchanged(folder, name, earlier):
        path.unlink()
    else:
        set_aside(path)
    for parent in Path(name).parents[:-1]:
        with suppress(OSError):  # It is not empty.
            (folder / parent).rmdir()


def _is_unchanged(folder: Path, name: str, earlier: Earlier) -> bool:
    digests = earlier.get(name, [])
    return not (folder / name).is_dir() if digests is None else has_digest(folder / name, digests)


def _is_linked(folder: Path, name: str) -> bool:
    """Tells whether a name leads through a link to another folder, which is not ours to change."""
    return any((folder / parent).is_symlink() for parent in Path(name).parents[:-1])
