"""Device functions that read consecutive columns of packed rows, and decode them.

Codes of under 8 bits are read in units. A unit is the fewest 32-bit words that hold whole codes, or
the fewest bytes if rows do not start on words. One thread then decodes a unit with constant shifts.
"""

import triton
import triton.language as tl

from fewbits.kernels.base import trellis
from fewbits.kernels.triton.codec import bits_of, float_of, gather_codes, values_of
from fewbits.kernels.triton.launch import IS_INTERPRETED

_NEAR, _FAR = map(tl.constexpr, trellis.SUBSET_DELAYS)
_SIGN_DELAY = tl.constexpr(trellis.SIGN_DELAY)
# Each lane of a warp loads one entry of a table, which repeats until it has 32.
_LANES_ENTRY = tl.constexpr(
    "{ .reg .u32 lane; .reg .u64 at; mov.u32 lane, %laneid; and.b32 lane, lane, $2;"
    "mad.wide.u32 at, lane, 4, $1; ld.global.nc.f32 $0, [at]; }"
)
_SHUFFLE = tl.constexpr("shfl.sync.idx.b32 $0, $1, $2, 31, -1;")


@triton.constexpr_function
def _top_bits(bits: int, word: int) -> int:
    """Returns a mask of the top bit of each code in one word of a unit."""
    return sum(1 << bit for bit in range(32) if (32 * word + bit + 1) % bits == 0)


@triton.jit
def _load(
    rows: tl.tensor, at: tl.tensor, length: tl.tensor, MAY_PRECEDE: tl.constexpr
) -> tl.tensor:
    mask = (at < length) & (at >= 0) if MAY_PRECEDE else at < length
    return tl.load(rows + at, mask, 0).to(tl.uint32)


