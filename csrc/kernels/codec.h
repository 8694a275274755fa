// Encodes values and decodes codes, up to kRun at a time. The loops have no branches, so that they
// vectorize.
#pragma once

#include "kernels/packing.h"

namespace fewbits::FEWBITS_ISA {

constexpr float kNoZeroPoints[kRun] = {};
constexpr int32_t kInfinityBits = 0x7F800000;

// Rounds a magnitude under 2^22 to nearest even. Adding 1.5 * 2^23 leaves the integer in the low
// bits.
FEWBITS_INLINE int32_t nearest_integer(float x) {
  return bit_cast<int32_t>(x + 0x1.8p23f) - bit_cast<int32_t>(0x1.8p23f);
}

template <class Real>
struct Ieee;
template <>
struct Ieee<float> {
  using Bits = int32_t;
  static constexpr int kMantissa = 23, kBias = 127;
  static FEWBITS_INLINE float abs(float x) { return __builtin_fabsf(x); }
  static const float* midpoints(const Element& e) { return e.midpoints_rounded_down; }
};
template <>
struct Ieee<double> {
  using Bits = int64_t;
  static constexpr int kMantissa = 52, kBias = 1023;
  static FEWBITS_INLINE double abs(double x) { return __builtin_fabs(x); }
  static const double* midpoints(const Element& e) { return e.midpoints; }
};

template <class Real>
FEWBITS_INLINE Real power_of_two(int32_t exponent) {
  using I = Ieee<Real>;
  return bit_cast<Real>(typename I::Bits(exponent + I::kBias) << I::kMantissa);
}

FEWBITS_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15) * 0x846CA68Bu;
  return x ^ x >> 16;
}

// Returns uniform noise in [0, 1). It depends only on the seed and the element's index, so the
// thread count cannot change it.
FEWBITS_INLINE float noise(uint64_t seed, uint64_t index) {
  const uint32_t first = mix(uint32_t(index) ^ uint32_t(seed));
  return float(int32_t(mix(first + uint32_t(index >> 32) + uint32_t(seed >> 32)) >> 8)) * 0x1p-24f;
}

// Returns 1 if a magnitude rounds up to the next code, where it lies `fraction` of the way there
// from the code `below`.
template <Rounding Mode, class Real>
FEWBITS_INLINE int32_t rounds_away(Real fraction, int32_t below, bool negative, uint64_t seed,
                                   uint64_t index) {
  constexpr Real half = 0.5;
  switch (Mode) {
    case Rounding::nearest_even:
      return (fraction > half ? 1 : 0) | (fraction == half ? below & 1 : 0);
    case Rounding::nearest_away:
      return fraction >= half;
    case Rounding::up:
      return !negative & (fraction > 0);
    case Rounding::down:
      return negative & (fraction > 0);
    case Rounding::stochastic:
      return fraction > noise(seed, index);
    case Rounding::to_odd:
      return fraction > 0 ? ~below & 1 : 0;
    default:
      return 0;
  }
}

// Up to kRun values to encode. `index` is the first one's position in the whole tensor.
template <class Real>
struct Run {
  const Real* values;
  const float* zero_points;  // integers only; may be null
  int count;
  uint64_t index;
};

// Each encoder returns whether the type could express every value.
template <Rounding Mode, class Real>
bool encode_integers(Run<Real> run, const Element& e, RoundingRule rule,
                     uint32_t* __restrict codes) {
  const float* zero_points = run.zero_points ? run.zero_points : kNoZeroPoints;
  const int32_t mask = (1 << e.bits) - 1, low = e.is_signed ? -(1 << (e.bits - 1)) : 0;
  const int32_t high = low + mask;
  int32_t nan = 0, clipped = 0;
  for (int i = 0; i < run.count; ++i) {
    const Real x = run.values[i], magnitude = min(Ieee<Real>::abs(x), Real(1 << 20));
    int32_t whole = int32_t(magnitude);
    whole += rounds_away<Mode>(magnitude - Real(whole), whole, x < 0, rule.seed, run.index + i);
    const int32_t wanted = (x < 0 ? -whole : whole) + int32_t(zero_points[i]);
    const int32_t code = min(max(wanted, low), high);
    nan |= x != x ? 1 : 0;
    clipped |= code ^ wanted;
    codes[i] = code & mask;
  }
  return !nan && (rule.saturate || !clipped);
}

