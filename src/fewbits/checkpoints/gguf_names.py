"""Tells the GGUF files of a repository apart by their names, as in `org/repo:Q4_K_M`."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

Files = dict[str, list[str]]  # each file's parts, under the first of them
_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
# A type is taken whole, with Unsloth's prefix and every suffix, so that none is part of another.
_TYPE = re.compile(
    r"(?<![A-Z\d])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z\d]{1,3})*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP\d(?:_MOE)?))"
    r"(?![A-Z\d])"
)
_PROJECTOR = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|[/.])imatrix[^/]*$", re.IGNORECASE)


def whole_files(paths: Iterable[str]) -> Files:
    """Gathers the parts of each GGUF file among a repository's paths."""
    groups: dict[tuple[str, str | None], list[str]] = {}
    for path in sorted(paths):
        if ending := _ENDING.search(path):
            groups.setdefault((path[: ending.start()], ending[1]), []).append(path)
    return {parts[0]: parts for parts in groups.values()}


def is_complete(parts: list[str]) -> bool:
    ending = _ENDING.search(parts[0])
    return ending is not None and len(parts) == int(ending[1] or 1)


def matching(files: Files, choice: str) -> list[str]:
    """Returns the files that have this path, or else this name, or else this type."""
    wanted = choice.upper()
    return (
        [first for first, parts in files.items() if choice in parts]
        or [first for first, parts in files.items() if wanted in _names_of(parts)]
        or [first for first in files if _type_of(first) == wanted]
    )


def choices(files: Files) -> list[str]:
    """Returns what chooses each model: its type, or its path if that is not enough."""
    types = {x: _type_of(x) for x in files if _type_of(x) or not _NO_MODEL.search(x)}
    counts = Counter(types.values())
    return sorted(kind if kind and counts[kind] == 1 else path for path, kind in types.items())


def projector_file(path: Path) -> Path:
    """Names a file's projector as llama.cpp's converter does, so that other programs find it."""
    return path.with_name(f"mmproj-{_ENDING.sub('', path.name)}.gguf")


def projectors(paths: Iterable[str], path: str) -> list[str]:
    """Returns the projectors in the folder of `path` or above it, the likeliest first."""
    folder, _, name = path.rpartition("/")
    found = []
    for each in paths:
        place, _, other = each.rpartition("/")
        is_near = not place or f"{folder}/".startswith(f"{place}/")
        if is_near and each != path and _PROJECTOR.fullmatch(other):
            is_own = other.lower() == projector_file(Path(name)).name.lower()
            # Float32 holds nothing more than the 16 bits that a tower was published in.
            found.append((not is_own, -len(place), _TYPE.findall(other.upper()) == ["F32"], each))
    return [each for *_, each in sorted(found)]


def _names_of(parts: list[str]) -> set[str]:
    """Returns a file's names in capitals, with and without its folder and its parts' numbers."""
    paths = {*parts, _ENDING.sub(".gguf", parts[0])}
    return {name.upper() for path in paths for name in (path, path.rpartition("/")[2])}


def _type_of(path: str) -> str | None:
    """Returns the last type in a path, since an earlier one may be that of the original."""
    found = [] if "mmproj" in path.lower() else _TYPE.findall(path.upper())
    return found[-1] if found else None
