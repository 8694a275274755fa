"""The back end in C++. This is the only module that calls the compiled core."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch  # before the core, which then shares torch's OpenMP runtime
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fewbits.kernels import _core
from fewbits.kernels.interface import Product, Rounding, Scaling
from fewbits.kernels.packing import row_bytes
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import int8_table
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.rounding import saturates_by_default
from fewbits.numeric.tensor_cores import Issued

CHUNK: int = _core.CHUNK
HAS_THREADS: bool = _core.has_threads()
_HUGE_PAGE = 1 << 21
_HARDWARE = {
    dtypes.float8_e4m3fn: _core.Hardware.e4m3,
    dtypes.float8_e5m2: _core.Hardware.e5m2,
    dtypes.float16: _core.Hardware.float16,
    dtypes.bfloat16: _core.Hardware.bfloat16,
    dtypes.float32: _core.Hardware.float32,
}

Plane = tuple[torch.Tensor, DType]  # tiled bytes, and the type of their codes


def _hardware(dtype: FloatDType) -> Any:
    # Wide codes are stored at the top of their word, so tf32 reads as float32.
    padded = replace(dtype, mantissa_bits=dtype.mantissa_bits + dtype.storage_bits - dtype.bits)
    return _HARDWARE.get(padded, _core.Hardware.none)


def has_linear(dtype: DType) -> bool:
    """Whether the linear kernels read this type."""
    if isinstance(dtype, FloatDType) and _hardware(dtype) != _core.Hardware.none:
        return True
    return dtype.bits <= 8


def has_int8_linear(dtype: DType) -> bool:
    if isinstance(dtype, IntDType):
        return dtype.bits <= 8
    return isinstance(dtype, CodebookDType) and dtype.bits <= 4


def has_accumulator(accumulator: DType | Issued) -> bool:
    has_fraction = isinstance(accumulator, FloatDType) and accumulator.mantissa_bits > 0
    return has_fraction or isinstance(accumulator, IntDType | Issued)


@lru_cache(maxsize=256)
def _element(dtype: DType) -> Any:
    if isinstance(dtype, IntDType):
        return _core.integer_element(dtype.bits, dtype.signed)
    if isinstance(dtype, CodebookDType):
        element = _core.codebook_element(dtype.bits, dtype.values)
        if has_int8_linear(dtype):
            element.set_integer_table(*int8_table(dtype))
        return element
    assert isinstance(dtype, FloatDType)
    return _core.float_element(
        bits=dtype.storage_bits,
        exponent_bits=dtype.exponent_bits,
        mantissa_bits=dtype.mantissa_bits,
        bias=dtype.bias,
        padding=dtype.storage_bits - dtype.bits,
        is_signed=dtype.signed,
        has_zero=dtype.signed,
        has_negative_zero=dtype.has_negative_zero,
        max_code=dtype.max_code,
        infinity_code=dtype.infinity_code,
        nan_code=dtype.nan_code,
        hardware=_hardware(dtype),
        values=dtype.values,
    )


def _array(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else to_dlpack(tensor.contiguous())


def _scaling(scaling: Scaling | None) -> tuple[Any, Any, int]:
    if scaling is None:
        return None, None, 1
    return _array(scaling.scale), _array(scaling.zero_point), scaling.group


def _empty(*shape: int, dtype: torch.dtype = torch.float32, lasting: bool = False) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE:
        _core.prefer_huge_pages(to_dlpack(tensor), replace=lasting)
    return tensor


def empty_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous, and on a CPU quick to fill."""
    return _empty(*x.shape, dtype=dtype) if x.is_cpu else x.new_empty(x.shape, dtype=dtype)


def _rounding(rounding: Rounding) -> tuple[Any, bool, int]:
    return _core.Rounding[rounding.mode], rounding.saturate, rounding.seed


def _part(per_group: bool) -> Any:
    return _core.Part.per_group if per_group else _core.Part.codes


