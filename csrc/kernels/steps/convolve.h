// The step of a short causal convolution, in which each channel has its own taps.
#pragma once

#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kConvolvedChannels = 256;  // in one task, so that its taps stay in the L1 cache

// Convolves some channels of one span. `taps` is their weights, as [tap][channel].
inline void convolve_span(const Convolve& c, const Pass& pass, int64_t index, int64_t first,
                          int count, const float* taps) {
  static constexpr float zeros[kConvolvedChannels] = {};
  const auto& span = pass.batch.spans[index];
  const Recurrence& r = pass.batch.recurrences[index];
  float *state = r.states[c.layer], *log = r.logs[c.layer];
  // The inputs in their order: those of the state, those of the log, and the span's own.
  const auto input = [&](int64_t i) -> const float* {
    if (i < c.taps) return state ? state + i * c.channels + first : zeros;
    if ((i -= c.taps) < r.replayed) return log + i * c.channels + first;
    return pass.buffers.piece(c.x, span.first_row + i - r.replayed, 0) + first;
  };
  const float* bias = c.bias ? c.bias + first : zeros;
  for (int64_t token = 0; token < span.tokens; ++token) {
    float* __restrict out = pass.buffers.piece(c.out, span.first_row + token, 0) + first;
    const float* newest = input(r.replayed + min(token + 2, span.tokens - 1) + c.taps);
    for (int i = 0; i < count; i += 16) __builtin_prefetch(newest + i);
    for (int tap = 0; tap < c.taps; ++tap) {
      const float *x = input(r.replayed + token + 1 + tap), *sums = tap ? out : bias,
                  *weights = taps + tap * kConvolvedChannels;
      for (int i = 0; i < count; i += kLanes)
        store(out + i, fma(load<F32>(weights + i), load<F32>(x + i), load<F32>(sums + i)));
    }
    if (c.activation != Activation::none) activate(c.activation, out, count, out);
  }
  const int64_t committed = r.replayed + span.tokens - r.logged;
  for (int64_t i = 0; state && i < c.taps + r.logged; ++i) {
    float* to = i < c.taps ? state + i * c.channels : log + (i - c.taps) * c.channels;
    __builtin_memmove(to + first, input(committed + i), count * sizeof(float));
  }
}

inline void reserve(const Convolve& c, const Pass&, Workspace& workspace) {
  workspace.include(0, int64_t{c.taps} * kConvolvedChannels * sizeof(float));
}

inline void run(const Convolve& c, const Pass& pass, Team& team, Memory memory) {
  float* taps = reinterpret_cast<float*>(memory.own);
  share_evenly(team, ceil_div(c.channels, kConvolvedChannels), [&](int64_t task) {
    const int64_t first = task * kConvolvedChannels;
    const int count = int(min<int64_t>(kConvolvedChannels, c.channels - first));
    for (int64_t tap = 0, stride = c.taps; tap < stride; ++tap) {
      const float* from = c.weight + first * stride + tap;
      for (int i = 0; i < count; ++i) taps[tap * kConvolvedChannels + i] = from[i * stride];
    }
    for (int64_t span = 0; span < pass.batch.span_count; ++span)
      convolve_span(c, pass, span, first, count, taps);
  });
}

}  // namespace fewbits::FEWBITS_ISA
