// AVX-512 (F, BW, DQ, VL) with VNNI.
#pragma once

#include "simd/x86_512.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kStreams = 1, kPrefetchBytes = 1024, kFarPrefetchBytes = 8192;

// AVX512-BF16 multiplies pairs of bfloat16 at twice the rate. It is written as assembly so that one
// build serves processors with and without it.
#ifdef __AVX512F__
#define FEWBITS_PAIR_PRODUCTS
constexpr bool kMayHavePairProducts = true;
inline bool has_pair_products() { return __builtin_cpu_supports("avx512bf16"); }
FEWBITS_INLINE F32 add_pairs(F32 a, F32 b, F32 sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

template <int Bits>
struct Dot {
  static constexpr bool kTakesBytes = true;
  static constexpr int kRowsWithTwoPanels = 4, kWeightBias = 0, kWidestBits = 8;
  using Weights = U32;
  FEWBITS_INLINE void add(I32& sum, Weights weights, I32 activations, int) {
    sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(activations)));
  }
};

}  // namespace fewbits::FEWBITS_ISA

#ifdef FEWBITS_HAS_amx
#include "simd/amx.h"
#endif
