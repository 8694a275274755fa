"""Matmul kernels that dequantize a packed weight as they read it.

weights.py explains `weight`, `W` and ROUND, and epilogues.py explains THEN. A tile covers ROWS rows
of `x`, OUTPUTS rows of the weight and DEPTH elements of the summed axis.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import dot, load_floats, narrow, values_of, widen
from fewbits.kernels.triton.epilogues import finish
from fewbits.kernels.triton.launch import IS_INTERPRETED, await_inputs
from fewbits.kernels.triton.weights import dequantized, gather_groups, scales_of, unscaled


@triton.jit
def _block_indices(index: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the indices of block `index`, clamped below `count`, and a mask of the valid ones."""
    indices = index.to(tl.int64) * SIZE + tl.arange(0, SIZE)
    return tl.minimum(indices, count - 1), indices < count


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
    await_inputs()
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
            terms = unscaled(weight, outputs[:, None], first, W, DEPTH) * activations
        else:
            terms = dequantized(weight, outputs[:, None], first, W, ROUND, DEPTH) * activations
        partial = tl.sum(tl.reshape(terms, (OUTPUTS, DEPTH // RUN, RUN)), 2)  # by one thread
        if SCALE_AFTER_SUM:
            groups = ((first + RUN * tl.arange(0, DEPTH // RUN)) // W.group)[None, :]
            partial *= gather_groups(weight[2], weight[6], outputs[:, None], groups, SCALES, W, 1)
        sums += partial
    if SCALE_AFTER_SUM and W.has_outer_scale:
        sums *= tl.load(weight[5])
    finish(out + row * W.rows + places, bias, tl.sum(sums, 1), outputs, output_mask, None)


@triton.jit
def _dealt(tile: tl.tensor, RUN: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Reorders the columns of a tile, so that a tensor core's thread gets whole runs of RUN.

    The instruction deals columns out to four threads in turn, PIECE at a time. A sum may be taken
    in any order, so each thread can keep the runs that it has decoded. A PIECE of 0 does nothing.
    """
    if PIECE == 0:
        return tile
    else:
        runs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // (4 * RUN), 4, RUN // PIECE, PIECE))
        return tl.reshape(tl.permute(runs, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def _dealt_columns(
    first: tl.tensor, DEPTH: tl.constexpr, RUN: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """Returns the columns of a tile in the order that `_dealt` gives them."""
    k = tl.arange(0, DEPTH)
    if PIECE == 0:
        return (first + k)[:, None]
    else:
        cols = first + (k // (4 * RUN) * 4 + k // PIECE % 4) * RUN
        cols += k % (4 * RUN) // (4 * PIECE) * PIECE
        return tl.max_contiguous(tl.multiple_of(cols + k % PIECE, PIECE), PIECE)[:, None]


@triton.jit
def _as_int8(integers: tl.tensor) -> tl.tensor:
    """Converts floats that are close to integers."""
    # Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits of the float.
    bits = (integers + 1.5 * 2.0**23).to(tl.int32, bitcast=True)
    if IS_INTERPRETED:
        return bits.to(tl.int8)
    else:
        # If the compiler stores the low byte itself, ptxas converts the float's value instead.
        instructions: tl.constexpr = (
            "{ .reg .b32 a, b; prmt.b32 a, $1, $2, 0x40; prmt.b32 b, $3, $4, 0x40;"
            "prmt.b32 $0, a, b, 0x5410; }"
        )
        return tl.inline_asm_elementwise(instructions, "=r,r,r,r,r", [bits], tl.int8, True, 4)


@triton.jit
def _output_tile(
    height: tl.tensor, W: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """Returns this program's rows of `x` and of the weight, which may run past their ends.

    Consecutive programs share their rows of the weight, which therefore stay in the cache.
    """
    row_tiles = tl.cdiv(height, ROWS)
    rows = (tl.program_id(0) % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = (tl.program_id(0) // row_tiles).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    return rows[None, :], outputs[:, None]


@triton.jit
def _finish_tile(
    out: tl.tensor, bias: tl.tensor, sums: tl.tensor, height: tl.tensor, stride: tl.tensor,
    W: tl.constexpr, THEN: tl.constexpr,
) -> None:  # fmt: skip
    rows, outputs = _output_tile(height, W, sums.shape[1], sums.shape[0])
    mask = (rows < height) & (outputs < W.rows)
    if sums.shape[1] <= 32:  # This forgoes vector stores, but ptxas then makes a faster loop.
        rows, outputs = tl.minimum(rows, height - 1), tl.minimum(outputs, W.rows - 1)
    address = out + (tl.program_id(1) * height + rows) * stride + outputs
    finish(address, bias, sums, tl.minimum(outputs, W.rows - 1), mask, THEN)


@triton.jit(do_not_specialize=["height"])
def gemm(
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    stride: tl.tensor,
    W: tl.constexpr,
    THEN: tl.constexpr,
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
    await_inputs()
    rows, outputs = _output_tile(height, W, ROWS, OUTPUTS)
    rows, outputs = tl.minimum(rows, height - 1), tl.minimum(outputs, W.rows - 1)
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * DEPTH
        cols = _dealt_columns(first, DEPTH, W.unit, PIECE)
        if SCALE_AFTER_SUM:
            values = unscaled(weight, outputs, first, W, DEPTH)
        else:
            values = dequantized(weight, outputs, first, W, ROUND, DEPTH)
        left = _dealt(narrow(values, x.dtype.element_ty), W.unit, PIECE)
        sums = dot(left, load_floats(x + rows * W.cols + cols, cols < W.cols), sums, "tf32")
    if SCALE_AFTER_SUM:
        sums *= scales_of(weight, outputs, 0, W, DEPTH)
    _finish_tile(out, bias, sums, height, stride, W, THEN)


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
    stride: tl.tensor,
    W: tl.constexpr,
    THEN: tl.constexpr,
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
    await_inputs()
    CODES: tl.constexpr = W.codes
    rows, outputs = _output_tile(height, W, ROWS, OUTPUTS)
    rows, outputs = tl.minimum(rows, height - 1), tl.minimum(outputs, W.rows - 1)
    X_GROUPS: tl.constexpr = (W.cols + X_GROUP - 1) // X_GROUP
    sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(STEPS):
        first = (tl.program_id(1) * STEPS + step) * DEPTH
        cols = _dealt_columns(first, DEPTH, W.unit, PIECE)
        right = _as_operand(tl.load(x + rows * W.cols + cols, cols < W.cols, 0), X, MMA_TYPE)
        if MMA_TYPE == "float16":
            left = unscaled(weight, outputs, first, W, DEPTH).to(tl.float16)
        elif W.codes.bits == 8 and not W.has_zero_point and W.codes.kind != "codebook":
            own = (first + tl.arange(0, DEPTH))[None, :]
            codes = tl.load(weight[0] + outputs * W.cols + own, own < W.cols, 0)
            left = _as_operand(codes, CODES, MMA_TYPE)
        else:
            left = _as_int8(unscaled(weight, outputs, first, W, DEPTH) * (1 / CODE_STEP))
        partial = tl.dot(_dealt(left, W.unit, PIECE), right).to(tl.float32)
        if X_GROUPS > 1:
            partial *= tl.load(
                x_scales + rows * X_GROUPS + tl.minimum(first // X_GROUP, X_GROUPS - 1)
            )
        if W.groups > 1:
            partial *= scales_of(weight, outputs, first, W, DEPTH)
        sums += partial
    if X_GROUPS == 1:
        sums *= tl.load(x_scales + rows)
    if W.is_scaled and W.groups == 1:
        sums *= scales_of(weight, outputs, 0, W, DEPTH)
    _finish_tile(out, bias, sums * CODE_STEP, height, stride, W, THEN)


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
    await_inputs()
    tiles = tl.cdiv(width, DEPTH)
    rows, row_mask = _block_indices(tl.program_id(0) // tiles, height, OUTPUTS)
    tile = tl.program_id(0) % tiles
    first = (first_tile + tile) * DEPTH
    values = dequantized(weight, first_row + rows[:, None], first, W, ROUND, DEPTH)
    cols = (tile * DEPTH + tl.arange(0, DEPTH))[None, :]
    address = out + rows[:, None] * width + cols
    tl.store(address, narrow(values, out.dtype.element_ty), row_mask[:, None] & (cols < width))
