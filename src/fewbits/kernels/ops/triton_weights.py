"""Describes a packed weight to the Triton kernels, and chooses the tiles of its products.

The tiles were timed on an H100, and fit the shared memory of every GPU since Ampere.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from fewbits.kernels.storage.encoded import Encoded
from fewbits.kernels.triton.elements import Element, element_of, table_of
from fewbits.kernels.triton.launch import aligned, power_of_two
from fewbits.numeric import dtypes
from fewbits.numeric.parts import ceil_div, groups_in_super_block

MIN_DEPTH = 32  # Tensor cores take 8-bit operands at least 32 columns at a time.


@dataclass(frozen=True)
class Layout:
    """The shape and format of a weight, which a matmul kernel is compiled for."""

    rows: int  # of one matrix, if the weight is a stack
    cols: int
    group: int  # the columns that share a scale
    groups: int  # the number of groups in a row
    block_height: int  # the rows that share a scale, or 0 for all of them
    codes: Element
    scales: Element
    is_scaled: bool
    has_zero_point: bool
    has_offset: bool
    has_outer_scale: bool
    super_groups: int  # the groups in a super-block, or 0 if the scales have no such level
    unit: int = 32  # the consecutive codes that one thread reads


class Weight:
    """The kernel arguments for a packed matrix, whose columns stay in their stored order."""

    def __init__(self, encoded: Encoded) -> None:
        self.format, blocks = encoded.format, encoded.blocks
        parts = {name: aligned(part, 4) for name, part in encoded.parts.items()}
        codes = parts["codes"]
        table = table_of(self.format.dtype, codes.device)
        optional = [parts.get(name) for name in ("scale", "zero_point", "offset", "outer_scale")]
        given = codes, table, *optional, parts.get("super_scale"), parts.get("super_offset")
        # A part that is absent is never read, so any pointer stands in for it.
        self.parts = tuple(codes if part is None else part for part in given)
        self.layout = Layout(
            encoded.shape[-2],
            blocks.cols,
            blocks.group,
            blocks.groups,
            self.format.block[0] or 0,
            element_of(self.format.dtype),
            element_of(self.format.scale_dtype or dtypes.float32),
            is_scaled="scale" in parts,
            has_zero_point="zero_point" in parts,
            has_offset="offset" in parts,
            has_outer_scale="outer_scale" in parts,
            super_groups=groups_in_super_block(self.format) if self.format.has_super_blocks else 0,
        )

    @classmethod
    def of(cls, encoded: Encoded) -> "Weight":
        """Returns the arguments for `encoded`, which are built once and cached on it."""
        if cls not in encoded.kernels:
            encoded.kernels[cls] = cls(encoded.packed())
        weight: Weight = encoded.kernels[cls]
        return weight


class Tiles(NamedTuple):
    """How `gemm` or `gemm_codes` covers a product."""

    grid: tuple[int, int]  # Its second axis splits the columns (split-K).
    constants: dict[str, Any]


def _tiles(
    layout: Layout, height: int, rows: int, outputs: int, depth: int, splits: int, **more: int
) -> Tiles:
    steps = ceil_div(layout.cols, depth)
    per_split = ceil_div(steps, max(1, min(splits, steps)))
    count = ceil_div(height, rows) * ceil_div(layout.rows, outputs)
    sizes = {"W": layout, "ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth, "STEPS": per_split}
    if layout.groups > 1 and layout.group % depth and depth % layout.group:
        more["num_stages"] = 1  # Each weight loads its own scale, which shared memory cannot stage.
    return Tiles((count, ceil_div(steps, per_split)), sizes | more)


@lru_cache(maxsize=4096)
def short_tiles(layout: Layout, height: int, max_depth: int, itemsize: int, sms: int) -> Tiles:
    """Returns tiles for few rows, where reading the weight takes the time.

    The columns are split among programs, to occupy all `sms` multiprocessors. The order of a row's
    sum does not depend on `height`.
    """
    bits = layout.codes.bits
    # A thread's run of codes fills whole vectors. A trellis's is longer, as it reads back too.
    unit = 128 if bits in (3, 5, 7) else 64 if bits < 4 or bits == 6 else 32
    unit = max(unit, 64) if layout.codes.kind == "trellis" else unit
    most = 128 if bits >= 8 else max(256, 4 * unit)
    if layout.groups > 1 and layout.group.bit_count() > 1:
        most = 64  # Each weight may need its own scale, and a deep tile's would fill the registers.
    depth = power_of_two(layout.cols, MIN_DEPTH, min(max_depth, most))
    layout, outputs = replace(layout, unit=max(32, min(unit, depth // 4))), 32 if unit > 64 else 64
    count = ceil_div(layout.rows, outputs)
    splits = 1 if count > 1.5 * sms and unit == 32 else min(16, 4 * sms // count)
    rows = power_of_two(height, 8, 32 if unit == 32 else 16)
    # Hopper's wider instruction is slower here, and is ruled out by two warps or by eight rows.
    warps, stages = (4, 1) if unit == 64 and rows == 8 else (2, 3)
    piece = 8 // itemsize if bits < 8 and depth >= 128 else 0
    options = {"PIECE": piece, "num_warps": warps, "num_stages": stages}
    return _tiles(layout, height, rows, outputs, depth, splits, **options)


@lru_cache(maxsize=4096)
def tall_tiles(layout: Layout, height: int, max_depth: int, is_hopper: bool) -> Tiles:
    """Returns tiles for many rows. The order of a row's sum does not depend on `height`."""
    depth = power_of_two(layout.cols, MIN_DEPTH, min(max_depth, 64))
    # A taller tile decodes less, but needs Hopper's shared memory.
    rows = 256 if is_hopper and height > 128 else 128
    options = {"PIECE": 0, "num_warps": 4, "num_stages": 3}
    return _tiles(layout, height, rows, 64, depth, 1, **options)
