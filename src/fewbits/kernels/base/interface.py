"""The interface that every back end implements. All its tensors are contiguous matrices."""

from typing import NamedTuple, Protocol

import torch

from fewbits.numeric.dtypes import DType


class Scaling(NamedTuple):
    """A float32 scale and an optional zero point for each `group` columns of each row."""

    scale: torch.Tensor
    zero_point: torch.Tensor | None
    group: int


class Rounding(NamedTuple):
    """How values are rounded to a dtype, and whether those out of range saturate."""

    mode: str = "nearest_even"
    saturate: bool = True
    seed: int = 0  # 63 bits, for stochastic rounding


NEAREST = Rounding()
# Whether a dtype could express every value. A tensor lets the caller avoid waiting for its device.
Expressed = bool | torch.Tensor


class Product(NamedTuple):
    """The float64 operands of x @ w.mT + bias. With scales, each span is summed separately."""

    x: torch.Tensor  # [batch, rows, cols]
    w: torch.Tensor  # [batch, outputs, cols]
    bias: torch.Tensor | None
    scales: tuple[torch.Tensor, torch.Tensor] | None  # of x and of w: float32, one for each span
    span: int  # the columns that share a scale
    has_wide_operands: bool  # whether float32 cannot hold every operand
    seed: int = 0  # for stochastic rounding


class AdamRates(NamedTuple):
    """The coefficients of one AdamW step.

    The update is p = p * decay - mean * step_size / (sqrt(square) * root_gain + epsilon).
    """

    beta1: float
    rest1: float  # 1 - beta1, computed before either is rounded to float32
    beta2: float
    rest2: float
    decay: float
    step_size: float
    root_gain: float
    epsilon: float
    least_root: float  # a smaller root of the mean square may be stored as this


class AdamStep(NamedTuple):
    """The tensors of one AdamW step, which changes them in place. See adamw.py for the moments."""

    parameters: torch.Tensor  # float32 or bfloat16
    gradients: torch.Tensor  # in the same dtype
    moments: DType
    mean: torch.Tensor
    square: torch.Tensor
    mean_scale: torch.Tensor | None
    square_scale: torch.Tensor | None
    rates: AdamRates
    first_index: int  # this shard's offset in the whole parameter
    # Each element's rounding noise is a hash of its index and one of these keys.
    mean_key: int
    parameter_key: int
    phase: int  # The second moment's noise is a hash of the index alone, plus this.


class Backend(Protocol):
    """The kernels that exist for every device."""

    name: str

    def extents(self, x: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each group's minimum and maximum, widened to include zero.

        If a group has a NaN, so does at least one of the two.
        """

    def encode(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling | None, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        """Quantizes `x`. Returns packed rows, and whether `dtype` could express every value.

        `x` is float32 or float64; without scaling, it may be int32 or int64 too.
        """

    def convert(
        self, packed: torch.Tensor, cols: int, source: DType, dtype: DType, rounding: Rounding
    ) -> tuple[torch.Tensor, Expressed]:
        """Converts packed rows of `source` to `dtype`, with the same results as `encode`."""

    def decode(
        self, packed: torch.Tensor, cols: int, dtype: DType, scaling: Scaling | None
    ) -> torch.Tensor:
        """Dequantizes packed rows to float32."""

    def residuals(
        self, x: torch.Tensor, dtype: DType, scaling: Scaling, importance: torch.Tensor
    ) -> torch.Tensor:
        """Returns each group's weighted sums of r * r, r * q and q * q, stacked.

        q is the value of the nearest code, minus the zero point, and r is x / scale - q.
        """

    def gradients_in_range(self, gradients: list[torch.Tensor]) -> bool:
        """Tells whether all gradients are finite, and small enough to square in float32."""

    def adamw(self, step: AdamStep) -> None:
        """Takes one AdamW step. The gradients must have passed `gradients_in_range`."""
