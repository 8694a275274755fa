// Chooses a token's experts from its router's logits.
#pragma once

#include "kernels/math.h"
#include "steps.h"

namespace fewbits::FEWBITS_ISA {

constexpr float kTaken = -__builtin_inff();

// Returns the index of the first largest value, and marks it as taken. The values hold no NaN.
inline int take_largest(float* values, int count) {
  int best = 0;
  for (int i = 1; i < count; ++i) best = values[i] > values[best] ? i : best;
  values[best] = kTaken;
  return best;
}

inline void softmax(const float* logits, int count, float* out) {
  float largest = logits[0], total = 0;
  for (int i = 1; i < count; ++i) largest = max(largest, logits[i]);
  map(logits, count, out, [&](F32 x) FEWBITS_INLINE_LAMBDA { return exp(x - largest); });
  for (int i = 0; i < count; ++i) total += out[i];
  for (int i = 0; i < count; ++i) out[i] /= total;
}

// Marks the experts outside the best groups as taken. `merits` has room for each group.
inline void keep_best_groups(const Routing& r, float* ranks, float* merits) {
  const int size = r.experts / r.groups;
  for (int g = 0; g < r.groups; ++g) {
    float first = -__FLT_MAX__, second = first;
    for (int i = g * size; i < (g + 1) * size; ++i)
      second = max(second, min(first, ranks[i])), first = max(first, ranks[i]);
    merits[g] = max(first + second, -__FLT_MAX__);
  }
  for (int i = 0; i < r.top_groups; ++i) take_largest(merits, r.groups);
  for (int i = 0; i < r.experts; ++i) ranks[i] = merits[i / size] == kTaken ? ranks[i] : kTaken;
}

// Writes `top_k` distinct experts and their weights. `work` has room for three floats an expert.
inline void route(const Routing& r, const float* logits, float* work, int32_t* chosen,
                  float* weights) {
  float *scores = work, *ranks = scores + r.experts;
  const bool are_given = r.scores == Routing::Scores::given;
  if (r.scores == Routing::Scores::softmax) {
    softmax(logits, r.experts, scores);
  } else {
    activate(are_given ? Activation::none : Activation::sigmoid, logits, r.experts, scores);
  }
  for (int i = 0; i < r.experts; ++i) {
    // Probabilities that underflow would tie, where their logits do not.
    float rank = r.choice_bias ? scores[i] + r.choice_bias[i] : logits[i];
    if (are_given) rank = __builtin_fabsf(rank);
    // A NaN ranks first, as in torch, so that it shows in the result.
    ranks[i] = rank == rank ? max(rank, -__FLT_MAX__) : __FLT_MAX__;
  }
  if (r.top_groups < r.groups) keep_best_groups(r, ranks, ranks + r.experts);
  float total = 0;
  for (int i = 0; i < r.top_k; ++i)
    total += weights[i] = scores[chosen[i] = take_largest(ranks, r.experts)];
  const float gain = r.normalizes ? r.scale / (total + 1e-20f) : r.scale;
  for (int i = 0; i < r.top_k; ++i)
    weights[i] *= r.expert_scales ? gain * r.expert_scales[chosen[i]] : gain;
}

}  // namespace fewbits::FEWBITS_ISA