template <Rounding Mode, class Real>
bool encode_floats(Run<Real> run, const Element& e, RoundingRule rule, uint32_t* __restrict codes) {
  using I = Ieee<Real>;
  const int32_t mantissa_bits = e.mantissa_bits, padding = e.padding, max_code = e.max_code;
  const int32_t lowest = 1 - e.bias, highest = lowest + (max_code >> mantissa_bits);
  const int32_t top = min(highest, 127), nan_code = e.nan_code;
  const int32_t overflow_code = rule.saturate ? max_code : e.overflow_code;
  const int32_t sign_bit = e.is_signed ? 1u << e.sign_shift : 0;
  const int32_t zero_sign_bit = e.has_negative_zero ? sign_bit : 0;
  const Real half_steps = power_of_two<Real>(mantissa_bits - 1), infinity = __builtin_inff();
  // Without a zero, code 0 stands for half of code 1, and values below it round up to it.
  const Real first_slope = e.has_zero ? 1 : 2, first_offset = e.has_zero ? 0 : 1;
  const Real nan_below = e.is_signed ? -infinity : 0;
  int32_t nans = 0, overflows = 0;
  for (int i = 0; i < run.count; ++i) {
    const Real x = run.values[i], magnitude = I::abs(x);
    const bool negative = bit_cast<typename I::Bits>(x) < 0;
    const int32_t own_exponent =
        int32_t(bit_cast<typename I::Bits>(magnitude) >> I::kMantissa) - I::kBias;
    const int32_t exponent = min(max(own_exponent, lowest), top);
    // This is the magnitude in steps of its binade. A single factor could overflow.
    const Real steps = min(magnitude * power_of_two<Real>(1 - exponent), Real(4)) * half_steps;
    const int32_t whole = int32_t(steps);
    Real fraction = steps - Real(whole);
    fraction = whole == 0 ? fraction * first_slope - first_offset : fraction;
    int32_t code = ((exponent - lowest) << mantissa_bits) + whole;
    code += rounds_away<Mode>(fraction, code, negative, rule.seed, run.index + i);

    const bool inward = Mode == Rounding::toward_zero || Mode == Rounding::to_odd ||
                        (Mode == Rounding::up ? negative : Mode == Rounding::down && !negative);
    const bool stays_finite = inward & (magnitude < infinity), overflow = code > max_code;
    code = overflow ? (stays_finite ? max_code : overflow_code) : code;
    const bool nan = !(x >= nan_below);
    code |= negative ? (code == 0 ? zero_sign_bit : sign_bit) : 0;
    codes[i] = uint32_t(nan ? nan_code : code) << padding;
    nans |= nan ? 1 : 0;
    overflows |= (overflow & !stays_finite) ? 1 : 0;
  }
  return e.has_nan || (!nans && (rule.saturate || !overflows));
}

// Calls body(i) for each value, and prefetches the values of the next run.
template <class Real, class Body>
FEWBITS_INLINE void for_each_value(const Real* values, int count, const Body& body) {
  constexpr int step = 64;
  int first = 0;
  for (; first + step <= count; first += step) {
    FEWBITS_UNROLL for (int i = 0; i < step; i += 64 / sizeof(Real)) {
      __builtin_prefetch(values + first + i + kRun);
    }
    _Pragma("GCC unroll 8") for (int i = 0; i < step; ++i) body(first + i);
  }
  for (int i = first; i < count; ++i) body(i);
}

// The next three handle the common case, float32 rounded to nearest even, in a third of the
// instructions.
inline bool encode_integers_fast(Run<float> run, const Element& e, RoundingRule rule,
                                 uint32_t* __restrict codes) {
  if (!rule.saturate) return encode_integers<Rounding::nearest_even>(run, e, rule, codes);
  const float* zero_points = run.zero_points ? run.zero_points : kNoZeroPoints;
  const int32_t mask = (1 << e.bits) - 1;
  const float low = e.is_signed ? -(1 << (e.bits - 1)) : 0, high = low + mask;
  int32_t nan = 0;
  for_each_value(run.values, run.count, [&](int i) FEWBITS_INLINE_LAMBDA {
    const float x = run.values[i], zero = zero_points[i];
    codes[i] = (nearest_integer(max(min(x, high - zero), low - zero)) + int32_t(zero)) & mask;
    nan |= x != x ? -1 : 0;
  });
  return !nan;
}

