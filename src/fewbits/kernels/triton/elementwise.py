"""Kernels that convert, quantize, dequantize or reduce a matrix of `height` by `width`.

`recode` and `decode` give each program a tile of HEIGHT by WIDTH elements. The others give it
HEIGHT of the `count` groups, and cover a group in STEPS steps of WIDTH elements.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import (
    bits_of,
    codes_of,
    divide,
    float_of,
    load_floats,
    narrow,
    nearest_codes,
    store_codes,
    uniform,
    values_of,
    widen,
)
from fewbits.kernels.triton.launch import await_inputs
from fewbits.kernels.triton.unpacking import load_values


@triton.jit
def _tile_position(
    height: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns this program's row indices, a mask of the rows that exist, and its first column."""
    per_row = tl.cdiv(width, WIDTH)
    rows = ((tl.program_id(0) // per_row).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    first = (tl.program_id(0) % per_row).to(tl.int64) * WIDTH
    return tl.minimum(rows, height - 1), rows < height, first


@triton.jit
def _load_per_group(
    per_group: tl.tensor, rows: tl.tensor, cols: tl.tensor, width: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Loads the scale or zero point of each element's group. A GROUP of 0 means the whole row."""
    if GROUP == 0:
        return tl.load(per_group + rows)
    else:
        return tl.load(per_group + rows * tl.cdiv(width, GROUP) + cols // GROUP, cols < width, 0)


@triton.jit(do_not_specialize=["height", "seed"])
def recode(
    source: tl.tensor,
    source_table: tl.tensor,
    source_bytes: tl.tensor,
    packed: tl.tensor,
    table: tl.tensor,
    row_bytes: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    all_representable: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    seed: tl.tensor,
    SOURCE: tl.constexpr,
    E: tl.constexpr,
    GROUP: tl.constexpr,
    MODE: tl.constexpr,
    SATURATE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Converts packed rows of type SOURCE, which may be float32, to packed rows of type E.

    The scale and zero point are optional. If given, `all_representable` is cleared when E cannot
    represent some value.
    """
    await_inputs()
    rows, row_mask, first = _tile_position(height, width, HEIGHT, WIDTH)
    cols = (first + tl.arange(0, WIDTH))[None, :]
    source_rows = source + rows * source_bytes
    x = load_values(source_rows, source_table, first, width, source_bytes, SOURCE, WIDTH)
    if scale is not None:
        x = divide(x, _load_per_group(scale, rows, cols, width, GROUP))
    zero = 0
    if zero_point is not None:
        zero = _load_per_group(zero_point, rows, cols, width, GROUP).to(tl.int32)
    noise = uniform(rows * width + cols, seed) if MODE == "stochastic" else 0.0
    codes, unrepresentable = codes_of(x, zero, noise, table, E, MODE, SATURATE)
    codes = tl.where(cols < width, codes, 0)
    store_codes(packed + rows * row_bytes, row_mask, first, width, row_bytes, codes, E.bits)
    if all_representable is not None:
        has_failed = tl.max((unrepresentable & (cols < width)).to(tl.int32)) != 0
        tl.store(all_representable, 0, has_failed)


@triton.jit(do_not_specialize=["height"])
def decode(
    packed: tl.tensor,
    table: tl.tensor,
    row_bytes: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    E: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Dequantizes packed rows to float32. The scale and zero point are optional."""
    await_inputs()
    rows, row_mask, first = _tile_position(height, width, HEIGHT, WIDTH)
    cols = (first + tl.arange(0, WIDTH))[None, :]
    values = load_values(packed + rows * row_bytes, table, first, width, row_bytes, E, WIDTH)
    if zero_point is not None:
        values -= _load_per_group(zero_point, rows, cols, width, GROUP)
    if scale is not None:
        values *= _load_per_group(scale, rows, cols, width, GROUP)
    tl.store(out + rows * width + cols, values, row_mask & (cols < width))


@triton.jit
def rotate(
    x: tl.tensor,
    column_scale: tl.tensor,
    out: tl.tensor,
    COLS: tl.constexpr,
    SIZE: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Does `InputTransform.apply` to BLOCKS blocks of one row. Each has 2^STAGES = SIZE columns."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * COLS
    blocks = (tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS))[:, None]
    within, mask = tl.arange(0, SIZE)[None, :], blocks < COLS // SIZE
    cols = within * (COLS // SIZE) + blocks
    values = widen(load_floats(x + row + cols, mask))
    if column_scale is not None:
        values *= widen(load_floats(column_scale + cols, mask))
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(values, (BLOCKS, SIZE // 2, 2)))
        values = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (BLOCKS, SIZE))
    tl.store(out + row + blocks * SIZE + within, narrow(values, out.dtype.element_ty), mask)


@triton.jit
def _group_positions(
    count: tl.tensor, width: tl.tensor, group: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    """Returns the index, start offset, first column and length of this program's groups."""
    index = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    per_row = tl.cdiv(width, group)
    col = index % per_row * group
    length = tl.where(index < count, tl.minimum(width - col, group), 0)
    return index, (index // per_row * width + col)[:, None], col[:, None], length[:, None]


@triton.jit(do_not_specialize=["count"])
def extents(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes each group's minimum and then each group's maximum, both widened to include zero."""
    await_inputs()
    index, start, _, length = _group_positions(count, width, group, HEIGHT)
    # Magnitudes are compared as integers, which keeps their order and makes NaN the largest.
    low, high = tl.zeros((HEIGHT, WIDTH), tl.int32), tl.zeros((HEIGHT, WIDTH), tl.int32)
    for step in range(STEPS):
        offsets = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        bits = bits_of(tl.load(x + start + offsets, offsets < length, 0))
        low = tl.maximum(low, tl.where(bits < 0, bits & 0x7FFFFFFF, 0))
        high = tl.maximum(high, bits)
    tl.store(out + index, -float_of(tl.max(low, 1)), index < count)
    tl.store(out + count + index, float_of(tl.max(high, 1)), index < count)


@triton.jit(do_not_specialize=["count"])
def residuals(
    x: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    importance: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    E: tl.constexpr,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes the three weighted sums of each group that `Backend.residuals` defines."""
    await_inputs()
    index, start, col, length = _group_positions(count, width, group, HEIGHT)
    group_scale = tl.load(scale + index, index < count, 1)[:, None]
    zero = 0
    if zero_point is not None:
        zero = tl.load(zero_point + index, index < count, 0)[:, None].to(tl.int32)
    rr = tl.zeros((HEIGHT,), tl.float32)
    rq = tl.zeros((HEIGHT,), tl.float32)
    qq = tl.zeros((HEIGHT,), tl.float32)
    for step in range(STEPS):
        offsets = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        scaled = divide(tl.load(x + start + offsets, offsets < length, 0), group_scale)
        weight = tl.load(importance + col + offsets, offsets < length, 0)
        q = values_of(nearest_codes(scaled, zero, table, E), table, E) - zero
        r = scaled - q
        rr += tl.sum(weight * r * r, 1)
        rq += tl.sum(weight * r * q, 1)
        qq += tl.sum(weight * q * q, 1)
    tl.store(out + index, rr, index < count)
    tl.store(out + count + index, rq, index < count)
    tl.store(out + count + count + index, qq, index < count)


@triton.jit(do_not_specialize=["count"])
def quantize_operand(
    x: tl.tensor,
    tensor_absmax: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    E: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    CLIP_THRESHOLD: tl.constexpr,
    FLOAT16_SCALES: tl.constexpr,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Quantizes a matmul operand symmetrically, and writes a float32 scale for each group.

    A uint8 `out` receives the codes, and a float32 one the dequantized values. The scales are those
    of the `nearest` method, or NaN for a group that is not finite. For a per-tensor scale, the
    caller passes the largest magnitude as `tensor_absmax`.
    """
    await_inputs()
    index, start, _, length = _group_positions(count, width, group, HEIGHT)
    if tensor_absmax is None:
        magnitudes = tl.zeros((HEIGHT, WIDTH), tl.int32)
        for step in range(STEPS):
            offsets = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
            bits = bits_of(widen(tl.load(x + start + offsets, offsets < length)))
            magnitudes = tl.maximum(magnitudes, bits & tl.where(offsets < length, 0x7FFFFFFF, 0))
        absmax = float_of(tl.max(magnitudes, 1))
    else:
        absmax = widen(tl.load(tensor_absmax + 0 * index))
    exact = tl.math.div_rn(absmax, tl.full((HEIGHT,), MAX_VALUE, tl.float32))
    # The cap keeps the largest code finite in float32 once it is dequantized.
    scale = tl.minimum(exact, (2.0**128 - 2.0**104) * (1 - 2.0**-22) / MAX_VALUE)
    if FLOAT16_SCALES:
        half = narrow(tl.minimum(scale, 65504.0), tl.float16)
        # If rounding the scale down would clip the largest value, the next float16 is taken.
        clips = divide(absmax, half.to(tl.float32)) > CLIP_THRESHOLD
        half = (half.to(tl.int16, bitcast=True) + clips.to(tl.int16)).to(tl.float16, bitcast=True)
        # A scale that float16 holds badly or not at all stays in float32.
        scale = tl.where((scale >= 2.0**-22) & (scale <= 65504.0), half.to(tl.float32), scale)
    scale = tl.where(bits_of(absmax) < 0x7F800000, scale, absmax - absmax)
    tl.store(scales + index, scale, index < count)
    for step in range(STEPS):
        offsets = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        scaled = divide(widen(tl.load(x + start + offsets, offsets < length)), scale[:, None])
        codes = nearest_codes(scaled, 0, None, E)
        if out.dtype.element_ty == tl.uint8:
            tl.store(out + start + offsets, codes.to(tl.uint8), offsets < length)
        else:
            tl.store(
                out + start + offsets, values_of(codes, None, E) * scale[:, None], offsets < length
            )
