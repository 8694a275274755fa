"""Tells whether a model's files or the code have changed, without reading either."""

import glob
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from fewbits.checkpoints.companions import PROCESSOR, TOKENIZER
from fewbits.checkpoints.sources import projectors_beside, weight_files
from fewbits.errors import InputError
from fewbits.utils.files import BACKUP, FileStamp, file_stamp

Stamps = dict[str, FileStamp]
_NEVER_READ = ".log", ".out", ".md", ".gguf", BACKUP  # when a folder is loaded
_NESTED = [pattern for pattern in (*TOKENIZER, *PROCESSOR) if "/" in pattern]
_LIBRARIES = "gguf", "safetensors", "tokenizers", "torch", "transformers"
# The steps of a file's times, in seconds: the kernel's tick, and FAT's, which is the coarsest.
_TICK, _COARSE_TICK = 0.02, 2


def source_stamps(source: Path) -> Stamps:
    """Returns a stamp for each file that loading a folder or a GGUF file may read."""
    found = {}
    for path in _files_in(source) if source.is_dir() else _parts_of(source):
        with suppress(OSError):  # Loading says what is wrong with a file that it needs.
            if path.is_file():
                found[str(path.absolute())] = file_stamp(path.stat())
    return found


def _files_in(folder: Path) -> Iterator[Path]:
    yield from (x for x in folder.iterdir() if x.name[0] != "." and x.suffix not in _NEVER_READ)
    for pattern in _NESTED:
        yield from folder.glob(pattern)
    with suppress(InputError, OSError):
        yield from weight_files(folder)  # An index may name shards in any subfolder.


def _parts_of(file: Path) -> list[Path]:
    split = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", file.name, re.IGNORECASE)
    parts = file.parent.glob(f"{glob.escape(split[1])}-?????-of-?????.*") if split else [file]
    return [*parts, *projectors_beside(file)]


def wait_until_settled(stamps: Stamps) -> None:
    """Waits until a write to one of these files would give it a new time, and so a new stamp."""
    waits = [0.0]
    for stamp in stamps.values():
        newest = max(stamp.modified, stamp.changed)
        tick = _TICK if newest % 10**7 else _COARSE_TICK
        waits.append(min(tick, newest / 1e9 + tick - time.time()))
    time.sleep(max(waits))


def code_stamps() -> list[tuple[str, int, int]]:
    """Returns the size and time of each of fewbits' modules, and of one in each library it uses.

    A version would not show an edit in an editable install. Inodes are left out, since they may
    differ between the containers of one image.
    """
    package = Path(__file__).parents[1]
    paths = [f"{top}/{x}" for top, _, names in os.walk(package) for x in names if x.endswith(".py")]
    specs = map(find_spec, (*_LIBRARIES, "fewbits.kernels._core"))
    paths += [spec.origin for spec in specs if spec and spec.origin]
    stats = map(os.stat, paths := sorted(paths))
    return [(path, x.st_size, x.st_mtime_ns) for path, x in zip(paths, stats, strict=True)]
