"""The fused AdamW step. It matches kernels/base/adamw.py, which defines how moments are stored."""

import triton
import triton.language as tl

from fewbits.kernels.base import adamw
from fewbits.kernels.base.interface import AdamStep
from fewbits.kernels.triton.codec import bits_of, float_of, mix, values_of, widen
from fewbits.kernels.triton.elements import element_of
from fewbits.kernels.triton.launch import await_inputs, launch
from fewbits.numeric.parts import ceil_div

_BLOCK = tl.constexpr(adamw.BLOCK)
_LEAST_SHIFT, _MOST_SHIFT = tl.constexpr(adamw.LEAST_SHIFT), tl.constexpr(adamw.MOST_SHIFT)
_LEAST_MEAN_SCALE = tl.constexpr(adamw.LEAST_MEAN_SCALE)
_MEAN_LIMIT = tl.constexpr(adamw.MEAN_LIMIT)
_EXPONENT_BITS = tl.constexpr(255 << 23)
_NOISE_STEP = tl.constexpr(adamw.NOISE_STEP)
_HALF_OF_ONE = tl.constexpr(127 << 22)  # half of the bit pattern of 1.0
_BLOCKS_PER_PROGRAM = 4  # This gives each of a program's 128 threads eight elements.


@triton.jit
def _decode_moments(
    mean_codes: tl.tensor,
    root_codes: tl.tensor,
    nibbles: tl.tensor,
    top: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the mean and the mean square, from their codes and their blocks' two bytes."""
    below_top = 255 - root_codes << (nibbles >> 4) + _LEAST_SHIFT
    root = tl.where(root_codes > 0, (top << 23) - below_top, 0)
    if E.kind == "integer":  # Doubling a float's bits approximates its square.
        magnitude = float_of(
            tl.maximum(bits_of(tl.abs(mean_codes).to(tl.float32)) - _HALF_OF_ONE, 0) << 1
        )
        values = tl.where(mean_codes < 0, -magnitude, magnitude)
    else:
        values = values_of(mean_codes, None, E)
    scale = float_of((nibbles & 15) + _LEAST_MEAN_SCALE - TOP << 23)
    return values * scale * float_of(root & _EXPONENT_BITS), float_of(root) * float_of(root)


@triton.jit
def _store_float(address: tl.tensor, mask: tl.tensor, x: tl.tensor, noise: tl.tensor) -> None:
    """Stores float32 values, rounding stochastically by 32 bits of `noise` for bfloat16."""
    if address.dtype.element_ty == tl.bfloat16:
        bits = (bits_of(x) + (noise >> 16).to(tl.int32) >> 16).to(tl.int16)
        tl.store(address, bits.to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(address, x, mask)


@triton.jit
def _encode_mean(x: tl.tensor, noise: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Returns the codes of scaled means, rounded stochastically by 16 bits of `noise`."""
    magnitude = tl.abs(x)
    if E.kind == "integer":
        # Halving a float's bits approximates its root. Sixteen fraction bits then take the noise.
        root = tl.minimum(bits_of(magnitude), (bits_of(magnitude) >> 1) + _HALF_OF_ONE)
        codes = float_of(root + (16 << 23)).to(tl.int32) + noise >> 16
        return tl.where(x < 0, -codes, codes)
    else:
        # E4M3's smallest normal is 2^-6, and its bias is 120 below float32's.
        subnormal = (tl.minimum(magnitude, 2.0**-6) * 2.0**25).to(tl.int32) + noise >> 16
        normal = (bits_of(magnitude) + (noise << 4) >> 20) - (120 << 3)
        return tl.where(magnitude < 2.0**-6, subnormal, normal) | tl.where(x < 0, 128, 0)


@triton.jit
def _relative(mean: tl.tensor, root: tl.tensor) -> tl.tensor:
    """Divides each mean by the power of two under its root, which is given as bits."""
    inverse = float_of((254 << 23) - (root & _EXPONENT_BITS))
    return tl.maximum(tl.minimum(mean * inverse, _MEAN_LIMIT), -_MEAN_LIMIT)


@triton.jit
def _encode_moments(
    mean: tl.tensor,
    root: tl.tensor,
    least_root: tl.tensor,
    mean_noise: tl.tensor,
    root_noise: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns what `_decode_moments` takes."""
    is_used = (root > 0) | (mean != 0)
    bits = bits_of(tl.maximum(root, least_root))
    top = tl.max(bits, 1, keep_dims=True) + (1 << 23) - 1 & _EXPONENT_BITS
    span = tl.max(tl.where(is_used, top - bits, 0), 1, keep_dims=True)
    widenings = tl.zeros_like(span)
    for narrower in tl.static_range(_LEAST_SHIFT, _MOST_SHIFT):
        widenings += (span > 254 << narrower).to(tl.int32)
    shift = widenings + _LEAST_SHIFT
    fraction = (root_noise >> (32 - shift).to(tl.uint32)).to(tl.int32)
    below_top = tl.minimum(top - bits + fraction >> shift, 254)

    largest = tl.max(bits_of(_relative(mean, bits)) & 0x7FFFFFFF, 1, keep_dims=True)
    # The scale is a power of two with a 64th of headroom, which the largest code needs.
    scale = tl.maximum((largest + (1 << 18) >> 23) + 1, _LEAST_MEAN_SCALE)
    scaled = _relative(mean, top - (below_top << shift)) * float_of(254 + TOP - scale << 23)
    mean_codes = _encode_mean(scaled, (mean_noise >> 16).to(tl.int32), E)
    nibbles = widenings << 4 | scale - _LEAST_MEAN_SCALE
    return mean_codes, tl.where(is_used, 255 - below_top, 0), nibbles, top >> 23


@triton.jit
def _noise(first: tl.tensor, key: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Returns 32 random bits for each element, from one hash a block and even steps within it."""
    steps = lanes.to(tl.uint32) * tl.full((), _NOISE_STEP, tl.uint32)
    return mix((first + key).to(tl.uint32)) + steps


@triton.jit(do_not_specialize=["count", "first_index", "mean_key", "parameter_key", "phase"])
def _adamw_step(
    parameters: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    mean_scales: tl.tensor,
    square_scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    first_index: tl.int64,
    mean_key: tl.int64,
    parameter_key: tl.int64,
    phase: tl.int64,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    decay: tl.tensor,
    step_size: tl.tensor,
    root_gain: tl.tensor,
    epsilon: tl.tensor,
    least_root: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Updates the parameters and moments of HEIGHT blocks in place, out of `count` blocks."""
    await_inputs()
    block = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    blocks_per_row = tl.cdiv(width, _BLOCK)
    lanes = tl.arange(0, _BLOCK)[None, :]
    col = block % blocks_per_row * _BLOCK
    block_mask = block < count
    first = block // blocks_per_row * width + col
    offsets = first + lanes
    mask = block_mask & (col + lanes < width)

    gradient = tl.where(mask, widen(tl.load(gradients + offsets, mask)), 0)
    mean, square = tl.load(means + offsets, mask), tl.load(squares + offsets, mask)
    if E.bits > 8:
        mean, square = tl.where(mask, widen(mean), 0), tl.where(mask, widen(square), 0)
    else:
        mean, square = _decode_moments(
            tl.where(mask, mean.to(tl.int32), 0),
            tl.where(mask, square.to(tl.int32), 0),
            tl.load(mean_scales + block, block_mask, 0).to(tl.int32),
            tl.load(square_scales + block, block_mask, 0).to(tl.int32),
            E,
            TOP,
        )
    mean = mean * beta1 + gradient * rest1
    square = square * beta2 + gradient * gradient * rest2
    root = tl.math.sqrt_rn(square)
    change = tl.math.div_rn(mean * step_size, root * root_gain + epsilon)
    updated = widen(tl.load(parameters + offsets, mask)) * decay - change
    first += first_index
    _store_float(parameters + offsets, mask, updated, _noise(first, parameter_key, lanes))

    mean_noise = _noise(first, mean_key, lanes)
    square_noise = _noise(first, 0, lanes) + phase.to(tl.uint32)
    if E.bits > 8:
        _store_float(means + offsets, mask, mean, mean_noise)
        _store_float(squares + offsets, mask, square, square_noise)
    else:
        mean_codes, root_codes, nibbles, top = _encode_moments(
            mean, root, least_root, mean_noise, square_noise, E, TOP
        )
        tl.debug_barrier()  # Every thread must read the old scales before any overwrites them.
        tl.store(mean_scales + block, nibbles.to(tl.uint8), block_mask)
        tl.store(square_scales + block, top.to(tl.uint8), block_mask)
        tl.store(means + offsets, mean_codes.to(means.dtype.element_ty), mask)
        tl.store(squares + offsets, root_codes.to(tl.uint8), mask)


def take_step(step: AdamStep) -> None:
    rows, cols = step.parameters.shape
    count = rows * ceil_div(cols, adamw.BLOCK)
    # The kernel reads no scales for unscaled moments, so any pointer can stand in for them.
    scales = (step.mean if part is None else part for part in (step.mean_scale, step.square_scale))
    launch(
        _adamw_step,
        (ceil_div(count, _BLOCKS_PER_PROGRAM),),
        *(step.parameters, step.gradients, step.mean, step.square, *scales, count, cols),
        *(step.first_index, step.mean_key, step.parameter_key, step.phase),
        *map(float, step.rates),
        E=element_of(step.moments),
        TOP=adamw.mean_top(step.moments),
        HEIGHT=_BLOCKS_PER_PROGRAM,
        enable_fp_fusion=False,
    )
