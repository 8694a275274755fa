// The float product that attention's prefill and plain linear layers share.
#pragma once

#include "kernels/strip.h"

namespace fewbits::FEWBITS_ISA {

// sums[row][panel] = sums * rescale + the sum over steps of scalars[row, step] *
// lanes[step][panel]. Without `rescale`, the earlier sums are dropped.
FEWBITS_INLINE void multiply_panels(const float* scalars, int rows, int64_t row_stride, int steps,
                                    int step_stride, const F32* lanes, const F32* rescale,
                                    F32* sums) {
  for (int first = 0; first < rows; first += kFloatRows) {
    with_constant<1, kFloatRows>(
        min(kFloatRows, rows - first), [&](auto height) FEWBITS_INLINE_LAMBDA {
          F32 partial[height.value][kPanels] = {};
          const float* at = scalars + first * row_stride;
          _Pragma("GCC unroll 2") for (int step = 0; step < steps; ++step, at += step_stride) {
            FEWBITS_UNROLL for (int r = 0; r < height.value; ++r) {
              FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
                partial[r][p] =
                    fma(splat(at[r * row_stride]), lanes[step * kPanels + p], partial[r][p]);
              }
            }
          }
          FEWBITS_UNROLL for (int r = 0; r < height.value; ++r) {
            FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
              F32& sum = sums[(first + r) * kPanels + p];
              sum = rescale ? fma(sum, rescale[p], partial[r][p]) : partial[r][p];
            }
          }
        });
  }
}

}  // namespace fewbits::FEWBITS_ISA
