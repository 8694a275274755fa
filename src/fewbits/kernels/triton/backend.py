"""The `Backend` interface of kernels/base/interface.py, implemented with Triton kernels."""

from typing import Any

import torch

from fewbits.kernels.base.interface import AdamStep, Expressed, Rounding, Scaling
from fewbits.kernels.base.packing import reinterpret, row_bytes
from fewbits.kernels.reference import ReferenceBackend
from fewbits.kernels.triton import adamw, elementwise
from fewbits.kernels.triton.elements import element_of, table_of
from fewbits.kernels.triton.launch import aligned, launch, power_of_two
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType
from fewbits.numeric.parts import ceil_div

_TILE = 2048  # the elements of one program, which is 16 for each of its 128 threads
_ROTATED_TILE = 512
# A fused multiply-add rounds once, so its results would differ from those of the other back ends.
_NO_FMA = {"enable_fp_fusion": False}


def _tile_grid(rows: int, cols: int) -> tuple[tuple[int], dict[str, Any]]:
    """Returns the grid and constants for a kernel that covers a matrix in tiles."""
    # Three widths waste few threads on short rows, and need few compilations.
    width = 64 if cols <= 64 else 256 if cols <= 1024 else _TILE
    height = _TILE // width
    programs = ceil_div(rows, height) * ceil_div(cols, width)
    return (programs,), {"HEIGHT": height, "WIDTH": width, **_NO_FMA}


def group_grid(count: int, group: int) -> tuple[tuple[int], dict[str, Any]]:
    """Returns the grid and constants for a kernel that covers `count` groups of `group` values."""
    width = power_of_two(group, 16, _TILE)
    height = _TILE // width
    constants = {"STEPS": ceil_div(group, width), "HEIGHT": height, "WIDTH": width, **_NO_FMA}
    return (ceil_div(count, height),), constants


def _scale_arguments(scaling: Scaling | None) -> list[torch.Tensor | None]:
    """Returns the scale and the zero point as contiguous tensors, or None for an absent one."""
    parts = (None, None) if scaling is None else (scaling.scale, scaling.zero_point)
    return [None if part is None else part.contiguous() for part in parts]


def _group_constant(scaling: Scaling | None, cols: int) -> int:
    """Returns the group size, or 0 for whole rows so that all widths share a compiled kernel."""
    return 0 if scaling is None or scaling.group >= cols else scaling.group


def _flattened(rows: int, cols: int, scaling: Scaling | None, *types: DType) -> tuple[int, int]:
    """Returns the shape to launch with: one long row, if rows are unscaled and fill whole bytes."""
    can_flatten = scaling is None and all(cols * dtype.storage_bits % 8 == 0 for dtype in types)
    return (1, rows * cols) if can_flatten else (rows, cols)


class TritonBackend(ReferenceBackend):
    """Runs Triton kernels, and falls back on plain torch for the cases that have none.

    Those cases are float64 and wide integer sources, and codebooks under any rounding other than
    saturating to the nearest value.
    """

    name = "triton"

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows, cols = x.shape
        out = x.new_empty(2, rows, ceil_div(cols, group))
        count = out[0].numel()
        grid, constants = group_grid(count, group)
        launch(elementwise.extents, grid, x.contiguous(), out, count, cols, group, **constants)
        return out[0], out[1]

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        if x.dtype != torch.float32 or not _has_kernel(dtype, rounding):
            return super().encode(x, dtype, scaling, rounding)
        source = reinterpret(x, torch.uint8, (len(x), 4 * x.shape[1]))
        return _recode(source, x.shape[1], dtypes.float32, dtype, scaling, rounding)

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        if not _has_kernel(dtype, rounding):
            return super().convert(packed, cols, source, dtype, rounding)
        return _recode(packed, cols, source, dtype, None, rounding)

    def decode(
        self, packed: torch.Tensor, cols: int, dtype: DType, scaling: Scaling | None
    ) -> torch.Tensor:
        out = packed.new_empty(len(packed), cols, dtype=torch.float32)
        rows, cols = _flattened(len(out), cols, scaling, dtype)
        grid, constants = _tile_grid(rows, cols)
        launch(
            elementwise.decode,
            grid,
            *_packed_arguments(packed, cols, dtype),
            *(*_scale_arguments(scaling), out, rows, cols),
            E=element_of(dtype),
            GROUP=_group_constant(scaling, cols),
            **constants,
        )
        return out

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        out = x.new_empty(3, *scaling.scale.shape)
        count = scaling.scale.numel()
        grid, constants = group_grid(count, scaling.group)
        launch(
            elementwise.residuals,
            grid,
            *(x.contiguous(), table_of(dtype, x.device), *_scale_arguments(scaling)),
            *(importance.contiguous(), out, count, x.shape[1], scaling.group),
            E=element_of(dtype),
            **constants,
        )
        return out

    def rotate(self, x: torch.Tensor, column_scale: torch.Tensor | None, size: int) -> torch.Tensor:
        """Does what `InputTransform.apply` does with any scales, in blocks of `size` columns."""
        x, cols = x.contiguous(), x.shape[-1]
        out, blocks = torch.empty_like(x), _ROTATED_TILE // size
        grid = x.numel() // cols, ceil_div(cols, _ROTATED_TILE)
        sizes = {"COLS": cols, "SIZE": size, "STAGES": size.bit_length() - 1, "BLOCKS": blocks}
        scales = None if column_scale is None else column_scale.contiguous()
        launch(elementwise.rotate, grid, x, scales, out, **sizes, num_warps=1)
        return out

    def adamw(self, step: AdamStep) -> None:
        adamw.take_step(step)


def _has_kernel(dtype: DType, rounding: Rounding) -> bool:
    return not isinstance(dtype, CodebookDType) or rounding[:2] == ("nearest_even", True)


def _packed_arguments(packed: torch.Tensor, cols: int, dtype: DType) -> tuple[Any, ...]:
    """Returns the three kernel arguments for packed rows: data, codebook table and row stride."""
    bits = dtype.storage_bits
    return aligned(packed, ceil_div(bits, 8)), table_of(dtype, packed.device), row_bytes(cols, bits)


def _recode(
    packed: torch.Tensor,
    cols: int,
    source: DType,
    dtype: DType,
    scaling: Scaling | None,
    rounding: Rounding,
) -> tuple[torch.Tensor, Expressed]:
    """Converts packed rows from `source` to `dtype`, for both `encode` and `convert`."""
    out = packed.new_empty(len(packed), row_bytes(cols, dtype.storage_bits))
    element = element_of(dtype)
    all_representable = packed.new_ones(()) if element.nan_code < 0 else None
    rows, cols = _flattened(len(packed), cols, scaling, source, dtype)
    grid, constants = _tile_grid(rows, cols)
    launch(
        elementwise.recode,
        grid,
        *_packed_arguments(packed, cols, source),
        *_packed_arguments(out, cols, dtype),
        *(*_scale_arguments(scaling), all_representable, rows, cols, rounding.seed),
        SOURCE=element_of(source),
        E=element,
        GROUP=_group_constant(scaling, cols),
        MODE=rounding.mode,
        SATURATE=rounding.saturate,
        **constants,
    )
    return out, True if all_representable is None else all_representable
