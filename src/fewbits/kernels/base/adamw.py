"""How AdamW's moments are stored, and its step in plain torch.

With 8-bit moments, the state holds the mean and the square root of the mean square. Each block of
either has a scale that is a power of two. An int8 code stands for about its own square, with its
sign, which leaves more codes for small values; see `_squared`.

All rounding is stochastic. One step changes a moment by less than half the distance between two
codes, so rounding to nearest would never move it.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

import torch

from fewbits.kernels.base.interface import AdamStep
from fewbits.kernels.base.noise import WORD, indices_like, mix
from fewbits.kernels.base.packing import grouped
from fewbits.kernels.base.torch_types import TORCH_DTYPES
from fewbits.numeric import dtypes
from fewbits.numeric.dtypes import DType

BLOCK = 256  # the elements that share a scale, which then adds 0.4% to their size
LEAST_SCALE = 127 - 44  # an E8M0 code; below it, squares would be subnormal, which is slow
GRADIENT_LIMIT = 2.0**62  # the square of a smaller gradient is safely inside float32's range
NOISE_STEP = 0x9E3779B9  # 2^32 / the golden ratio, whose multiples spread evenly
MOMENTS = "exp_avg", "exp_avg_sq", "exp_avg_scale", "exp_avg_sq_scale"
_SHORTEST_ROW = 32  # a scale for each shorter row would add over 3% to its size
_ONE_BITS = 127 << 23  # the bits of 1.0 in float32
Layout = Mapping[str, tuple[tuple[int, ...], torch.dtype]]  # each state tensor's shape and dtype
# The torch dtypes that hold the 8-bit codes of the first and the second moment.
_CODE_DTYPES = {
    dtypes.float8_e4m3fn: (torch.uint8, torch.uint8),
    dtypes.int8: (torch.int8, torch.uint8),
}


def has_rows(shape: tuple[int, ...]) -> bool:
    """Tells whether each block lies within one index of the first axis, and so within a shard."""
    return len(shape) > 1 and math.prod(shape[1:]) >= _SHORTEST_ROW


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Returns the shape of the matrix whose rows are cut into blocks."""
    return (shape[0], math.prod(shape[1:])) if has_rows(shape) else (1, math.prod(shape))


@lru_cache(maxsize=1024)
def moment_layout(state: DType, shape: tuple[int, ...]) -> Layout:
    """Returns the tensors that hold the moments of a parameter of this shape."""
    if state.bits > 8:
        return dict.fromkeys(MOMENTS[:2], (tuple(shape), TORCH_DTYPES[state]))
    rows, cols = matrix_shape(shape)
    codes = [(tuple(shape), dtype) for dtype in _CODE_DTYPES[state]]
    scales = (rows, -(-cols // BLOCK)), torch.uint8
    return dict(zip(MOMENTS, [*codes, scales, scales], strict=True))


def top(state: DType, codes: torch.Tensor) -> int:
    """Returns the exponent of the power of two that decoded codes stay under, before scaling."""
    if state != dtypes.int8:
        return 8
    return 14 if codes.is_signed() else 16


def _squared(codes: torch.Tensor) -> torch.Tensor:
    """Squares codes by doubling their bits: exactly at powers of two, and linearly in between."""
    bits = (codes.float().abs().view(torch.int32) - _ONE_BITS // 2).clamp(min=0) << 1
    return bits.view(torch.float32).copysign(codes)


def decode_moment(state: DType, codes: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return codes.float()
    values = _squared(codes) if state == dtypes.int8 else codes.view(torch.float8_e4m3fn).float()
    return values * _block_powers((scale.int() - top(state, codes)).clamp(min=0), codes)


def _block_powers(exponents: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Expands the biased exponent of each block to a power of two for each element."""
    powers = (exponents.int() << 23).view(torch.float32)
    return powers.repeat_interleave(BLOCK, 1)[:, : like.shape[1]]


def _store(
    state: DType,
    x: torch.Tensor,
    noise: torch.Tensor,
    codes: torch.Tensor,
    scale: torch.Tensor | None,
) -> None:
    """Writes `x` to `codes` and `scale`, rounding stochastically with 16 bits of `noise`."""
    if state == dtypes.float32:
        codes.copy_(x)
        return
    if scale is None:
        codes.view(torch.int16).copy_(x.view(torch.int32) + noise >> 16)
        return
    largest = grouped(x.abs(), BLOCK).amax(-1)
    # The scale exceeds the largest magnitude by a 64th or more, so rounding up cannot overflow.
    above = (largest.view(torch.int32) + (1 << 18) >> 23) + 1
    scale.copy_(above.clamp(min=LEAST_SCALE))
    size = x.abs() * _block_powers(254 + top(state, codes) - scale.int(), x)
    if state == dtypes.int8:
        bits = size.view(torch.int32)
        root = bits.minimum((bits >> 1) + _ONE_BITS // 2) + (16 << 23)  # linear from 0 to 1
        magnitude = root.view(torch.float32).int() + noise >> 16
        codes.copy_(magnitude.where(x >= 0, -magnitude))
    else:
        small = (size.clamp(max=2**-6) * 2**25).int() + noise >> 16
        normal = (size.view(torch.int32) + (noise << 4) >> 20) - (120 << 3)
        magnitude = small.where(size < 2**-6, normal)
        codes.copy_(torch.where(x < 0, magnitude | 128, magnitude))


def _exact_sqrt(x: torch.Tensor) -> torch.Tensor:
    """Returns the correctly rounded root, which torch's float32 sqrt does not on every CPU."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def _noise(step: AdamStep, key: int) -> torch.Tensor:
    """Returns 32 random bits for each element, as equal steps from one hash per block."""
    index = indices_like(step.parameters)
    position = torch.arange(index.shape[1], device=index.device) % BLOCK
    return mix(index - position + step.first_index + key & WORD) + position * NOISE_STEP & WORD


def take_step(step: AdamStep) -> None:
    """Updates the parameters and the moments in place."""
    rates, state, gradient = step.rates, step.moments, step.gradients.float()
    is_scaled = step.mean_scale is not None
    stored = decode_moment(state, step.square, step.square_scale)
    mean = decode_moment(state, step.mean, step.mean_scale) * rates.beta1 + gradient * rates.rest1
    square = stored * stored if is_scaled else stored
    square = square * rates.beta2 + gradient * gradient * rates.rest2
    root = _exact_sqrt(square)
    change = mean * rates.step_size / (root * rates.root_gain + rates.epsilon)
    updated = step.parameters.float() * rates.decay - change

    parameter_type = dtypes.bfloat16 if step.parameters.dtype == torch.bfloat16 else dtypes.float32
    _store(parameter_type, updated, _noise(step, step.parameter_key) >> 16, step.parameters, None)
    noise = _noise(step, step.moment_key)
    _store(state, mean, noise >> 16, step.mean, step.mean_scale)
    _store(state, root if is_scaled else square, noise & 0xFFFF, step.square, step.square_scale)
    if is_scaled:  # a root that became zero would let the next step divide by epsilon alone
        step.square.copy_(torch.maximum(step.square, root > 0))
