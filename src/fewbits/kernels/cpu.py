"""The CPU back end, which passes tensors to the compiled core in csrc/."""

from typing import Any, Literal

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from fewbits.kernels import _core
from fewbits.kernels.base.interface import AdamStep, Product, Rounding, Scaling
from fewbits.kernels.base.memory import allocate_weight_bytes, empty
from fewbits.kernels.base.packing import reinterpret, row_bytes
from fewbits.kernels.native import KERNELS, TiledMatrix, Tiles, element_of
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import RoundedSum
from fewbits.numeric.dtypes import DType, FloatDType, IntDType
from fewbits.numeric.rounding import saturates_by_default
from fewbits.numeric.tensor_cores import Issued

HALF_CHUNK = _core.CHUNK // 2  # The integer kernel takes groups that are multiples of this.

Plane = tuple[torch.Tensor, DType]  # tiled bytes, and the type of their codes
Tiling = Literal["codes", "per_group", "integer_scales"]  # how a part is tiled
# A DLPack capsule. The core takes these wherever its stubs name a NumPy array.
Array = Any


def has_accumulator(accumulator: RoundedSum | Issued) -> bool:
    dtype = accumulator.dtype if isinstance(accumulator, RoundedSum) else None
    has_fraction = isinstance(dtype, FloatDType) and dtype.mantissa_bits > 0
    return has_fraction or isinstance(dtype, IntDType | None)


def array_of(tensor: torch.Tensor | None) -> Array:
    """Exports a tensor to the core. One that is not contiguous is copied first."""
    return None if tensor is None else to_dlpack(tensor.contiguous())


def _bytes_of(tensor: torch.Tensor | None) -> Array:
    return None if tensor is None else to_dlpack(tensor.view(torch.uint8))


def _scaling(scaling: Scaling | None) -> tuple[Array, Array, int]:
    if scaling is None:
        return None, None, 1
    return array_of(scaling.scale), array_of(scaling.zero_point), scaling.group


def _rounding(rounding: Rounding) -> tuple[_core.Rounding, bool, int]:
    return _core.Rounding[rounding.mode], rounding.saturate, rounding.seed


class CpuBackend:
    """The kernels of one instruction set."""

    def __init__(self, kernels: _core.Kernels) -> None:
        self.kernels = kernels
        self.name = kernels.name
        # Tiling pads the rows to a whole strip, so one row of one byte takes a byte per strip row.
        self.strip_rows = self.tiled_bytes(1, 1, dtypes.int8, "per_group")

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        low, high = empty(2, len(x), -(-x.shape[1] // group))
        arguments = array_of(x), group, array_of(low), array_of(high)
        self.kernels.extents(*arguments, torch.get_num_threads())
        return low, high

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, bool]:
        packed = empty(len(x), row_bytes(x.shape[1], dtype.storage_bits), dtype=torch.uint8)
        values, element = array_of(x), element_of(dtype)
        output = *_rounding(rounding), array_of(packed), torch.get_num_threads()
        if not x.is_floating_point():
            return packed, self.kernels.encode_from_integers(values, element, *output)
        is_double = x.dtype == torch.float64
        kernel = self.kernels.encode_double if is_double else self.kernels.encode_float
        arguments = values, element, *_scaling(scaling), *output
        return packed, kernel(*arguments)

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, bool]:
        out = empty(len(packed), row_bytes(cols, dtype.storage_bits), dtype=torch.uint8)
        elements = element_of(source), element_of(dtype)
        arguments = array_of(packed), cols, *elements, *_rounding(rounding), array_of(out)
        return out, self.kernels.convert(*arguments, torch.get_num_threads())

    def round_to_int32(self, x: torch.Tensor) -> torch.Tensor | None:
        """Rounds float32 to the nearest even int32. Returns None if a value is out of range."""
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

    def gradients_in_range(self, gradients: list[torch.Tensor]) -> bool:
        for gradient in gradients:
            data = to_dlpack(reinterpret(gradient, torch.uint8, (gradient.nbytes,)))
            is_bfloat16 = gradient.dtype == torch.bfloat16
            if not self.kernels.gradients_in_range(data, is_bfloat16, torch.get_num_threads()):
                return False
        return True

    def adamw(self, step: AdamStep) -> None:
        self.kernels.adamw(
            _bytes_of(step.parameters),
            _bytes_of(step.gradients),
            step.parameters.dtype == torch.bfloat16,
            _core.Moments[step.moments.name],
            _bytes_of(step.mean),
            _bytes_of(step.square),
            _bytes_of(step.mean_scale),
            _bytes_of(step.square_scale),
            step.rates,
            step.first_index,
            step.mean_key,
            step.parameter_key,
            step.phase,
            torch.get_num_threads(),
        )

    def sum_products(self, product: Product, accumulator: RoundedSum | Issued) -> torch.Tensor:
        """Computes a matrix product with an emulated accumulator or tensor core."""
        x, w = product.x, product.w
        x_scale, w_scale = product.scales or (None, None)
        out = empty(len(x), x.shape[1], w.shape[1], dtype=torch.float64)
        arrays = array_of(x), array_of(w), array_of(product.bias), array_of(out)
        job = _core.Product(*arrays, array_of(x_scale), array_of(w_scale), product.span)
        threads = torch.get_num_threads()
        if isinstance(accumulator, Issued):
            unit = accumulator.instruction
            widths = unit.block, unit.alignment_bits, unit.result_bits
            floors = accumulator.x.smallest_normal, accumulator.w.smallest_normal
            self.kernels.tensor_core_sums(job, *widths, 2.0**unit.least_exponent, *floors, threads)
            return out
        dtype = accumulator.dtype
        eps, step = (
            (dtype.eps, dtype.smallest_subnormal) if isinstance(dtype, FloatDType) else (0, 1)
        )
        rounding = Rounding(accumulator.rounding, saturates_by_default(dtype), product.seed)
        grid = eps, step, dtype.min, dtype.max
        flags = accumulator.flushes, product.has_wide_operands
        self.kernels.rounded_sums(job, *grid, *_rounding(rounding), *flags, threads)
        return out

    def tiled_bytes(self, rows: int, cols: int, dtype: DType, tiling: Tiling) -> int:
        """Returns the tiled size of a matrix of codes or of scales."""
        return self.kernels.tiled_bytes(rows, cols, element_of(dtype), _core.Part[tiling])

    def tile(self, packed: torch.Tensor, cols: int, dtype: DType, tiling: Tiling) -> torch.Tensor:
        layout = cols, element_of(dtype), _core.Part[tiling]
        tiled = allocate_weight_bytes(self.tiled_bytes(len(packed), cols, dtype, tiling))
        self.kernels.tile(array_of(packed), *layout, array_of(tiled), torch.get_num_threads())
        return tiled

    def untile(
        self, plane: Plane, shape: tuple[int, int], tiling: Tiling, rows: torch.Tensor
    ) -> torch.Tensor:
        """Returns the chosen rows of a tiled matrix in the packed layout."""
        tiled, dtype = plane
        packed = empty(len(rows), row_bytes(shape[1], dtype.storage_bits), dtype=torch.uint8)
        arguments = array_of(tiled), *shape, element_of(dtype), _core.Part[tiling], array_of(rows)
        self.kernels.untile(*arguments, array_of(packed), torch.get_num_threads())
        return packed


