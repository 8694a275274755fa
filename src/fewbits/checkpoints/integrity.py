"""Finding damage in what fewbits saved. This module loads neither torch nor weights.

A weight file holds its own digest, and a model's folder holds a manifest of all its files.
docs/saved-format.md specifies both.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict

from fewbits.checkpoints.documents import is_document
from fewbits.errors import InputError, UserError
from fewbits.utils import limits
from fewbits.utils.digests import DIGEST_LENGTH, digest_of, file_digest
from fewbits.utils.files import is_inner_path, read_text
from fewbits.utils.schemas import read_json, write_json
from fewbits.utils.versions import DIGEST_KEY

MANIFEST = "fewbits-files.json"
_BLANK = "0" * DIGEST_LENGTH
UNSEALED = {DIGEST_KEY: _BLANK}  # metadata that keeps room in a header for `seal`
_DIGEST = re.compile(rf'"{re.escape(DIGEST_KEY)}":"(.{{{DIGEST_LENGTH}}})"'.encode(), re.DOTALL)
_TEXT = ".json", ".jinja", ".txt", ".toml", ".md", ".py", ".codes", ".tiktoken"
_VOCABULARY = re.compile(r"(^|/)(tokenizer\.json|tekken\.json|[^/]*vocab[^/]*|merges\.txt)$")
_under_check: ContextVar[frozenset[Path]] = ContextVar("under_check", default=frozenset())


@dataclass(frozen=True)
class Saved:
    """A file as it was saved."""

    bytes: int
    xxh3: str


class _Manifest(TypedDict):
    files: dict[str, Saved]


def is_weight_file(name: str) -> bool:
    """Tells the model's own weights from its other files, such as a Dense module's."""
    return re.fullmatch(r"model[^/]*\.safetensors", name) is not None


def _header(path: Path) -> bytes:
    """Returns all that precedes the tensors in a safetensors file."""
    with path.open("rb") as file:
        length = file.read(8)
        return length + file.read(min(int.from_bytes(length, "little"), limits.JSON_CHARACTERS))


def _split_digest(header: bytes) -> tuple[str | None, bytes]:
    """Returns the digest in a header if there is one, and the header with its place blank."""
    if (found := _DIGEST.search(header)) is None or found[1] == _BLANK.encode():
        return None, header
    blanked = header[: found.start(1)] + _BLANK.encode() + header[found.end(1) :]
    return found[1].decode("latin-1"), blanked


def seal(path: Path) -> None:
    """Writes a safetensors file's digest into the place that `UNSEALED` has kept for it.

    It also sorts the metadata, which safetensors shuffles, so that equal tensors give equal files.
    """
    start = _header(path)
    header = json.loads(start[8:])

    def with_digest(digest: str) -> bytes:
        metadata = header["__metadata__"] | {DIGEST_KEY: digest}
        header["__metadata__"] = dict(sorted(metadata.items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert 8 + len(text) <= len(start)
        return (start[:8] + text).ljust(len(start))

    sealed = with_digest(file_digest(path, with_digest(_BLANK)))
    with path.open("r+b") as file:
        file.write(sealed)


def describe_files(folder: Path) -> dict[str, Saved]:
    """Returns the manifest of a folder that fewbits has just written, and seals its weights."""
    files = {}
    for path in filter(Path.is_file, sorted(folder.rglob("*"))):
        if (name := path.relative_to(folder).as_posix()) == MANIFEST:
            continue
        if is_weight_file(name) and not own_digest(path):
            seal(path)
        digest = own_digest(path) if is_weight_file(name) else None
        files[name] = Saved(path.stat().st_size, digest or file_digest(path))
    return files


def own_digest(path: Path) -> str | None:
    return _split_digest(_header(path))[0]


def write_manifest(folder: Path, files: Mapping[str, Saved]) -> None:
    write_json(folder / MANIFEST, {"files": {name: asdict(files[name]) for name in sorted(files)}})


def read_manifest(folder: Path) -> dict[str, Saved]:
    """Returns the files that fewbits saved in a folder, or none if it has no manifest."""
    if not (path := folder / MANIFEST).is_file():
        return {}
    with suppress(InputError):
        manifest: _Manifest = read_json(path, _Manifest)
        if all(map(is_inner_path, manifest["files"])):
            return manifest["files"]
    raise InputError(f"{path} is damaged; copy or download it again, or delete it")


def has_digest(path: Path, digests: Sequence[str]) -> bool:
    """Tells whether a file has one of these digests, apart from line ends that git has changed."""
    if not digests or not path.is_file():
        return False
    if file_digest(path) in digests:
        return True
    is_text = path.suffix in ("", *_TEXT) and path.stat().st_size < limits.JSON_CHARACTERS
    return is_text and digest_of(path.read_bytes().replace(b"\r\n", b"\n")) in digests


def check_folder(folder: Path) -> None:
    """Raises if a file of the manifest is damaged. The weights are left to `checking`.

    Users edit settings and templates, and add tokens, so a text file may differ while it is still
    sound. One that differs at the same size has more likely had a bit flipped.
    """
    for name, saved in read_manifest(folder).items():
        path = folder / name
        is_unread = name == "recipe.toml" or is_document(name)
        if is_weight_file(name) or is_unread or has_digest(path, [saved.xxh3]):
            continue
        if not path.is_file():
            if folder.parent.name != "snapshots":  # The hub's cache holds only what was asked for.
                _warn(path, "has been removed")
        elif not _is_sound_text(path):
            raise _changed(path)
        elif _VOCABULARY.search(name):
            _allow_if_rewritten(path, saved)
        elif path.stat().st_size in (0, saved.bytes):
            _warn(path)


def _is_sound_text(path: Path) -> bool:
    if path.suffix not in _TEXT:
        return False
    try:
        text = read_text(path, limits.JSON_CHARACTERS)
        if path.suffix == ".json":
            json.loads(text)
    except json.JSONDecodeError as error:  # The place helps whoever made a slip in editing.
        raise InputError(f"{path} is damaged, and is not JSON: {error}") from None
    except (ValueError, RecursionError):
        return False
    return "\0" not in text


def _allow_if_rewritten(path: Path, saved: Saved) -> None:
    if path.stat().st_size == saved.bytes:
        raise _changed(path)
    _warn(path)


def _warn(path: Path, change: str = "has changed") -> None:
    warnings.warn(
        f"{path} {change} since fewbits saved it; if that was meant, remove it from {MANIFEST}",
        stacklevel=1,
    )


def _changed(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged: it differs from what fewbits saved. Copy or download it again, or "
        f"if you changed it on purpose, remove it from {MANIFEST}"
    )


def _check_belonging(paths: Sequence[Path]) -> None:
    """Raises if a weight file, though it may be whole, is not the one that its manifest lists."""
    manifest = read_manifest(paths[0].parent)
    for path in paths:
        if not is_weight_file(path.name) or (saved := manifest.get(path.name)) is None:
            continue
        if (digest := own_digest(path)) is None:
            _allow_if_rewritten(path, saved)
        elif digest != saved.xxh3 and len(paths) == 1:
            _warn(path)
        elif digest != saved.xxh3:
            raise InputError(
                f"{path} is damaged, or is a shard of another model; copy or download it again"
            )


def _first_damaged(paths: Sequence[Path]) -> Path | None:
    for path in paths:
        digest, header = _split_digest(_header(path))
        if digest and digest != file_digest(path, header):
            return path
    return None


@contextmanager
def checking(paths: Sequence[Path]) -> Iterator[None]:
    """Checks safetensors files while the block reads them, and raises at its end if need be.

    The damage is also named as the cause of any error in the block. Files that an enclosing block
    is checking are not read again.
    """
    if _under_check.get().issuperset(paths):
        yield
        return
    token, cause = _under_check.set(frozenset(paths)), ""
    with ThreadPoolExecutor(1) as pool:
        damaged = pool.submit(_first_damaged, paths)
        try:
            yield
        except Exception as error:
            if damaged.result() is None:
                raise
            cause = f" ({error})" if isinstance(error, UserError) else ""
        finally:
            _under_check.reset(token)
    if path := damaged.result():
        raise InputError(
            f"{path} is damaged: it differs from what fewbits saved; "
            f"copy or download it again{cause}"
        )
    _check_belonging(paths)
