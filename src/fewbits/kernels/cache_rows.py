"""The layout of a KV cache's rows. This needs no torch."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from fewbits.kernels import _core
from fewbits.kernels.native import element_of
from fewbits.numeric.dtypes import FloatDType, IntDType
from fewbits.numeric.formats import Format


@dataclass(frozen=True)
class CacheRows:
    """Rows that each hold one head's key or value for one token."""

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
    def is_plain_int8(self) -> bool:
        """Whether a row is int8 under one positive scale, which attention multiplies fastest."""
        return self.format == Format("int8:token")

    @cached_property
    def extreme_codes(self) -> tuple[float, ...]:
        """The code values that a group's extreme is mapped to, one for each candidate scale."""
        dtype = self.format.dtype
        if not isinstance(dtype, IntDType):
            return (max(dtype.max, dtype.min, key=abs),)
        if self.is_plain_int8:
            return (dtype.max,)
        # A coarse grid gains more from a search, and from clipping, than a fine one does.
        overshoots = (0, -0.5, -1) if dtype.bits > 5 else (0, 0.3, -0.3, 0.6, -0.6, 1, -1, -1.4)
        return tuple(
            dtype.min - overshoot for overshoot in overshoots if -dtype.min + overshoot > 0
        )

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The bytes of a row's codes, and of its scales."""
        scale = self.format.scale_dtype
        scale_bytes = -(-self.groups * scale.bits // 8) if scale else 0
        return -(-self.dims * self.format.dtype.storage_bits // 8), scale_bytes

    @property
    def native(self) -> _core.CacheFormat:
        return _native_format(self)


@lru_cache(maxsize=64)
def _native_format(rows: CacheRows) -> _core.CacheFormat:
    format = rows.format
    scale = element_of(format.scale_dtype) if format.scale_dtype else None
    sizes = rows.dims, rows.group, rows.rotation
    return _core.CacheFormat(element_of(format.dtype), scale, *sizes, rows.extreme_codes)
