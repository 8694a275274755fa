"""A decoder from its embeddings to its head, as plain data."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fewbits.kernels import _core
from fewbits.kernels.cache_rows import CacheRows
from fewbits.runtime.steps import Array, Buffer, Step


class Rotary(NamedTuple):
    """A rotary embedding. Beyond `limit` tokens, its frequencies depend on the length."""

    frequencies: Array
    scale: float
    limit: float = math.inf
    long_frequencies: Array | None = None  # LongRoPE's
    factor: float = 1  # dynamic NTK's
    base: float = 1
    axes: Array | None = None  # where positions have several, the one that each frequency takes

    def at_length(self, length: int) -> Array:
        if length <= self.limit:
            return self.frequencies
        if self.long_frequencies is not None:
            return self.long_frequencies
        pairs = len(self.frequencies)
        stretch = self.factor * length / self.limit - (self.factor - 1)
        base = self.base * stretch ** (pairs / (pairs - 1))
        return (base ** (-np.arange(pairs) / pairs)).astype(np.float32)

    def table(self, positions: Array, prompt_lengths: list[int]) -> tuple[Array, Array, int]:
        """Returns each row's cosines and sines. As in transformers, a prompt counts as a whole."""
        if self.axes is not None and positions.ndim > 1:
            each = [self.table(axis, prompt_lengths) for axis in positions]
            cos, sin = (np.choose(self.axes, [table[i] for table in each]) for i in range(2))
            return cos, sin, len(self.frequencies)
        cos, sin = np.empty((2, len(positions), len(self.frequencies)), np.float32)
        if self.limit == math.inf:
            _core.rotary_table(positions, self.frequencies, self.scale, cos, sin)
        for row in range(len(positions) * (self.limit < math.inf)):
            frequencies = self.at_length(max(prompt_lengths[row], int(positions[row]) + 1))
            _core.rotary_table(
                positions[row : row + 1], frequencies, self.scale, cos[row], sin[row]
            )
        return cos, sin, len(self.frequencies)


class Graph(NamedTuple):
    """The body runs on every token. The head runs only on those whose logits are wanted."""

    body: list[Step]
    head: list[Step]
    passed: list[Buffer]  # those that the body writes and the head reads
    logits: Buffer
    rotaries: Mapping[Hashable, Rotary | None]  # for each context of the attention steps
    formats: Mapping[Hashable, CacheRows]  # by (cache layer, size of head), or else by size alone
    new_host_state: Callable[[], Any] | None = None  # makes what stateful host steps keep
    bidirectional: Collection[Hashable] = ()  # the contexts in which an image's tokens may be so
    image_token: int = 0  # what a lookup takes for an image's tokens
