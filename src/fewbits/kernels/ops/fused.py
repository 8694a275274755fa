"""A decoder's fused operations on the CPU. They are listed once, and one call runs them all."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from fewbits.kernels import _core
from fewbits.kernels.cpu import CpuBackend, array_of, element_of
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.formats import Format

LONGEST_HEAD = 512
HEAD_STEP = 16  # heads and the cache's groups are whole vectors on every instruction set
CacheFormat = Any
CacheArrays = Any


class Norm(NamedTuple):
    weight: torch.Tensor
    epsilon: float


class Layer(NamedTuple):
    """A linear layer whose weight is tiled."""

    weight: Encoded
    bias: torch.Tensor | None
    int8_options: tuple[int, bool] | None  # None for float32 compute


class Target(NamedTuple):
    """Where a layer's product y goes: out = y, out += y, or out = silu(out) * y."""

    layer: Layer
    epilogue: Literal["store", "add", "gate"] = "store"
    column: int = 0


class Heads(NamedTuple):
    queries: int
    keys: int
    dims: int


@lru_cache(maxsize=64)
def cache_format(
    format: Format, dims: int, group: int, rotation: int, reaches: tuple[float, ...]
) -> CacheFormat:
    scale = format.scale_dtype and element_of(format.scale_dtype)
    return _core.CacheFormat(element_of(format.dtype), scale, dims, group, rotation, reaches)


def write_cache(
    backend: CpuBackend,
    format: CacheFormat,
    rows: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
) -> None:
    backend.kernels.write_cache(
        format, *map(array_of, (rows, codes, scales)), torch.get_num_threads()
    )


def cache_arrays(
    format: CacheFormat, layers: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> CacheArrays:
    return _core.Cache(format, [(array_of(codes), array_of(scales)) for codes, scales in layers])


def _norm(norm: Norm | None) -> tuple[Any, float] | None:
    return None if norm is None else (array_of(norm.weight.detach()), norm.epsilon)


class Program:
    """Steps from one buffer of rows to another. Buffer 0 holds the hidden states.

    It reads norms and biases where they lie, and so sees a change to their values.
    """

    def __init__(self, backend: CpuBackend, widths: Sequence[int]) -> None:
        self._program = _core.Program(backend.kernels, widths)
        self._weights: list[Any] = []  # the core does not own them

    def project(
        self, source: int, output: int, targets: Sequence[Target], norm: Norm | None = None
    ) -> None:
        """Layers that are stored alike share one step, and so one quantization of their input."""
        for (*_, options), alike in groupby(
            targets,
            lambda t: (t.layer.weight.format, id(t.layer.weight.order), t.layer.int8_options),
        ):
            listed = []
            for (weight, bias, _), epilogue, column in alike:
                self._weights.append(weight.native.handle)
                offsets = None if bias is None else array_of(bias.detach())
                listed.append((weight.native.handle, offsets, column, _core.Epilogue[epilogue]))
            self._program.project(source, output, _norm(norm), listed, *options or (0, False))

    def attend(
        self,
        source: int,
        output: int,
        layer: int,
        heads: Heads,
        *,
        scale: float,
        norms: tuple[Norm | None, Norm | None],
        is_rotary: bool,
        window: int | None,
    ) -> None:
        """Norms and rotates the queries and keys, appends to the cache, and attends over it."""
        options = *map(_norm, norms), is_rotary, window or 2**62
        self._program.attend(source, output, layer, *heads, scale, *options)

    def normalize(self, buffer: int, norm: Norm) -> None:
        self._program.normalize(buffer, _norm(norm))

    def run(
        self,
        hidden: torch.Tensor,
        cache: CacheArrays,
        past: int,
        positions: torch.Tensor,
        mask: torch.Tensor | None,
        rotary: tuple[torch.Tensor, float],
    ) -> None:
        """Overwrites `hidden`, which is contiguous. `rotary`: the frequencies, and a gain."""
        arrays = array_of(positions), array_of(mask), array_of(rotary[0])
        self._program.run(
            array_of(hidden), cache, past, *arrays, rotary[1], torch.get_num_threads()
        )