@triton.jit
def _unit(
    rows: tl.tensor, starts: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, BACK: tl.constexpr
) -> tl.tuple:
    """Returns, as words, the SIZE words or bytes that begin BACK bytes before each of `starts`."""
    words: tl.tuple = ()
    if rows.dtype.element_ty == tl.uint32:
        SHIFT: tl.constexpr = -BACK % 4 * 8
        for i in tl.static_range(-BACK // 4, -BACK // 4 + SIZE):
            word = _load(rows, starts + i, length, i < 0)
            if SHIFT:
                word = word >> SHIFT | _load(rows, starts + (i + 1), length, i < -1) << 32 - SHIFT
            words += (word,)
    else:
        for first in tl.static_range(0, SIZE, 4):
            word = _load(rows, starts + (first - BACK), length, BACK > 0)
            for i in tl.static_range(1, min(4, SIZE - first)):
                word |= _load(rows, starts + (first + i - BACK), length, BACK > 0) << 8 * i
            words += (word,)
    return words


@triton.jit
def _from_small_table(table: tl.tensor, codes: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Looks up the low BITS bits of each code, which are at most 5."""
    if IS_INTERPRETED:
        return tl.load(table + (codes & (1 << BITS) - 1))
    else:
        # Triton decodes straight into a tensor core's layout only if every input is loaded.
        address = tl.load(table.to(tl.pointer_type(tl.int64)) + tl.full((1, 1), 384, tl.int32))
        operands = address, tl.full((1, 1), (1 << BITS) - 1, tl.int32)
        entry = tl.inline_asm_elementwise(_LANES_ENTRY, "=f,l,r", operands, tl.float32, True, 1)
        return tl.inline_asm_elementwise(_SHUFFLE, "=f,f,r", (entry, codes), tl.float32, True, 1)


@triton.jit
def _masked_xor(x: tl.tensor, MASK: tl.constexpr, OTHER: tl.constexpr) -> tl.tensor:
    """Returns `x & MASK ^ OTHER`, for which the compiler alone would take two instructions."""
    if IS_INTERPRETED:
        return x & MASK ^ OTHER
    else:
        operands = x, tl.full(x.shape, MASK, tl.int32), tl.full(x.shape, OTHER, tl.int32)
        instruction: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0x6a;"
        return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def _value(words: tl.tuple, table: tl.tensor, E: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """Decodes code INDEX of each unit. A trellis's unit is followed by the words of its signs."""
    WORD: tl.constexpr = INDEX * E.bits // 32
    BIT: tl.constexpr = INDEX * E.bits % 32
    # An integer is left within float32's mantissa, so that several codes can share one shift.
    KEPT: tl.constexpr = BIT % 16 if E.kind == "integer" and BIT + E.bits <= 32 else 0
    codes = words[WORD] >> BIT - KEPT
    if BIT + E.bits > 32:
        codes |= words[WORD + 1] << 32 - BIT
    codes = codes.to(tl.int32)
    if E.kind == "integer":
        # Bit KEPT of this float counts in ones, so placing the code there avoids a conversion.
        BASE: tl.constexpr = (150 - KEPT << 23) - (E.min_value << KEPT)
        placed = float_of(_masked_xor(codes, (1 << E.bits) - 1 << KEPT, BASE))
        return placed - (2.0 ** (23 - KEPT) - E.min_value)
    elif E.kind == "trellis":
        TOP: tl.constexpr = (INDEX + 1) * E.bits - 1
        sign = (words[len(words) // 2 + TOP // 32] << 31 - TOP % 32).to(tl.int32) & -(1 << 31)
        return float_of(bits_of(_from_small_table(table, codes, E.bits)) ^ sign)
    elif E.bits <= 5:
        return _from_small_table(table, codes, E.bits)
    else:
        return values_of(codes & (1 << E.bits) - 1, table, E)


@triton.jit
def _values(
    words: tl.tuple,
    table: tl.tensor,
    E: tl.constexpr,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Decodes COUNT codes of each unit, STEP apart, and lays them along the last axis."""
    if COUNT == 1:
        return _value(words, table, E, FIRST)
    else:
        even = _values(words, table, E, FIRST, 2 * STEP, COUNT // 2)
        return tl.interleave(even, _values(words, table, E, FIRST + STEP, 2 * STEP, COUNT // 2))


@triton.jit
def load_values(
    rows: tl.tensor,
    table: tl.tensor,
    first_col: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    E: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """Decodes WIDTH consecutive columns to float32, without any scale or zero point.

    `rows` points to the start of each packed row of `width` codes. IN_WORDS promises that these are
    whole words. `first_col` must be a multiple of WIDTH.
    """
    if E.bits >= 8:
        cols = (first_col + tl.arange(0, WIDTH))[None, :]
        return values_of(gather_codes(rows, cols, cols < width, E.bits), table, E)
    else:
        LOADED: tl.constexpr = 32 if IN_WORDS else 8
        SIZE: tl.constexpr = E.bits // (E.bits & -E.bits)
        COUNT: tl.constexpr = LOADED * SIZE // E.bits
        if IN_WORDS:
            rows = rows.to(tl.pointer_type(tl.uint32))
        length = row_bytes // 4 if IN_WORDS else row_bytes
        first = tl.multiple_of(first_col // COUNT, WIDTH // COUNT)
        starts = ((first + tl.arange(0, WIDTH // COUNT)) * SIZE)[None, :]
        words = _unit(rows, starts, length, SIZE, 0)
        if E.kind == "trellis":  # kernels/base/trellis.py describes it. A step is E.bits bytes.
            near = _unit(rows, starts, length, SIZE, _NEAR * E.bits)
            far = _unit(rows, starts, length, SIZE, _FAR * E.bits)
            in_subsets: tl.tuple = ()
            for i in tl.static_range(len(words)):
                in_subsets += (words[i] ^ (near[i] ^ far[i]) & _top_bits(E.bits, i),)
            with_signs = in_subsets + _unit(rows, starts, length, SIZE, _SIGN_DELAY * E.bits)
            return _values(with_signs, table, E, 0, 1, COUNT)
        else:
            return _values(words, table, E, 0, 1, COUNT)
