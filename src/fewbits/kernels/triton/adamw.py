"""AdamW's step, as kernels/adamw.py describes it."""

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
_HALF_OF_ONE = tl.constexpr(127 << 22)
_BLOCKS_AT_ONCE = 4


@triton.jit
def _read(
    at: tl.tensor,
    mask: tl.tensor,
    scales: tl.tensor,
    is_block: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
) -> tl.tensor:
    codes = tl.load(at, mask)
    if E.bits > 8:
        return tl.where(mask, widen(codes), 0)
    codes = tl.where(mask, codes.to(tl.int32), 0)
    if E.kind == "integer":
        size = float_of(tl.maximum(bits_of(tl.abs(codes).to(tl.float32)) - _HALF_OF_ONE, 0) << 1)
        values = tl.where(codes < 0, -size, size)
    else:
        values = values_of(codes, None, E)
    exponents = tl.load(scales, is_block, 0).to(tl.int32)
    return values * float_of(tl.maximum(exponents - TOP, 0) << 23)


@triton.jit
def _write_float(at: tl.tensor, mask: tl.tensor, x: tl.tensor, noise: tl.tensor) -> None:
    if at.dtype.element_ty == tl.bfloat16:
        tl.store(at, (bits_of(x) + noise >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(at, x, mask)


@triton.jit
def _scaled_codes(
    x: tl.tensor,
    noise: tl.tensor,
    scales: tl.tensor,
    is_block: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
) -> tl.tensor:
    largest = tl.max(bits_of(x) & 0x7FFFFFFF, 1, keep_dims=True)
    exponents = tl.maximum((largest + (1 << 18) >> 23) + 1, _LEAST_SCALE)
    tl.store(scales, exponents.to(tl.uint8), is_block)
    size = tl.abs(x) * float_of(254 + TOP - exponents << 23)
    if E.kind == "integer":
        root = tl.minimum(bits_of(size), (bits_of(size) >> 1) + _HALF_OF_ONE)
        codes = float_of(root + (16 << 23)).to(tl.int32) + noise >> 16
        return tl.where(x < 0, -codes, codes)
    small = (tl.minimum(size, 2.0**-6) * 2.0**25).to(tl.int32) + noise >> 16
    normal = (bits_of(size) + (noise << 4) >> 20) - (120 << 3)
    return tl.where(size < 2.0**-6, small, normal) | tl.where(x < 0, 128, 0)


@triton.jit
def _noise(first: tl.tensor, key: tl.tensor, places: tl.tensor) -> tl.tensor:
    steps = places.to(tl.uint32) * tl.full((), _NOISE_STEP, tl.uint32)
    return mix((first + key).to(tl.uint32)) + steps


@triton.jit(do_not_specialize=["count", "first_index", "moment_key", "parameter_key"])
def _step(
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
    block = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    across, places = tl.cdiv(width, _BLOCK), tl.arange(0, _BLOCK)[None, :]
    col, is_block = block % across * _BLOCK, block < count
    first = block // across * width + col
    at, mask = first + places, is_block & (col + places < width)

    gradient = tl.where(mask, widen(tl.load(gradients + at, mask)), 0)
    held = _read(squares + at, mask, square_scales + block, is_block, E, SQUARE_TOP)
    mean = _read(means + at, mask, mean_scales + block, is_block, E, MEAN_TOP)
    mean = mean * beta1 + gradient * rest1
    square = (held * held if E.bits == 8 else held) * beta2 + gradient * gradient * rest2
    root = tl.math.sqrt_rn(square)
    change = tl.math.div_rn(mean * step_size, root * root_gain + epsilon)
    moved = widen(tl.load(parameters + at, mask)) * decay - change
    own_noise = _noise(first + first_index, parameter_key, places)
    _write_float(parameters + at, mask, moved, (own_noise >> 16).to(tl.int32))

    noise = _noise(first + first_index, moment_key, places)
    high, low = (noise >> 16).to(tl.int32), (noise & 0xFFFF).to(tl.int32)
    if E.bits > 8:
        _write_float(means + at, mask, mean, high)
        _write_float(squares + at, mask, square, low)
    else:
        tl.debug_barrier()  # every thread has read the old scales
        codes = _scaled_codes(mean, high, mean_scales + block, is_block, E, MEAN_TOP)
        tl.store(means + at, codes.to(means.dtype.element_ty), mask)
        codes = _scaled_codes(root, low, square_scales + block, is_block, E, SQUARE_TOP)
        tl.store(squares + at, tl.maximum(codes, (root > 0).to(tl.int32)).to(tl.uint8), mask)


def take_step(step: AdamStep) -> None:
    rows, cols = step.parameters.shape
    count = rows * ceil_div(cols, adamw.BLOCK)
    # Moments without scales never read those pointers.
    scales = (step.mean if part is None else part for part in (step.mean_scale, step.square_scale))
    launch(
        _step,
        (ceil_div(count, _BLOCKS_AT_ONCE),),
        *(step.parameters, step.gradients, step.mean, step.square, *scales, count, cols),
        *(step.first_index, step.moment_key, step.parameter_key, *map(float, step.rates)),
        E=element_of(step.moments),
        MEAN_TOP=adamw.top(step.moments, step.mean),
        SQUARE_TOP=adamw.top(step.moments, step.square),
        HEIGHT=_BLOCKS_AT_ONCE,
        enable_fp_fusion=False,
    )