inline bool encode_floats_fast(Run<float> run, const Element& e, RoundingRule rule,
                               uint32_t* __restrict codes) {
  const int32_t dropped = 23 - e.mantissa_bits, padding = e.padding, nan_code = e.nan_code;
  const int32_t rebias = (127 - e.bias) << 23, first_normal = rebias + (1 << 23);
  const int32_t almost_half = (1 << (dropped - 1)) - 1, sign_bit = 1 << e.sign_shift;
  const int32_t limit = rule.saturate ? e.max_code : e.overflow_code;
  // The last bit of `magic` is the spacing of the subnormals, so adding it rounds to a subnormal.
  const float magic = power_of_two<float>(1 - e.bias + dropped);
  const auto unlimited = [&](int32_t magnitude) FEWBITS_INLINE_LAMBDA {
    const uint32_t bits = magnitude - rebias;
    const int32_t normal = (bits + almost_half + (bits >> dropped & 1)) >> dropped;
    const float aligned = bit_cast<float>(magnitude) + magic;
    return magnitude < first_normal ? bit_cast<int32_t>(aligned) - bit_cast<int32_t>(magic)
                                    : normal;
  };
  int32_t largest = 0;
  with_constant<0, 1>(e.has_negative_zero, [&](auto has_negative_zero) FEWBITS_INLINE_LAMBDA {
    for_each_value(run.values, run.count, [&](int i) FEWBITS_INLINE_LAMBDA {
      const int32_t bits = load<int32_t>(run.values + i), magnitude = bits & 0x7FFFFFFF;
      const int32_t code = min(unlimited(magnitude), limit);
      codes[i] = code | (bits >> 31 & (has_negative_zero.value || code ? sign_bit : 0));
      largest = max(largest, magnitude);
    });
  });
  if (largest > kInfinityBits || padding) {
    for (int i = 0; i < run.count; ++i) {
      codes[i] = (run.values[i] != run.values[i] ? nan_code : codes[i]) << padding;
    }
  }
  if (e.has_nan) return true;
  return largest <= kInfinityBits && (rule.saturate || unlimited(largest) <= int32_t(e.max_code));
}

// Encodes a type that has only float32's exponent, such as E8M0.
inline bool encode_exponents_fast(Run<float> run, const Element& e, RoundingRule rule,
                                  uint32_t* __restrict codes) {
  const int32_t limit = rule.saturate ? e.max_code : e.overflow_code, nan_code = e.nan_code;
  for_each_value(run.values, run.count, [&](int i) FEWBITS_INLINE_LAMBDA {
    const uint32_t bits = load<uint32_t>(run.values + i) & 0x7FFFFFFF;
    const int32_t code = (bits + 0x3FFFFF + (bits >> 23 & 1)) >> 23;
    codes[i] = run.values[i] >= 0 ? (int32_t(bits) <= 0x600000 ? 0 : min(code, limit)) : nan_code;
  });
  return true;
}

