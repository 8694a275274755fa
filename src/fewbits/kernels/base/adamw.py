"""How AdamW's moments are stored, and its step in plain torch.

Moments of one byte hold the mean and the *root* of the mean square, each block under a power of
two. An int8 code stands for its own square, with its sign, which gives small values a share of the
codes. That square is exact at powers of two, and nearly so between them: see `_squared`.

All rounding is stochastic: a step changes a moment by less than half the distance between two
codes, so rounding to nearest would leave it where it was.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

import torch

from fewbits.kernels.base.interface import AdamStep
from fewbits.kernels.base.noise import WORD, indices_like, mix
from fewbits.kernels.base.packing import grouped
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType

BLOCK = 256
LEAST_SCALE = 127 - 44  # as an E8M0 code; under it, squares would be subnormal, and slow
LARGEST_GRADIENT = 2.0**62
NOISE_STEP = 0x9E3779B9
MOMENTS = "exp_avg", "exp_avg_sq", "exp_avg_scale", "exp_avg_sq_scale"
_SHORTEST_ROW = 32
_ONE = 127 << 23
Layout = Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # by the name of a part
_CODES = {
    dtypes.float32: (torch.float32, torch.float32),
    dtypes.bfloat16: (torch.bfloat16, torch.bfloat16),
    dtypes.float8_e4m3fn: (torch.uint8, torch.uint8),
    dtypes.int8: (torch.int8, torch.uint8),
}


def has_rows(shape: tuple[int, ...]) -> bool:
    """Whether blocks keep within one index of the first axis, and so within a shard."""
    return len(shape) > 1 and math.prod(shape[1:]) >= _SHORTEST_ROW


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if has_rows(shape) else (1, math.prod(shape))


@lru_cache(maxsize=1024)
def moment_layout(state: DType, shape: tuple[int, ...]) -> Layout:
    rows, cols = matrix_shape(shape)
    parts = [(tuple(shape), dtype) for dtype in _CODES[state]]
    if state.bits == 8:
        parts += [((rows, -(-cols // BLOCK)), torch.uint8)] * 2
    return dict(zip(MOMENTS, parts, strict=False))


def top(state: DType, codes: torch.Tensor) -> int:
    """The power of two that decoded codes stay under, which a block's scale stands for."""
    return 8 if state != dtypes.int8 else 14 if codes.is_signed() else 16


def _squared(codes: torch.Tensor) -> torch.Tensor:
    """Doubling a float's bits squares it, with straight lines between the powers of two."""
    bits = (codes.float().abs().view(torch.int32) - _ONE // 2).clamp(min=0) << 1
    return bits.view(torch.float32).copysign(codes)


def decode_moment(state: DType, codes: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return codes.float()
    values = _squared(codes) if state == dtypes.int8 else codes.view(torch.float8_e4m3fn).float()
    return values * _by_element((scale.int() - top(state, codes)).clamp(min=0), codes)


def _by_element(exponents: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    powers = (exponents.int() << 23).view(torch.float32)
    return powers.repeat_interleave(BLOCK, 1)[:, : like.shape[1]]


def _store(
    state: DType,
    x: torch.Tensor,
    noise: torch.Tensor,
    codes: torch.Tensor,
    scale: torch.Tensor | None,
) -> None:
    if state == dtypes.float32:
        codes.copy_(x)
        return
    if scale is None:
        codes.view(torch.int16).copy_(x.view(torch.int32) + noise >> 16)
        return
    largest = grouped(x.abs(), BLOCK).amax(-1)
    above = (largest.view(torch.int32) + (1 << 18) >> 23) + 1  # by a 64th, as the top code needs
    scale.copy_(above.clamp(min=LEAST_SCALE))
    size = x.abs() * _by_element(254 + top(state, codes) - scale.int(), x)
    if state == dtypes.int8:
        bits = size.view(torch.int32)
        root = bits.minimum((bits >> 1) + _ONE // 2) + (16 << 23)  # under 1, the line from zero
        magnitude = root.view(torch.float32).int() + noise >> 16
        codes.copy_(magnitude.where(x >= 0, -magnitude))
    else:
        small = (size.clamp(max=2**-6) * 2**25).int() + noise >> 16
        normal = (size.view(torch.int32) + (noise << 4) >> 20) - (120 << 3)
        codes.copy_(small.where(size < 2**-6, normal) | (x < 0) * 128)


def _root(x: torch.Tensor) -> torch.Tensor:
    """Correctly rounded, which torch's float32 root is not on every CPU."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def _noise(step: AdamStep, key: int) -> torch.Tensor:
    """32 bits for each element: one hash a block, and even steps from there."""
    index = indices_like(step.parameters)
    place = torch.arange(index.shape[1], device=index.device) % BLOCK
    return mix(index - place + step.first_index + key & WORD) + place * NOISE_STEP & WORD


def take_step(step: AdamStep) -> None:
    rates, state, gradient = step.rates, step.moments, step.gradients.float()
    is_scaled = step.mean_scale is not None
    held = decode_moment(state, step.square, step.square_scale)
    mean = decode_moment(state, step.mean, step.mean_scale) * rates.beta1 + gradient * rates.rest1
    square = (held * held if is_scaled else held) * rates.beta2 + gradient * gradient * rates.rest2
    root = _root(square)
    change = mean * rates.step_size / (root * rates.root_gain + rates.epsilon)
    moved = step.parameters.float() * rates.decay - change

    own, shared = (_noise(step, key) for key in (step.parameter_key, step.moment_key))
    is_narrow = step.parameters.dtype == torch.bfloat16
    _store(
        dtypes.bfloat16 if is_narrow else dtypes.float32, moved, own >> 16, step.parameters, None
    )
    _store(state, mean, shared >> 16, step.mean, step.mean_scale)
    _store(state, root if is_scaled else square, shared & 0xFFFF, step.square, step.square_scale)
    if is_scaled:  # a root that became zero would let the next step divide by epsilon alone
        step.square.copy_(torch.maximum(step.square, root > 0))
