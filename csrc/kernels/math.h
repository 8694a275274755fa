// The activations, norms and rotation that a model applies between its matrix products.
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

FEWBITS_INLINE F32 sigmoid(F32 x) { return 1 / (1 + exp(-x)); }

// The series serves small values, where the other form would lose digits by cancellation.
FEWBITS_INLINE F32 tanh(F32 x) {
  const F32 square = x * x;
  F32 series = splat(62.f / 2835);
  constexpr float terms[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
  FEWBITS_UNROLL for (float term : terms) { series = fma(series, square, splat(term)); }
  return square < 0.09f ? x * series : 1 - 2 / (1 + exp(2 * x));
}

// This is max(x, 0) - |x| P(z > |x|), with an error under 1e-6. Formula 7.1.28 of Abramowitz and
// Stegun gives the normal tail as a polynomial to the power -16, which needs no exponential.
FEWBITS_INLINE F32 gelu(F32 x) {
  const F32 size = min(splat(16.f), max(-x, x));
  F32 series = splat(5.6213e-6f);
  constexpr float terms[] = {5.105521e-5f, 3.9686136e-5f, 3.4227392e-3f,
                             0.022076998f, 0.052075163f,  1.0442737f};
  FEWBITS_UNROLL for (float term : terms) { series = fma(series, size, splat(term)); }
  FEWBITS_UNROLL for (int squaring = 0; squaring < 4; ++squaring) series *= series;
  return max(F32{}, x) - size / series;
}

// Calls body(f), where f applies the activation to a vector.
template <class Body>
FEWBITS_INLINE void with_activation(Activation activation, const Body& body) {
#define FEWBITS_CASE(name, value) \
  case Activation::name:          \
    return body([](F32 x) FEWBITS_INLINE_LAMBDA { return value; })
  switch (activation) {
    FEWBITS_CASE(none, x);
    FEWBITS_CASE(silu, silu(x));
    FEWBITS_CASE(gelu, gelu(x));
    // This is x (1 + tanh(u)) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3).
    FEWBITS_CASE(gelu_tanh,
                 x / (1 + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f)))));
    FEWBITS_CASE(quick_gelu, x / (1 + exp(-1.702f * x)));
    FEWBITS_CASE(relu, max(F32{}, x));
    FEWBITS_CASE(relu_squared, max(F32{}, x) * max(F32{}, x));
    FEWBITS_CASE(sigmoid, sigmoid(x));
    FEWBITS_CASE(tanh, tanh(x));
  }
#undef FEWBITS_CASE
}

// Applies a function of vectors to any number of values. `out` may be `x`.
template <class Function>
FEWBITS_INLINE void map(const float* x, int64_t count, float* out, const Function& f) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, f(load<F32>(x + i)));
  if (i == count) return;
  F32 rest = {};
  __builtin_memcpy(&rest, x + i, (count - i) * sizeof(float));
  rest = f(rest);
  __builtin_memcpy(out + i, &rest, (count - i) * sizeof(float));
}

inline void activate(Activation activation, const float* x, int64_t count, float* out) {
  with_activation(activation, [&](const auto& f) FEWBITS_INLINE_LAMBDA { map(x, count, out, f); });
}

inline float dot(const float* a, const float* b, int64_t count) {
  F32 sums[2] = {};
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    FEWBITS_UNROLL for (int half = 0; half < 2; ++half) {
      const int64_t at = i + half * kLanes;
      sums[half] = fma(load<F32>(a + at), load<F32>(b + at), sums[half]);
    }
  }
  float sum = add_lanes(sums[0] + sums[1]);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

inline float mean_of(const float* x, int64_t count) {
  F32 sums = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += load<F32>(x + i);
  float sum = add_lanes(sums);
  for (; i < count; ++i) sum += x[i];
  return sum / float(count);
}

// Applies a norm to one row. `out` may be `x`.
inline void normalize(const float* x, int64_t count, const Norm& norm, float* out) {
  if (norm.kind == Norm::Kind::layer) {
    const float mean = mean_of(x, count);
    for (int64_t i = 0; i < count; ++i) out[i] = x[i] - mean;
    x = out;
  }
  const float gain = 1 / __builtin_sqrtf(dot(x, x, count) / float(count) + norm.epsilon);
  const float *weight = norm.weight, *bias = norm.bias, offset = norm.offset;
  for (int64_t i = 0; !weight && i < count; ++i) out[i] = x[i] * gain;
  for (int64_t i = 0; weight && i < count; ++i) out[i] = (offset + weight[i]) * (x[i] * gain);
  for (int64_t i = 0; bias && i < count; ++i) out[i] += bias[i];
}

// Transposes a square matrix whose rows are vectors, by swapping ever larger blocks.
FEWBITS_INLINE void transpose(F32 (&rows)[kLanes]) {
  FEWBITS_UNROLL for (int width = 1; width < kLanes; width *= 2) {
    const I32 lane = lane_numbers(), is_high = (lane & width) / width;
    FEWBITS_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & width) continue;
      const F32 a = rows[i], b = rows[i + width];
      rows[i] = shuffle(a, b, lane + is_high * (kLanes - width));
      rows[i + width] = shuffle(a, b, lane + width + is_high * (kLanes - width));
    }
  }
}

}  // namespace fewbits::FEWBITS_ISA
