"""Device functions that unpack, decode, encode and pack values inside a kernel.

Throughout, `E` is the `Element` that describes a dtype, and `table` is its `table_of`.

Triton goes on compiling after a `return` inside a compile-time `if`, though its interpreter does
not. In all the kernels, the other case must therefore stay inside an `else`.
"""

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
    """Converts to float32."""
    if x.dtype == tl.bfloat16:  # The interpreter has no bfloat16 arithmetic, so shift the bits.
        return float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Converts float32 to TYPE, rounding to nearest even."""
    if IS_INTERPRETED and TYPE == tl.bfloat16:
        bits = tl.where(x == x, bits_of(x), _NAN)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(TYPE, bitcast=True)
    else:
        return x.to(TYPE)


@triton.jit
def load_floats(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads floats, with zeros outside the mask. The interpreter loads bfloat16 as bits."""
    if IS_INTERPRETED and x.dtype.element_ty == tl.bfloat16:
        return tl.load(x.to(tl.pointer_type(tl.int16)), mask, 0).to(tl.bfloat16, bitcast=True)
    else:
        return tl.load(x, mask, 0.0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns `a @ b` plus any `sums`. PRECISION says how float32 operands are multiplied."""
    if IS_INTERPRETED and a.dtype == tl.bfloat16:  # The interpreter has no bfloat16 arithmetic.
        return tl.dot(widen(a), widen(b), sums)
    else:
        return tl.dot(a, b, sums, input_precision=PRECISION)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """Hashes 32-bit integers, exactly as kernels/base/noise.py does."""
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * tl.full((), 0x846CA68B, tl.uint32)
    return x ^ x >> 16


@triton.jit
def uniform(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Returns a random number in [0, 1) for each element index, for stochastic rounding."""
    seed = seed.to(tl.int64)
    low_hash = mix((index ^ seed).to(tl.uint32))
    mixed = mix(low_hash + ((index >> 32) + (seed >> 32)).to(tl.uint32))
    return (mixed >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def _look_up(address: tl.tensor) -> tl.tensor:
    """Loads float32 entries of a codebook's table."""
    if IS_INTERPRETED:
        return tl.load(address)
    else:
        # For tl.load, the compiler would first rearrange the codes through shared memory.
        instruction: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
        return tl.inline_asm_elementwise(
            instruction, "=f,l", [address.to(tl.int64)], tl.float32, True, 1
        )


@triton.jit
def _as_word_pointers(rows: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return rows.to(tl.pointer_type(tl.uint16 if BITS == 16 else tl.int32))


@triton.jit
def gather_codes(
    rows: tl.tensor, cols: tl.tensor, mask: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Loads the codes at arbitrary columns. `rows` points to the start of each packed row."""
    if BITS > 8:
        return tl.load(_as_word_pointers(rows, BITS) + cols, mask, 0).to(tl.int32)
    elif BITS == 8:
        return tl.load(rows + cols, mask, 0).to(tl.int32)
    else:
        address = rows + (cols * BITS >> 3)
        shift = (cols * BITS & 7).to(tl.int32)
        word = tl.load(address, mask, 0).to(tl.int32)
        if 8 % BITS != 0:  # A code may continue in the next byte.
            word |= tl.load(address + 1, mask & (shift + BITS > 8), 0).to(tl.int32) << 8
        return word >> shift & (1 << BITS) - 1


@triton.jit
def store_codes(
    rows: tl.tensor,
    row_mask: tl.tensor,
    first_col: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    codes: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    """Packs a tile of codes into rows from `first_col` on. Codes past a row's end must be zero."""
    WIDTH: tl.constexpr = codes.shape[1]
    if BITS >= 8:
        cols = (first_col + tl.arange(0, WIDTH))[None, :]
        address = _as_word_pointers(rows, BITS) + cols if BITS > 8 else rows + cols
        tl.store(address, codes.to(address.dtype.element_ty), row_mask & (cols < width))
    else:
        BYTES: tl.constexpr = BITS // (BITS & -BITS)
        COUNT: tl.constexpr = 8 * BYTES // BITS
        fields = tl.reshape(codes, (codes.shape[0], WIDTH // COUNT, COUNT))
        shifts = (tl.arange(0, COUNT) * BITS)[None, None, :]
        word = tl.sum(fields.to(tl.int64 if BYTES > 3 else tl.int32) << shifts, 2)
        start = tl.multiple_of(first_col // COUNT, WIDTH // COUNT)
        offsets = ((start + tl.arange(0, WIDTH // COUNT)) * BYTES)[None, :]
        for i in tl.static_range(BYTES):
            byte = (word >> 8 * i).to(tl.uint8)
            tl.store(rows + offsets + i, byte, row_mask & (offsets + i < row_bytes))


@triton.jit
def values_of(codes: tl.tensor, table: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """Decodes codes to their float32 values, without any scale or zero point."""
    if E.kind == "integer":
        # The mantissa of 2^23 counts in ones, so placing the code there avoids a conversion.
        return float_of(codes ^ (0x4B000000 - E.min_value)) - (2.0**23 - E.min_value)
    elif E.kind == "codebook":
        return _look_up(table + codes)
    elif E.kind == "exponent":  # Code 0 is 2^-127, which is subnormal in float32.
        return float_of(tl.where(codes == E.nan_code, _NAN, tl.maximum(codes << 23, 1 << 22)))
    elif E.native == "float16":
        return codes.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif E.native == "float8" and not IS_INTERPRETED and tl.target_info.cuda_capability_geq(8, 9):
        FP8: tl.constexpr = tl.float8e4nv if E.mantissa_bits == 3 else tl.float8e5
        return codes.to(tl.uint8).to(FP8, bitcast=True).to(tl.float32)
    elif E.native == "bfloat16" or E.native == "float32":
        return float_of(codes << 32 - E.bits)
    else:
        magnitude = codes >> E.padding & (1 << E.sign_shift) - 1
        # Moved into float32's fields, a code is off only by the bias, even if it is subnormal.
        bits = bits_of(float_of(magnitude << 23 - E.mantissa_bits) * 2.0 ** (127 - E.bias))
        if E.infinity_code >= 0:
            bits = tl.where(magnitude > E.max_code, _NAN, bits)
            bits = tl.where(magnitude == E.infinity_code, _INFINITY, bits)
        elif E.nan_code == 1 << E.sign_shift:  # The fnuz types use negative zero's code for NaN.
            bits = tl.where(codes << 32 - E.bits == _SIGN, _NAN, bits)
        elif E.nan_code >= 0:
            bits = tl.where(magnitude == E.nan_code, _NAN, bits)
        return float_of(bits | codes << 32 - E.bits & _SIGN)


@triton.jit
def _rounds_toward_zero(negative: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Tells for each sign whether the rounding mode takes no finite value past the range."""
    if MODE == "up":
        return negative
    elif MODE == "down":
        return ~negative
    else:
        return tl.full(negative.shape, MODE == "toward_zero" or MODE == "to_odd", tl.int1)


@triton.jit
def _rounds_away(
    fraction: tl.tensor, below: tl.tensor, negative: tl.tensor, noise: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """Returns 1 where a magnitude `fraction` of a step above the code `below` rounds up, else 0."""
    if MODE == "nearest_even":
        away = (fraction > 0.5) | (fraction == 0.5) & (below & 1 == 1)
    elif MODE == "nearest_away":
        away = fraction >= 0.5
    elif MODE == "stochastic":
        away = fraction > noise
    elif MODE == "to_odd":
        away = (fraction > 0) & (below & 1 == 0)
    else:
        away = (fraction > 0) & ~_rounds_toward_zero(negative, MODE)
    return away.to(tl.int32)


@triton.jit
def _float_magnitudes(
    x: tl.tensor, noise: tl.tensor, E: tl.constexpr, MODE: tl.constexpr
) -> tl.tensor:
    """Returns the rounded code of each magnitude, which may exceed the type's largest code."""
    magnitude = tl.minimum(bits_of(x) & 0x7FFFFFFF, _INFINITY)
    DROPPED: tl.constexpr = 23 - E.mantissa_bits
    if MODE == "nearest_even" and E.kind == "float" and DROPPED > 1 and DROPPED - E.bias < 126:
        rebased = magnitude - (127 - E.bias << 23)
        normal = rebased + ((1 << DROPPED - 1) - 1) + (rebased >> DROPPED & 1) >> DROPPED
        # The last place of this float is worth one subnormal step, so adding it does the rounding.
        MAGIC: tl.constexpr = 128 - E.bias + DROPPED << 23
        subnormal = bits_of(float_of(magnitude) + float_of(tl.full((), MAGIC, tl.int32))) - MAGIC
        return tl.where(rebased < 1 << 23, subnormal, normal)
    else:
        MIN_EXPONENT: tl.constexpr = 1 - E.bias
        MAX_EXPONENT: tl.constexpr = MIN_EXPONENT + (E.max_code >> E.mantissa_bits)
        exponent = tl.maximum((magnitude >> 23) - 127, MIN_EXPONENT)
        exponent = tl.minimum(exponent, MAX_EXPONENT if MAX_EXPONENT < 127 else 127)
        # `steps` is the magnitude in units of the target type's last place at that exponent.
        scaled = float_of(tl.minimum(magnitude, _INFINITY - 1)) * float_of(128 - exponent << 23)
        steps = tl.minimum(scaled, 4.0) * 2.0 ** (E.mantissa_bits - 1)
        whole = steps.to(tl.int32)
        fraction = steps - whole.to(tl.float32)
        if E.kind == "exponent":  # Code 0 stands for half of code 1, and not for zero.
            fraction = tl.where(whole == 0, 2 * fraction - 1, fraction)
        codes = (exponent - MIN_EXPONENT << E.mantissa_bits) + whole
        return codes + _rounds_away(fraction, codes, bits_of(x) < 0, noise, MODE)


@triton.jit
def _float_codes(
    x: tl.tensor, noise: tl.tensor, E: tl.constexpr, MODE: tl.constexpr, SATURATE: tl.constexpr
) -> tl.tensor:
    """Implements `codes_of` for floats, adding sign, overflow and NaN to the magnitudes."""
    codes = _float_magnitudes(x, noise, E, MODE)
    negative = bits_of(x) < 0
    is_infinite = bits_of(x) & 0x7FFFFFFF == _INFINITY
    overflow = is_infinite | (codes > E.max_code) & ~_rounds_toward_zero(negative, MODE)
    codes = tl.minimum(codes, E.max_code)
    OVERFLOW_CODE: tl.constexpr = E.infinity_code if E.infinity_code >= 0 else E.nan_code
    if not SATURATE and OVERFLOW_CODE >= 0:
        codes = tl.where(overflow, OVERFLOW_CODE, codes)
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
    """Rounds float32 values to codes, and returns them with a mask of unrepresentable values.

    The mask matters only for a type without NaN. A codebook ignores MODE and SATURATE: it always
    takes the nearest value.
    """
    if E.kind == "integer":
        # The cap is beyond every code, and keeps infinity and NaN out of the integer arithmetic.
        magnitude = tl.where(tl.abs(x) < 2.0**20, tl.abs(x), 2.0**20)
        if MODE == "nearest_even":
            whole = bits_of(magnitude + 2.0**23) - 0x4B000000
        else:
            whole = magnitude.to(tl.int32)
            whole += _rounds_away(magnitude - whole.to(tl.float32), whole, x < 0, noise, MODE)
        unclamped = tl.where(x < 0, -whole, whole) + zero_point
        codes = tl.minimum(tl.maximum(unclamped, E.min_value), E.min_value + (1 << E.bits) - 1)
        unrepresentable = x != x if SATURATE else (x != x) | (codes != unclamped)
        return codes & (1 << E.bits) - 1, unrepresentable
    elif E.kind == "codebook":
        ranks = tl.zeros(x.shape, tl.int32)
        for i in range(E.codebook_size - 1):
            ranks += (x > tl.load(table + 256 + i)).to(tl.int32)
        return _look_up(table + 512 + ranks).to(tl.int32), x != x
    else:
        return _float_codes(x, noise, E, MODE, SATURATE)


@triton.jit
def nearest_codes(
    x: tl.tensor, zero_point: tl.tensor, table: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    """Rounds float32 values to the nearest codes, saturating at the ends of the range."""
    codes, _ = codes_of(x, zero_point, 0.0, table, E, "nearest_even", True)
    return codes


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the correctly rounded `x / scale`, or zero where the scale is zero."""
    divisor = float_of(tl.where(scale == 0, _INFINITY, bits_of(scale)))
    return tl.math.div_rn(x, tl.broadcast_to(divisor, x.shape))
