"""Kernels that pass once over a matrix."""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import (
    bits_of,
    codes_of,
    divide,
    float_of,
    load_codes,
    narrow,
    nearest_codes,
    store_codes,
    uniform,
    values_of,
    widen,
)


@triton.jit
def _tile(
    height: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """This program's rows, which of them there are, and its first column."""
    across = tl.cdiv(width, WIDTH)
    rows = ((tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    first = (tl.program_id(0) % across).to(tl.int64) * WIDTH
    return tl.minimum(rows, height - 1), rows < height, first


@triton.jit
def _of_groups(
    per_group: tl.tensor, rows: tl.tensor, cols: tl.tensor, width: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """A GROUP of 0 is the whole row."""
    if GROUP == 0:
        return tl.load(per_group + rows)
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
    is_expressed: tl.tensor,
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
    """From packed rows of one type, which may be float32, to those of another."""
    rows, is_row, first = _tile(height, width, HEIGHT, WIDTH)
    cols = (first + tl.arange(0, WIDTH))[None, :]
    given = load_codes(source + rows * source_bytes, first, width, source_bytes, SOURCE.bits, WIDTH)
    x = values_of(given, source_table, SOURCE)
    if scale is not None:
        x = divide(x, _of_groups(scale, rows, cols, width, GROUP))
    zero = (
        0 if zero_point is None else _of_groups(zero_point, rows, cols, width, GROUP).to(tl.int32)
    )
    noise = uniform(rows * width + cols, seed) if MODE == "stochastic" else 0.0
    codes, has_none = codes_of(x, zero, noise, table, E, MODE, SATURATE)
    codes = tl.where(cols < width, codes, 0)
    store_codes(packed + rows * row_bytes, is_row, first, width, row_bytes, codes, E.bits)
    if is_expressed is not None:
        tl.store(is_expressed, 0, tl.max((has_none & (cols < width)).to(tl.int32)) != 0)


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
    rows, is_row, first = _tile(height, width, HEIGHT, WIDTH)
    cols = (first + tl.arange(0, WIDTH))[None, :]
    values = values_of(
        load_codes(packed + rows * row_bytes, first, width, row_bytes, E.bits, WIDTH), table, E
    )
    if zero_point is not None:
        values -= _of_groups(zero_point, rows, cols, width, GROUP)
    if scale is not None:
        values *= _of_groups(scale, rows, cols, width, GROUP)
    tl.store(out + rows * width + cols, values, is_row & (cols < width))


@triton.jit
def _groups(
    count: tl.tensor, width: tl.tensor, group: tl.tensor, HEIGHT: tl.constexpr
) -> tl.tensor:
    """This program's groups: their numbers, their first elements and columns, and their lengths."""
    index = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    across = tl.cdiv(width, group)
    col = index % across * group
    length = tl.where(index < count, tl.minimum(width - col, group), 0)
    return index, (index // across * width + col)[:, None], col[:, None], length[:, None]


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
    index, start, _, length = _groups(count, width, group, HEIGHT)
    # As integers, magnitudes sort as they do as floats, with NaN last.
    low, high = tl.zeros((HEIGHT, WIDTH), tl.int32), tl.zeros((HEIGHT, WIDTH), tl.int32)
    for step in range(STEPS):
        at = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        bits = bits_of(tl.load(x + start + at, at < length, 0))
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
    index, start, col, length = _groups(count, width, group, HEIGHT)
    own_scale = tl.load(scale + index, index < count, 1)[:, None]
    zero = (
        0
        if zero_point is None
        else tl.load(zero_point + index, index < count, 0)[:, None].to(tl.int32)
    )
    rr, rq, qq = (
        tl.zeros((HEIGHT,), tl.float32),
        tl.zeros((HEIGHT,), tl.float32),
        tl.zeros((HEIGHT,), tl.float32),
    )
    for step in range(STEPS):
        at = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        scaled = divide(tl.load(x + start + at, at < length, 0), own_scale)
        weight = tl.load(importance + col + at, at < length, 0)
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
    given_largest: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    E: tl.constexpr,
    REACH: tl.constexpr,
    CLIPS_PAST: tl.constexpr,
    HALF_SCALES: tl.constexpr,
    STEPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Activations as `compute` rounds them: to codes of one byte, or to those codes' values.

    The scales are those of tensors/scales.py, and NaN for a group that is not finite.
    """
    index, start, _, length = _groups(count, width, group, HEIGHT)
    if given_largest is None:
        sizes = tl.zeros((HEIGHT, WIDTH), tl.int32)
        for step in range(STEPS):
            at = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
            sizes = tl.maximum(
                sizes,
                bits_of(widen(tl.load(x + start + at, at < length)))
                & tl.where(at < length, 0x7FFFFFFF, 0),
            )
        largest = float_of(tl.max(sizes, 1))
    else:
        largest = widen(tl.load(given_largest + 0 * index))
    exact = tl.math.div_rn(largest, tl.full((HEIGHT,), REACH, tl.float32))
    scale = tl.minimum(exact, (2.0**128 - 2.0**104) * (1 - 2.0**-22) / REACH)
    if HALF_SCALES:
        half = narrow(tl.minimum(scale, 65504.0), tl.float16)
        clips = divide(largest, half.to(tl.float32)) > CLIPS_PAST
        half = (half.to(tl.int16, bitcast=True) + clips.to(tl.int16)).to(tl.float16, bitcast=True)
        scale = tl.where((scale >= 2.0**-22) & (scale <= 65504.0), half.to(tl.float32), scale)
    scale = tl.where(bits_of(largest) < 0x7F800000, scale, largest - largest)
    tl.store(scales + index, scale, index < count)
    for step in range(STEPS):
        at = (step * WIDTH + tl.arange(0, WIDTH))[None, :]
        scaled = divide(widen(tl.load(x + start + at, at < length)), scale[:, None])
        codes = nearest_codes(scaled, 0, None, E)
        if out.dtype.element_ty == tl.uint8:
            tl.store(out + start + at, codes.to(tl.uint8), at < length)
        else:
            tl.store(out + start + at, values_of(codes, None, E) * scale[:, None], at < length)
