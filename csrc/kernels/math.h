// The activation, norm and rotation that a decoder applies between its matrix products.
#pragma once

#include "kernels/packing.h"

namespace fewbits::FEWBITS_ISA {

// This is accurate to about one ulp. It returns 0 below -87, and NaN for NaN.
FEWBITS_INLINE F32 exp(F32 x) {
  const F32 clamped = min(splat(88.f), max(splat(-88.f), x));
  const F32 shifted = fma(clamped, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  const F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  F32 series = splat(1.f / 5040);
  constexpr float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1, 1};
  FEWBITS_UNROLL for (float term : terms) { series = fma(series, r, splat(term)); }
  return x < -87.f ? F32{} : series * F32((U32(shifted) + 127) << 23);
}

FEWBITS_INLINE F32 silu(F32 x) { return x / (1 + exp(-x)); }

// Applies an RMS norm to one row. `out` may be `x`.
inline void normalize(const float* x, int64_t count, const Norm& norm, float* out) {
  F32 squares[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    FEWBITS_UNROLL for (int half = 0; half < 2; ++half) {
      const F32 values = load<F32>(x + i + half * kLanes);
      squares[half] = fma(values, values, squares[half]);
    }
  }
  float sum = add_lanes(squares[0] + squares[1]);
  for (; i < count; ++i) sum += x[i] * x[i];
  const float gain = 1 / __builtin_sqrtf(sum / float(count) + norm.epsilon);
  const float* weight = norm.weight;
  for (i = 0; i < count; ++i) out[i] = weight[i] * (x[i] * gain);
}

// Applies an orthonormal Hadamard transform, which is its own inverse, to each `size` values.
inline void hadamard(float* x, int count, int size) {
  if (size < 2) return;
  const float gain = 1 / __builtin_sqrtf(float(size));
  // Every pass combines neighbours and writes sums and differences to separate halves, so all
  // passes vectorize alike.
  alignas(64) float next[kRun];
  for (float* block = x; block < x + count; block += size) {
    for (int pass = 1; pass < size; pass *= 2) {
      for (int i = 0; i < size / 2; ++i) {
        next[i] = block[2 * i] + block[2 * i + 1];
        next[size / 2 + i] = block[2 * i] - block[2 * i + 1];
      }
      const float factor = 2 * pass == size ? gain : 1;
      for (int i = 0; i < size; ++i) block[i] = next[i] * factor;
    }
  }
}

}  // namespace fewbits::FEWBITS_ISA
