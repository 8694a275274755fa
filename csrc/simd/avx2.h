// AVX2 with FMA and F16C.
#pragma once

#include "simd/x86_256.h"

namespace fewbits::FEWBITS_ISA {

FEWBITS_INLINE I16 maddubs(U32 unsigned_bytes, I32 signed_bytes) {
  return I16(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
FEWBITS_INLINE I32 madd(I16 shorts, int16_t factor) {
  return I32(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(factor)));
}
FEWBITS_INLINE void hold_in_register(I16& value) { asm("" : "+x"(value)); }

}  // namespace fewbits::FEWBITS_ISA

#include "simd/x86_maddubs.h"

namespace fewbits::FEWBITS_ISA {

// A whole byte's sign is moved to the activation, which is never -128. A pair of products then fits
// 16 bits, and the registers hold the sums of two panels.
template <>
struct Dot<8> {
  static constexpr bool kTakesBytes = false;
  static constexpr int kRowsWithTwoPanels = 4, kWeightBias = 128, kWidestBits = 8;
  struct Weights {
    FEWBITS_INLINE explicit Weights(U32 quad)
        : bytes(__m256i(quad ^ 0x80808080)), sizes(U32(_mm256_abs_epi8(bytes))) {}
    __m256i bytes;
    U32 sizes;
  };
  FEWBITS_INLINE void add(I32& sum, const Weights& weights, I32 activations, int) {
    sum +=
        madd(maddubs(weights.sizes, I32(_mm256_sign_epi8(__m256i(activations), weights.bytes))), 1);
    asm("" : "+x"(sum));  // Otherwise the compiler reorders the sum, and runs out of registers.
  }
};

}  // namespace fewbits::FEWBITS_ISA
