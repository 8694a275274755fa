"""Device functions that read consecutive columns of packed rows, and decode them.

Codes of under 8 bits are read in units of whole bytes, each by one thread with the widest loads
that fit. The thread cuts its unit into pieces of up to 8 codes in a 32-bit word, and decodes those
with constant shifts.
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
def _top_bits(bits: int) -> int:
    """Returns a mask of the top bit of each code in a piece."""
    return sum(1 << bit for bit in range(bits - 1, 32, bits))


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """Returns the even columns and the odd ones."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return even, odd


@triton.jit
def _load(
    rows: tl.tensor, first: tl.tensor, row_bytes: tl.tensor, UNITS: tl.constexpr,
    STRIDE: tl.constexpr, WORDS: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Loads 1, 2 or 4 WORDS of each unit, VECTOR at a time. Those outside the row are zero.

    The units are STRIDE bytes apart, from byte `first` on.
    """
    k = tl.arange(0, UNITS * WORDS)[None, :]
    vectors = (first >> 2) + k // WORDS * (STRIDE // 4) + k // VECTOR % (WORDS // VECTOR) * VECTOR
    mask, at = (vectors >= 0) & (vectors < row_bytes // 4), vectors + k % VECTOR
    if VECTOR > 1:
        at = tl.max_contiguous(tl.multiple_of(at, (1, VECTOR)), (1, VECTOR))
    words = tl.load(rows.to(tl.pointer_type(tl.uint32)) + at, mask, 0)
    if WORDS == 4:
        even, odd = _halves(words)
        a, c = _halves(even)
        b, d = _halves(odd)
        return a, b, c, d
    else:
        return _halves(words) if WORDS == 2 else (words,)


@triton.jit
def _words(
    rows: tl.tensor, first: tl.tensor, row_bytes: tl.tensor, UNITS: tl.constexpr,
    STRIDE: tl.constexpr, LENGTH: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns LENGTH bytes of each unit as words. All addresses are multiples of SIZE bytes."""
    words: tl.tuple = ()
    if SIZE >= 4:
        for byte in tl.static_range(0, LENGTH - 15, 16):
            words += _load(rows, first + byte, row_bytes, UNITS, STRIDE, 4, SIZE // 4)
        if LENGTH & 8:
            words += _load(rows, first + LENGTH // 16 * 16, row_bytes, UNITS, STRIDE, 2, SIZE // 4)
        if LENGTH & 4:
            words += _load(rows, first + (LENGTH - 4), row_bytes, UNITS, STRIDE, 1, 1)
    else:
        starts = (first + tl.arange(0, UNITS) * STRIDE)[None, :]
        for byte in tl.static_range(0, LENGTH, 4):
            word = tl.zeros((rows.shape[0], UNITS), tl.uint32)
            for i in tl.static_range(min(4, LENGTH - byte)):
                at = starts + (byte + i)
                mask = (at < row_bytes) & (at >= 0) if LENGTH > STRIDE else at < row_bytes
                word |= tl.load(rows + at, mask, 0).to(tl.uint32) << 8 * i
            words += (word,)
    return words


@triton.jit
def _interleaved(tensors: tl.tuple) -> tl.tensor:
    """Takes one column of each tensor in turn. Their number must be a power of two."""
    if len(tensors) == 1:
        return tensors[0]
    else:
        pairs: tl.tuple = ()
        for i in tl.static_range(len(tensors) // 2):
            pairs += (tl.interleave(tensors[i], tensors[i + len(tensors) // 2]),)
        return _interleaved(pairs)


@triton.jit
def _pieces(
    words: tl.tuple, FIRST: tl.constexpr, END: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tuple:
    """Cuts the bits from FIRST to END into pieces of LENGTH, each at the low end of a word."""
    pieces: tl.tuple = ()
    for bit in tl.static_range(FIRST, END, LENGTH):
        piece = words[bit // 32] >> bit % 32
        if bit % 32 + LENGTH > 32:
            piece |= words[bit // 32 + 1] << 32 - bit % 32
        pieces += (piece.to(tl.int32),)
    return pieces


@triton.jit
def _run_of(pieces: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Lays COUNT consecutive pieces of each unit along the last axis."""
    run: tl.tuple = ()
    for i in tl.static_range(FIRST, FIRST + COUNT):
        run += (pieces[i],)
    return _interleaved(run)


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
def _value(
    pieces: tl.tensor, signs: tl.tensor, table: tl.tensor, E: tl.constexpr, INDEX: tl.constexpr
) -> tl.tensor:
    """Decodes code INDEX of each piece. For a trellis, its top bit in `signs` negates it."""
    BIT: tl.constexpr = INDEX * E.bits
    if E.kind == "integer":
        # The code is left within float32's mantissa, so that several can share one shift. Bit KEPT
        # of the float BASE counts in ones, so placing the code there avoids a conversion.
        KEPT: tl.constexpr = BIT % 16
        BASE: tl.constexpr = (150 - KEPT << 23) - (E.min_value << KEPT)
        placed = float_of(_masked_xor(pieces >> BIT - KEPT, (1 << E.bits) - 1 << KEPT, BASE))
        return placed - (2.0 ** (23 - KEPT) - E.min_value)
    elif E.kind == "trellis":
        sign = signs << 32 - BIT - E.bits & -(1 << 31)
        return float_of(bits_of(_from_small_table(table, pieces >> BIT, E.bits)) ^ sign)
    elif E.bits <= 5:
        return _from_small_table(table, pieces >> BIT, E.bits)
    else:
        return values_of(pieces >> BIT & (1 << E.bits) - 1, table, E)


@triton.jit
def load_values(
    rows: tl.tensor,
    table: tl.tensor,
    first_col: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    E: tl.constexpr,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr = 0,
    ALIGNMENT: tl.constexpr = 1,
) -> tl.tensor:
    """Decodes WIDTH consecutive columns to float32, without any scale or zero point.

    `rows` points to the start of each packed row of `width` codes, and `row_bytes` is a multiple of
    ALIGNMENT. A unit has UNIT codes, or by default as few as it can. `first_col` must be a multiple
    of WIDTH.
    """
    if E.bits >= 8:
        cols = (first_col + tl.arange(0, WIDTH))[None, :]
        return values_of(gather_codes(rows, cols, cols < width, E.bits), table, E)
    else:
        IS_TRELLIS: tl.constexpr = E.kind == "trellis"
        CODES: tl.constexpr = max(UNIT, 8 if IS_TRELLIS else 8 // (E.bits & -E.bits))
        BYTES: tl.constexpr = CODES * E.bits // 8
        SIZE: tl.constexpr = min(16, BYTES & -BYTES, ALIGNMENT & -ALIGNMENT)
        # A trellis code depends on earlier steps of 8 codes, as kernels/base/trellis.py describes.
        HISTORY: tl.constexpr = _FAR * E.bits * IS_TRELLIS
        BACK: tl.constexpr = (HISTORY + SIZE - 1) // SIZE * SIZE
        first = first_col // WIDTH * (WIDTH // CODES * BYTES) - BACK
        words = _words(rows, first, row_bytes, WIDTH // CODES, BYTES, BACK + BYTES, SIZE)
        IN_PIECE: tl.constexpr = min(CODES, 8 if E.bits <= 4 else 4)
        COUNT: tl.constexpr = CODES // IN_PIECE
        STEP: tl.constexpr = 8 // IN_PIECE
        every = _pieces(words, 8 * (BACK - HISTORY), 8 * (BACK + BYTES), IN_PIECE * E.bits)
        pieces = _run_of(every, len(every) - COUNT, COUNT)
        signs = pieces
        if IS_TRELLIS:
            earlier = _run_of(every, (_FAR - _NEAR) * STEP, COUNT) ^ _run_of(every, 0, COUNT)
            pieces ^= (earlier.to(tl.uint32) & _top_bits(E.bits)).to(tl.int32)
            signs = _run_of(every, (_FAR - _SIGN_DELAY) * STEP, COUNT)
        values: tl.tuple = ()
        for i in tl.static_range(IN_PIECE):
            values += (_value(pieces, signs, table, E, i),)
        return _interleaved(values)