// A codebook has no even codes, so under nearest_even a tie takes the lower value.
template <Rounding Mode, class Real>
bool encode_codebook(Run<Real> run, const Element& e, RoundingRule rule,
                     uint32_t* __restrict ranks) {
  const int last = e.size - 1;
  const Real* midpoints = Ieee<Real>::midpoints(e);
  int32_t nan = 0, outside = 0;
  const Real least = e.sorted[0], greatest = e.sorted[last];
  for_each_value(run.values, run.count, [&](int i) FEWBITS_INLINE_LAMBDA {
    const Real x = run.values[i];
    nan |= x != x ? 1 : 0;
    outside |= ((x < least) | (x > greatest)) ? 1 : 0;
    ranks[i] = 0;
  });
  // Midpoints past the last are infinite.
  for (int first = 0; first < last; first += 15) {
    Real bounds[15];
    __builtin_memcpy(bounds, midpoints + first, sizeof bounds);
    for (int i = 0; i < run.count; ++i) {
      FEWBITS_UNROLL for (Real bound : bounds) ranks[i] += run.values[i] > bound ? 1 : 0;
    }
  }
  if constexpr (Mode != Rounding::nearest_even) {
    for (int i = 0; i < run.count; ++i) {
      const double x = run.values[i];
      const int below = int(ranks[i]) - (x < e.sorted[ranks[i]]);
      if (below < 0 || below == last || x == e.sorted[below]) continue;
      const double low = e.sorted[below], high = e.sorted[below + 1];
      const bool tie = x == e.midpoints[below], higher_is_smaller = high < -low;
      switch (Mode) {
        case Rounding::nearest_away:
          ranks[i] += tie && !higher_is_smaller;
          break;
        case Rounding::stochastic:
          ranks[i] = below + ((x - low) / (high - low) > noise(rule.seed, run.index + i));
          break;
        case Rounding::to_odd:
          ranks[i] = below | 1;
          break;
        default:
          ranks[i] =
              below + (Mode == Rounding::toward_zero ? higher_is_smaller : Mode == Rounding::up);
      }
    }
  }
  bool in_order = true;
  for (int i = 0; i <= last; ++i) in_order &= e.sorted_codes[i] == i;
  if (!in_order) {
    for (int i = 0; i < run.count; ++i) ranks[i] = e.sorted_codes[ranks[i]];
  }
  return !nan && (rule.saturate || !outside);
}

template <class Real>
bool encode_run(Run<Real> run, const Element& e, RoundingRule rule, uint32_t* codes) {
  if (rule.mode == Rounding::nearest_even && e.kind != Kind::codebook && e.mantissa_bits < 22) {
    if constexpr (sizeof(Real) == sizeof(double)) {
      // Rounding to odd first gives a float that rounds to the narrow type as the double would.
      alignas(64) float odd[kRun];
      for_each_value(run.values, run.count, [&](int i) FEWBITS_INLINE_LAMBDA {
        const double x = run.values[i];
        const float near = float(x);
        const double excess = __builtin_fabs(double(near)) - __builtin_fabs(x);
        odd[i] = bit_cast<float>((bit_cast<int32_t>(near) - (excess > 0)) |
                                 (__builtin_fabs(excess) > 0));
      });
      return encode_run(Run<float>{odd, run.zero_points, run.count, run.index}, e, rule, codes);
    } else {
      if (e.kind == Kind::integer) return encode_integers_fast(run, e, rule, codes);
      return (e.has_zero ? encode_floats_fast : encode_exponents_fast)(run, e, rule, codes);
    }
  }
  bool expressed = true;
  with_constant<0, int(Rounding::to_odd)>(int(rule.mode), [&](auto constant) {
    constexpr auto mode = Rounding(constant.value);
    expressed = e.kind == Kind::integer    ? encode_integers<mode>(run, e, rule, codes)
                : e.kind == Kind::floating ? encode_floats<mode>(run, e, rule, codes)
                                           : encode_codebook<mode>(run, e, rule, codes);
  });
  return expressed;
}

// kernels.cpp compiles this for all the files that call it.
extern template bool encode_run(Run<float>, const Element&, RoundingRule, uint32_t*);

inline void decode_floats(const uint32_t* __restrict codes, int count, const Element& e,
                          float* __restrict values) {
  const int32_t padding = e.padding, mantissa_bits = e.mantissa_bits, sign_shift = e.sign_shift;
  const int32_t magnitude_mask = (1u << sign_shift) - 1, max_code = e.max_code;
  const int32_t infinity_code = e.has_infinity ? e.overflow_code : -1;
  const int32_t nan_code = e.has_nan ? e.nan_code : -1, first_normal = 1 << mantissa_bits;
  const uint32_t rebias = (127 - e.bias) << 23;
  const float subnormal_step = float(power_of_two<double>(1 - e.bias - mantissa_bits));
  for (int i = 0; i < count; ++i) {
    const int32_t code = codes[i] >> padding, magnitude = code & magnitude_mask;
    uint32_t bits = (uint32_t(magnitude) << (23 - mantissa_bits)) + rebias;
    const float subnormal = float(magnitude) * subnormal_step;
    bits = magnitude < first_normal ? bit_cast<uint32_t>(subnormal) : bits;
    bits = ((magnitude > max_code) | (code == nan_code)) ? 0x7FC00000 : bits;
    bits = magnitude == infinity_code ? 0x7F800000 : bits;
    values[i] = bit_cast<float>(bits | uint32_t(code) >> sign_shift << 31);
  }
}