class TiledWeight:
    """A tiled weight with its linear kernels. Activations, biases and results are float32."""

    def __init__(self, backend: CpuBackend, tiles: Tiles) -> None:
        self._rows, self._cols = tiles.shape
        self.handle = TiledMatrix(backend.kernels, tiles, array_of)

    def look_up(self, rows: torch.Tensor) -> torch.Tensor:
        """Dequantizes the chosen rows, as an embedding layer does."""
        out = torch.empty(*rows.shape, self._cols, dtype=torch.float32, device="cpu")
        self.handle.look_up(array_of(rows.long()), to_dlpack(out), torch.get_num_threads())
        return out

    def linear_float(
        self, x: torch.Tensor, bias: torch.Tensor | None, round_to: DType | None
    ) -> torch.Tensor:
        """Returns x @ weight.T + bias, with the weight rounded to `round_to` as `x` already is."""
        out = x.new_empty((*x.shape[:-1], self._rows))
        element = None if round_to is None else element_of(round_to)
        self.handle.linear_float(
            array_of(x), array_of(bias), to_dlpack(out), element, torch.get_num_threads()
        )
        return out

    def linear_backward(self, x: torch.Tensor, round_to: DType | None) -> torch.Tensor:
        """Returns x @ weight, which a backward pass needs. `x` may have any float dtype."""
        out = x.new_empty(len(x), self._cols, dtype=torch.float32)
        element = None if round_to is None else element_of(round_to)
        arrays = array_of(x.float()), to_dlpack(out)
        self.handle.linear_backward(
            *arrays, element, x.dtype == torch.bfloat16, torch.get_num_threads()
        )
        return out

    def linear_int8(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        group: int,
        float16_scales: bool,
        may_fold: bool,
    ) -> torch.Tensor:
        """Returns x @ weight.T + bias, with `x` quantized to int8 in groups of `group`."""
        out = x.new_empty((*x.shape[:-1], self._rows))
        arrays = array_of(x), array_of(bias), to_dlpack(out)
        self.handle.linear_int8(*arrays, group, float16_scales, may_fold, torch.get_num_threads())
        return out


# The back ends that this processor can run, fastest first.
BACKENDS = {name: CpuBackend(kernels) for name, kernels in KERNELS.items()}
