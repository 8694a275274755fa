"""Matmul kernels that dequantize a packed weight as they read it.

`weight` is the tuple (codes, table, scale, zero point, offset, outer scale, super scale, super
offset), and `W` is its `Layout`; ops/triton_linear.py builds both. A tile covers ROWS rows of `x`,
OUTPUTS rows of the weight and DEPTH elements of the summed axis. ROUND is None, or the `Element`
that the dequantized weight is rounded to.

Lines such as `CODES: tl.constexpr = W.codes` are needed because Triton 3.6 passes an `Element` to a
function only from a name that is declared constant.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import (
    codes_of,
    gather_codes,
    load_floats,
    narrow,
    values_of,
    widen,
)
from fewbits.kernels.triton.launch import IS_INTERPRETED
from fewbits.kernels.triton.unpacking import load_values


@triton.jit
def _gather_groups(
    part: tl.tensor,
    supers: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    E: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """Decodes the scales, zero points or offsets of the given groups in the given weight rows.

    `supers` is the part's second level. It is read only if the weight has super-blocks, and such a
    weight has no zero points.
    """
    block_rows = 0 * rows if W.block_height == 0 else rows // W.block_height
    starts = part + block_rows * ((W.groups * E.bits + 7) // 8)
    values = values_of(gather_codes(starts, groups, groups < W.groups, E.bits), None, E)
    if W.super_groups > 0:
        COUNT: tl.constexpr = (W.groups + W.super_groups - 1) // W.super_groups
        at = rows * COUNT + tl.minimum(groups // W.super_groups, COUNT - 1)
        values *= tl.load(supers.to(tl.pointer_type(tl.float16)) + at).to(tl.float32)
    return values


@triton.jit
def _per_group(
    part: tl.tensor,
    supers: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    E: tl.constexpr,
    W: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns the scale, zero point or offset of each column of a tile.

    If the whole tile lies within one group, the result has a single column, which broadcasts.
    """
    if W.groups == 1 or W.group % WIDTH == 0:
        group = tl.zeros((1, 1), tl.int32) + first // W.group
        return _gather_groups(part, supers, rows, group, E, W)
    elif WIDTH % W.group == 0:
        COUNT: tl.constexpr = WIDTH // W.group
        group = (tl.multiple_of(first // W.group, COUNT) + tl.arange(0, COUNT))[None, :]
        values = _gather_groups(part, supers, rows, group, E, W)
        spread = tl.broadcast_to(values[:, :, None], (rows.shape[0], COUNT, W.group))
        return tl.reshape(spread, (rows.shape[0], WIDTH))
    else:
        group = ((first + tl.arange(0, WIDTH)) // W.group)[None, :]
        return _gather_groups(part, supers, rows, group, E, W)


@triton.jit
def _unscaled(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the decoded values of a tile of the weight, less their zero points."""
    CODES: tl.constexpr = W.codes
    BYTES: tl.constexpr = (W.cols * CODES.bits + 7) // 8
    IN_WORDS: tl.constexpr = BYTES % 4 == 0
    starts = weight[0] + rows * BYTES
    values = load_values(starts, weight[1], first, W.cols, BYTES, CODES, WIDTH, IN_WORDS)
    if W.has_zero_point:
        values -= _per_group(weight[3], weight[3], rows, first, CODES, W, WIDTH)
    return values


@triton.jit
def _scales(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the scales of a tile of the weight, multiplied by the outer scale if there is one."""
    SCALES: tl.constexpr = W.scales
    scales = _per_group(weight[2], weight[6], rows, first, SCALES, W, WIDTH)
    if W.has_outer_scale:
        scales *= tl.load(weight[5])
    return scales


@triton.jit
def _dequantize(
    weight: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of the weight in float32, rounded to ROUND if that is given."""
    SCALES: tl.constexpr = W.scales
    values = _unscaled(weight, rows, first, W, WIDTH)
    if W.is_scaled:
        values *= _scales(weight, rows, first, W, WIDTH)
    if W.has_offset:
        values += _per_group(weight[4], weight[7], rows, first, SCALES, W, WIDTH)
    if ROUND is not None:
        codes, _ = codes_of(values, 0, 0.0, None, ROUND, "nearest_even", ROUND.infinity_code < 0)
        values = values_of(codes, None, ROUND)
    return values


@triton.jit
def _block_indices(index: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the indices of block `index`, clamped below `count`, and a mask of the valid ones."""
    indices = index.to(tl.int64) * SIZE + tl.arange(0, SIZE)
    return tl.minimum(indices, count - 1), indices < count


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter has no bfloat16 arithmetic.
        return tl.dot(widen(a), widen(b), sums)
    else:
        return tl.dot(a, b, sums, input_precision="tf32")


@triton.jit
def _store_output(
    out: tl.tensor, bias: tl.tensor, sums: tl.tensor, outputs: tl.tensor, mask: tl.tensor
) -> None:
    """Adds the bias, if there is one, and stores the sums in the dtype of `out`."""
    if bias is not None:
        sums += widen(tl.load(bias + outputs))
    tl.store(out, narrow(sums, out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["height"])
def gemv(
    x: tl.tensor,
    experts: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes `x @ weight.T + bias` one row of `x` at a time, without tensor cores.

    If `experts` is given, the weight and the bias are stacks, and it names each row's own matrix.
    """
    SCALES: tl.constexpr = W.scales
    row = (tl.program_id(0) % height).to(tl.int64)
    places, output_mask = _block_indices(tl.program_id(0) // height, W.rows, OUTPUTS)
    outputs = places if experts is None else places + tl.load(experts + row) * W.rows
    # Where a run of columns shares a scale, that multiplies their sum once instead of each weight.
    RUN: tl.constexpr = 32 if W.groups == 1 or W.group % 32 == 0 else 16
    RUNS_SHARE_SCALE: tl.constexpr = W.is_scaled and (W.groups == 1 or W.group % RUN == 0)
    SCALE_AFTER_SUM: tl.constexpr = RUNS_SHARE_SCALE and ROUND is None and not W.has_offset
    sums = tl.zeros((OUTPUTS, DEPTH // RUN), tl.float32)
    for first in range(0, W.cols, DEPTH):
        cols = (first + tl.arange(0, DEPTH))[None, :]
        activations = widen(load_floats(x + row * W.cols + cols, cols < W.cols))
        if SCALE_AFTER_SUM:
            terms = _unscaled(weight, outputs[:, None], first, W, DEPTH) * activations
        else:
            terms = _dequantize(weight, outputs[:, None], first, W, ROUND, DEPTH) * activations
        partial = tl.sum(tl.reshape(terms, (OUTPUTS, DEPTH // RUN, RUN)), 2)  # by one thread
        if SCALE_AFTER_SUM:
            groups = ((first + RUN * tl.arange(0, DEPTH // RUN)) // W.group)[None, :]
            partial *= _gather_groups(weight[2], weight[6], outputs[:, None], groups, SCALES, W)
        sums += partial
    if SCALE_AFTER_SUM and W.has_outer_scale:
        sums *= tl.load(weight[5])
    _store_output(out + row * W.rows + places, bias, tl.sum(sums, 1), outputs, output_mask)


@triton.jit
def _dealt(tile: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """Reorders the columns of a tile, so that a tensor core's thread gets whole runs of 32.

    The instruction deals columns out to four threads in turn, PIECE at a time. A sum may be taken
    in any order, so each thread can keep the runs that it has decoded. A PIECE of 0 does nothing.
    """
    if PIECE == 0:
        return tile
    else:
        runs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 128, 4, 32 // PIECE, PIECE))
        return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def _dealt_columns(first: tl.tensor, DEPTH: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Returns the columns of a tile in the order that `_dealt` gives them."""
    k = tl.arange(0, DEPTH)
    if PIECE == 0:
        return (first + k)[:, None]
    else:
        cols = first + k // 128 * 128 + k // PIECE % 4 * 32 + k % 128 // (4 * PIECE) * PIECE
        return tl.max_contiguous(tl.multiple_of(cols + k % PIECE, PIECE), PIECE)[:, None]


@triton.jit
def _output_tile(
    height: tl.tensor, W: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Returns the rows of `x`, the rows of the weight and the output mask of this program.

    Consecutive programs share their rows of the weight, which therefore stay in the cache.
    """
    row_tiles = tl.cdiv(height, ROWS)
    rows, row_mask = _block_indices(tl.program_id(0) % row_tiles, height, ROWS)
    outputs, output_mask = _block_indices(tl.program_id(0) // row_tiles, W.rows, OUTPUTS)
    return rows[None, :], outputs[:, None], row_mask[None, :] & output_mask[:, None]


@triton.jit(do_not_specialize=["height"])
def gemm(
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    SCALE_AFTER_SUM: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Computes `x @ weight.T + bias`, multiplying in 16 bits or tf32 and summing in float32.

    The weight is the left operand of the dot, because tensor cores take that one from registers.
    The grid's second axis is split-K: each split covers STEPS tiles of columns and writes its own
    matrix of partial sums. SCALE_AFTER_SUM is for a row with one scale, and codes that are exact in
    the dtype of `x`.
    """
    rows, outputs, mask = _output_tile(height, W, ROWS, OUTPUTS)
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * DEPTH
        cols = _dealt_columns(first, DEPTH, PIECE)
        if SCALE_AFTER_SUM:
            values = _unscaled(weight, outputs, first, W, DEPTH)
        else:
            values = _dequantize(weight, outputs, first, W, ROUND, DEPTH)
        left = _dealt(narrow(values, x.dtype.element_ty), PIECE)
        sums = _dot(left, load_floats(x + rows * W.cols + cols, cols < W.cols), sums)
    if SCALE_AFTER_SUM:
        sums *= _scales(weight, outputs, 0, W, DEPTH)
    address = out + (tl.program_id(1) * height + rows) * W.rows + outputs
    _store_output(address, bias, sums, outputs, mask)


@triton.jit
def _as_operand(codes: tl.tensor, E: tl.constexpr, MMA_TYPE: tl.constexpr) -> tl.tensor:
    """Converts one-byte codes to the operand type of the tensor-core instruction MMA_TYPE."""
    if MMA_TYPE == "float16":
        return values_of(codes.to(tl.int32), None, E).to(tl.float16)
    elif MMA_TYPE == "int8":
        return codes.to(tl.int8)
    else:
        FP8: tl.constexpr = tl.float8e4nv if E.mantissa_bits == 3 else tl.float8e5
        return codes.to(tl.uint8).to(FP8, bitcast=True)


@triton.jit(do_not_specialize=["height"])
def gemm_codes(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    W: tl.constexpr,
    X: tl.constexpr,
    X_GROUP: tl.constexpr,
    MMA_TYPE: tl.constexpr,
    CODE_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEPS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Computes `x @ weight.T + bias` for a quantized `x`, multiplying codes and scaling the sums.

    `x` holds codes of type X, with one scale for every X_GROUP columns. No group of either operand
    may end inside a tile. For int8, the weight's values are divided by CODE_STEP to make them
    integers. The grid is that of `gemm`.
    """
    CODES: tl.constexpr = W.codes
    rows, outputs, mask = _output_tile(height, W, ROWS, OUTPUTS)
    X_GROUPS: tl.constexpr = (W.cols + X_GROUP - 1) // X_GROUP
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * DEPTH
        cols = _dealt_columns(first, DEPTH, PIECE)
        right = _as_operand(tl.load(x + rows * W.cols + cols, cols < W.cols, 0), X, MMA_TYPE)
        if MMA_TYPE == "float16":
            left = _unscaled(weight, outputs, first, W, DEPTH).to(tl.float16)
        elif W.codes.bits == 8 and not W.has_zero_point and W.codes.kind != "codebook":
            own = (first + tl.arange(0, DEPTH))[None, :]
            codes = tl.load(weight[0] + outputs * W.cols + own, own < W.cols, 0)
            left = _as_operand(codes, CODES, MMA_TYPE)
        else:
            # Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits of the float.
            rounded = _unscaled(weight, outputs, first, W, DEPTH) * (1 / CODE_STEP) + 1.5 * 2.0**23
            left = rounded.to(tl.int32, bitcast=True).to(tl.int8)
        partial = tl.dot(_dealt(left, PIECE), right).to(tl.float32)
        if X_GROUPS > 1:
            partial *= tl.load(
                x_scales + rows * X_GROUPS + tl.minimum(first // X_GROUP, X_GROUPS - 1)
            )
        if W.groups > 1:
            partial *= _scales(weight, outputs, first, W, DEPTH)
        sums += partial
    if X_GROUPS == 1:
        sums *= tl.load(x_scales + rows)
    if W.is_scaled and W.groups == 1:
        sums *= _scales(weight, outputs, 0, W, DEPTH)
    address = out + (tl.program_id(1) * height + rows) * W.rows + outputs
    _store_output(address, bias, sums * CODE_STEP, outputs, mask)


@triton.jit
def epilogue(
    partials: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Adds split-K partial sums in a fixed order, then applies any scales and the bias."""
    offsets = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    sums = tl.zeros((SIZE,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + split * count + offsets, offsets < count, 0).to(tl.float32)
    if row_scales is not None:
        sums *= tl.load(row_scales + offsets // WIDTH, offsets < count) * tl.load(
            output_scales + offsets % WIDTH
        )
    _store_output(out + offsets, bias, sums, offsets % WIDTH, offsets < count)


@triton.jit(do_not_specialize=["first_row", "first_tile", "height"])
def dequantize(
    out: tl.tensor,
    weight: tl.tuple,
    first_row: tl.tensor,
    first_tile: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Writes `height` by `width` weights to `out`, from a row and a tile of columns on."""
    tiles = tl.cdiv(width, DEPTH)
    rows, row_mask = _block_indices(tl.program_id(0) // tiles, height, OUTPUTS)
    tile = tl.program_id(0) % tiles
    first = (first_tile + tile) * DEPTH
    values = _dequantize(weight, first_row + rows[:, None], first, W, ROUND, DEPTH)
    cols = (tile * DEPTH + tl.arange(0, DEPTH))[None, :]
    address = out + rows[:, None] * width + cols
    _store_output(address, None, values, cols, row_mask[:, None] & (cols < width))
