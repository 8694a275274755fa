// What the 256-bit x86 instruction sets share: AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

namespace fewbits::FEWBITS_ISA {
constexpr int kLanes = 8;
constexpr int kStreams = 2, kPrefetchBytes = 1024, kFarPrefetchBytes = 0;
constexpr int kFloatRows = 6;
}  // namespace fewbits::FEWBITS_ISA

#include "simd/vectors.h"

namespace fewbits::FEWBITS_ISA {

FEWBITS_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

FEWBITS_INLINE I16 multiply_fractions(I16 a, I16 b) {
  return I16(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

FEWBITS_INLINE I16 interleave_low(I16 a, I16 b) {
  return I16(_mm256_unpacklo_epi16(__m256i(a), __m256i(b)));
}
FEWBITS_INLINE I16 interleave_high(I16 a, I16 b) {
  return I16(_mm256_unpackhi_epi16(__m256i(a), __m256i(b)));
}
FEWBITS_INLINE void add_pair_products(I32& sum, I16 a, I16 b) {
  sum = I32(U32(sum) + U32(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}

FEWBITS_INLINE U32 load_bytes(const uint8_t* from) {
  return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
FEWBITS_INLINE I32 load_signed_bytes(const uint8_t* from) {
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
FEWBITS_INLINE F32 load_bfloat16(const uint8_t* from) {
  return F32(U32(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}
FEWBITS_INLINE F32 load_float16(const uint8_t* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

FEWBITS_INLINE void load_e4m3(const uint8_t* from, F32* two) {
  const auto halves = __m256i(e4m3_as_float16(U16(_mm256_cvtepi8_epi16(load<__m128i>(from)))));
  two[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  two[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

FEWBITS_INLINE void load_e5m2(const uint8_t* from, F32* two) {
  const auto codes = load<__m128i>(from);
  two[0] = _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), codes));
  two[1] = _mm256_cvtph_ps(_mm_unpackhi_epi8(_mm_setzero_si128(), codes));
}

FEWBITS_INLINE F32 gather(const float* table, U32 index) {
  return _mm256_i32gather_ps(table, __m256i(index), 4);
}

FEWBITS_INLINE U32 choose_bytes(U32 flags, U32 set, U32 clear) {
  return U32(_mm256_blendv_epi8(__m256i(clear), __m256i(set), __m256i(flags)));
}

struct ByteTable {
  ByteTable() = default;
  explicit ByteTable(const uint8_t* sixteen)
      : values(_mm256_broadcastsi128_si256(load<__m128i>(sixteen))) {}
  FEWBITS_INLINE U32 look_up(U32 quad) const {
    return U32(_mm256_shuffle_epi8(values, __m256i(quad)));
  }
  __m256i values;
};

// Looks up each byte of the floats separately, as permutes across lanes are slow on AMD processors.
struct FloatTable {
  explicit FloatTable(const float* sixteen) {
    for (int byte = 0; byte < 4; ++byte) {
      uint8_t plane[16];
      for (int i = 0; i < 16; ++i) plane[i] = uint8_t(bit_cast<uint32_t>(sixteen[i]) >> 8 * byte);
      planes[byte] = ByteTable(plane);
    }
  }
  FEWBITS_INLINE void look_up(U32 quad, F32* four) const {
    const __m128i by_column = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const U32 index =
        U32(_mm256_shuffle_epi8(__m256i(quad), _mm256_set_m128i(by_column, by_column)));
    __m256i b[4];
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) b[i] = __m256i(planes[i].look_up(index));
    const __m256i low[] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    const __m256i high[] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    FEWBITS_UNROLL for (int i = 0; i < 2; ++i) {
      four[2 * i] = F32(_mm256_unpacklo_epi16(low[i], high[i]));
      four[2 * i + 1] = F32(_mm256_unpackhi_epi16(low[i], high[i]));
    }
  }
  ByteTable planes[4];
};

}  // namespace fewbits::FEWBITS_ISA
