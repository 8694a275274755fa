"""Kernels that multiply by a packed weight, decoding it as they go.

`weight` is the tuple of `linear.Weight.parts`, and `W` its `Layout`. Triton 3.6 passes an
`Element` on only from a name that is declared constant.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import (
    codes_of,
    gather_codes,
    load_codes,
    narrow,
    values_of,
    widen,
)
from fewbits.kernels.triton.launch import IS_INTERPRETED


@triton.jit
def _of_groups(
    part: tl.tensor, rows: tl.tensor, groups: tl.tensor, E: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    block_rows = 0 * rows if W.block_height == 0 else rows // W.block_height
    starts = part + block_rows * ((W.groups * E.bits + 7) // 8)
    return values_of(gather_codes(starts, groups, groups < W.groups, E.bits), None, E)


@triton.jit
def _per_group(
    part: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    E: tl.constexpr,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A scale, zero point or offset for each column of a tile, or one for all of them."""
    if W.groups == 1 or W.group % WIDTH == 0:
        group = tl.zeros((1, 1), tl.int32) + first // W.group
        return _of_groups(part, rows, group, E, W)
    if WIDTH % W.group == 0:
        COUNT: tl.constexpr = WIDTH // W.group
        group = (tl.multiple_of(first // W.group, COUNT) + tl.arange(0, COUNT))[None, :]
        values = _of_groups(part, rows, group, E, W)
        spread = tl.broadcast_to(values[:, :, None], (rows.shape[0], COUNT, W.group))
        return tl.reshape(spread, (rows.shape[0], WIDTH))
    group = ((first + tl.arange(0, WIDTH)) // W.group)[None, :]
    return _of_groups(part, rows, group, E, W)


@triton.jit
def _codes(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    BYTES: tl.constexpr = (W.cols * W.codes.bits + 7) // 8
    return load_codes(weight[0] + rows * BYTES, first, W.cols, BYTES, W.codes.bits, WIDTH)


@triton.jit
def _unscaled(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    CODES: tl.constexpr = W.codes
    values = values_of(_codes(weight, rows, first, W, WIDTH), weight[1], CODES)
    if W.has_zero_point:
        values -= _per_group(weight[3], rows, first, CODES, W, WIDTH)
    return values


@triton.jit
def _scales(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    SCALES: tl.constexpr = W.scales
    scales = _per_group(weight[2], rows, first, SCALES, W, WIDTH)
    if W.has_outer_scale:
        scales *= tl.load(weight[5])
    return scales


@triton.jit
def _tile(
    weight: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Float32 values, rounded to the element ROUND if there is one."""
    SCALES: tl.constexpr = W.scales
    values = _unscaled(weight, rows, first, W, WIDTH)
    if W.is_scaled:
        values *= _scales(weight, rows, first, W, WIDTH)
    if W.has_offset:
        values += _per_group(weight[4], rows, first, SCALES, W, WIDTH)
    if ROUND is not None:
        codes, _ = codes_of(values, 0, 0.0, None, ROUND, "nearest_even", ROUND.infinity_code < 0)
        values = values_of(codes, None, ROUND)
    return values


@triton.jit
def _span(index: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """SIZE indices, of which those past `count` repeat the last; and which are not past it."""
    indices = index.to(tl.int64) * SIZE + tl.arange(0, SIZE)
    return tl.minimum(indices, count - 1), indices < count


@triton.jit
def _load(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED and x.dtype.element_ty == tl.bfloat16:
        return tl.load(x.to(tl.pointer_type(tl.int16)), mask, 0).to(tl.bfloat16, bitcast=True)
    return tl.load(x, mask, 0.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if IS_INTERPRETED and a.dtype == tl.bfloat16:
        return tl.dot(widen(a), widen(b), sums)
    return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def _write(
    out: tl.tensor, bias: tl.tensor, sums: tl.tensor, outputs: tl.tensor, mask: tl.tensor
) -> None:
    if bias is not None:
        sums += widen(tl.load(bias + outputs))
    tl.store(out, narrow(sums, out.dtype.element_ty), mask)


@triton.jit
def vector(
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """For one row of activations, without tensor cores."""
    SCALES: tl.constexpr = W.scales
    outputs, is_output = _span(tl.program_id(0), W.rows, OUTPUTS)
    IN_RUNS: tl.constexpr = W.is_scaled and (W.groups == 1 or W.group % 32 == 0)
    SCALES_SUMS: tl.constexpr = IN_RUNS and ROUND is None and not W.has_offset
    sums = tl.zeros((OUTPUTS, DEPTH // 32), tl.float32)
    for first in range(0, W.cols, DEPTH):
        cols = (first + tl.arange(0, DEPTH))[None, :]
        own = widen(_load(x + cols, cols < W.cols))
        if SCALES_SUMS:
            terms = _unscaled(weight, outputs[:, None], first, W, DEPTH) * own
        else:
            terms = _tile(weight, outputs[:, None], first, W, ROUND, DEPTH) * own
        part = tl.sum(tl.reshape(terms, (OUTPUTS, DEPTH // 32, 32)), 2)  # within a thread
        if SCALES_SUMS:
            groups = ((first + 32 * tl.arange(0, DEPTH // 32)) // W.group)[None, :]
            part *= _of_groups(weight[2], outputs[:, None], groups, SCALES, W)
        sums += part
    if SCALES_SUMS and W.has_outer_scale:
        sums *= tl.load(weight[5])
    _write(out + outputs, bias, tl.sum(sums, 1), outputs, is_output)


@triton.jit
def _corner(
    height: tl.tensor, W: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Neighbouring programs share a strip of the weight, which then stays in the cache."""
    down = tl.cdiv(height, ROWS)
    rows, is_row = _span(tl.program_id(0) % down, height, ROWS)
    outputs, is_output = _span(tl.program_id(0) // down, W.rows, OUTPUTS)
    return rows[None, :], outputs[:, None], is_row[None, :] & is_output[:, None]


@triton.jit(do_not_specialize=["height"])
def matrix(
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """In the type of `x`. The weight is the left operand, which tensor cores take from registers.

    Along the second axis of programs, each takes STEPS of the columns and writes a plane of sums.
    """
    rows, outputs, mask = _corner(height, W, ROWS, OUTPUTS)
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * DEPTH
        cols = (first + tl.arange(0, DEPTH))[:, None]
        values = narrow(_tile(weight, outputs, first, W, ROUND, DEPTH), x.dtype.element_ty)
        sums = _dot(values, _load(x + rows * W.cols + cols, cols < W.cols), sums, PRECISION)
    _write(out + (tl.program_id(1) * height + rows) * W.rows + outputs, bias, sums, outputs, mask)


@triton.jit
def _as_operand(codes: tl.tensor, E: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """Codes of one byte, as the tensor cores' instruction for UNIT takes them."""
    if UNIT == "float16":
        return values_of(codes.to(tl.int32), None, E).to(tl.float16)
    if UNIT == "int8":
        return codes.to(tl.int8)
    return codes.to(tl.uint8).to(
        tl.float8e4nv if E.mantissa_bits == 3 else tl.float8e5, bitcast=True
    )


@triton.jit(do_not_specialize=["height"])
def coded(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    W: tl.constexpr,
    X: tl.constexpr,
    X_GROUP: tl.constexpr,
    UNIT: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Sums codes, and scales the sums. No group ends inside DEPTH columns.

    The weight's codes are divided by STEP, which makes whole numbers of them for int8.
    """
    CODES: tl.constexpr = W.codes
    rows, outputs, mask = _corner(height, W, ROWS, OUTPUTS)
    X_GROUPS: tl.constexpr = (W.cols + X_GROUP - 1) // X_GROUP
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * DEPTH
        cols = (first + tl.arange(0, DEPTH))[:, None]
        right = _as_operand(tl.load(x + rows * W.cols + cols, cols < W.cols, 0), X, UNIT)
        if UNIT == "float16":
            left = _unscaled(weight, outputs, first, W, DEPTH).to(tl.float16)
        elif W.codes.bits == 8 and not W.has_zero_point and W.codes.kind != "codebook":
            left = _as_operand(_codes(weight, outputs, first, W, DEPTH), CODES, UNIT)
        else:
            whole = _unscaled(weight, outputs, first, W, DEPTH) * (1 / STEP) + 1.5 * 2.0**23
            left = whole.to(tl.int32, bitcast=True).to(tl.int8)
        part = tl.dot(left, right).to(tl.float32)
        if X_GROUPS > 1:
            part *= tl.load(x_scales + rows * X_GROUPS + tl.minimum(first // X_GROUP, X_GROUPS - 1))
        if W.groups > 1:
            part *= _scales(weight, outputs, first, W, DEPTH)
        sums += part
    if X_GROUPS == 1:
        sums *= tl.load(x_scales + rows)
    if W.is_scaled and W.groups == 1:
        sums *= _scales(weight, outputs, 0, W, DEPTH)
    at = out + (tl.program_id(1) * height + rows) * W.rows + outputs
    _write(at, bias, sums * STEP, outputs, mask)


@triton.jit
def finish(
    planes: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Adds planes of sums in a fixed order, and applies the scales if they are still to come."""
    at = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((SIZE,), tl.float32)
    for plane in tl.static_range(PLANES):
        sums += tl.load(planes + plane * count + at, at < count, 0).to(tl.float32)
    if row_scales is not None:
        sums *= tl.load(row_scales + at // WIDTH, at < count) * tl.load(output_scales + at % WIDTH)
    _write(out + at, bias, sums, at % WIDTH, at < count)


@triton.jit(do_not_specialize=["height"])
def backward(
    x: tl.tensor,
    weight: tl.tuple,
    out: tl.tensor,
    height: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """x @ weight."""
    down = tl.cdiv(height, ROWS)
    rows, is_row = _span(tl.program_id(0) % down, height, ROWS)
    first = tl.program_id(0) // down * WIDTH
    sums = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, W.rows, DEPTH):
        inner = start + tl.arange(0, DEPTH).to(tl.int64)
        values = _tile(weight, tl.minimum(inner, W.rows - 1)[:, None], first, W, ROUND, WIDTH)
        left = _load(x + rows[:, None] * W.rows + inner[None, :], inner[None, :] < W.rows)
        sums = _dot(left, narrow(values, left.dtype), sums, "ieee")
    cols = (first + tl.arange(0, WIDTH))[None, :]
    _write(out + rows[:, None] * W.cols + cols, None, sums, cols, is_row[:, None] & (cols < W.cols))
