"""A tensor's stored bytes, in the packed or the tiled layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import torch

from fewbits.compat.torch_tensors import register_pytree_node
from fewbits.kernels import cpu
from fewbits.kernels.backends import TRITON, backend_for
from fewbits.kernels.base.interface import NEAREST, Scaling
from fewbits.kernels.base.packing import row_bytes, unpack
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.kernels.base.tracing import is_traced, opaque_node
from fewbits.kernels.base.trellis import levels_of
from fewbits.kernels.native import Tiles, has_linear
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.transform import InputTransform, in_blocks
from fewbits.numeric.dtypes import DType, IntDType, TrellisDType
from fewbits.numeric.formats import RESIDUAL_DTYPE, Format
from fewbits.numeric.parts import PartSpec, multiply_out, parts_of, scale_levels


@lru_cache(maxsize=256)
def _specs_of(format: Format, *names: str) -> tuple[dict[str, PartSpec], bool]:
    """Returns the table's entries for these parts, and whether the names are in its order."""
    specs = parts_of(format, names)
    # A tensor of the stored columns alone lacks its transform.
    specs = {name: s for name, s in specs.items() if s.kind != "transform" or name in names}
    assert specs.keys() == set(names), f"{format} has the parts {[*specs]}, not {[*names]}"
    return specs, tuple(specs) == names


class Residual(NamedTuple):
    """A second matrix, whose values are added to some rows of a tensor."""

    matrix: "Encoded"
    rows: torch.Tensor  # int32, rising