class CpuBackend:
    """The kernels of one instruction set."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels
        self.name: str = kernels.name

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = _empty(2, len(x), -(-x.shape[1] // group))
        self._kernels.extents(_array(x), group, _array(low), _array(high), torch.get_num_threads())
        return low, high

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, bool]:
        packed = _empty(len(x), row_bytes(x.shape[1], dtype.storage_bits), dtype=torch.uint8)
        output = *_rounding(rounding), _array(packed), torch.get_num_threads()
        if not x.is_floating_point():
            return packed, self._kernels.encode_whole(_array(x), _element(dtype), *output)
        is_double = x.dtype == torch.float64
        kernel = self._kernels.encode_double if is_double else self._kernels.encode_float
        expressed = kernel(_array(x), _element(dtype), *_scaling(scaling), *output)
        return packed, expressed

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, bool]:
        out = _empty(len(packed), row_bytes(cols, dtype.storage_bits), dtype=torch.uint8)
        arguments = _array(packed), cols, _element(source), _element(dtype), *_rounding(rounding)
        return out, self._kernels.convert(*arguments, _array(out), torch.get_num_threads())

    def decode(
        self, packed: torch.Tensor, cols: int, dtype: DType, scaling: Scaling | None
    ) -> torch.Tensor:
        out = _empty(len(packed), cols)
        arguments = _array(packed), _element(dtype), *_scaling(scaling), _array(out)
        self._kernels.decode(*arguments, torch.get_num_threads())
        return out

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        sums = _empty(3, *scaling.scale.shape)
        arguments = _array(x), _element(dtype), *_scaling(scaling), _array(importance)
        self._kernels.residuals(*arguments, _array(sums), torch.get_num_threads())
        return sums

    def sum_products(self, product: Product, accumulator: DType | Issued) -> torch.Tensor:
        x, w, bias, scales = product[:4]
        out = _empty(len(x), x.shape[1], w.shape[1], dtype=torch.float64)
        arrays = map(_array, (x, w, bias, out, *(scales or (None, None))))
        job, threads = _core.Product(*arrays, product.span), torch.get_num_threads()
        if isinstance(accumulator, Issued):
            unit = accumulator.instruction
            widths = unit.block, unit.alignment_bits, unit.result_bits
            floors = accumulator.x.smallest_normal, accumulator.w.smallest_normal
            self._kernels.tensor_core_sums(job, *widths, 2.0**unit.least_exponent, *floors, threads)
            return out
        steps = (
            (accumulator.eps, accumulator.smallest_subnormal)
            if isinstance(accumulator, FloatDType)
            else (0.0, 1.0)
        )
        limits = float(accumulator.min), float(accumulator.max), saturates_by_default(accumulator)
        self._kernels.rounded_sums(job, *steps, *limits, product.has_wide_operands, threads)
        return out

    def tile(self, packed: torch.Tensor, cols: int, dtype: DType, per_group: bool) -> torch.Tensor:
        layout = cols, _element(dtype), _part(per_group)
        tiled = _empty(
            self._kernels.tiled_bytes(len(packed), *layout), dtype=torch.uint8, lasting=True
        )
        self._kernels.tile(_array(packed), *layout, _array(tiled), torch.get_num_threads())
        return tiled

    def untile(
        self, plane: Plane, shape: tuple[int, int], per_group: bool, rows: torch.Tensor
    ) -> torch.Tensor:
        """The chosen rows of a tiled matrix, packed."""
        tiled, dtype = plane
        packed = _empty(len(rows), row_bytes(shape[1], dtype.storage_bits), dtype=torch.uint8)
        arguments = _array(tiled), *shape, _element(dtype), _part(per_group), _array(rows)
        self._kernels.untile(*arguments, _array(packed), torch.get_num_threads())
        return packed


class TiledWeight:
    """A weight as the linear kernels hold it. Activations, bias and result are float32."""

    def __init__(
        self,
        backend: CpuBackend,
        shape: tuple[int, int],
        planes: tuple[Plane, Plane | None, Plane | None],  # codes, scales, zero points
        group: int,
        outer_scale: float,
    ) -> None:
        arrays = (plane and (_array(plane[0]), _element(plane[1])) for plane in planes)
        self._rows = shape[0]
        self._weight = _core.TiledWeight(backend._kernels, *shape, *arrays, group, outer_scale)

    def linear_float(
        self, x: torch.Tensor, bias: torch.Tensor | None, round_to: DType | None
    ) -> torch.Tensor:
        out = x.new_empty((*x.shape[:-1], self._rows))
        element = round_to and _element(round_to)
        self._weight.linear_float(
            _array(x), _array(bias), to_dlpack(out), element, torch.get_num_threads()
        )
        return out

    def linear_int8(
        self, x: torch.Tensor, bias: torch.Tensor | None, group: int, float16_scales: bool
    ) -> torch.Tensor:
        out = x.new_empty((*x.shape[:-1], self._rows))
        self._weight.linear_int8(
            _array(x), _array(bias), to_dlpack(out), group, float16_scales, torch.get_num_threads()
        )
        return out


# What this processor can run, fastest first.
BACKENDS = {kernels.name: CpuBackend(kernels) for kernels in _core.supported_kernels()}
