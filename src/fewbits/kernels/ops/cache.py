"""Quantizes a KV cache. Each token's keys and values are encoded once, independently of others."""

import math
from functools import lru_cache

import torch

from fewbits.errors import InputError
from fewbits.kernels import _core, cpu
from fewbits.kernels.backends import backend_for, round_to
from fewbits.kernels.base.hardware import divided
from fewbits.kernels.base.interface import NEAREST, Rounding, Scaling
from fewbits.kernels.base.packing import grouped
from fewbits.kernels.cache_rows import CacheRows
from fewbits.kernels.storage.transform import butterflies
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format
from fewbits.numeric.rounding import saturates_by_default

LONGEST_HEAD = 576  # The core refuses heads with more dimensions.


class CacheCodec(CacheRows):
    """Encodes and decodes rows that each hold one head's key or value for one token."""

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
        rows, dtype, scaling = self.rotated(rows), self.format.dtype, None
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
        return self.rotated(rows).view(*codes.shape[:-1], self.dims)

    def rotated(self, rows: torch.Tensor) -> torch.Tensor:
        """Applies the Hadamard transform, which is its own inverse."""
        if self.rotation < 2:
            return rows
        return butterflies(rows, self.rotation) * (1 / math.sqrt(self.rotation))

    def _scales(self, rows: torch.Tensor, scale_dtype: DType) -> torch.Tensor:
        """Returns each group's candidate scale that has the least squared error."""
        backend, groups = backend_for(rows), grouped(rows, self.group)
        extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))[..., 0]
        extreme = extreme.abs() if self.is_plain_int8 else extreme
        extreme = extreme.where(groups.isfinite().all(-1), math.nan)
        trials = torch.stack(
            [round_to(divided(extreme, code), scale_dtype) for code in self.extreme_codes]
        )
        if len(trials) == 1:
            return trials[0]
        ones = rows.new_ones(self.dims)
        errors = [
            backend.residuals(rows, self.format.dtype, Scaling(scale, None, self.group), ones)[0]
            for scale in trials
        ]
        best = (torch.stack(errors) * trials.square()).argmin(0, keepdim=True)
        return trials.gather(0, best)[0]


@lru_cache(maxsize=64)
def cache_codec(format: Format, dims: int) -> CacheCodec:
    if dims > LONGEST_HEAD:
        raise InputError(f"a cache takes heads of up to {LONGEST_HEAD} dimensions, not {dims}")
    return CacheCodec(format, dims)
