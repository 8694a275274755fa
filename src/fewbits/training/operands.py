"""Rotates, rounds and multiplies the two plain operands of one product in training."""

import math

import torch
import torch.nn.functional as F

from fewbits.kernels.base.interface import Rounding
from fewbits.kernels.base.noise import new_seed
from fewbits.kernels.storage.blocks import Blocks
from fewbits.kernels.storage.transform import hadamard
from fewbits.numeric import dtypes
from fewbits.numeric.arithmetic import as_arithmetic
from fewbits.numeric.dtypes import FloatDType
from fewbits.tensors.core.encoding import as_matrix, encode_unscaled
from fewbits.tensors.core.scales import Extents, nearest_scales
from fewbits.tensors.core.views import Stored
from fewbits.tensors.products.operands import Bias, entering_values, whole
from fewbits.tensors.products.product import product, training_product
from fewbits.training.settings import NEAREST, Operand, ProductTypes


def multiply(x: torch.Tensor, w: torch.Tensor, bias: Bias, types: ProductTypes) -> torch.Tensor:
    """Returns x @ w.T + bias in the dtype of `x`, for two matrices."""
    left, right, accumulate, size = types
    if types.rounds_plainly and accumulate is None:
        return training_product(x, left.format, w, right.format, bias)
    dtype, (x, w) = x.dtype, _rotated(x, w, size) if size else (x, w)
    if accumulate is None or not (x.isfinite().all() and w.isfinite().all()):
        x, w = rounded_values(x, left).float(), rounded_values(w, right).float()
        return training_product(x, None, w, None, bias).to(dtype)
    # An accumulator may sum codes, so the operands stay packed.
    (a, a_share), (b, b_share) = _packed(x, left), _packed(w, right)
    share, arithmetic = a_share * b_share, as_arithmetic(None, accumulate)
    sums = product(a, b, None if bias is None else bias * share, arithmetic, torch.float32)
    return (sums / share).to(dtype)


def _rotated(x: torch.Tensor, w: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies one random Hadamard transform to both, which spreads outliers but keeps x @ w.T."""
    signs = (2 * torch.randint(2, (size,), device=x.device) - 1) / math.sqrt(size)

    def rotate(matrix: torch.Tensor) -> torch.Tensor:
        blocks = F.pad(matrix.float(), (0, -matrix.shape[1] % size)).unflatten(1, (-1, size))
        return hadamard(blocks * signs).flatten(1)

    return rotate(x), rotate(w)


def rounded_values(x: torch.Tensor, operand: Operand) -> torch.Tensor:
    """Returns the values that `x` has in the multiplier."""
    # Rounding to nearest passes on a value that is not finite, which a GradScaler has to see.
    if operand.format is None or operand.rounding == NEAREST or not x.isfinite().all():
        return entering_values(x, operand.format)
    stored, share = _packed(x, operand)
    return entering_values(stored, None) / share


def _packed(x: torch.Tensor, operand: Operand) -> tuple[Stored | torch.Tensor, float]:
    """Returns finite values in the operand's format, and the factor that they were multiplied by.

    An MX scale clips a block's largest values, which would bias stochastic rounding. They are
    shrunk to fit instead, by 3/4 in MXFP4.
    """
    format, mode = operand
    if format is None:
        return x, 1
    rounding = Rounding(mode, True, int(new_seed()) if mode == "stochastic" else 0)
    if not format.is_scaled:
        return whole(encode_unscaled(x, format.dtype, rounding), torch.float32), 1
    blocks, dtype, share = Blocks(format, tuple(x.shape)), format.dtype, 1.0
    is_mx = format.scale_dtype == dtypes.float8_e8m0fnu and isinstance(dtype, FloatDType)
    if is_mx and mode == "stochastic":
        share = math.frexp(dtype.max)[0]
    scales = nearest_scales(Extents.of(matrix := as_matrix(x, blocks), blocks))
    return whole(scales.encode(matrix * share, rounding), torch.float32), share
