"""Reading text; and writing so that a failure leaves no half of a file, and damages no other."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewbits.errors import InputError


def read_text(path: Path, most: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > most:
        raise InputError(f"{path} has over {most:,} characters, the most that fewbits reads there")
    return text


def require_free(path: Path, overwrite: bool) -> None:
    """An empty folder counts as free."""
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists; choose another name, or pass overwrite=True")


@contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a temporary path to write a file or folder to, and then renames that to `path`."""
    require_free(path, overwrite)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    new, old = staging / "new", staging / "old"
    try:
        yield new
        _use_usual_permissions(new, staging / "probe")
        require_free(path, overwrite)
        if new.is_dir() and path.is_dir():
            path.rename(old)  # a folder cannot be renamed over one that has files
        new.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(staging)


def _use_usual_permissions(written: Path, probe: Path) -> None:
    """safetensors makes files that only their owner can read."""
    probe.touch()
    for path in written, *written.rglob("*"):
        if path.is_file():
            shutil.copymode(probe, path)
