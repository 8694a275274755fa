"""The interface of kernels/interface.py, in Triton."""

from typing import Any

import torch

from fewbits.kernels.base.interface import AdamStep, Expressed, Rounding, Scaling
from fewbits.kernels.base.packing import reinterpret, row_bytes
from fewbits.kernels.reference import ReferenceBackend
from fewbits.kernels.triton import adamw, elementwise
from fewbits.kernels.triton.elements import element_of, table_of
from fewbits.kernels.triton.launch import aligned, ceil_div, launch, power_of_two
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import CodebookDType, DType

_TILE = 2048  # elements


def _tiles(rows: int, cols: int) -> tuple[tuple[int], dict[str, Any]]:
    width = 64 if cols <= 64 else 256 if cols <= 1024 else _TILE
    programs = ceil_div(rows, _TILE // width) * ceil_div(cols, width)
    return (programs,), {"HEIGHT": _TILE // width, "WIDTH": width, "enable_fp_fusion": False}


def by_groups(count: int, group: int) -> tuple[tuple[int], dict[str, Any]]:
    width = power_of_two(group, 16, _TILE)
    shape = {"STEPS": ceil_div(group, width), "HEIGHT": _TILE // width, "WIDTH": width}
    return (ceil_div(count, _TILE // width),), shape | {"enable_fp_fusion": False}


def _scaling(scaling: Scaling | None, cols: int) -> tuple[list[torch.Tensor | None], int]:
    if scaling is None:
        return [None, None], 0
    parts = [None if part is None else part.contiguous() for part in scaling[:2]]
    return parts, 0 if scaling.group >= cols else scaling.group


def _merged(rows: int, cols: int, scaling: Scaling | None, *types: DType) -> tuple[int, int]:
    """Rows that share no scale and end on a whole byte are one long row."""
    is_one = scaling is None and all(cols * dtype.storage_bits % 8 == 0 for dtype in types)
    return (1, rows * cols) if is_one else (rows, cols)


class TritonBackend(ReferenceBackend):
    """What has no kernel runs in plain torch: float64 and wide integers as sources, and a
    codebook under any but the usual rounding."""

    name = "triton"

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows, cols = x.shape
        out = x.new_empty(2, rows, ceil_div(cols, group))
        count = out[0].numel()
        programs, shape = by_groups(count, group)
        launch(elementwise.extents, programs, x.contiguous(), out, count, cols, group, **shape)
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
        scales, group = _scaling(scaling, cols)
        rows, cols = _merged(len(out), cols, scaling, dtype)
        programs, shape = _tiles(rows, cols)
        launch(
            elementwise.decode,
            programs,
            *_rows(packed, cols, dtype),
            *(*scales, out, rows, cols),
            E=element_of(dtype),
            GROUP=group,
            **shape,
        )
        return out

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        out, count = x.new_empty(3, *scaling.scale.shape), scaling.scale.numel()
        programs, shape = by_groups(count, scaling.group)
        launch(
            elementwise.residuals,
            programs,
            *(x.contiguous(), table_of(dtype, x.device), *_scaling(scaling, 0)[0]),
            *(importance.contiguous(), out, count, x.shape[1], scaling.group),
            E=element_of(dtype),
            **shape,
        )
        return out

    def adamw(self, step: AdamStep) -> None:
        adamw.take_step(step)


def _has_kernel(dtype: DType, rounding: Rounding) -> bool:
    return not isinstance(dtype, CodebookDType) or rounding[:2] == ("nearest_even", True)


def _rows(packed: torch.Tensor, cols: int, dtype: DType) -> tuple[Any, ...]:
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
    out = packed.new_empty(len(packed), row_bytes(cols, dtype.storage_bits))
    element, (scales, group) = element_of(dtype), _scaling(scaling, cols)
    is_expressed = packed.new_ones(()) if element.nan_code < 0 else None
    rows, cols = _merged(len(packed), cols, scaling, source, dtype)
    programs, shape = _tiles(rows, cols)
    launch(
        elementwise.recode,
        programs,
        *_rows(packed, cols, source),
        *_rows(out, cols, dtype),
        *(*scales, is_expressed, rows, cols, rounding.seed),
        SOURCE=element_of(source),
        E=element,
        GROUP=group,
        MODE=rounding.mode,
        SATURATE=rounding.saturate,
        **shape,
    )
    return out, True if is_expressed is None else is_expressed
