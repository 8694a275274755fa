"""A decoder's fused operations on the CPU, which are recorded once and then run in one call."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch

from fewbits.kernels import _core
from fewbits.kernels.cpu import CpuBackend, array_of, element_of
from fewbits.kernels.ops.linear import Int8Options
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.formats import Format

LONGEST_HEAD = 512  # The core refuses heads with more dimensions.
HEAD_STEP = 16  # Heads and the cache's groups must be whole vectors on every instruction set.
CacheFormat = _core.CacheFormat
CacheArrays = _core.Cache


class Norm(NamedTuple):
    """An RMS norm."""

    weight: torch.Tensor
    epsilon: float


class Layer(NamedTuple):
    """A linear layer whose weight is tiled."""

    weight: Encoded
    bias: torch.Tensor | None
    int8_options: Int8Options | None  # None for float32 compute


class Target(NamedTuple):
    """Where a layer's product y goes: out = y, out += y, or out = silu(out) * y."""

    layer: Layer
    epilogue: Literal["store", "add", "gate"] = "store"
    column: int = 0


class Heads(NamedTuple):
    """The numbers of query heads and of key-value heads, and the size of each."""

    queries: int
    keys: int
    dims: int


@lru_cache(maxsize=64)
def cache_format(
    format: Format, dims: int, group: int, rotation: int, extreme_codes: tuple[float, ...]
) -> CacheFormat:
    """Describes a KV cache's format to the core. `CacheCodec` explains the arguments."""
    scale = element_of(format.scale_dtype) if format.scale_dtype else None
    return _core.CacheFormat(element_of(format.dtype), scale, dims, group, rotation, extreme_codes)


def write_cache(
    backend: CpuBackend,
    format: CacheFormat,
    rows: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
) -> None:
    """Encodes float32 `rows` into `codes` and `scales`."""
    arrays = array_of(rows), array_of(codes), array_of(scales)
    backend.kernels.write_cache(format, *arrays, torch.get_num_threads())


def cache_arrays(
    format: CacheFormat, layers: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> CacheArrays:
    """Lends each layer's codes and scales to the core, without copying them."""
    return _core.Cache(format, [(array_of(codes), array_of(scales)) for codes, scales in layers])


def _norm(norm: Norm | None) -> tuple[Any, float] | None:
    return None if norm is None else (array_of(norm.weight.detach()), norm.epsilon)


class Program:
    """A list of steps, each from one buffer of rows to another. Buffer 0 holds the hidden states.

    It reads norms and biases in place, and so sees a change to their values.
    """

    def __init__(self, backend: CpuBackend, widths: Sequence[int]) -> None:
        self._program = _core.Program(backend.kernels, widths)
        self._weights: list[Any] = []  # The core does not keep them alive.

    def project(
        self, source: int, output: int, targets: Sequence[Target], norm: Norm | None = None
    ) -> None:
        """Adds linear layers that all read one buffer, after an optional norm.

        Layers that are stored alike share one step, and so one quantization of their input.
        """

        def kind(target: Target) -> tuple[Format, int, Int8Options | None]:
            weight, _, options = target.layer
            return weight.format, id(weight.order), options

        for (*_, options), alike in groupby(targets, kind):
            listed = []
            for (weight, bias, _), epilogue, column in alike:
                self._weights.append(weight.native.handle)
                bias_array = None if bias is None else array_of(bias.detach())
                listed.append((weight.native.handle, bias_array, column, _core.Epilogue[epilogue]))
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
        options = _norm(norms[0]), _norm(norms[1]), is_rotary, window or 2**62
        self._program.attend(
            source, output, layer, heads.queries, heads.keys, heads.dims, scale, *options
        )

    def normalize(self, buffer: int, norm: Norm) -> None:
        self._program.normalize(buffer, (array_of(norm.weight.detach()), norm.epsilon))

    def run(
        self,
        hidden: torch.Tensor,
        cache: CacheArrays,
        past: int,
        positions: torch.Tensor,
        mask: torch.Tensor | None,
        rotary: tuple[torch.Tensor, float],
    ) -> None:
        """Runs every step in place on the contiguous `hidden`, after `past` cached tokens.

        rotary: the rotary embedding's frequencies and its scaling factor.
        """
        arrays = array_of(positions), array_of(mask), array_of(rotary[0])
        self._program.run(
            array_of(hidden), cache, past, *arrays, rotary[1], torch.get_num_threads()
        )
