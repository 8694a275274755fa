"""Inside a kernel: packed rows to codes to values, and back. `E` is an `Element`."""

import triton
import triton.language as tl

from fewbits.kernels.triton.launch import IS_INTERPRETED

_SIGN = tl.constexpr(-(1 << 31))
_INFINITY = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:  # by hand, since the interpreter has no bfloat16 arithmetic
        return float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From float32, to the nearest."""
    if IS_INTERPRETED and tl.bfloat16 == TYPE:
        bits = tl.where(x == x, bits_of(x), _NAN)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(TYPE, bitcast=True)
    return x.to(TYPE)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * tl.full((), 0x846CA68B, tl.uint32)
    return x ^ x >> 16


@triton.jit
def uniform(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    seed = seed.to(tl.int64)
    first = mix((index ^ seed).to(tl.uint32))
    mixed = mix(first + ((index >> 32) + (seed >> 32)).to(tl.uint32))
    return (mixed >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _look_up(at: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:
        return tl.load(at)
    # the compiler would send the codes through shared memory, to lay them out for a load
    read: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
    return tl.inline_asm_elementwise(read, "=f,l", [at.to(tl.int64)], tl.float32, True, 1)


@triton.jit
def _words(rows: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return rows.to(tl.pointer_type(tl.uint16 if BITS == 16 else tl.int32))


@triton.jit
def gather_codes(
    rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """At any columns. `rows` points to where each row starts."""
    if BITS > 8:
        return tl.load(_words(rows, BITS) + cols, mask, 0).to(tl.int32)
    if BITS == 8:
        return tl.load(rows + cols, mask, 0).to(tl.int32)
    at, shift = rows + (cols * BITS >> 3), (cols * BITS & 7).to(tl.int32)
    word = tl.load(at, mask, 0).to(tl.int32)
    if 8 % BITS != 0:
        word |= tl.load(at + 1, mask & (shift + BITS > 8), 0).to(tl.int32) << 8
    return word >> shift & (1 << BITS) - 1


@triton.jit
def _fields(
    word: tl.tensor, BITS: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Each word's COUNT fields, STEP bits apart, side by side."""
    if COUNT == 1:
        return word.to(tl.int32) & (1 << BITS) - 1
    even = _fields(word, BITS, 2 * STEP, COUNT // 2)
    return tl.interleave(even, _fields(word >> STEP, BITS, 2 * STEP, COUNT // 2))


@triton.jit
def load_codes(
    rows: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns from `first`, which is a multiple of that. Each byte is read once."""
    if BITS >= 8:
        cols = (first + tl.arange(0, WIDTH))[None, :]
        return gather_codes(rows, cols, cols < width, BITS)
    BYTES: tl.constexpr = BITS // (BITS & -BITS)  # the fewest that hold whole codes
    COUNT: tl.constexpr = 8 * BYTES // BITS
    start = tl.multiple_of(first // COUNT, WIDTH // COUNT)
    at = ((start + tl.arange(0, WIDTH // COUNT)) * BYTES)[None, :]
    word = tl.load(rows + at, at < row_bytes, 0).to(tl.int64 if BYTES > 3 else tl.int32)
    for i in tl.static_range(1, BYTES):
        word |= tl.load(rows + at + i, at + i < row_bytes, 0).to(word.dtype) << 8 * i
    return _fields(word, BITS, BITS, COUNT)


@triton.jit
def store_codes(
    rows: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    codes: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Codes past the end of a row must be zero."""
    WIDTH: tl.constexpr = codes.shape[1]
    if BITS >= 8:
        cols = (first + tl.arange(0, WIDTH))[None, :]
        to = _words(rows, BITS) + cols if BITS > 8 else rows + cols
        tl.store(to, codes.to(to.dtype.element_ty), is_row & (cols < width))
    else:
        BYTES: tl.constexpr = BITS // (BITS & -BITS)
        COUNT: tl.constexpr = 8 * BYTES // BITS
        fields = tl.reshape(codes, (codes.shape[0], WIDTH // COUNT, COUNT))
        shifts = (tl.arange(0, COUNT) * BITS)[None, None, :]
        word = tl.sum(fields.to(tl.int64 if BYTES > 3 else tl.int32) << shifts, 2)
        start = tl.multiple_of(first // COUNT, WIDTH // COUNT)
        at = ((start + tl.arange(0, WIDTH // COUNT)) * BYTES)[None, :]
        for i in tl.static_range(BYTES):
            tl.store(rows + at + i, (word >> 8 * i).to(tl.uint8), is_row & (at + i < row_bytes))


@triton.jit
def values_of(codes: tl.tensor, table: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Float32."""
    if E.kind == "integer":  # the last bits of 2^23 count in ones, which saves a conversion
        return float_of(codes ^ (0x4B000000 - E.low)) - (2.0**23 - E.low)
    if E.kind == "codebook":
        return _look_up(table + codes)
    if E.kind == "exponent":
        return float_of(tl.where(codes == E.nan_code, _NAN, tl.maximum(codes << 23, 1 << 22)))
    if E.hardware == "float16":
        return codes.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    if E.hardware != "":
        return float_of(codes << 32 - E.bits)
    magnitude = codes >> E.padding & (1 << E.sign_shift) - 1
    # In float32's places, the fields give the value but for the bias, subnormals included.
    bits = bits_of(float_of(magnitude << 23 - E.mantissa_bits) * 2.0 ** (127 - E.bias))
    if E.infinity_code >= 0:
        bits = tl.where(magnitude > E.max_code, _NAN, bits)
        bits = tl.where(magnitude == E.infinity_code, _INFINITY, bits)
    elif E.nan_code == 1 << E.sign_shift:
        bits = tl.where(codes << 32 - E.bits == _SIGN, _NAN, bits)
    elif E.nan_code >= 0:
        bits = tl.where(magnitude == E.nan_code, _NAN, bits)
    return float_of(bits | codes << 32 - E.bits & _SIGN)


@triton.jit
def _rounds_inward(negative: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE == "up":
        return negative
    if MODE == "down":
        return ~negative
    return tl.full(negative.shape, MODE == "toward_zero", tl.int1)


@triton.jit
def _rounds_away(
    fraction: tl.tensor, below: tl.tensor, negative: tl.tensor, noise: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    if MODE == "nearest_even":
        away = (fraction > 0.5) | (fraction == 0.5) & (below & 1 == 1)
    elif MODE == "nearest_away":
        away = fraction >= 0.5
    elif MODE == "stochastic":
        away = fraction > noise
    else:
        away = (fraction > 0) & ~_rounds_inward(negative, MODE)
    return away.to(tl.int32)


@triton.jit
def _float_magnitudes(
    x: tl.tensor, noise: tl.tensor, E: tl.constexpr, MODE: tl.constexpr
) -> tl.tensor:
    """Codes without a sign, which may be past the range."""
    size = tl.minimum(bits_of(x) & 0x7FFFFFFF, _INFINITY)
    DROPPED: tl.constexpr = 23 - E.mantissa_bits
    if MODE == "nearest_even" and E.kind == "float" and DROPPED > 1 and DROPPED - E.bias < 126:
        rebased = size - (127 - E.bias << 23)
        normal = rebased + ((1 << DROPPED - 1) - 1) + (rebased >> DROPPED & 1) >> DROPPED
        # The last bit of this is a subnormal's step, so adding it rounds to one.
        RULER: tl.constexpr = 128 - E.bias + DROPPED << 23
        small = bits_of(float_of(size) + float_of(tl.full((), RULER, tl.int32))) - RULER
        return tl.where(rebased < 1 << 23, small, normal)
    LOWEST: tl.constexpr = 1 - E.bias
    TOP: tl.constexpr = LOWEST + (E.max_code >> E.mantissa_bits)
    exponent = tl.minimum(tl.maximum((size >> 23) - 127, LOWEST), TOP if TOP < 127 else 127)
    scaled = float_of(tl.minimum(size, _INFINITY - 1)) * float_of(128 - exponent << 23)
    steps = tl.minimum(scaled, 4.0) * 2.0 ** (E.mantissa_bits - 1)
    whole = steps.to(tl.int32)
    fraction = steps - whole.to(tl.float32)
    if E.kind == "exponent":  # code 0 is half of code 1, not zero
        fraction = tl.where(whole == 0, 2 * fraction - 1, fraction)
    codes = (exponent - LOWEST << E.mantissa_bits) + whole
    return codes + _rounds_away(fraction, codes, bits_of(x) < 0, noise, MODE)


@triton.jit
def _float_codes(
    x: tl.tensor, noise: tl.tensor, E: tl.constexpr, MODE: tl.constexpr, SATURATE: tl.constexpr
) -> tl.tensor:
    codes, negative = _float_magnitudes(x, noise, E, MODE), bits_of(x) < 0
    is_infinite = bits_of(x) & 0x7FFFFFFF == _INFINITY
    overflow = is_infinite | (codes > E.max_code) & ~_rounds_inward(negative, MODE)
    codes = tl.minimum(codes, E.max_code)
    BEYOND: tl.constexpr = E.infinity_code if E.infinity_code >= 0 else E.nan_code
    if not SATURATE and BEYOND >= 0:
        codes = tl.where(overflow, BEYOND, codes)
    if E.kind == "exponent":
        nan = ~(x >= 0)
    else:
        nan = x != x
        has_sign = negative if E.has_negative_zero else negative & (codes != 0)
        codes |= has_sign.to(tl.int32) << E.sign_shift
    codes = tl.where(nan, E.nan_code if E.nan_code >= 0 else 0, codes).to(tl.int32)
    return codes << E.padding, nan if SATURATE else nan | overflow


@triton.jit
def codes_of(
    x: tl.tensor,
    zero_point: tl.tensor,
    noise: tl.tensor,
    table: tl.tensor,
    E: tl.constexpr,
    MODE: tl.constexpr,
    SATURATE: tl.constexpr,
) -> tl.tensor:
    """The codes, and where a type without NaN cannot express the value.

    A codebook rounds only to the nearest, and saturates.
    """
    if E.kind == "integer":
        size = tl.where(tl.abs(x) < 2.0**20, tl.abs(x), 2.0**20)
        if MODE == "nearest_even":
            whole = bits_of(size + 2.0**23) - 0x4B000000
        else:
            whole = size.to(tl.int32)
            whole += _rounds_away(size - whole.to(tl.float32), whole, x < 0, noise, MODE)
        wanted = tl.where(x < 0, -whole, whole) + zero_point
        codes = tl.minimum(tl.maximum(wanted, E.low), E.low + (1 << E.bits) - 1)
        return codes & (1 << E.bits) - 1, x != x if SATURATE else (x != x) | (codes != wanted)
    if E.kind == "codebook":
        ranks = tl.zeros(x.shape, tl.int32)
        for i in range(E.size - 1):
            ranks += (x > tl.load(table + 256 + i)).to(tl.int32)
        return _look_up(table + 512 + ranks).to(tl.int32), x != x
    return _float_codes(x, noise, E, MODE, SATURATE)


@triton.jit
def nearest_codes(
    x: tl.tensor, zero_point: tl.tensor, table: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    codes, _ = codes_of(x, zero_point, 0.0, table, E, "nearest_even", True)
    return codes


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A scale of zero gives zeros."""
    divisor = float_of(tl.where(scale == 0, _INFINITY, bits_of(scale)))
    return tl.math.div_rn(x, tl.broadcast_to(divisor, x.shape))
