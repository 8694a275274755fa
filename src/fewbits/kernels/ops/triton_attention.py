"""Launches the Triton kernels that give single tokens attention over a paged KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fewbits.kernels.ops.cache import CacheCodec
from fewbits.kernels.triton import attention
from fewbits.kernels.triton.elements import Element, element_of, table_of
from fewbits.kernels.triton.launch import launch, power_of_two
from fewbits.numeric import dtypes

LONGEST_HEAD = 256  # A longer one would not fit in a program's registers.
_SPLITS = 16  # It is the same for every length, so that a CUDA graph can hold the launch.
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


class PagedLayer(NamedTuple):
    """One layer of the cache, as some single tokens see it."""

    codec: CacheCodec
    page_shape: tuple[int, int, int, int]  # parts, layers, heads and tokens
    slot: int  # its index among a page's layers
    tables: torch.Tensor  # as kernels/triton/attention.py describes them

    @property
    def _layout(self) -> Layout:
        codec, format = self.codec, self.codec.format
        elements = element_of(format.dtype), element_of(format.scale_dtype or dtypes.float32)
        return Layout(*self.page_shape, *codec.row_bytes, codec.dims, codec.group, *elements)

    def append(self, new: torch.Tensor) -> None:
        """Writes each token's keys and any values, which are [parts, tokens, heads, dims]."""
        for which, part in enumerate(self.codec.encode(new)):
            if size := part.shape[-1]:
                sizes = {"WHICH": which, "BYTES": size, "WIDTH": 1 << (size - 1).bit_length()}
                arguments = part, self.tables, self.tables.shape[1], self.slot
                launch(attention.append, new.shape[:3], *arguments, C=self._layout, **sizes)

    def attend(
        self, queries: torch.Tensor, out: torch.Tensor, scale: float, window: int | None,
        first_key: int, soft_cap: float | None, sinks: torch.Tensor | None,
    ) -> None:  # fmt: skip
        """Fills the contiguous `out` from float32 queries, which are [tokens, heads, dims]."""
        (tokens, heads, dims), codec, layout = queries.shape, self.codec, self._layout
        means = queries.new_empty(tokens, heads, _SPLITS, dims)
        log_sums = queries.new_empty(tokens, heads, _SPLITS)
        sizes = {"WIDTH": power_of_two(dims, 32, LONGEST_HEAD), "SPLITS": _SPLITS}
        launch(
            attention.attend,
            (tokens, layout.heads, _SPLITS),
            *(codec.rotated(queries).contiguous(), self.tables, self.tables.shape[1]),
            *(table_of(codec.format.dtype, out.device), means, log_sums),
            *(self.slot, window or _NO_WINDOW, first_key, float(scale)),
            C=layout,
            SOFT_CAP=soft_cap or None,
            PRECISION="tf32" if out.dtype == torch.bfloat16 else "tf32x3",
            GROUP=heads // layout.heads,
            HEIGHT=power_of_two(heads // layout.heads, 16, 1024),
            **sizes,
        )
        joined = queries.new_empty(queries.shape) if codec.rotation else out
        arguments = means, log_sums, sinks, joined
        launch(attention.join_splits, (tokens, heads), *arguments, DIMS=dims, **sizes)
        if codec.rotation:
            out.copy_(codec.rotated(joined).flatten(1))
