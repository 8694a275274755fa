"""What every back end does. All of it works on contiguous matrices."""

from typing import NamedTuple, Protocol

import torch

from fewbits.numeric.dtypes import DType


class Scaling(NamedTuple):
    """A float32 scale, and maybe a zero point, for each `group` columns of each row."""

    scale: torch.Tensor
    zero_point: torch.Tensor | None
    group: int


class Rounding(NamedTuple):
    mode: str = "nearest_even"
    saturate: bool = True
    seed: int = 0  # of stochastic rounding: 63 bits


NEAREST = Rounding()
Expressed = bool | torch.Tensor  # which stays on its device unless someone asks


class Product(NamedTuple):
    """x @ w.mT + bias, in float64. With scales, each span of columns is summed apart."""

    x: torch.Tensor  # [batch, rows, cols]
    w: torch.Tensor  # [batch, outputs, cols]
    bias: torch.Tensor | None
    scales: tuple[torch.Tensor, torch.Tensor] | None  # of x and of w: float32, one for each span
    span: int
    has_wide_operands: bool  # some that float32 would not hold


class AdamRates(NamedTuple):
    """p = p * decay - mean * step_size / (sqrt(square) * root_gain + epsilon)"""

    beta1: float
    rest1: float  # 1 - beta1, worked out before either is rounded
    beta2: float
    rest2: float
    decay: float
    step_size: float
    root_gain: float
    epsilon: float


class AdamStep(NamedTuple):
    """Contiguous matrices of one shape, changed in place; kernels/adamw.py has the moments'."""

    parameters: torch.Tensor  # float32 or bfloat16
    gradients: torch.Tensor  # in the same dtype
    moments: DType
    mean: torch.Tensor
    square: torch.Tensor
    mean_scale: torch.Tensor | None
    square_scale: torch.Tensor | None
    rates: AdamRates
    first_index: int  # of these elements in the whole parameter, which with a key gives their noise
    moment_key: int
    parameter_key: int


class Backend(Protocol):
    name: str

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each group's least and greatest value, widened to include zero. NaN reaches one."""

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        """Packed rows, and whether `dtype` could express every value.

        `x` is float32 or float64; without scaling, it may be int32 or int64 too.
        """

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        """As `encode`, from packed rows of another type."""

    def decode(
        self, packed: torch.Tensor, cols: int, dtype: DType, scaling: Scaling | None
    ) -> torch.Tensor:
        """The float32 values of packed rows."""

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        """Each group's weighted sums of r * r, r * q and q * q, stacked.

        q is the value of the nearest code, less the zero point, and r is x / scale - q.
        """

    def are_tame(self, gradients: list[torch.Tensor]) -> bool:
        """Whether all are finite, and small enough to square."""

    def adamw(self, step: AdamStep) -> None:
        """The gradients must be tame."""
