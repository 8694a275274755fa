"""The core's instruction sets, and how it takes dtypes and weights. This needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from fewbits.kernels import _core
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import int8_table, level_table
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType, TrellisDType

# The kernels that this processor can run, fastest first.
KERNELS = {kernels.name: kernels for kernels in _core.supported_kernels()}
_FASTEST = next(iter(KERNELS))
_NATIVE_FLOATS = {
    dtypes.float8_e4m3fn: _core.NativeFloat.e4m3,
    dtypes.float8_e5m2: _core.NativeFloat.e5m2,
    dtypes.float16: _core.NativeFloat.float16,
    dtypes.bfloat16: _core.NativeFloat.bfloat16,
    dtypes.float32: _core.NativeFloat.float32,
}


def chosen_isa() -> str:
    """Returns the name in FEWBITS_ISA, or else that of the fastest kernels for this processor."""
    return _core.requested_isa().strip().lower() or _FASTEST


def _native_float(dtype: FloatDType) -> _core.NativeFloat:
    """Returns the standard float that the kernels can read this one as, if there is one."""
    # Wide codes are stored at the top of their word, so tf32 reads as float32.
    padded = replace(dtype, mantissa_bits=dtype.mantissa_bits + dtype.storage_bits - dtype.bits)
    return _NATIVE_FLOATS.get(padded, _core.NativeFloat.none)


def has_linear(dtype: DType) -> bool:
    """Tells whether the linear kernels can read weights of this dtype."""
    if isinstance(dtype, FloatDType) and _native_float(dtype) != _core.NativeFloat.none:
        return True
    return dtype.bits <= 8


def has_int8_linear(dtype: DType) -> bool:
    """Tells whether the linear kernel with int8 compute can read weights of this dtype."""
    if isinstance(dtype, IntDType):
        return dtype.bits <= 8
    if isinstance(dtype, FloatDType):  # such as FP4, whose values are small multiples of one step
        is_finite = dtype.nan_code is None and dtype.max <= 127 * dtype.smallest_subnormal
        return dtype.bits <= 4 and is_finite
    return isinstance(dtype, TrellisDType) or (isinstance(dtype, CodebookDType) and dtype.bits <= 4)


@lru_cache(maxsize=256)
def element_of(dtype: DType) -> _core.Element:
    """Returns the core's description of a dtype."""
    if isinstance(dtype, IntDType):
        return _core.integer_element(dtype.bits, dtype.signed)
    if isinstance(dtype, TrellisDType):
        return _core.trellis_element(dtype.bits, level_table(dtype))
    if isinstance(dtype, CodebookDType):
        element = _core.codebook_element(dtype.bits, dtype.values)
        if has_int8_linear(dtype):
            element.set_integer_table(*int8_table(dtype))
        return element
    assert isinstance(dtype, FloatDType)
    element = _core.float_element(
        bits=dtype.storage_bits,
        exponent_bits=dtype.exponent_bits,
        mantissa_bits=dtype.mantissa_bits,
        bias=dtype.bias,
        padding=dtype.storage_bits - dtype.bits,
        is_signed=dtype.signed,
        has_negative_zero=dtype.has_negative_zero,
        max_code=dtype.max_code,
        infinity_code=dtype.infinity_code,
        nan_code=dtype.nan_code,
        native=_native_float(dtype),
        values=dtype.values,
    )
    if has_int8_linear(dtype):
        step = dtype.smallest_subnormal
        element.set_integer_table([round(value / step) for value in dtype.values], step)
    return element


class Tiles(NamedTuple):
    """The arrays of a tiled matrix, which are torch's or NumPy's, and what they mean."""

    shape: tuple[int, int]
    # The bytes and the dtype of the codes, the scales, the zero points or offsets, and the two
    # super-block parts.
    planes: tuple[tuple[Any, DType] | None, ...]
    group: int
    outer_scale: float
    order: Any
    column_scale: Any
    residual: "Tiles | None" = None  # a second matrix, which is added to some of the rows
    residual_rows: Any = None


class TiledMatrix(_core.TiledWeight):
    """The core's handle of a tiled matrix. It keeps its tiles at hand, so that it can be saved.

    export: Hands one of the arrays, or None, to the core.
    """

    def __init__(
        self, kernels: _core.Kernels, tiles: Tiles, export: Callable[[Any], Any] = lambda x: x
    ) -> None:
        planes = (x and (export(x[0]), element_of(x[1])) for x in tiles.planes)
        scaling = tiles.group, tiles.outer_scale, export(tiles.order), export(tiles.column_scale)
        residual = tiles.residual and TiledMatrix(kernels, tiles.residual, export)
        arguments: Any = *tiles.shape, *planes, *scaling, residual, export(tiles.residual_rows)
        super().__init__(kernels, *arguments)
        self.tiles = tiles
