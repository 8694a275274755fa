"""The table of what each format stores.

A tensor is stored as named parts: its codes, the scales of each level, zero points, and the vectors
that transform its input. Code that saves, sizes, slices, shards or moves a tensor loops over
`parts_of(format)`, so a new part needs a name in `PART_NAMES` and an entry in this table.
"""

import math
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import RESIDUAL_DTYPE, SUPER_BLOCK, Format

Shape = tuple[int, ...]
Block = tuple[int | None, int | None]  # rows and columns, where None means all of them
_Array = TypeVar("_Array", bound=Any)  # a torch tensor or a NumPy array

# Files and pickles list a tensor's parts in this order.
PART_NAMES = (
    "codes", "scale", "zero_point", "offset", "order", "outer_scale", "super_scale", "super_offset",
    "column_scale", "residual_codes", "residual_scale", "residual_rows",
)  # fmt: skip
_WHOLE_TENSOR = None, None


class ScaleLevel(NamedTuple):
    """One level of a format's scales. Each level multiplies the one before it."""

    block: Block  # the elements that share a scale of this level
    dtype: DType
    scale: str  # the part that holds the scales
    minimum: str | None = None  # the part that holds the minimums, in the same block and dtype


class PartSpec(NamedTuple):
    """One entry of the table. A tensor's last axis is its columns, and all others count as rows.

    A "packed" part is a matrix of bytes, with one bit-packed element for each block. A "scalar" is
    one plain number. A "transform" part is a plain vector with an element for each column, and
    an "index" is one with an element for each row of blocks.
    """

    name: str
    dtype: DType
    block: Block  # the elements of the tensor that share one element of this part
    kind: Literal["packed", "scalar", "transform", "index"] = "packed"
    is_optional: bool = False  # whether a tensor of the format may lack it

    @property
    def bits(self) -> int:
        return self.dtype.storage_bits

    @property
    def runs_along_rows(self) -> bool:
        """Whether the part has one row for each of the tensor's rows."""
        return self.block[0] == 1

    @property
    def holds_floats(self) -> bool:
        """Whether files and readers give the elements as floats, and not as codes."""
        return not self.name.endswith("codes") and self.dtype.is_floating_point

    @property
    def is_residual(self) -> bool:
        """Whether the part describes the second matrix, which is added to some of the rows."""
        return self.name.startswith("residual")

    def row_length(self, shape: Shape) -> int:
        """Returns the number of elements in a row of this part, for a tensor of `shape`."""
        cols = shape[-1] if shape else 1
        return cols if self.block[1] == 1 else -(-cols // group_size(self.block, cols))

    def grid(self, shape: Shape) -> tuple[int, int]:
        """Returns the part's rows and the elements in each, for a tensor of `shape`."""
        return block_rows(self.block, shape), self.row_length(shape)

    def in_memory(self, shape: Shape) -> tuple[Shape, DType]:
        """Returns the shape and dtype of the array that holds this part in the packed layout."""
        rows, length = self.grid(shape)
        if self.kind == "packed":
            return (rows, -(-length * self.bits // 8)), dtypes.uint8
        return {"scalar": (), "transform": (length,), "index": (rows,)}[self.kind], self.dtype

    def in_files(self, shape: Shape) -> tuple[Shape, DType]:
        """Returns the shape and dtype under which the same bytes are saved."""
        if self.kind == "packed" and self.holds_floats and self.bits > 8:
            return self.grid(shape), self.dtype
        sizes, dtype = self.in_memory(shape)
        # The third axis makes a loader that does not know fewbits fail, even on one-byte codes.
        return ((*sizes, 1) if self.name == "codes" else sizes), dtype


@lru_cache(maxsize=256)
def scale_levels(format: Format) -> tuple[ScaleLevel, ...]:
    """Returns the levels of the format's scales, from the smallest block to the largest."""
    if format.scale_dtype is None:
        return ()
    minimum = "offset" if format.offset else None
    inner = ScaleLevel(format.block, format.scale_dtype, "scale", minimum)
    if format.double_quant:
        return inner, ScaleLevel(_WHOLE_TENSOR, dtypes.float32, "outer_scale")
    if format.has_super_blocks:
        minimum = "super_offset" if format.offset else None
        return inner, ScaleLevel((1, SUPER_BLOCK), dtypes.float16, "super_scale", minimum)
    return (inner,)


@lru_cache(maxsize=256)
def _table(format: Format) -> tuple[PartSpec, ...]:
    parts = [PartSpec("codes", format.dtype, (1, 1))]
    for depth, level in enumerate(scale_levels(format)):
        kind: Any = "scalar" if depth > 0 and level.block == _WHOLE_TENSOR else "packed"
        for name in filter(None, (level.scale, level.minimum)):
            parts.append(PartSpec(name, level.dtype, level.block, kind))
    if format.asymmetric:
        parts.append(PartSpec("zero_point", format.dtype, format.block))
    if format.has_trellis:
        parts.append(PartSpec("column_scale", dtypes.bfloat16, (None, 1), "transform"))
    elif format.is_scaled:
        parts.append(PartSpec("order", dtypes.int32, (None, 1), "transform", is_optional=True))
    if every := format.residual:
        parts.append(PartSpec("residual_codes", RESIDUAL_DTYPE, (every, 1)))
        parts.append(PartSpec("residual_scale", dtypes.bfloat16, (every, None)))
    if format.residual > 1:
        parts.append(PartSpec("residual_rows", dtypes.int32, (every, None), "index"))
    return tuple(sorted(parts, key=lambda part: PART_NAMES.index(part.name)))


def parts_of(format: Format, present: Container[str] = ()) -> dict[str, PartSpec]:
    """Returns the parts that the format always has, and its optional ones that are `present`."""
    table = _table(format)
    return {part.name: part for part in table if not part.is_optional or part.name in present}


def multiply_out(format: Format, levels: Sequence[_Array]) -> _Array:
    """Multiplies the scales or the minimums of all levels, giving one for each smallest block.

    The first level is a matrix. A second is a scalar, or a matrix with an element for each
    super-block.
    """
    product = levels[0]
    for outer in levels[1:]:
        product = product * (by_group(format, outer, product.shape[-1]) if outer.ndim else outer)
    return product


def groups_in_super_block(format: Format) -> int:
    return SUPER_BLOCK // (format.block[1] or SUPER_BLOCK)


def by_group(format: Format, per_super_block: _Array, groups: int) -> _Array:
    """Repeats each super-block's value for each of its groups, of which a row has `groups`."""
    # A list of indices would serve NumPy and torch alike, but a CUDA graph cannot copy one.
    *rows, count = per_super_block.shape
    size = groups_in_super_block(format)
    column = per_super_block.reshape(-1, 1)
    wide = column.expand(-1, size) if hasattr(column, "expand") else column.repeat(size, 1)
    repeated: _Array = wide.reshape(*rows, count * size)[..., :groups]
    return repeated


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def group_size(block: Block, cols: int) -> int:
    """Returns the columns in each block of a row but the last, which may have fewer."""
    return max(1, min(block[1] or cols, cols))


def block_rows(block: Block, shape: Shape) -> int:
    """Returns the number of rows of blocks. A block of R rows never spans two matrices."""
    if block[0] is None:
        return min(1, math.prod(shape[:-1]))
    height = shape[-2] if len(shape) > 1 else 1
    return math.prod(shape[:-2]) * -(-height // block[0])


def version_for(formats: Iterable[Format | None]) -> int:
    """Returns the oldest version of the saved format that has all of these formats."""
    versions = (3 if x.fold or x.residual else 2 if x.has_trellis else 1 for x in formats if x)
    return max(versions, default=1)
