// AVX2 with FMA and F16C.
#pragma once

#include "simd/x86_256.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kRegisters = 16;

FEWBITS_INLINE I16 maddubs(U32 unsigned_bytes, I32 signed_bytes) {
  return I16(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
FEWBITS_INLINE I32 madd(I16 shorts, int16_t factor) {
  return I32(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(factor)));
}
FEWBITS_INLINE void hold_in_register(I16& value) { asm("" : "+x"(value)); }

}  // namespace fewbits::FEWBITS_ISA

#include "simd/x86_maddubs.h"
