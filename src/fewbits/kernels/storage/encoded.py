"""A tensor's stored bytes, in either layout."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from fewbits.kernels import cpu
from fewbits.kernels.backends import backend_for
from fewbits.kernels.base.interface import NEAREST, Scaling
from fewbits.kernels.base.packing import row_bytes, unpack
from fewbits.kernels.base.tracing import is_traced, one_node
from fewbits.kernels.storage.blocks import Blocks
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType, IntDType
from fewbits.numeric.formats import Format

GROUP_PARTS = "scale", "zero_point", "offset"
_MATRICES = "codes", *GROUP_PARTS
PARTS = *_MATRICES, "outer_scale", "order"


@dataclass(frozen=True, eq=False)
class Encoded:
    """value = (value of code - zero point) * (scale * outer scale) + offset

    Never changed once made, so it can be shared between threads and between tensors.
    The outer scale is one float32. The order, in int32, gives the tensor's column that each stored
    column stands for. All other parts are matrices of codes, as bytes.
    """

    format: Format
    shape: tuple[int, ...]
    codes: torch.Tensor
    scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    outer_scale: torch.Tensor | None = None
    offset: torch.Tensor | None = None
    order: torch.Tensor | None = None
    tiled_for: str | None = None  # an instruction set; None is the packed layout

    @classmethod
    def empty(cls, format: Format, shape: tuple[int, ...], device: torch.device) -> Self:
        blocks, bits = Blocks(format, shape), format.dtype.storage_bits

        def part(rows: int, cols: int, bits: int) -> torch.Tensor:
            return torch.empty(rows, row_bytes(cols, bits), dtype=torch.uint8, device=device)

        per_group, scale = (blocks.block_rows, blocks.groups), format.scale_dtype
        return cls(
            format,
            shape,
            part(blocks.rows, blocks.cols, bits),
            part(*per_group, scale.storage_bits) if scale else None,
            part(*per_group, bits) if format.asymmetric else None,
            torch.empty((), dtype=torch.float32, device=device) if format.double_quant else None,
            part(*per_group, scale.storage_bits) if scale and format.offset else None,
        )

    @cached_property
    def kernels(self) -> dict[object, Any]:
        """The linear kernels that have been chosen for this matrix, by arithmetic."""
        return {}

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.format, self.shape)

    @property
    def parts(self) -> dict[str, torch.Tensor]:
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def with_parts(self, parts: dict[str, torch.Tensor], tiled_for: str | None) -> Self:
        given = self.parts | parts
        return type(self)(self.format, self.shape, tiled_for=tiled_for, **given)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return self.with_parts({k: function(v) for k, v in self.parts.items()}, self.tiled_for)

    def element(self, part: str) -> tuple[int, DType]:
        """The number of codes in a row of this part, and their type."""
        dtype = self.format.scale_dtype if part in ("scale", "offset") else self.format.dtype
        assert dtype is not None
        return self.blocks.cols if part == "codes" else self.blocks.groups, dtype

    @property
    def row_parts(self) -> list[str]:
        """The parts that have a row for each of the tensor's. Only these are tiled."""
        return ["codes"] if self.blocks.spans_rows else [p for p in self.parts if p in _MATRICES]

    def _packed_rows(self, part: str, rows: torch.Tensor | None = None) -> torch.Tensor:
        data = self.parts[part]
        if part not in self.row_parts:
            return data if rows is None else data[self.blocks.block_row(rows)]
        if self.tiled_for is None:
            return data if rows is None else data.index_select(0, rows)
        cols, dtype = self.element(part)
        rows = torch.arange(self.blocks.rows, device="cpu") if rows is None else rows
        return _untile(data, rows, self.tiled_for, dtype, (self.blocks.rows, cols), part != "codes")

    def packed(self) -> Self:
        if self.tiled_for is None:
            return self
        return self.with_parts({part: self._packed_rows(part) for part in self.row_parts}, None)

    def tiled(self) -> Self:
        """In the order that this machine's kernel wants: packed, if that is plain torch."""
        backend = backend_for(self.codes)
        if self.tiled_for == backend.name or is_traced(self.codes):
            return self
        source = self.packed()
        is_readable = cpu.has_linear(self.format.dtype) and self.codes.numel() > 0
        if not isinstance(backend, cpu.CpuBackend) or not is_readable:
            return source
        tiles = {
            part: backend.tile(source.parts[part], *self.element(part), part != "codes")
            for part in self.row_parts
        }
        return source.with_parts(tiles, backend.name)

    def take_rows(self, rows: torch.Tensor) -> Self:
        """A packed tensor of these rows, in the shape of `rows` with the columns added."""
        flat, format = rows.reshape(-1).long(), self.format
        per_tensor = format.block[0] is None and len(flat) > 0
        if self.blocks.spans_rows and format.is_scaled and not per_tensor:
            format = replace(format, granularity=f"g{self.blocks.group}")
        parts = self.parts
        for part in ["codes"] if per_tensor else parts.keys() & _MATRICES:
            parts[part] = self._packed_rows(part, flat)
        return type(self)(format, (*rows.shape, self.blocks.cols), tiled_for=None, **parts)

    def matrix(self, index: int) -> Self:
        """One of a stack, in the same layout. Where it is whole strips, it shares the bytes."""
        count, rows, _ = self.shape
        if found := self._matrices.get(index):
            return found
        backend = cpu.BACKENDS.get(self.tiled_for or "")
        is_whole = rows % backend.strip_rows == 0 if backend else not self.codes.is_cpu
        if not is_whole or (self.blocks.spans_rows and self.format.is_scaled):
            chosen = torch.arange(index * rows, (index + 1) * rows, device=self.codes.device)
            return self.take_rows(chosen).tiled()
        own = {part: self.parts[part].unflatten(0, (count, -1))[index] for part in self.row_parts}
        parts = self.parts | own
        found = type(self)(self.format, self.shape[1:], tiled_for=self.tiled_for, **parts)
        return self._matrices.setdefault(index, found)

    @cached_property
    def _matrices(self) -> dict[int, Self]:
        return {}

    def values_of(self, part: str, scaling: Scaling | None = None) -> torch.Tensor:
        return backend_for(self.codes).decode(self._packed_rows(part), *self.element(part), scaling)

    def scales(self) -> torch.Tensor:
        """Float32, [block rows, groups], with the outer scale multiplied in."""
        scale = self.values_of("scale")
        return scale if self.outer_scale is None else scale * self.outer_scale

    def zero_points(self) -> torch.Tensor | None:
        return None if self.zero_point is None else self.values_of("zero_point")

    def decode(self) -> torch.Tensor:
        """The values, as float32."""
        is_scaled = self.format.is_scaled
        scaling = self.blocks.scaling(self.scales(), self.zero_points()) if is_scaled else None
        values = self.values_of("codes", scaling)
        if self.offset is not None:
            values += self.blocks.by_column(self.offsets())
        return self.in_own_order(values).view(self.shape)

    def offsets(self) -> torch.Tensor:
        return self.values_of("offset")

    def in_own_order(self, stored_columns: torch.Tensor) -> torch.Tensor:
        return stored_columns if self.order is None else stored_columns[:, self.order.argsort()]

    @cached_property
    def in_stored_order(self) -> Self:
        """The tensor with its columns as they are stored, group by group."""
        return replace(self, order=None)

    def unpacked(self, part: str) -> torch.Tensor:
        """An element for each code, as stored: an integer's value, or else its bit pattern."""
        cols, dtype = self.element(part)
        codes = unpack(self._packed_rows(part), cols, dtype.storage_bits)
        if dtype.bits > 8:
            codes = codes >> dtype.storage_bits - dtype.bits
            return codes.short() if isinstance(dtype, IntDType) else codes
        if isinstance(dtype, IntDType) and dtype.signed:
            return (codes << 8 - dtype.bits).view(torch.int8) >> 8 - dtype.bits
        return codes

    @cached_property
    def native(self) -> cpu.TiledWeight:
        """This tiled matrix, as the CPU's linear kernels take it."""
        assert self.tiled_for is not None
        backend, blocks = cpu.BACKENDS[self.tiled_for], self.blocks

        def plane(part: str) -> cpu.Plane | None:
            if part not in self.parts:
                return None
            cols, dtype = self.element(part)
            if part in self.row_parts:
                return self.parts[part], dtype
            return backend.tile(blocks.spread(self.parts[part]), cols, dtype, True), dtype

        zero = plane("zero_point") or plane("offset")
        planes = (self.codes, self.format.dtype), plane("scale"), zero
        outer_scale = 1.0 if self.outer_scale is None else float(self.outer_scale)
        shape = blocks.rows, blocks.cols
        return cpu.TiledWeight(backend, shape, planes, blocks.group, outer_scale, self.order)


