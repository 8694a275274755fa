"""The back end in C++."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch  # before the core, which then shares torch's OpenMP runtime
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fewbits.kernels import _core
from fewbits.kernels.base.interface import AdamStep, Product, Rounding, Scaling
from fewbits.kernels.base.memory import empty, lasting_bytes
from fewbits.kernels.base.packing import reinterpret, row_bytes
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import int8_table
from fewbits.numeric.dtypes import CodebookDType, DType, FloatDType, IntDType
from fewbits.numeric.rounding import saturates_by_default
from fewbits.numeric.tensor_cores import Issued

CHUNK: int = _core.CHUNK
HAS_THREADS: bool = _core.has_threads()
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
    if isinstance(dtype, FloatDType):  # such as FP4, whose values are small multiples of one step
        is_finite = dtype.nan_code is None and dtype.max <= 127 * dtype.smallest_subnormal
        return dtype.bits <= 4 and is_finite
    return isinstance(dtype, CodebookDType) and dtype.bits <= 4


def has_accumulator(accumulator: DType | Issued) -> bool:
    has_fraction = isinstance(accumulator, FloatDType) and accumulator.mantissa_bits > 0
    return has_fraction or isinstance(accumulator, IntDType | Issued)


@lru_cache(maxsize=256)
def element_of(dtype: DType) -> Any:
    if isinstance(dtype, IntDType):
        return _core.integer_element(dtype.bits, dtype.signed)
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
        has_zero=dtype.signed,
        has_negative_zero=dtype.has_negative_zero,
        max_code=dtype.max_code,
        infinity_code=dtype.infinity_code,
        nan_code=dtype.nan_code,
        hardware=_hardware(dtype),
        values=dtype.values,
    )
    if has_int8_linear(dtype):
        step = dtype.smallest_subnormal
        element.set_integer_table([round(value / step) for value in dtype.values], step)
    return element


def array_of(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else to_dlpack(tensor.contiguous())


def _scaling(scaling: Scaling | None) -> tuple[Any, Any, int]:
    if scaling is None:
        return None, None, 1
    return array_of(scaling.scale), array_of(scaling.zero_point), scaling.group


def _rounding(rounding: Rounding) -> tuple[Any, bool, int]:
    return _core.Rounding[rounding.mode], rounding.saturate, rounding.seed


def _part(per_group: bool) -> Any:
    return _core.Part.per_group if per_group else _core.Part.codes


class CpuBackend:
    """The kernels of one instruction set."""

    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels
        self.name: str = kernels.name
        sizes = (kernels.tiled_bytes(n, 1, element_of(dtypes.int8), _part(False)) for n in (1, 256))
        self.strip_rows: int = next(sizes) * 256 // next(sizes)

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = empty(2, len(x), -(-x.shape[1] // group))
        self.kernels.extents(
            array_of(x), group, array_of(low), array_of(high), torch.get_num_threads()
        )
        return low, high

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, bool]:
        packed = empty(len(x), row_bytes(x.shape[1], dtype.storage_bits), dtype=torch.uint8)
        output = *_rounding(rounding), array_of(packed), torch.get_num_threads()
        if not x.is_floating_point():
            return packed, self.kernels.encode_whole(array_of(x), element_of(dtype), *output)
        is_double = x.dtype == torch.float64
        kernel = self.kernels.encode_double if is_double else self.kernels.encode_float
        expressed = kernel(array_of(x), element_of(dtype), *_scaling(scaling), *output)
        return packed, expressed

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, bool]:
        out = empty(len(packed), row_bytes(cols, dtype.storage_bits), dtype=torch.uint8)
        arguments = (
            array_of(packed),
            cols,
            element_of(source),
            element_of(dtype),
            *_rounding(rounding),
        )
        return out, self.kernels.convert(*arguments, array_of(out), torch.get_num_threads())

    def round_to_int32(self, x: torch.Tensor) -> torch.Tensor | None:
        """Float32 to the nearest even; None if a value is out of range."""
        out = empty(*x.shape, dtype=torch.int32)
        arrays = array_of(x.reshape(-1)), array_of(out.view(-1))
        return out if self.kernels.round_to_int32(*arrays, torch.get_num_threads()) else None

    def decode(
        self, packed: torch.Tensor, cols: int, dtype: DType, scaling: Scaling | None
    ) -> torch.Tensor:
        out = empty(len(packed), cols)
        arguments = array_of(packed), element_of(dtype), *_scaling(scaling), array_of(out)
        self.kernels.decode(*arguments, torch.get_num_threads())
        return out

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        sums = empty(3, *scaling.scale.shape)
        arguments = array_of(x), element_of(dtype), *_scaling(scaling), array_of(importance)
        self.kernels.residuals(*arguments, array_of(sums), torch.get_num_threads())
        return sums

    def are_tame(self, gradients: list[torch.Tensor]) -> bool:
        def is_tame(gradient: torch.Tensor) -> bool:
            data = to_dlpack(reinterpret(gradient, torch.uint8, (gradient.nbytes,)))
            return bool(
                self.kernels.are_tame(data, gradient.itemsize == 2, torch.get_num_threads())
            )

        return all(map(is_tame, gradients))

    def adamw(self, step: AdamStep) -> None:
        def as_bytes(*tensors: torch.Tensor | None) -> list[Any]:
            return [None if t is None else to_dlpack(t.view(torch.uint8)) for t in tensors]

        self.kernels.adamw(
            *as_bytes(step.parameters, step.gradients),
            step.parameters.dtype == torch.bfloat16,
            _core.Moments[step.moments.name],
            *as_bytes(step.mean, step.square, step.mean_scale, step.square_scale),
            step.rates,
            step.first_index,
            step.moment_key,
            step.parameter_key,
            torch.get_num_threads(),
        )

    def sum_products(self, product: Product, accumulator: DType | Issued) -> torch.Tensor:
        x, w, bias, scales = product[:4]
        out = empty(len(x), x.shape[1], w.shape[1], dtype=torch.float64)
        arrays = map(array_of, (x, w, bias, out, *(scales or (None, None))))
        job, threads = _core.Product(*arrays, product.span), torch.get_num_threads()
        if isinstance(accumulator, Issued):
            unit = accumulator.instruction
            widths = unit.block, unit.alignment_bits, unit.result_bits
            floors = accumulator.x.smallest_normal, accumulator.w.smallest_normal
            self.kernels.tensor_core_sums(job, *widths, 2.0**unit.least_exponent, *floors, threads)
            return out
        steps = (
            (accumulator.eps, accumulator.smallest_subnormal)
            if isinstance(accumulator, FloatDType)
            else (0.0, 1.0)
        )
        limits = float(accumulator.min), float(accumulator.max), saturates_by_default(accumulator)
        self.kernels.rounded_sums(job, *steps, *limits, product.has_wide_operands, threads)
        return out

    def tiled_bytes(self, rows: int, cols: int, dtype: DType, per_group: bool) -> int:
        return int(self.kernels.tiled_bytes(rows, cols, element_of(dtype), _part(per_group)))

    def tile(self, packed: torch.Tensor, cols: int, dtype: DType, per_group: bool) -> torch.Tensor:
        layout = cols, element_of(dtype), _part(per_group)
        tiled = lasting_bytes(self.tiled_bytes(len(packed), cols, dtype, per_group))
        self.kernels.tile(array_of(packed), *layout, array_of(tiled), torch.get_num_threads())
        return tiled

    def untile(
        self, plane: Plane, shape: tuple[int, int], per_group: bool, rows: torch.Tensor
    ) -> torch.Tensor:
        """The chosen rows of a tiled matrix, packed."""
        tiled, dtype = plane
        packed = empty(len(rows), row_bytes(shape[1], dtype.storage_bits), dtype=torch.uint8)
        arguments = array_of(tiled), *shape, element_of(dtype), _part(per_group), array_of(rows)
        self.kernels.untile(*arguments, array_of(packed), torch.get_num_threads())
        return packed


class TiledWeight:
    """A weight as the linear kernels hold it. Activations, bias and result are float32."""

    def __init__(
        self,
        backend: CpuBackend,
        shape: tuple[int, int],
        planes: tuple[Plane, Plane | None, Plane | None],  # codes, scales, zero points or offsets
        group: int,
        outer_scale: float,
        order: torch.Tensor | None,
    ) -> None:
        arrays = (plane and (array_of(plane[0]), element_of(plane[1])) for plane in planes)
        self._rows, self._cols = shape
        self.handle = _core.TiledWeight(
            backend.kernels, *shape, *arrays, group, outer_scale, array_of(order)
        )

    def look_up(self, rows: torch.Tensor) -> torch.Tensor:
        out = torch.empty(*rows.shape, self._cols, dtype=torch.float32, device="cpu")
        self.handle.look_up(array_of(rows.long()), to_dlpack(out), torch.get_num_threads())
        return out

    def linear_float(
        self, x: torch.Tensor, bias: torch.Tensor | None, round_to: DType | None
    ) -> torch.Tensor:
        """`x` has been rounded to `round_to` already."""
        out = x.new_empty((*x.shape[:-1], self._rows))
        element = round_to and element_of(round_to)
        self.handle.linear_float(
            array_of(x), array_of(bias), to_dlpack(out), element, torch.get_num_threads()
        )
        return out

    def combine_rows(self, x: torch.Tensor, round_to: DType | None) -> torch.Tensor:
        """`x` may be of any float type."""
        out = x.new_empty(len(x), self._cols, dtype=torch.float32)
        rounding = round_to and element_of(round_to), x.dtype == torch.bfloat16
        arrays = array_of(x.float()), to_dlpack(out)
        self.handle.combine_rows(*arrays, *rounding, torch.get_num_threads())
        return out

    def linear_int8(
        self, x: torch.Tensor, bias: torch.Tensor | None, group: int, float16_scales: bool
    ) -> torch.Tensor:
        out = x.new_empty((*x.shape[:-1], self._rows))
        self.handle.linear_int8(
            array_of(x),
            array_of(bias),
            to_dlpack(out),
            group,
            float16_scales,
            torch.get_num_threads(),
        )
        return out


# What this processor can run, fastest first.
BACKENDS = {kernels.name: CpuBackend(kernels) for kernels in _core.supported_kernels()}
