"""The fused AdamW step. It matches kernels/base/adamw.py, which defines how moments are stored."""

import triton
import triton.language as tl

from fewbits.kernels.base import adamw
from fewbits.kernels.base.interface import AdamStep
from fewbits.kernels.triton.codec import bits_of, float_of, mix, values_of, widen
from fewbits.kernels.triton.elements import element_of
from fewbits.kernels.triton.launch import ceil_div, launch

_BLOCK = tl.constexpr(adamw.BLOCK)
_LEAST_SCALE = tl.constexpr(adamw.LEAST_SCALE)
_NOISE_STEP = tl.constexpr(adamw.NOISE_STEP)
_HALF_OF_ONE = tl.constexpr(127 << 22)  # half of the bit pattern of 1.0
_BLOCKS_PER_PROGRAM = 4  # This gives each of a program's 128 threads eight elements.


@triton.jit
def _load_moment(
    address: tl.tensor,
    mask: tl.tensor,
    scales: tl.tensor,
    block_mask: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
) -> tl.tensor:
    """Loads a moment as float32. A block's scale stands for the decoded value 2^TOP."""
    codes = tl.load(address, mask)
    if E.bits > 8:
        return tl.where(mask, widen(codes), 0)
    else:
        codes = tl.where(mask, codes.to(tl.int32), 0)
        if E.kind == "integer":  # Doubling a float's bits approximates its square.
            root_bits = bits_of(tl.abs(codes).to(tl.float32))
            magnitude = float_of(tl.maximum(root_bits - _HALF_OF_ONE, 0) << 1)
            values = tl.where(codes < 0, -magnitude, magnitude)
        else:
            values = values_of(codes, None, E)
        exponents = tl.load(scales, block_mask, 0).to(tl.int32)
        return values * float_of(tl.maximum(exponents - TOP, 0) << 23)


@triton.jit
def _store_float(address: tl.tensor, mask: tl.tensor, x: tl.tensor, noise: tl.tensor) -> None:
    """Stores float32 values, rounding stochastically by 16 bits of `noise` for bfloat16."""
    if address.dtype.element_ty == tl.bfloat16:
        bits = (bits_of(x) + noise >> 16).to(tl.int16)
        tl.store(address, bits.to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(address, x, mask)


@triton.jit
def _quantize_moment(
    x: tl.tensor,
    noise: tl.tensor,
    scales: tl.tensor,
    block_mask: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
) -> tl.tensor:
    """Stores a new scale for each block, and returns stochastically rounded codes of one byte."""
    largest = tl.max(bits_of(x) & 0x7FFFFFFF, 1, keep_dims=True)
    # The scale is a power of two with a 64th of headroom, which the largest code needs.
    exponents = tl.maximum((largest + (1 << 18) >> 23) + 1, _LEAST_SCALE)
    tl.store(scales, exponents.to(tl.uint8), block_mask)
    magnitude = tl.abs(x) * float_of(254 + TOP - exponents << 23)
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
def _noise(first: tl.tensor, key: tl.tensor, lanes: tl.tensor) -> tl.tensor:
    """Returns 32 random bits for each element, from one hash a block and even steps within it."""
    steps = lanes.to(tl.uint32) * tl.full((), _NOISE_STEP, tl.uint32)
    return mix((first + key).to(tl.uint32)) + steps


@triton.jit(do_not_specialize=["count", "first_index", "moment_key", "parameter_key"])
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
    moment_key: tl.int64,
    parameter_key: tl.int64,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    decay: tl.tensor,
    step_size: tl.tensor,
    root_gain: tl.tensor,
    epsilon: tl.tensor,
    E: tl.constexpr,
    MEAN_TOP: tl.constexpr,
    SQUARE_TOP: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Updates the parameters and moments of HEIGHT blocks in place, out of `count` blocks."""
    block = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    blocks_per_row = tl.cdiv(width, _BLOCK)
    lanes = tl.arange(0, _BLOCK)[None, :]
    col = block % blocks_per_row * _BLOCK
    block_mask = block < count
    first = block // blocks_per_row * width + col
    offsets = first + lanes
    mask = block_mask & (col + lanes < width)

    gradient = tl.where(mask, widen(tl.load(gradients + offsets, mask)), 0)
    square = _load_moment(squares + offsets, mask, square_scales + block, block_mask, E, SQUARE_TOP)
    mean = _load_moment(means + offsets, mask, mean_scales + block, block_mask, E, MEAN_TOP)
    mean = mean * beta1 + gradient * rest1
    if E.bits == 8:  # A second moment of one byte is stored as its square root.
        square *= square
    square = square * beta2 + gradient * gradient * rest2
    root = tl.math.sqrt_rn(square)
    change = tl.math.div_rn(mean * step_size, root * root_gain + epsilon)
    updated = widen(tl.load(parameters + offsets, mask)) * decay - change
    parameter_noise = _noise(first + first_index, parameter_key, lanes)
    _store_float(parameters + offsets, mask, updated, (parameter_noise >> 16).to(tl.int32))

    noise = _noise(first + first_index, moment_key, lanes)
    high, low = (noise >> 16).to(tl.int32), (noise & 0xFFFF).to(tl.int32)
    if E.bits > 8:
        _store_float(means + offsets, mask, mean, high)
        _store_float(squares + offsets, mask, square, low)
    else:
        tl.debug_barrier()  # Every thread must read the old scales before any overwrites them.
        codes = _quantize_moment(mean, high, mean_scales + block, block_mask, E, MEAN_TOP)
        tl.store(means + offsets, codes.to(means.dtype.element_ty), mask)
        codes = _quantize_moment(root, low, square_scales + block, block_mask, E, SQUARE_TOP)
        # A root that rounded to zero would let the next step divide by epsilon alone.
        tl.store(squares + offsets, tl.maximum(codes, (root > 0).to(tl.int32)).to(tl.uint8), mask)


def take_step(step: AdamStep) -> None:
    """Runs one AdamW step in place."""
    rows, cols = step.parameters.shape
    count = rows * ceil_div(cols, adamw.BLOCK)
    # The kernel reads no scales for unscaled moments, so any pointer can stand in for them.
    scales = (step.mean if part is None else part for part in (step.mean_scale, step.square_scale))
    launch(
        _adamw_step,
        (ceil_div(count, _BLOCKS_PER_PROGRAM),),
        *(step.parameters, step.gradients, step.mean, step.square, *scales, count, cols),
        *(step.first_index, step.moment_key, step.parameter_key, *map(float, step.rates)),
        E=element_of(step.moments),
        MEAN_TOP=adamw.top(step.moments, step.mean),
        SQUARE_TOP=adamw.top(step.moments, step.square),
        HEIGHT=_BLOCKS_PER_PROGRAM,
        enable_fp_fusion=False,
    )
