// AVX2 with FMA and F16C.
#pragma once

#include "simd/x86_256.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kRegisters = 16;

FEWBITS_INLINE I16 maddubs(U32 unsigned_bytes, I32 signed_bytes) {
  return I16(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
// The factor is 1 or 16. Only 8-bit weights need 16, and their sums leave no register for it.
FEWBITS_INLINE I32 madd(I16 shorts, int16_t factor) {
  if (factor == 1) return I32(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1)));
  static constexpr I16 sixteen = I16{} + 16;
  I32 sums;
  asm("vpmaddwd %2, %1, %0" : "=x"(sums) : "x"(shorts), "m"(sixteen));
  return sums;
}
FEWBITS_INLINE void hold_in_register(I16& value) { asm("" : "+x"(value)); }

}  // namespace fewbits::FEWBITS_ISA

#include "simd/x86_maddubs.h"