def tiled_bytes(encoded: Encoded, backend: object) -> int:
    """What it takes once tiled, padding included. It may be on the meta device."""
    if not isinstance(backend, cpu.CpuBackend) or not cpu.has_linear(encoded.format.dtype):
        return encoded.nbytes
    rows = encoded.blocks.rows
    return sum(
        backend.tiled_bytes(rows, *encoded.element(name), name != "codes")
        if name in encoded.row_parts
        else part.nbytes
        for name, part in encoded.parts.items()
    )


pytree.register_pytree_node(
    Encoded,
    lambda encoded: ([encoded.shape, encoded.parts], (encoded.format, encoded.tiled_for)),
    lambda held, context: _rebuild(*context, *held),
)


def _rebuild(format: Format, tiled_for: str | None, shape: Any, parts: Any) -> Encoded:
    return Encoded(format, shape, tiled_for=tiled_for, **parts)


def _empty_rows(
    tiled: torch.Tensor, rows: torch.Tensor, isa: str, dtype: DType, shape: tuple[int, int], _: bool
) -> torch.Tensor:
    return tiled.new_empty(rows.shape[0], row_bytes(shape[1], dtype.storage_bits))


@one_node(_empty_rows)
def _untile(
    tiled: torch.Tensor,
    rows: torch.Tensor,
    isa: str,
    dtype: DType,
    shape: tuple[int, int],
    per_group: bool,
) -> torch.Tensor:
    return cpu.BACKENDS[isa].untile((tiled, dtype), shape, per_group, rows)


def encode_scaled(
    x: torch.Tensor,
    blocks: Blocks,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    outer_scale: torch.Tensor | None,
) -> Encoded:
    """Stores the float32 matrix `x` under scales that its format holds exactly."""
    backend, format = backend_for(x), blocks.format

    def stored(values: torch.Tensor, dtype: DType, scaling: Scaling | None = None) -> torch.Tensor:
        return backend.encode(values, dtype, scaling, NEAREST)[0]

    inner_scale = scale if outer_scale is None else scale / outer_scale
    return Encoded(
        format,
        blocks.shape,
        stored(x, format.dtype, blocks.scaling(scale, zero_point)),
        stored(inner_scale, format.scale_dtype or dtypes.float32),
        None if zero_point is None else stored(zero_point, format.dtype),
        outer_scale,
    )
