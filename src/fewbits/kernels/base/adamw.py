"""How AdamW's moments are stored, and its step in plain torch.

Adam divides the mean by the root of the mean square, so a weight with a tiny gradient moves as far
as its neighbour with a huge one. Moments of 8 bits therefore keep their relative precision, however
far they are under the largest of their block:

- The root is a float whose bits are split between exponent and mantissa for each block, so that
  its codes just reach from the block's largest root down to its least.
- The mean is a multiple of the power of two under its own root, and then has a scale for each
  block. An int8 code stands for about its own square, with its sign; see `_squared`.

All rounding is stochastic. One step changes a moment by less than half the distance between two
codes, so rounding to nearest would never move it. The second moment remembers a thousand steps,
over which independent errors would add up. So its noise advances by equal steps, and they cancel.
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
LEAST_ROOT = 2.0**-60  # the square of a smaller one would soon be subnormal, which is slow
# A root's code drops this many of float32's low bits. A block's codes then span 4 to 64 octaves.
LEAST_SHIFT, MOST_SHIFT = 17, 21
LEAST_MEAN_SCALE = 127 - 7  # an E8M0 code, the first of the 16 that the mean's scale can be
MEAN_LIMIT = 248.0  # what fits under the last of them; Adam's usual betas keep a mean under 15
GRADIENT_LIMIT = 2.0**62  # the square of a smaller gradient is safely inside float32's range
NOISE_STEP = 0x9E3779B9  # 2^32 / the golden ratio, whose multiples spread evenly
MOMENTS = "exp_avg", "exp_avg_sq", "exp_avg_scale", "exp_avg_sq_scale"
_SHORTEST_ROW = 32  # a scale for each shorter row would add over 3% to its size
_ONE_BITS = 127 << 23  # the bits of 1.0 in float32
_EXPONENT_BITS = 255 << 23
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


def mean_top(state: DType) -> int:
    """Returns the exponent of the power of two that decoded means stay under, before scaling."""
    return 14 if state == dtypes.int8 else 8


def _squared(codes: torch.Tensor) -> torch.Tensor:
    """Squares codes by doubling their bits: exactly at powers of two, and linearly in between."""
    bits = (_bits(codes.float().abs()) - _ONE_BITS // 2).clamp(min=0) << 1
    return _float(bits).copysign(codes)


def _bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int32)


def _float(bits: torch.Tensor) -> torch.Tensor:
    return bits.int().view(torch.float32)


def per_element(blocks: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Repeats each block's integer for each of its elements."""
    return blocks.int().repeat_interleave(BLOCK, 1)[:, : like.shape[1]]


def decode_codes(state: DType, codes: torch.Tensor) -> torch.Tensor:
    """Returns the values of a mean's codes, before any scale."""
    return _squared(codes) if state == dtypes.int8 else codes.view(torch.float8_e4m3fn).float()


