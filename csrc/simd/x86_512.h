// What the 512-bit x86 instruction sets share: AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 reports the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace fewbits::FEWBITS_ISA {
constexpr int kLanes = 16;
constexpr int kFloatRows = 8;
}  // namespace fewbits::FEWBITS_ISA

#include "simd/vectors.h"

namespace fewbits::FEWBITS_ISA {

FEWBITS_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

FEWBITS_INLINE I16 multiply_fractions(I16 a, I16 b) {
  return I16(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

FEWBITS_INLINE I16 interleave_low(I16 a, I16 b) {
  return I16(_mm512_unpacklo_epi16(__m512i(a), __m512i(b)));
}
FEWBITS_INLINE I16 interleave_high(I16 a, I16 b) {
  return I16(_mm512_unpackhi_epi16(__m512i(a), __m512i(b)));
}
FEWBITS_INLINE void add_pair_products(I32& sum, I16 a, I16 b) {
  sum = I32(U32(sum) + U32(_mm512_madd_epi16(__m512i(a), __m512i(b))));
}

FEWBITS_INLINE U32 load_bytes(const uint8_t* from) {
  return U32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
}
FEWBITS_INLINE I32 load_signed_bytes(const uint8_t* from) {
  return I32(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}
FEWBITS_INLINE F32 load_bfloat16(const uint8_t* from) {
  return F32(U32(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16);
}
FEWBITS_INLINE F32 load_float16(const uint8_t* from) {
  return _mm512_cvtph_ps(load<__m256i>(from));
}

using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

FEWBITS_INLINE void load_e4m3(const uint8_t* from, F32* two) {
  FEWBITS_UNROLL for (int i = 0; i < 2; ++i) {
    const auto codes = Halves(_mm256_cvtepi8_epi16(load<__m128i>(from + i * kLanes)));
    two[i] = _mm512_cvtph_ps(__m256i(e4m3_as_float16(codes)));
  }
}
FEWBITS_INLINE void load_e5m2(const uint8_t* from, F32* two) {
  FEWBITS_UNROLL for (int i = 0; i < 2; ++i) {
    const auto codes = Halves(_mm256_cvtepu8_epi16(load<__m128i>(from + i * kLanes)));
    two[i] = _mm512_cvtph_ps(__m256i(codes << 8));
  }
}

FEWBITS_INLINE F32 gather(const float* table, U32 index) {
  return _mm512_i32gather_ps(__m512i(index), table, 4);
}

struct FloatTable {
  explicit FloatTable(const float* sixteen) : values(load<F32>(sixteen)) {}
  FEWBITS_INLINE void look_up(U32 quad, F32* four) const {
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) {
      four[i] = _mm512_permutexvar_ps(__m512i(quad >> 8 * i), values);
    }
  }
  F32 values;
};

FEWBITS_INLINE U32 choose_bytes(U32 flags, U32 set, U32 clear) {
  return U32(I8(flags) < 0 ? I8(set) : I8(clear));
}

struct ByteTable {
  explicit ByteTable(const uint8_t* sixteen)
      : values(_mm512_broadcast_i32x4(load<__m128i>(sixteen))) {}
  FEWBITS_INLINE U32 look_up(U32 quad) const {
    return U32(_mm512_shuffle_epi8(values, __m512i(quad)));
  }
  __m512i values;
};

}  // namespace fewbits::FEWBITS_ISA