@dataclass(frozen=True, eq=False, init=False)
class Encoded:
    """Holds the parts that `numeric/parts.py` lists for a format.

    An element's value is `(value of code - zero point) * scale + offset`, where the scale and the
    offset are each the product of their levels. Some rows may have a `residual` added. An instance
    never changes, so threads and tensors can share it.
    """

    format: Format
    shape: tuple[int, ...]
    parts: dict[str, torch.Tensor]
    tiled_for: str | None  # an instruction set, or None for the packed layout
    specs: dict[str, PartSpec] = field(init=False)  # the table's entry for each of `parts`

    # Every part is also an attribute. These are declared because kernels ask for them by name.
    codes: torch.Tensor = field(init=False)
    scale: torch.Tensor | None = field(init=False, default=None)
    zero_point: torch.Tensor | None = field(init=False, default=None)
    offset: torch.Tensor | None = field(init=False, default=None)
    outer_scale: torch.Tensor | None = field(init=False, default=None)
    super_scale: torch.Tensor | None = field(init=False, default=None)
    super_offset: torch.Tensor | None = field(init=False, default=None)
    order: torch.Tensor | None = field(init=False, default=None)
    column_scale: torch.Tensor | None = field(init=False, default=None)

    def __init__(
        self,
        format: Format,
        shape: tuple[int, ...],
        parts: dict[str, torch.Tensor],
        tiled_for: str | None = None,
    ) -> None:
        specs, is_in_order = _specs_of(format, *parts)
        if not is_in_order:
            # torch.compile and FSDP2 match parts by position.
            parts = {name: parts[name] for name in specs}
        vars(self).update(
            parts, format=format, shape=shape, parts=parts, tiled_for=tiled_for, specs=specs
        )

    @classmethod
    def empty(cls, format: Format, shape: tuple[int, ...], device: torch.device) -> Self:
        parts = {}
        for name, spec in parts_of(format).items():
            sizes, dtype = spec.in_memory(shape)
            parts[name] = torch.empty(sizes, dtype=TORCH_DTYPES[dtype], device=device)
        return cls(format, shape, parts=parts)

    @cached_property
    def kernels(self) -> dict[object, Any]:
        """The linear kernels that have been chosen for this matrix, by arithmetic."""
        return {}

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.format, self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def row_parts(self) -> list[str]:
        """The parts that have a row for each of the tensor's. Only these are sharded."""
        return [name for name, spec in self.specs.items() if spec.runs_along_rows]

    @cached_property
    def tiled_parts(self) -> list[str]:
        """The parts that the tiled layout rearranges."""
        packed = (spec for spec in self.specs.values() if spec.kind == "packed")
        return [spec.name for spec in packed if spec.runs_along_rows or spec.is_residual]

    @cached_property
    def residual(self) -> Residual | None:
        """The residual, whose matrix shares these bytes and this transform."""
        if not self.format.residual:
            return None
        parts = {name: self.parts[f"residual_{name}"] for name in ("codes", "scale")}
        parts |= self.transform.parts if self.transform else {}
        shape = self.specs["residual_codes"].grid(self.shape)
        rows = self.parts.get("residual_rows")
        if rows is None:
            rows = torch.arange(shape[0], dtype=torch.int32, device=self.codes.device)
        return Residual(Encoded(Format(RESIDUAL_DTYPE), shape, parts, self.tiled_for), rows)

    @property
    def without_residual(self) -> Self:
        return self._first_matrix if self.format.residual else self  # Caching self makes a cycle.

    @cached_property
    def _first_matrix(self) -> Self:
        kept = {name: self.parts[name] for name, x in self.specs.items() if not x.is_residual}
        return replace(self, format=replace(self.format, residual=0), parts=kept)

    def with_parts(self, parts: dict[str, torch.Tensor], tiled_for: str | None) -> Self:
        """Returns a copy in which these parts are added or replaced."""
        return type(self)(self.format, self.shape, parts=self.parts | parts, tiled_for=tiled_for)

    def with_values(self, values: dict[str, torch.Tensor]) -> Self:
        """Returns a copy in which some float parts hold these values, rounded to their dtypes."""
        parts = {}
        for name, each in values.items():
            spec = self.specs[name]
            if spec.kind != "packed":
                parts[name] = each.to(TORCH_DTYPES[spec.dtype])
                continue
            parts[name] = backend_for(each).encode(each, spec.dtype, None, NEAREST)[0]
            if self.tiled_for and name in self.tiled_parts:
                layout = *self.element(name), self.tiling(name)
                parts[name] = cpu.BACKENDS[self.tiled_for].tile(parts[name], *layout)
        return self.with_parts(parts, self.tiled_for)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        parts = {name: function(part) for name, part in self.parts.items()}
        return self.with_parts(parts, self.tiled_for)

    def element(self, part: str) -> tuple[int, DType]:
        """Returns the number of elements in a row of this part, and their dtype."""
        spec = self.specs[part]
        return spec.row_length(self.shape), spec.dtype

    def tiling(self, part: str) -> cpu.Tiling:
        if part in ("scale", "offset") and self.format.has_super_blocks:
            return "integer_scales"
        return "codes" if part.endswith("codes") else "per_group"

    def _packed_rows(self, part: str, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Returns a part in the packed layout: all of it, or one row for each of `rows`."""
        data = self.parts[part]
        if part not in self.tiled_parts:
            return data if rows is None else data[self.blocks.block_row(rows)]
        if self.tiled_for is None:
            return data if rows is None else data.index_select(0, rows)
        spec = self.specs[part]
        shape = spec.grid(self.shape)
        rows = torch.arange(shape[0], device="cpu") if rows is None else rows
        return _untile(data, rows, self.tiled_for, spec.dtype, shape, self.tiling(part))

    def packed(self) -> Self:
        """Returns the tensor in the portable layout."""
        if self.tiled_for is None:
            return self
        return self.with_parts({part: self._packed_rows(part) for part in self.tiled_parts}, None)

    def tiled(self) -> Self:
        """Returns the tensor in the layout of this machine's kernel. Only the CPU's is tiled."""
        backend = backend_for(self.codes)
        if self.tiled_for == backend.name or is_traced(self.codes):
            return self
        source = self.packed()
        is_readable = has_linear(self.format.dtype) and self.codes.numel() > 0
        if not isinstance(backend, cpu.CpuBackend) or not is_readable:
            return source
        tiles = {
            part: backend.tile(source.parts[part], *self.element(part), self.tiling(part))
            for part in self.tiled_parts
        }
        return source.with_parts(tiles, backend.name)

    def take_rows(self, rows: torch.Tensor) -> Self:
        """Returns these rows as a packed tensor, in the shape of `rows` with the columns added."""
        flat, format = rows.reshape(-1).long(), self.format
        if self.residual:
            # So that sizes do not depend on the rows, each gets a residual, which may be zero.
            place = torch.searchsorted(self.residual.rows[:-1], flat)
            added = self.residual.matrix.take_rows(place).parts
            scale = added["scale"] * (self.residual.rows[place] == flat)[:, None]
            own = self.without_residual.take_rows(rows)
            parts = own.parts | {"residual_codes": added["codes"], "residual_scale": scale}
            return replace(own, format=replace(format, residual=1), parts=parts)
        # Scales that span rows are repeated for each row, unless one scale serves the whole result.
        keeps_one_scale = format.block[0] is None and len(flat) > 0
        if self.blocks.spans_rows and format.is_scaled and not keeps_one_scale:
            format = replace(format, granularity=f"g{self.blocks.group}")
        taken = {
            name: self._packed_rows(name, flat)
            for name, spec in self.specs.items()
            if spec.runs_along_rows or (spec.kind == "packed" and not keeps_one_scale)
        }
        return type(self)(format, (*rows.shape, self.blocks.cols), parts=self.parts | taken)

    def matrix(self, rows: range) -> Self:
        """Returns consecutive rows as a matrix, which shares these bytes if it is whole strips."""
        if found := self._matrices.get(rows):
            return found
        backend, total = cpu.BACKENDS.get(self.tiled_for or ""), self.blocks.rows
        ends = rows.start, rows.stop, total
        is_whole = math.gcd(*ends) % backend.strip_rows == 0 if backend else not self.codes.is_cpu
        if not is_whole or (self.blocks.spans_rows and self.format.is_scaled) or self.residual:
            chosen = torch.arange(rows.start, rows.stop, device=self.codes.device)
            return self.take_rows(chosen).tiled()
        own = {
            name: part[len(part) * rows.start // total : len(part) * rows.stop // total]
            for name in self.row_parts
            for part in [self.parts[name]]
        }
        found = replace(self, shape=(len(rows), self.blocks.cols), parts=self.parts | own)
        return self._matrices.setdefault(rows, found)

    @cached_property
    def _matrices(self) -> dict[range, Self]:
        return {}

    def values_of(self, part: str, scaling: Scaling | None = None) -> torch.Tensor:
        """Decodes a packed part to float32. Any other part is returned as it is stored."""
        if self.specs[part].kind != "packed":
            return self.parts[part]
        return backend_for(self.codes).decode(self._packed_rows(part), *self.element(part), scaling)

    def scales(self) -> torch.Tensor:
        """Returns each block's scale with all levels multiplied out, as [block rows, groups]."""
        levels = scale_levels(self.format)
        return multiply_out(self.format, [self.values_of(level.scale) for level in levels])

    def offsets(self) -> torch.Tensor:
        """Returns what is added to each block's scaled codes, in the shape of `scales()`."""
        names = filter(None, (level.minimum for level in scale_levels(self.format)))
        return multiply_out(self.format, [*map(self.values_of, names)])

    def zero_points(self) -> torch.Tensor | None:
        return None if self.zero_point is None else self.values_of("zero_point")

    def decode(self) -> torch.Tensor:
        """Returns the tensor's values in float32."""
        if self.format.has_trellis and self.tiled_for and not is_traced(self.codes):
            every_row = torch.arange(self.blocks.rows, device="cpu")
            return self.native.look_up(every_row).view(self.shape)
        if self.residual:
            matrix = self.without_residual.decode().reshape(self.blocks.rows, self.blocks.cols)
            added = self.residual.matrix.decode()
            return matrix.index_add_(0, self.residual.rows, added).view(self.shape)
        is_scaled = self.format.is_scaled
        scaling = self.blocks.scaling(self.scales(), self.zero_points()) if is_scaled else None
        dtype = self.format.dtype
        if isinstance(dtype, TrellisDType) and backend_for(self.codes).name != TRITON:
            values = levels_of(self.unpacked("codes"), dtype) * self.scales()
        else:
            values = self.values_of("codes", scaling)
        if self.offset is not None:
            values += self.blocks.by_column(self.offsets())
        return self.undo_transform(values).view(self.shape)

    @cached_property
    def transform(self) -> InputTransform | None:
        """The transform of the input, or None if the stored columns are the tensor's own."""
        if self.order is None and self.column_scale is None:
            return None
        return InputTransform(self.order, self.column_scale)

    def undo_transform(self, stored_columns: torch.Tensor) -> torch.Tensor:
        """Undoes the input transform, if there is one, on a matrix of stored columns."""
        return stored_columns if self.transform is None else self.transform.undo(stored_columns)

    def undo_order(self, per_column: torch.Tensor) -> torch.Tensor:
        """Puts stored codes or scales in the tensor's order. Rotated ones have no other order."""
        return per_column if self.order is None else per_column[:, self.order.argsort()]

    @cached_property
    def without_transform(self) -> Self:
        """The stored columns as a tensor of their own, without the input transform."""
        kept = (name for name, spec in self.specs.items() if spec.kind != "transform")
        return replace(self, parts={name: self.parts[name] for name in kept})

    def unpacked(self, part: str) -> torch.Tensor:
        """Unpacks a part without decoding it: integers give their values, others their bits."""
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
            data, (cols, dtype) = self.parts[part], self.element(part)
            if part not in self.row_parts:
                data = backend.tile(blocks.spread(data), cols, dtype, self.tiling(part))
            return data, dtype

        shift = "zero_point" if self.format.asymmetric else "offset"
        planes = map(plane, ("codes", "scale", shift, "super_scale", "super_offset"))
        outer_scale = 1.0 if self.outer_scale is None else float(self.outer_scale)
        shape, group = (blocks.rows, blocks.cols), blocks.group
        columns = None if self.column_scale is None else in_blocks(self.column_scale.float())
        tiles = Tiles(shape, tuple(planes), group, outer_scale, self.order, columns)
        if self.residual:
            matrix, rows = self.residual
            tiles = tiles._replace(residual=matrix.native.handle.tiles, residual_rows=rows)
        return cpu.TiledWeight(backend, tiles)


def tiled_bytes(encoded: Encoded, backend: object) -> int:
    """Returns the size of a tensor once tiled, with padding. It may be on the meta device."""
    if not isinstance(backend, cpu.CpuBackend) or not has_linear(encoded.format.dtype):
        return encoded.nbytes
    return sum(
        backend.tiled_bytes(*spec.grid(encoded.shape), spec.dtype, encoded.tiling(name))
        if name in encoded.tiled_parts
        else encoded.parts[name].nbytes
        for name, spec in encoded.specs.items()
    )


def _rebuild(held: Any, context: Any) -> Encoded:
    (shape, parts), (format, tiled_for) = held, context
    return Encoded(format, shape, parts, tiled_for)


register_pytree_node(Encoded, lambda e: ([e.shape, e.parts], (e.format, e.tiled_for)), _rebuild)


def _empty_rows(
    tiled: torch.Tensor, rows: torch.Tensor, isa: str, dtype: DType, shape: tuple[int, int], _: str
) -> torch.Tensor:
    return tiled.new_empty(rows.shape[0], row_bytes(shape[1], dtype.storage_bits))


@opaque_node(_empty_rows)
def _untile(tiled: torch.Tensor, rows: torch.Tensor, isa: str, *layout: Any) -> torch.Tensor:
    dtype, shape, tiling = layout
    return cpu.BACKENDS[isa].untile((tiled, dtype), shape, tiling, rows)
