"""Prefills a prompt in chunks, starting from what other prompts have in common with it.

A reply must not depend on what was cached, so only tokens that a prefill computed are shared:
decode rounds attention differently. With int8 products, a token's keys do not depend on the chunk
that it was in. With others they may, so then only whole chunks are shared.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from fewbits.inference.forwards import DirectForward, Forward, cached_tokens, shares_passes
from fewbits.inference.generating_forward import GeneratingForward
from fewbits.inference.kv_cache import KVCache

CHUNK = 128  # Running replies wait for one chunk between their tokens.
_MOST_KEPT = 8


class Prefix(NamedTuple):
    """The start of a prompt, and a cache that begins with it."""

    tokens: list[int]
    cache: Any
    scope: Hashable = None  # Only requests of the same scope may use it.


def common_length(a: list[int], b: list[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _takes_any_chunks(forward: Forward) -> bool:
    is_int8 = isinstance(forward, DirectForward) and forward.decoder.has_only_int8
    return is_int8 and shares_passes(forward)


def next_chunk(forward: Forward, prompt: list[int]) -> list[int]:
    """Returns the tokens to prefill next."""
    if isinstance(forward, GeneratingForward):
        return prompt
    first = cached_tokens(forward)
    # A chunk of one token would take the kernels of decode.
    is_one_left = len(prompt) == first + CHUNK + 1 and _takes_any_chunks(forward)
    return prompt[first : first + CHUNK + is_one_left]


def copy_shared_prefix(forward: Forward, prompt: list[int], known: Iterable[Prefix]) -> int:
    """Fills an empty cache with the longest usable prefix, and returns its length."""

    def usable(prefix: Prefix) -> int:
        if not isinstance(prefix.cache, KVCache) or len(prefix.tokens) < 2:
            return 0
        common = common_length(prefix.tokens, prompt)
        if _takes_any_chunks(forward):
            return min(common, len(prompt) - 2)
        return min(common, len(prompt) - 1) // CHUNK * CHUNK

    length, best = max(((usable(p), p) for p in known), key=lambda x: x[0], default=(0, None))
    if length <= 0 or best is None:
        return 0
    for ours, theirs in zip(forward.cache.layers, best.cache.layers, strict=True):
        if theirs.length:  # A layer that reads another's keys holds none.
            ours.copy_from(theirs, length)
    return length


class KeptPrefixes:
    """The caches of the latest finished requests, for as long as their memory is not needed."""

    def __init__(self) -> None:
        self.prefixes: list[Prefix] = []  # the oldest first

    @property
    def nbytes(self) -> int:
        return sum(prefix.cache.nbytes for prefix in self.prefixes)

    def add(self, new: Prefix) -> None:
        if isinstance(new.cache, KVCache) and new.tokens:
            others = (
                p
                for p in self.prefixes
                if p.scope != new.scope or p.tokens != new.tokens[: len(p.tokens)]
            )
            self.prefixes = [*others, new][-_MOST_KEPT:]

    def shrink_to(self, nbytes: int) -> None:
        while self.prefixes and self.nbytes > nbytes:
            del self.prefixes[0]
