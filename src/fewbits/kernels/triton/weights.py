"""Device functions that dequantize a tile of a packed weight.

`weight` is the tuple (codes, table, scale, zero point, offset, outer scale, super scale, super
offset), and `W` is its `Layout`; ops/triton_weights.py builds both. A tile has the given `rows`,
and WIDTH columns from `first` on. ROUND is None, or the `Element` that the weights are rounded to.

Lines such as `CODES: tl.constexpr = W.codes` are needed because Triton 3.6 passes an `Element` to a
function only from a name that is declared constant.
"""

import triton
import triton.language as tl

from fewbits.kernels.triton.codec import codes_of, gather_codes, values_of
from fewbits.kernels.triton.unpacking import load_values


@triton.jit
def _from_words(
    part: tl.tensor, first: tl.tensor, offsets: tl.tensor, end: tl.tensor, BITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads BITS bits from each bit `first + offsets`. All lie within SPAN bits of `first`.

    Triton fetches only whole words ahead of their use, and each load is slow, so a row's few words
    are loaded once. Nothing is read from bit `end` on.
    """
    at, words = (first & 31).to(tl.int32) + offsets, part.to(tl.pointer_type(tl.uint32))
    codes = tl.zeros(at.shape, tl.uint32)
    for i in tl.static_range(1 if SPAN == BITS and 32 % BITS == 0 else (SPAN + 62) // 32):
        word = tl.load(words + (first >> 5) + i, (first >> 5) + i << 5 < end, 0)
        codes = tl.where(at >> 5 == i, word >> (at & 31).to(tl.uint32), codes)
        if 32 % BITS != 0:
            codes |= tl.where(at >> 5 == i - 1, word << 1 << (31 - at & 31).to(tl.uint32), 0)
    return (codes & (1 << BITS) - 1).to(tl.int32)


@triton.jit
def gather_groups(
    part: tl.tensor, supers: tl.tensor, rows: tl.tensor, first: tl.tensor, E: tl.constexpr,
    W: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Decodes the scales, zero points or offsets of COUNT groups from each group `first` on.

    Either COUNT is 1, or `first` is a single multiple of it. `supers` is the part's second level.
    It is read only if the weight has super-blocks, and such a weight has no zero points.
    """
    block_rows = 0 * rows if W.block_height == 0 else rows // W.block_height
    BYTES: tl.constexpr = (W.groups * E.bits + 7) // 8
    starts, among = block_rows * BYTES, tl.arange(0, COUNT)[None, :]
    if E.bits <= 8:
        bits, end = 8 * starts + first * E.bits, 8 * (starts + BYTES)
        codes = _from_words(part, bits, among * E.bits, end, E.bits, COUNT * E.bits)
        codes = tl.where(first + among < W.groups, codes, 0)
    else:
        codes = gather_codes(part + starts, first + among, first + among < W.groups, E.bits)
    values = values_of(codes, None, E)
    if W.super_groups > 0:
        SUPERS: tl.constexpr = (W.groups + W.super_groups - 1) // W.super_groups
        at = (first if W.super_groups % COUNT == 0 else first + among) // W.super_groups
        halves = _from_words(supers, 16 * (rows * SUPERS + at), 0, 16 * (rows + 1) * SUPERS, 16, 16)
        values *= halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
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
        return gather_groups(part, supers, rows, first // W.group, E, W, 1)
    elif WIDTH % W.group == 0:
        COUNT: tl.constexpr = WIDTH // W.group
        values = gather_groups(part, supers, rows, first // WIDTH * COUNT, E, W, COUNT)
        spread = tl.broadcast_to(values[:, :, None], (rows.shape[0], COUNT, W.group))
        return tl.reshape(spread, (rows.shape[0], WIDTH))
    else:
        groups = ((first + tl.arange(0, WIDTH)) // W.group)[None, :]
        return gather_groups(part, supers, rows, groups, E, W, 1)


@triton.jit
def unscaled(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the decoded values of a tile of the weight, less their zero points."""
    CODES: tl.constexpr = W.codes
    BYTES: tl.constexpr = (W.cols * CODES.bits + 7) // 8
    UNIT: tl.constexpr = min(W.unit, WIDTH)
    starts = weight[0] + rows * BYTES
    values = load_values(starts, weight[1], first, W.cols, BYTES, CODES, WIDTH, UNIT, BYTES)
    if W.has_zero_point:
        values -= _per_group(weight[3], weight[3], rows, first, CODES, W, WIDTH)
    return values


@triton.jit
def scales_of(
    weight: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Returns the scales of a tile of the weight, multiplied by the outer scale if there is one."""
    SCALES: tl.constexpr = W.scales
    scales = _per_group(weight[2], weight[6], rows, first, SCALES, W, WIDTH)
    if W.has_outer_scale:
        scales *= tl.load(weight[5])
    return scales


@triton.jit
def dequantized(
    weight: tl.tuple,
    rows: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    ROUND: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of the weight in float32, rounded to ROUND if that is given."""
    SCALES: tl.constexpr = W.scales
    values = unscaled(weight, rows, first, W, WIDTH)
    if W.is_scaled:
        values *= scales_of(weight, rows, first, W, WIDTH)
    if W.has_offset:
        values += _per_group(weight[4], weight[7], rows, first, SCALES, W, WIDTH)
    if ROUND is not None:
        codes, _ = codes_of(values, 0, 0.0, None, ROUND, "nearest_even", ROUND.infinity_code < 0)
        values = values_of(codes, None, ROUND)
    return values
