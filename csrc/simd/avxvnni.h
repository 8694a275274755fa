// AVX2 with the 256-bit VNNI instructions.
#pragma once

#include "simd/x86_256.h"

namespace fewbits::FEWBITS_ISA {

template <int Bits>
struct Dot {
  static constexpr bool kTakesBytes = true;
  static constexpr int kRowsWithTwoPanels = 4, kWeightBias = 0, kWidestBits = 8;
  using Weights = U32;
  FEWBITS_INLINE void add(I32& sum, Weights weights, I32 activations, int) {
    sum = I32(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(weights), __m256i(activations)));
  }
};

}  // namespace fewbits::FEWBITS_ISA
