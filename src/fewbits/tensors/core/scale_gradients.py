"""The gradients of scales, zero points and clipped values, as in LSQ (learned step size)."""

import math
from typing import NamedTuple, Self

import torch

from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.encoded import Encoded
from fewbits.numeric.dtypes import DType
from fewbits.numeric.formats import Format
from fewbits.tensors.core.scales import end_steps, per_block
from fewbits.tensors.core.tensor import Cell, wrap


class Rounded(NamedTuple):
    """What `quantize` made of a tensor, as plain tensors. Each block has one of the last three."""

    values: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor
    offset: torch.Tensor

    @classmethod
    def of(cls, encoded: Encoded, dtype: torch.dtype | None) -> Self:
        blocks, format = encoded.blocks, encoded.format
        values = wrap(Cell(encoded), dtype).dequantize()
        zeros = torch.zeros(blocks.block_rows, blocks.groups, device=values.device).float()
        scale = encoded.scales() if format.is_scaled else zeros + 1
        zero_point = encoded.zero_points()
        offset = encoded.offsets() if format.offset else zeros
        return cls(values, scale, zeros if zero_point is None else zero_point, offset)


def is_clipped(x: torch.Tensor, dtype: DType, mode: str) -> torch.Tensor:
    """Tells which values are past the dtype's range: by half a step, if rounding is to nearest."""
    if not mode.startswith("nearest"):
        return (x < dtype.min) | (x > dtype.max)
    low_step, high_step = end_steps(dtype)
    return (x < dtype.min - low_step / 2) | (x >= dtype.max + high_step / 2)


def with_scale_gradients(
    x: torch.Tensor,
    format: Format,
    mode: str,
    rounded: Rounded,
    scale: torch.Tensor | None,
    zero_point: torch.Tensor | None,
    masks_clipped: bool,
) -> torch.Tensor:
    """Returns `x` plus terms that are zero, and give gradients to a given scale and zero point.

    Rounding counts as identity. With `masks_clipped`, a clipped value of `x` gets no gradient.
    """
    if scale is None and not masks_clipped:
        return x
    blocks = Blocks(format, tuple(x.shape))

    def per_element(values: torch.Tensor) -> torch.Tensor:
        return blocks.by_column(blocks.spread(values)).reshape(x.shape)

    step = per_element(rounded.scale)
    divisor = step.where(step != 0, math.inf)
    exact = (x.detach().float() - per_element(rounded.offset)) / divisor
    clipped = is_clipped(exact + per_element(rounded.zero_point), format.dtype, mode)
    out = x.where(~clipped, x.detach()) if masks_clipped else x
    if scale is not None:
        given, codes = per_block("scale", scale, blocks, x.device), rounded.values / divisor
        out = out + per_element(given - given.detach()) * codes.where(clipped, codes - exact)
    if zero_point is not None:
        given = per_block("zero_point", zero_point, blocks, x.device)
        out = out - per_element(given - given.detach()) * step * clipped
    return out
