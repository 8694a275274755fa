"""Quantizes a KV cache. Each token's keys and values are encoded once, independently of others."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fewbits.errors import InputError
from fewbits.kernels import _core, cpu
from fewbits.kernels.backends import backend_for, round_to
from fewbits.kernels.base.interface import NEAREST, Rounding, Scaling
from fewbits.kernels.base.packing import grouped, row_bytes
from fewbits.numeric.dtypes import DType, FloatDType, IntDType
from fewbits.numeric.formats import Format
from fewbits.numeric.rounding import saturates_by_default

LONGEST_HEAD = 576  # The core refuses heads with more dimensions.


@dataclass(frozen=True)
class CacheCodec:
    """Encodes and decodes rows that each hold one head's key or value for one token."""

    format: Format
    dims: int  # the size of a head

    @cached_property
    def group(self) -> int:
        return min(self.format.block[1] or self.dims, self.dims)

    @cached_property
    def groups(self) -> int:
        return -(-self.dims // self.group)

    @cached_property
    def rotation(self) -> int:
        """The size of the Hadamard blocks that spread a row's outliers. Floats need none."""
        return 0 if isinstance(self.format.dtype, FloatDType) else self.dims & -self.dims

    @cached_property
    def extreme_codes(self) -> tuple[float, ...]:
        """The code values that a group's extreme is mapped to, one for each candidate scale."""
        dtype = self.format.dtype
        if not isinstance(dtype, IntDType):
            return (max(dtype.max, dtype.min, key=abs),)
        # A coarse grid gains more from a search, and from clipping, than a fine one does.
        overshoots = (0, -0.5, -1) if dtype.bits > 5 else (0, 0.3, -0.3, 0.6, -0.6, 1, -1, -1.4)
        return tuple(
            dtype.min - overshoot for overshoot in overshoots if -dtype.min + overshoot > 0
        )

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The bytes of a row's codes, and of its scales."""
        scale = self.format.scale_dtype
        scale_bytes = row_bytes(self.groups, scale.bits) if scale else 0
        return row_bytes(self.dims, self.format.dtype.storage_bits), scale_bytes

    @property
    def native(self) -> _core.CacheFormat:
        return _native_format(self)

    def empty(
        self, shape: tuple[int, ...], device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = (
            torch.empty(*shape, size, dtype=torch.uint8, device=device) for size in self.row_bytes
        )
        return codes, scales

    def lend(self, codes: torch.Tensor, scales: torch.Tensor) -> _core.Page:
        """Gives the core a layer's codes and scales, without copying them."""
        return _core.Page(self.native, cpu.array_of(codes), cpu.array_of(scales))

    def encode(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, backend = x.detach().reshape(-1, self.dims).float().contiguous(), backend_for(x)
        codes, scales = self.empty(tuple(x.shape[:-1]), x.device)
        if isinstance(backend, cpu.CpuBackend):
            arrays = cpu.array_of(rows), cpu.array_of(codes), cpu.array_of(scales)
            backend.kernels.write_cache(self.native, *arrays, torch.get_num_threads())
            return codes, scales
        rows, dtype, scaling = self._rotated(rows), self.format.dtype, None
        rounding = Rounding(saturate=saturates_by_default(dtype))
        if scale_dtype := self.format.scale_dtype:
            scaling, rounding = Scaling(self._scales(rows, scale_dtype), None, self.group), NEAREST
            scales = backend.encode(scaling.scale, scale_dtype, None, NEAREST)[0].view_as(scales)
        return backend.encode(rows, dtype, scaling, rounding)[0].view_as(codes), scales

    def decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        backend, scaling = backend_for(codes), None
        if scale_dtype := self.format.scale_dtype:
            scale = backend.decode(scales.flatten(0, -2), self.groups, scale_dtype, None)
            scaling = Scaling(scale, None, self.group)
        rows = backend.decode(codes.flatten(0, -2), self.dims, self.format.dtype, scaling)
        return self._rotated(rows).view(*codes.shape[:-1], self.dims)

    def _rotated(self, rows: torch.Tensor) -> torch.Tensor:
        """Applies the Hadamard transform, which is its own inverse.

        It uses no matmul, whose rounding of one row could depend on the number of rows.
        """
        if self.rotation < 2:
            return rows
        blocks = rows.reshape(-1, self.rotation)
        for _ in range(self.rotation.bit_length() - 1):
            even, odd = blocks[:, 0::2], blocks[:, 1::2]
            blocks = torch.cat([even + odd, even - odd], 1)
        return (blocks * (1 / math.sqrt(self.rotation))).view_as(rows)

    def _scales(self, rows: torch.Tensor, scale_dtype: DType) -> torch.Tensor:
        """Returns each group's candidate scale that has the least squared error."""
        backend, groups = backend_for(rows), grouped(rows, self.group)
        extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0]
        extreme = extreme.where(groups.isfinite().all(-1), math.nan)
        trials = torch.stack([round_to(extreme / code, scale_dtype) for code in self.extreme_codes])
        ones = rows.new_ones(self.dims)
        errors = [
            backend.residuals(rows, self.format.dtype, Scaling(scale, None, self.group), ones)[0]
            for scale in trials
        ]
        best = (torch.stack(errors) * trials.square()).argmin(0, keepdim=True)
        return trials.gather(0, best)[0]


@lru_cache(maxsize=64)
def _native_format(codec: CacheCodec) -> _core.CacheFormat:
    format = codec.format
    scale = cpu.element_of(format.scale_dtype) if format.scale_dtype else None
    sizes = codec.dims, codec.group, codec.rotation
    return _core.CacheFormat(cpu.element_of(format.dtype), scale, *sizes, codec.extreme_codes)


@lru_cache(maxsize=64)
def cache_codec(format: Format, dims: int) -> CacheCodec:
    if dims > LONGEST_HEAD:
        raise InputError(f"a cache takes heads of up to {LONGEST_HEAD} dimensions, not {dims}")
    return CacheCodec(format, dims)
