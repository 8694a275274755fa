// Attention from single new tokens, as in decode. A block of keys is read from memory once for all
// the query heads that share it.
#pragma once

#include "kernels/attention/integer_rows.h"

namespace fewbits::FEWBITS_ISA {

class TokenAttention : AttentionHeads {
 public:
  using AttentionHeads::AttentionHeads;

  void reserve(int threads, Workspace& workspace) const {
    workspace.include(pass_.decode_rows * a_.heads * threads * (dims_ + 2) * sizeof(float),
                      (rows_floats() + heads_per_kv_ * (kRowBlock + kLanes + 1)) * sizeof(float));
  }

  // In one phase, a thread also prepares the heads that it attends from.
  void run(Team& team, Memory memory, int splits, bool is_one_phase) const {
    float *work = reinterpret_cast<float*>(memory.own),
          *partials = reinterpret_cast<float*>(memory.shared);
    const int64_t all_heads = pass_.decode_rows * a_.kv_heads;
    share_evenly(team, all_heads * splits, [&](int64_t piece) {
      // A KV head's tokens follow one another, so those of one span find its keys in the L2 cache.
      const auto count = uint32_t(pass_.decode_rows), part = uint32_t(piece) / count;
      const int64_t row = uint32_t(piece) % count;
      const int kv_head = int(part / splits);
      if (is_one_phase) prepare(row, kv_head, kv_head + 1);
      const auto own = IntegerRows::reads(f_) ? &TokenAttention::attend<IntegerRows>
                                              : &TokenAttention::attend<FloatRows>;
      (this->*own)(row, kv_head, int(part % splits), splits, work, partials);
      if (is_one_phase) merge(row * a_.kv_heads + kv_head, splits, partials);
    });
    if (!is_one_phase)
      share_evenly(team, all_heads, [&](int64_t head) { merge(head, splits, partials); });
  }

 private:
  // Attends from one new token to one split of the keys. For each query head, it writes the
  // weighted sum of values, the maximum score and the sum of weights to `partials`.
  template <class Rows>
  void attend(int64_t row, int kv_head, int split, int splits, float* work, float* partials) const {
    const int64_t span = pass_.span_of_row[row], token = row - pass_.spans[span].first_row;
    const int64_t first_head = kv_head * heads_per_kv_, stride = splits * (dims_ + 2);
    const VisibleKeys seen(a_, context_, span, pass_.spans[span], token);
    const int64_t count = seen.end - seen.first, begin = seen.first + count * split / splits,
                  end = seen.first + count * (split + 1) / splits;
    const Rows rows(f_, query(row, first_head), heads_per_kv_, work);
    float* results = partials + (row * a_.heads + first_head) * stride + split * (dims_ + 2);
    auto* scores = reinterpret_cast<float (*)[kRowBlock]>(work + rows_floats());
    F32* totals = reinterpret_cast<F32*>(scores + heads_per_kv_);
    float* rescale = reinterpret_cast<float*>(totals + heads_per_kv_);
    for (int h = 0; h < heads_per_kv_; ++h) {
      __builtin_memset(results + h * stride, 0, dims_ * sizeof(float));
      results[h * stride + dims_] = kLowest, totals[h] = F32{};
      if (a_.sinks && split == 0)
        results[h * stride + dims_] = max(kLowest, a_.sinks[first_head + h]), totals[h][0] = 1;
    }

    const PagedHead head = cached(span, kv_head);
    for (int64_t first = begin; first < end;) {
      const PagedHead::Block now = head.block<kRowBlock>(first, end);
      const PagedHead::Block next = head.block<kRowBlock>(min(first + now.count, end - 1), end);
      const int count = now.count;
      const CacheRows& keys = next.keys;
      for (int64_t i = 0; i < next.count * keys.scale_bytes; i += 64) {
        __builtin_prefetch(keys.scales + next.row * keys.scale_bytes + i);
        __builtin_prefetch(next.values.scales + next.row * keys.scale_bytes + i);
      }
      ReadAhead ahead{keys.codes, next.values.codes, next.row * keys.code_bytes};
      rows.score(now, scores, ahead);
      for (int h = 0; h < heads_per_kv_; ++h) {
        float* row = scores[h];
        for (int i = 0; a_.soft_cap != 0 && i < count; i += kLanes)
          store(row + i, capped(load<F32>(row + i)));
        if (context_.bias.data) {
          const float* added = bias(span, first_head + h, token, first);
          for (int i = 0; i < count; ++i) row[i] += added[i];
        }
        for (int i = count; i < kRowBlock; ++i) row[i] = kMasked;
        for (int i = 0; seen.mask && i < count; ++i)
          row[i] = seen.is_in_gap(first + i) ? kMasked : row[i];
        rescale[h] = update_softmax(scores[h], results[h * stride + dims_], totals[h]);
      }
      rows.add_values(now, scores, rescale, results, stride);
      first += count;
    }
    for (int h = 0; h < heads_per_kv_; ++h) {
      rows.put_in_order(results + h * stride);
      results[h * stride + dims_ + 1] = add_lanes(totals[h]);
    }
  }

  // Returns the room that either kind of rows needs, in whole vectors.
  int64_t rows_floats() const {
    const int64_t integers = IntegerRows::work_floats(dims_, heads_per_kv_);
    return max(ceil_div(integers, kLanes) * kLanes, FloatRows::work_floats(dims_, heads_per_kv_));
  }

  // Turns a block's scores into softmax weights. Returns the factor that rescales the earlier sums.
  static FEWBITS_INLINE float update_softmax(float* scores, float& max_score, F32& total) {
    F32 max_scores = splat(max_score);
    FEWBITS_UNROLL for (int i = 0; i < kRowBlock; i += kLanes) max_scores =
        max(load<F32>(scores + i), max_scores);
    float rescale = 1;
    if (add_lanes(max_scores > max_score ? splat(1.f) : F32{}) > 0) {
      const float before = max_score;
      for (int i = 0; i < kLanes; ++i) max_score = max(max_score, max_scores[i]);
      rescale = exp(splat(before - max_score))[0];
    }
    total *= rescale;
    FEWBITS_UNROLL for (int i = 0; i < kRowBlock; i += kLanes) {
      const F32 weights = exp(load<F32>(scores + i) - max_score);
      store(scores + i, weights), total += weights;
    }
    return rescale;
  }

  // Combines the partial results of a head's splits.
  void merge(int64_t head, int splits, const float* partials) const {
    const int dims = dims_;
    for (int64_t h = head * heads_per_kv_; h < (head + 1) * heads_per_kv_; ++h) {
      const float* pieces = partials + h * splits * (dims + 2);
      float* __restrict result = query(0, h);
      float max_score = kLowest, total = 0;
      for (int c = 0; c < splits; ++c) max_score = max(max_score, pieces[c * (dims + 2) + dims]);
      for (int i = 0; i < dims; ++i) result[i] = 0;
      for (int c = 0; c < splits; ++c, pieces += dims + 2) {
        const float weight = exp(splat(pieces[dims] - max_score))[0];
        total += weight * pieces[dims + 1];
        for (int i = 0; i < dims; ++i) result[i] += weight * pieces[i];
      }
      finish(result, total);
    }
  }
};

}  // namespace fewbits::FEWBITS_ISA
