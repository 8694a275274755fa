// Vector types and helpers for every instruction set. The including header defines kLanes first.
//
// An instruction set's header adds the operations that C++ operators cannot express. A "quad" is a
// vector with four one-byte codes in each lane.
//   fma, gather, load_bytes, load_signed_bytes, load_bfloat16, load_float16   return one vector
//   multiply_fractions     multiplies 16-bit integers, and rounds the products over 2^15
//   interleave_low, _high  interleave the 16-bit integers in one half of each 128 bits
//   add_pair_products      multiplies 16-bit integers, and adds each lane's two products to a sum
//   load_e4m3, load_e5m2   load two vectors; E4M3 values come out divided by 256
//   FloatTable             looks up a quad of 4-bit codes as four vectors of floats
//   ByteTable              looks up a quad of 4-bit codes as a quad of bytes
//   choose_bytes           takes each byte from `set` or `clear`, by the top bit of that of `flags`
//   Dot<Bits>              adds (unsigned weights - kWeightBias) times signed activations to each
//                          lane's sum; the sum is complete only after a chunk's last quad,
//                          and a new one may start at a chunk's middle. With kTakesBytes, weights
//                          of 8 bits cost no more than narrower ones, and each sum is complete.
//                          kWidestBits is the widest weight that the same instructions take
//   kFloatRows             the activation rows whose sums fit in registers, with two panels
//   kStreams               the strips that are read side by side, as measured: Zen 3 gains a fifth
//                          from two, Skylake a little, and Zen 4 is fastest with one
//   kPrefetchBytes         how far ahead each of those strips is prefetched
//   kFarPrefetchBytes      how far ahead a second prefetch fills the L2 cache, or 0 for none; Zen 4
//                          gains up to half from it on codes and scales that take longer to unpack
// It may also define a matrix unit, which kernels/matrix_unit.h describes.
#pragma once

#include <cstdint>

// Without these, the kernels compile in a fraction of the time, and run several times slower.
#ifdef FEWBITS_COMPILE_QUICKLY
#define FEWBITS_INLINE inline
#define FEWBITS_INLINE_LAMBDA
#define FEWBITS_UNROLL
#else
#define FEWBITS_INLINE inline __attribute__((always_inline))
#define FEWBITS_INLINE_LAMBDA __attribute__((always_inline))
#define FEWBITS_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fewbits::FEWBITS_ISA {

using F32 = float __attribute__((vector_size(kLanes * 4)));
using I32 = int32_t __attribute__((vector_size(kLanes * 4)));
using U32 = uint32_t __attribute__((vector_size(kLanes * 4)));
using I8 = int8_t __attribute__((vector_size(kLanes * 4)));
using I16 = int16_t __attribute__((vector_size(kLanes * 4)));
using U16 = uint16_t __attribute__((vector_size(kLanes * 4)));

template <class T>
FEWBITS_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FEWBITS_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
FEWBITS_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

template <class T>
FEWBITS_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr FEWBITS_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FEWBITS_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

FEWBITS_INLINE F32 splat(float value) { return value - F32{}; }
FEWBITS_INLINE I32 splat(int32_t value) { return value - I32{}; }
FEWBITS_INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }

// Returns 0, 1, 2 and so on. Shuffle indices are computed from this, because GCC folds that to a
// constant, but not lanes that are set one by one.
FEWBITS_INLINE I32 lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(numbers);
}

// Picks lanes from `a` followed by `b`. The indices must be known at compile time.
FEWBITS_INLINE F32 shuffle(F32 a, F32 b, I32 indices) {
#ifdef __clang__
  F32 chosen;
  FEWBITS_UNROLL for (int i = 0; i < kLanes; ++i) chosen[i] =
      (indices[i] < kLanes ? a : b)[indices[i] % kLanes];
  return chosen;
#else
  return __builtin_shuffle(a, b, indices);
#endif
}

FEWBITS_INLINE float add_lanes(F32 lanes) {
  using Four = float __attribute__((vector_size(16)));
  Four four = load<Four>(&lanes);
  for (int i = 1; i < kLanes / 4; ++i) four += load<Four>(reinterpret_cast<char*>(&lanes) + 16 * i);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Lane i of the result is the sum of vector i's lanes. Overwrites the vectors.
FEWBITS_INLINE F32 add_each(F32 (&vectors)[kLanes]) {
  FEWBITS_UNROLL for (int count = kLanes / 2, width = 1; count > 0; count /= 2, width *= 2) {
    FEWBITS_UNROLL for (int i = 0; i < count; ++i) {
      // In each run of 2 * width lanes, the first half holds sums of `a`, and the second of `b`.
      const F32 a = vectors[2 * i], b = vectors[2 * i + 1];
      const I32 lane = lane_numbers(), near = lane + (lane & width) * (kLanes / width);
      vectors[i] = shuffle(a, b, near) + shuffle(a, b, near ^ width);
    }
  }
  return vectors[0];
}

// Converts E4M3 codes, sign-extended to 16 bits, to the float16 bits of their values / 256. The
// shift leaves a copy of the sign in bit 14. The sum's bit 14 cancels it, except for the NaN code,
// whose carry sets the bit instead and so fills the exponent.
template <class Halves>
FEWBITS_INLINE Halves e4m3_as_float16(Halves codes) {
  const Halves shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

}  // namespace fewbits::FEWBITS_ISA
