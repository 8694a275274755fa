"""Quantizes a weight in each call of quantization-aware training, and learns its scales."""

from typing import NamedTuple

import torch
from torch import nn

from fewbits.algorithms.methods import quantize
from fewbits.errors import InputError
from fewbits.modules.parameters import ParameterRef
from fewbits.numeric.arithmetic import Arithmetic
from fewbits.numeric.dtypes import FloatDType
from fewbits.numeric.formats import Format
from fewbits.tensors.core.gradients import straight_through
from fewbits.tensors.core.scales import storable
from fewbits.tensors.core.tensor import Tensor
from fewbits.tensors.core.transformed import refuse_transforms
from fewbits.tensors.core.weights import set_arithmetic


class LearnedScales(nn.Module):
    """The scales and zero points of one weight, as changes from those that `search` finds.

    The changes are relative, so that they suit the weights' learning rate, and weight decay leads
    back to the start.
    """

    initial_scale: torch.Tensor
    initial_zero_point: torch.Tensor | None

    def __init__(self, matrix: torch.Tensor, format: Format) -> None:
        super().__init__()
        if format.double_quant or format.offset or format.has_super_blocks or format.has_trellis:
            raise InputError(
                f"learn_scales takes one level of scales and no offsets, not {format}; try int4"
            )
        start = quantize(matrix.detach(), format, "search")
        scale, zero_point, self.format = start.scale, start.zero_point, start.format
        assert scale is not None
        # A group of zeros has a scale of zero, under which its weights could never change.
        scale = scale.where(scale != 0, float(scale.abs().mean()) or 1e-3)
        self.register_buffer("initial_scale", scale)
        self.register_buffer(
            "initial_zero_point", None if zero_point is None else zero_point.float()
        )
        self.log_ratio = nn.Parameter(torch.zeros_like(scale))
        self.shift = None if zero_point is None else nn.Parameter(torch.zeros_like(scale))

    def forward(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the scale and the zero point, rounded to what the format stores."""
        refuse_transforms("learn_scales")
        scale = straight_through(self.initial_scale * self.log_ratio.exp(), self._storable)
        if self.shift is None or self.initial_zero_point is None:
            return scale, None
        low, high = self.format.dtype.min, self.format.dtype.max
        zero_point = self.initial_zero_point + (high - low) * self.shift
        return scale, straight_through(zero_point, lambda x: x.round().clamp(low, high))

    def _storable(self, scale: torch.Tensor) -> torch.Tensor:
        dtype = self.format.scale_dtype
        assert isinstance(dtype, FloatDType)
        sizes = scale.abs().clamp(min=dtype.smallest_subnormal).reshape(1, -1)
        return storable(sizes, self.format, None).view_as(scale).copysign(scale)


class Rounded(NamedTuple):
    """How one weight is quantized in quantization-aware training."""

    ref: ParameterRef  # its parameter is a meta tensor of the weight's shape
    format: Format
    arithmetic: Arithmetic
    rounding: str
    scales: LearnedScales | None

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight as the layer multiplies by it, with a straight-through gradient."""
        with self.ref.naming():
            matrix = self._matrix(self.ref.as_matrix(weight), self.rounding)
        set_arithmetic(matrix, self.arithmetic)
        return self.ref.from_matrix(matrix)

    @torch.no_grad()
    def final(self, matrix: torch.Tensor) -> Tensor:
        """Returns the matrix for the quantized model, which is not rounded at random."""
        return self._matrix(
            matrix, "nearest_even" if self.rounding == "stochastic" else self.rounding
        )

    def _matrix(self, matrix: torch.Tensor, rounding: str) -> Tensor:
        if self.scales is None:
            return quantize(matrix, self.format, rounding=rounding)
        scale, zero_point = self.scales()
        format = self.scales.format
        return quantize(matrix, format, scale=scale, zero_point=zero_point, rounding=rounding)
