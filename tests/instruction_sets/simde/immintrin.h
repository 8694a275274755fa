// Stands in for the compiler's header, so that a processor with AVX2 can run the wider kernels.
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// What SIMDe 0.7 lacks.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepu8_epi32(bytes) widen<uint32_t, uint8_t>(bytes)
#define _mm512_cvtepi8_epi32(bytes) widen<int32_t, int8_t>(bytes)
#define _mm512_cvtepu16_epi32(halves) widen<uint32_t, uint16_t>(halves)
#define _mm512_cvtph_ps(halves) \
  simde__m512(map_lanes<float, uint16_t>(halves, [](uint16_t x) { return _cvtsh_ss(x); }))
#undef _mm512_madd_epi16  // Its alias takes the wrong arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_i32gather_ps
#define _mm512_i32gather_ps(indices, table, scale) \
  simde__m512(map_lanes<float, int32_t>(indices, [&](int32_t i) { return table[i]; }))

template <class Lane, class Source, class Vector, class Function>
simde__m512i map_lanes(Vector vector, Function function) {
  Source from[16];
  Lane to[16];
  __builtin_memcpy(from, &vector, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = function(from[i]);
  return simde_mm512_loadu_si512(to);
}

template <class Lane, class Source, class Vector>
simde__m512i widen(Vector vector) {
  return map_lanes<Lane, Source>(vector, [](Source x) { return x; });
}
