"""The digests in a GGUF file that fewbits wrote, by which damage to its tensors is found.

They leave out the metadata, which people edit. Other programs copy unknown keys into files of new
tensors, so a digest counts only while the tensors have the types that it was made with.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from fewbits.contents.fields import Array
from fewbits.utils.digests import digest_of

_PREFIX = "fewbits.digest."
DATA, RECIPE, _TYPES = (_PREFIX + name for name in ("data", "recipe", "types"))
PROJECTOR = _PREFIX + "projector"  # A language file has the `DATA` of its projector here.
VERSION = "general.quantization_version"
Kinds = Mapping[str, GGMLQuantizationType]  # by the tensors' names


def as_bytes(data: Array) -> memoryview:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


def values_for(kinds: Kinds, digests: Mapping[str, str], recipe: bytes) -> dict[str, str]:
    """Returns the keys that end a file's metadata. Their size is always the same.

    digests: That of each tensor's data.
    recipe: The contents of the recipe file that is written beside it, if any.
    """
    return {_TYPES: _of_types(kinds), DATA: _of_pairs(digests.items()), RECIPE: digest_of(recipe)}


def is_damaged(values: dict[str, Any], kinds: Kinds, fetch: Callable[[str], Array]) -> bool:
    """Tells whether a file has our digests, and tensors that no longer match them."""
    if DATA not in values or values.get(_TYPES) != _of_types(kinds):
        return False
    # llama-quantize moves this key to the end, even if several runs lead back to the same types.
    if VERSION in [*values][[*values].index(DATA) :]:
        return False
    return bool(values[DATA] != _of_pairs((x, digest_of(as_bytes(fetch(x)))) for x in kinds))


def _of_types(kinds: Kinds) -> str:
    return _of_pairs((name, str(int(kind))) for name, kind in kinds.items())


def _of_pairs(pairs: Iterable[tuple[str, str]]) -> str:
    return digest_of("\n".join(map(" ".join, sorted(pairs))).encode())
