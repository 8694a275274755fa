// AVX-512 (F, BW, DQ, VL) without VNNI, as on Skylake servers.
#pragma once

#include "simd/x86_512.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kStreams = 2, kPrefetchBytes = 2048, kFarPrefetchBytes = 0;

FEWBITS_INLINE I16 maddubs(U32 unsigned_bytes, I32 signed_bytes) {
  return I16(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
FEWBITS_INLINE I32 madd(I16 shorts, int16_t factor) {
  return I32(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(factor)));
}
FEWBITS_INLINE void hold_in_register([[maybe_unused]] I16& value) {
#ifdef __AVX512F__  // An emulation has no register this wide.
  asm("" : "+v"(value));
#endif
}

}  // namespace fewbits::FEWBITS_ISA

#include "simd/x86_maddubs.h"