inline void decode_run(const uint32_t* __restrict codes, int count, const Element& e,
                       float* __restrict values) {
  if (e.kind == Kind::integer) {
    const int32_t sign = e.is_signed ? 1 << (e.bits - 1) : 0;
    for (int i = 0; i < count; ++i) values[i] = float((int32_t(codes[i]) ^ sign) - sign);
  } else if (e.kind == Kind::floating && e.has_zero) {
    decode_floats(codes, count, e, values);
  } else {
    for (int i = 0; i < count; ++i) values[i] = e.values[codes[i]];
  }
}

// Decodes packed codes. Types that the processor can convert are not unpacked first.
inline void read_run(const uint8_t* packed, int count, const Element& e, float* __restrict values) {
  int done = 0;
  const auto in_pairs = [&](auto read) FEWBITS_INLINE_LAMBDA {
    for (; done + 2 * kLanes <= count; done += 2 * kLanes, packed += 2 * kLanes * e.bits / 8) {
      F32 two[2];
      read(packed, two);
      store(values + done, two[0]), store(values + done + kLanes, two[1]);
    }
  };
  const auto halves = [&](auto read) FEWBITS_INLINE_LAMBDA {
    in_pairs(
        [&](const uint8_t* at, F32* two) { two[0] = read(at), two[1] = read(at + 2 * kLanes); });
  };
  switch (e.native) {
    case NativeFloat::e4m3:
      in_pairs(
          [](const uint8_t* at, F32* two) { load_e4m3(at, two), two[0] *= 256, two[1] *= 256; });
      break;
    case NativeFloat::e5m2:
      in_pairs([](const uint8_t* at, F32* two) { load_e5m2(at, two); });
      break;
    case NativeFloat::float16:
      halves([](const uint8_t* at) { return load_float16(at); });
      break;
    case NativeFloat::bfloat16:
      halves([](const uint8_t* at) { return load_bfloat16(at); });
      break;
    case NativeFloat::float32:
      __builtin_memcpy(values, packed, count * sizeof(float));
      return;
    case NativeFloat::none:
      if (e.kind != Kind::integer || e.bits != 8 || !e.is_signed) break;
      in_pairs([](const uint8_t* at, F32* two) {
        for (int i = 0; i < 2; ++i) two[i] = to_float(load_signed_bytes(at + i * kLanes));
      });
  }
  if (done == count) return;
  alignas(64) uint32_t codes[kRun];
  unpack(packed, count - done, e.bits, codes);
  decode_run(codes, count - done, e, values + done);
}

// Encodes and packs values. Returns whether the type could express every value.
template <class Real>
bool write_run(Run<Real> run, const Element& e, RoundingRule rule, uint8_t* __restrict packed) {
  const Real* __restrict x = run.values;
  const bool is_usual = rule.mode == Rounding::nearest_even && !run.zero_points;
  if (is_usual && e.native == NativeFloat::float32 && !e.padding && !rule.saturate) {
    for_each_value(x, run.count,
                   [&](int i) FEWBITS_INLINE_LAMBDA { store(packed + 4 * i, float(x[i])); });
    return true;
  }
  if (is_usual && e.kind == Kind::integer && e.bits == 8 && rule.saturate && sizeof(Real) == 4) {
    const float low = e.is_signed ? -128 : 0, high = low + 255;
    int32_t largest = 0;
    for_each_value(x, run.count, [&](int i) FEWBITS_INLINE_LAMBDA {
      packed[i] = uint8_t(bit_cast<int32_t>(max(min(float(x[i]), high), low) + 0x1.8p23f));
      largest = max(largest, bit_cast<int32_t>(float(x[i])) & 0x7FFFFFFF);
    });
    return largest <= kInfinityBits;
  }
  alignas(64) uint32_t codes[kRun];
  const bool expressed = encode_run(run, e, rule, codes);
  pack(codes, run.count, e.bits, packed);
  return expressed;
}

}  // namespace fewbits::FEWBITS_ISA