def load_moments(step: AdamStep) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the mean and the mean square in float32."""
    if step.mean_scale is None or step.square_scale is None:
        return step.mean.float(), step.square.float()
    nibbles, top = (per_element(each, step.mean) for each in (step.mean_scale, step.square_scale))
    below_top = 255 - step.square.int() << (nibbles >> 4) + LEAST_SHIFT
    root = ((top << 23) - below_top).where(step.square > 0, 0)
    scale = _float((nibbles & 15) + LEAST_MEAN_SCALE - mean_top(step.moments) << 23)
    mean = decode_codes(step.moments, step.mean) * scale * _float(root & _EXPONENT_BITS)
    return mean, _float(root) * _float(root)


def _store_float(x: torch.Tensor, noise: torch.Tensor, out: torch.Tensor) -> None:
    """Writes `x` to `out`, rounding stochastically with 32 bits of `noise` for bfloat16."""
    if out.dtype == torch.float32:
        out.copy_(x)
    else:
        out.view(torch.int16).copy_(_bits(x) + (noise >> 16) >> 16)


def _encode_mean(state: DType, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Returns the codes of scaled means, rounded stochastically with 16 bits of `noise`."""
    size = x.abs()
    if state == dtypes.int8:
        root = _bits(size).minimum((_bits(size) >> 1) + _ONE_BITS // 2)  # linear from 0 to 1
        magnitude = _float(root + (16 << 23)).int() + noise >> 16
        return magnitude.where(x >= 0, -magnitude)
    small = (size.clamp(max=2**-6) * 2**25).int() + noise >> 16
    normal = (_bits(size) + (noise << 4) >> 20) - (120 << 3)
    magnitude = small.where(size < 2**-6, normal)
    return torch.where(x < 0, magnitude | 128, magnitude)


def _relative(mean: torch.Tensor, root: torch.Tensor) -> torch.Tensor:
    """Divides each mean by the power of two under its root, which is given as bits."""
    inverse = _float(2 * _ONE_BITS - (root & _EXPONENT_BITS))
    return (mean * inverse).clamp(-MEAN_LIMIT, MEAN_LIMIT)


def _store_codes(
    step: AdamStep,
    mean: torch.Tensor,
    root: torch.Tensor,
    mean_noise: torch.Tensor,
    root_noise: torch.Tensor,
) -> None:
    """Writes moments of one byte, and their blocks' scales."""
    assert step.mean_scale is not None
    assert step.square_scale is not None
    # A weight that has had no gradient keeps the code 0, and does not widen its block's range.
    is_used = (root > 0) | (mean != 0)
    bits = _bits(root.clamp(min=step.rates.least_root))
    tops = grouped(bits, BLOCK).amax(-1) + (1 << 23) - 1 >> 23
    top = per_element(tops, root) << 23
    span = grouped((top - bits).where(is_used, 0), BLOCK).amax(-1)
    widenings = torch.stack([span > 254 << s for s in range(LEAST_SHIFT, MOST_SHIFT)]).sum(0)
    shift = per_element(widenings, root) + LEAST_SHIFT
    below_top = (top - bits + (root_noise >> 32 - shift) >> shift).clamp(max=254)
    step.square.copy_((255 - below_top).where(is_used, 0))
    step.square_scale.copy_(tops)

    # Rounding never takes a root under its power of two, so the scale can be chosen before it.
    largest = _bits(grouped(_relative(mean, bits).abs(), BLOCK).amax(-1))
    # The scale exceeds the largest magnitude by a 64th or more, so rounding up cannot overflow.
    scales = ((largest + (1 << 18) >> 23) + 1).clamp(min=LEAST_MEAN_SCALE)
    gain = _float(254 + mean_top(step.moments) - per_element(scales, mean) << 23)
    stored = top - (below_top << shift)
    step.mean.copy_(_encode_mean(step.moments, _relative(mean, stored) * gain, mean_noise >> 16))
    step.mean_scale.copy_(widenings << 4 | scales - LEAST_MEAN_SCALE)


def _exact_sqrt(x: torch.Tensor) -> torch.Tensor:
    """Returns the correctly rounded root, which torch's float32 sqrt does not on every CPU."""
    return x.double().sqrt().float() if x.is_cpu else x.sqrt()


def _noise(step: AdamStep, key: int) -> torch.Tensor:
    """Returns 32 random bits for each element, as equal steps from one hash per block."""
    index = indices_like(step.parameters)
    position = torch.arange(index.shape[1], device=index.device) % BLOCK
    return mix(index - position + step.first_index + key & WORD) + position * NOISE_STEP & WORD


def take_step(step: AdamStep, mean: torch.Tensor, square: torch.Tensor) -> None:
    """Updates the parameters and the stored moments in place, given the moments' values."""
    rates, gradient = step.rates, step.gradients.float()
    mean = mean * rates.beta1 + gradient * rates.rest1
    square = square * rates.beta2 + gradient * gradient * rates.rest2
    root = _exact_sqrt(square)
    change = mean * rates.step_size / (root * rates.root_gain + rates.epsilon)
    updated = step.parameters.float() * rates.decay - change

    _store_float(updated, _noise(step, step.parameter_key), step.parameters)
    mean_noise, square_noise = _noise(step, step.mean_key), _noise(step, 0) + step.phase & WORD
    if step.mean_scale is None:
        _store_float(mean, mean_noise, step.mean)
        _store_float(square, square_noise, step.square)
    else:
        _store_codes(step, mean, root, mean_noise, square_noise)
