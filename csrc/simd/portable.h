// The fallback for any processor: 128-bit vectors, compiled to baseline instructions.
#pragma once

namespace fewbits::FEWBITS_ISA {
constexpr int kLanes = 4;
constexpr int kStreams = 1, kPrefetchBytes = 2048, kFarPrefetchBytes = 0;
constexpr int kFloatRows = 4;
}  // namespace fewbits::FEWBITS_ISA

#include "simd/vectors.h"

namespace fewbits::FEWBITS_ISA {

FEWBITS_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }

FEWBITS_INLINE I16 multiply_fractions(I16 a, I16 b) {
  using Wide = int32_t __attribute__((vector_size(2 * sizeof a)));
  const Wide products = __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide);
  return __builtin_convertvector((products + 0x4000) >> 15, I16);
}

FEWBITS_INLINE I16 interleave_low(I16 a, I16 b) {
  return I16{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
}
FEWBITS_INLINE I16 interleave_high(I16 a, I16 b) {
  return I16{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
}
FEWBITS_INLINE void add_pair_products(I32& sum, I16 a, I16 b) {
  const auto low = [](I16 pairs) { return I32(U32(pairs) << 16) >> 16; };
  sum = I32(U32(sum) + U32(low(a) * low(b)) + U32((I32(a) >> 16) * (I32(b) >> 16)));
}

template <class T>
FEWBITS_INLINE U32 load_widened(const uint8_t* from) {
  U32 wide = {};
  for (int i = 0; i < kLanes; ++i) wide[i] = load<T>(from + i * sizeof(T));
  return wide;
}

FEWBITS_INLINE F32 from_float16(U32 halves) {
  const U32 magnitude = halves & 0x7FFF;
  U32 bits = (magnitude << 13) + (112 << 23);
  bits = magnitude >= 0x7C00 ? bits + (112 << 23) : bits;
  bits = magnitude < 0x400 ? U32(to_float(I32(magnitude)) * 0x1p-24f) : bits;
  return F32(bits | (halves & 0x8000) << 16);
}

FEWBITS_INLINE U32 load_bytes(const uint8_t* from) { return load_widened<uint8_t>(from); }
FEWBITS_INLINE I32 load_signed_bytes(const uint8_t* from) {
  return I32(load_widened<int8_t>(from));
}
FEWBITS_INLINE F32 load_bfloat16(const uint8_t* from) {
  return F32(load_widened<uint16_t>(from) << 16);
}
FEWBITS_INLINE F32 load_float16(const uint8_t* from) {
  return from_float16(load_widened<uint16_t>(from));
}

FEWBITS_INLINE void load_e4m3(const uint8_t* from, F32* two) {
  for (int i = 0; i < 2; ++i) {
    two[i] = from_float16(U32(e4m3_as_float16(U16(load_widened<int8_t>(from + i * kLanes)))));
  }
}

FEWBITS_INLINE void load_e5m2(const uint8_t* from, F32* two) {
  for (int i = 0; i < 2; ++i) two[i] = from_float16(load_bytes(from + i * kLanes) << 8);
}

FEWBITS_INLINE F32 gather(const float* table, U32 index) {
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

struct FloatTable {
  explicit FloatTable(const float* sixteen) : values(sixteen) {}
  FEWBITS_INLINE void look_up(U32 quad, F32* four) const {
    for (int i = 0; i < 4; ++i) four[i] = gather(values, quad >> 8 * i & 15);
  }
  const float* values;
};

FEWBITS_INLINE U32 choose_bytes(U32 flags, U32 set, U32 clear) {
  return U32(I8(flags) < 0 ? I8(set) : I8(clear));
}

struct ByteTable {
  explicit ByteTable(const uint8_t* sixteen) { __builtin_memcpy(values, sixteen, 16); }
  FEWBITS_INLINE U32 look_up(U32 quad) const {
    uint8_t bytes[sizeof quad];
    store(bytes, quad);
    for (uint8_t& byte : bytes) byte = values[byte];
    return load<U32>(bytes);
  }
  uint8_t values[16];
};

template <int Bits>
struct Dot {
  static constexpr bool kTakesBytes = true;
  static constexpr int kRowsWithTwoPanels = 2, kWeightBias = 0, kWidestBits = 8;
  struct Weights {
    FEWBITS_INLINE explicit Weights(U32 quad)
        : even(I16(U16(quad) & 255)), odd(I16(U16(quad) >> 8)) {}
    I16 even, odd;
  };
  FEWBITS_INLINE void add(I32& sum, const Weights& weights, I32 activations, int) {
    sum += add_pairs(weights.even * (I16(U16(activations) << 8) >> 8));
    sum += add_pairs(weights.odd * (I16(activations) >> 8));
  }
  static FEWBITS_INLINE I32 add_pairs(I16 products) {
    return (I32(U32(products) << 16) >> 16) + (I32(products) >> 16);
  }
};

}  // namespace fewbits::FEWBITS_ISA
