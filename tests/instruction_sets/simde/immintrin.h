// Stands in for the compiler's header, so that any processor can run the x86 kernels.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// What SIMDe 0.7 lacks.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

template <class Result, class Lane, class Source, class Vector, class Function>
Result map_lanes(Vector vector, Function function) {
  Source from[16];
  Lane to[sizeof(Result) / sizeof(Lane)];
  __builtin_memcpy(from, &vector, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = function(from[i]);
  Result result;
  __builtin_memcpy(&result, to, sizeof result);
  return result;
}

inline __m512i _mm512_cvtepu8_epi32(__m128i bytes) {
  return map_lanes<__m512i, uint32_t, uint8_t>(bytes, [](uint8_t x) { return x; });
}
inline __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  return map_lanes<__m512i, int32_t, int8_t>(bytes, [](int8_t x) { return x; });
}
inline __m512i _mm512_cvtepu16_epi32(__m256i halves) {
  return map_lanes<__m512i, uint32_t, uint16_t>(halves, [](uint16_t x) { return x; });
}
inline __m512 _mm512_cvtph_ps(__m256i halves) {
  return map_lanes<__m512, float, uint16_t>(
      halves, [](uint16_t x) { return _mm_cvtph_ps(_mm_set1_epi16(x))[0]; });
}
inline __m512 _mm512_i32gather_ps(__m512i indices, const float* table, int) {
  return map_lanes<__m512, float, int32_t>(indices, [&](int32_t i) { return table[i]; });
}
