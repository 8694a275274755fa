"""Launches the Triton kernels that append to, and attend over, a paged KV cache."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch

from fewbits.kernels.base.torch_types import TORCH_DTYPES, TRITON_FLOATS
from fewbits.kernels.ops.cache import CacheCodec
from fewbits.kernels.triton import attention
from fewbits.kernels.triton.elements import Element, element_of, table_of
from fewbits.kernels.triton.launch import launch, power_of_two
from fewbits.numeric import dtypes

LONGEST_HEAD = 256  # A longer one would not fit in a program's registers.
_SPLITS = 32  # of a single token's keys. It is constant, so that a CUDA graph can hold the launch.
_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Layout:
    """The shape and format of a page, which the kernels are compiled for."""

    parts: int
    layers: int
    heads: int
    page: int  # the number of tokens
    code_bytes: int
    scale_bytes: int
    dims: int
    group: int  # the dimensions that share a scale
    codes: Element
    scales: Element


@lru_cache(maxsize=64)
def _layout(codec: CacheCodec, page_shape: tuple[int, int, int, int]) -> Layout:
    format = codec.format
    elements = element_of(format.dtype), element_of(format.scale_dtype or dtypes.float32)
    return Layout(*page_shape, *codec.row_bytes, codec.dims, codec.group, *elements)


def tokens_in_tile(group: int, dims: int) -> int:
    """Returns how many of a prompt's tokens one program takes, with `group` queries to a key."""
    return _tile_height(group, dims) // group


def _tile_height(group: int, dims: int) -> int:
    return power_of_two(group, 64 if dims <= 128 else 32, 1024)


class PagedLayer(NamedTuple):
    """One layer of the cache, as the tokens of a pass see it."""

    codec: CacheCodec
    page_shape: tuple[int, int, int, int]  # parts, layers, heads and tokens
    slot: int  # its index among a page's layers
    tokens: torch.Tensor  # kernels/triton/attention.py describes these two.
    pages: torch.Tensor

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype that `append` takes. It is the cache's own, if that needs no encoding."""
        format = self.codec.format
        own = None if format.is_scaled else TORCH_DTYPES.get(format.dtype)
        return own if own and own in TRITON_FLOATS else torch.float32

    def append(self, new: torch.Tensor) -> None:
        """Writes each token's keys and any values, which are [parts, tokens, heads, dims]."""
        is_encoded = new.dtype != torch.float32
        for which, part in enumerate(
            [new.view(torch.uint8)] if is_encoded else self.codec.encode(new)
        ):
            if size := part.shape[-1]:
                launch(
                    attention.append,
                    (*new.shape[1:3], new.shape[0]),
                    *(part, self.tokens, self.pages, self.slot),
                    C=_layout(self.codec, self.page_shape),
                    WHICH=which,
                    BYTES=size,
                    WIDTH=1 << (size - 1).bit_length(),
                    num_warps=1,
                )

    def attend(
        self, queries: torch.Tensor, out: torch.Tensor, singles: int, tiles: torch.Tensor | None,
        scale: float, window: int | None, first_key: int, soft_cap: float | None,
        sinks: torch.Tensor | None,
    ) -> None:  # fmt: skip
        """Fills `out` from the queries, which are [tokens, heads, dims]. Both are contiguous.

        The first `singles` tokens are taken one by one, with their keys split among programs.
        `tiles` has the first row and the length of each run of the other tokens.
        """
        codec, layout = self.codec, _layout(self.codec, self.page_shape)
        (_, heads, dims), width = queries.shape, power_of_two(layout.dims, 32, LONGEST_HEAD)
        joined, group = out, heads // layout.heads
        if codec.rotation:
            joined = torch.empty_like(queries, dtype=torch.float32)
            queries = codec.rotated(queries.float()).to(out.dtype)
        given = queries, self.tokens, self.pages
        table = table_of(codec.format.dtype, out.device)
        options = self.slot, window or _NO_WINDOW, first_key, float(scale)
        sizes = {"C": layout, "SOFT_CAP": soft_cap or None, "GROUP": group, "WIDTH": width}
        if singles:
            means = out.new_empty(singles, heads, _SPLITS, dims, dtype=torch.float32)
            sums, grid = means.new_empty(means.shape[:3]), (singles, layout.heads, _SPLITS)
            arguments = *given, None, table, None, means, sums, *options
            height = power_of_two(group, 16, 1024)
            launch(attention.attend, grid, *arguments, **sizes, HEIGHT=height, SPLITS=_SPLITS)
            parts, joining = (means, sums, sinks, joined), {"DIMS": dims, "WIDTH": width}
            launch(attention.join_splits, (singles, heads), *parts, **joining, SPLITS=_SPLITS)
        if tiles is not None:
            grid, height = (len(tiles), layout.heads, 1), _tile_height(group, dims)
            whole = *given, tiles, table, sinks, joined, None, *options
            launch(attention.attend, grid, *whole, **sizes, HEIGHT=height, SPLITS=1)
        if codec.rotation:
            out.copy_(codec.rotated(joined).flatten(1))
