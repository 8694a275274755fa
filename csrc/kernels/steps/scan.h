// The step of the gated delta rule and of Mamba-2. It takes one token at a time, so a result cannot
// depend on how a sequence is cut into passes. The columns of a state are independent of one
// another, so a few of them stay in the L1 cache for all the tokens of a span.
#pragma once

#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kScanVectors = 4;  // of columns, whose three sets of sums then fit in registers

// Some columns of a head's state, which have a row for each dimension of a key.
struct Columns {
  float* data;
  int64_t stride;
};

template <int Vectors>
struct ScanSums {
  F32 change[Vectors], by_query[Vectors], by_next_key[Vectors];
};

// to = decay * from + key * change. It sums the new rows by the query, and for the delta rule by
// the next key. While it `Prefetches`, it asks for as many bytes from `ahead` on as it reads.
template <int Vectors, bool IsDelta, bool Prefetches>
__attribute__((noinline)) void update_columns(Columns from, Columns to, int rows, float decay,
                                              const float* key, const float* query,
                                              const float* next_key, const float* ahead,
                                              ScanSums<Vectors>& sums) {
  F32 change[Vectors], by_query[Vectors] = {}, by_next_key[Vectors] = {};
  FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) change[v] = sums.change[v];
  for (int i = 0; i < rows; ++i, from.data += from.stride, to.data += to.stride) {
    const F32 k = splat(key[i]), q = splat(query[i]), next = splat(IsDelta ? next_key[i] : 0);
    FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) {
      if (Prefetches && v * kLanes % 16 == 0)
        __builtin_prefetch(ahead + (i * Vectors + v) * kLanes, 0, 2);
      const F32 row = fma(k, change[v], load<F32>(from.data + v * kLanes) * decay);
      store(to.data + v * kLanes, row);
      by_query[v] = fma(q, row, by_query[v]);
      if (IsDelta) by_next_key[v] = fma(next, row, by_next_key[v]);
    }
  }
  FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) {
    sums.by_query[v] = by_query[v], sums.by_next_key[v] = by_next_key[v];
  }
}

// One head of one span. Its updates are those that it replays, and then one for each token. An
// entry of the log holds an update's key, its change and its decay.
class HeadScan {
 public:
  // What a token's update and result are multiplied by. The gains stand for the norms of a key and
  // a query, which saves copying those.
  struct Factors {
    float decay, strength, key_gain, query_gain;
  };

  HeadScan(const Scan& scan, const Pass& pass, int64_t span, int head, float* work)
      : s_(scan),
        buffers_(pass.buffers),
        span_(pass.batch.spans[span]),
        head_(head),
        key_head_(head / (scan.heads / scan.key_heads)),
        is_delta_(scan.strengths.buffer >= 0),
        replayed_(pass.batch.recurrences[span].replayed),
        updates_(replayed_ + span_.tokens),
        committed_(updates_ - pass.batch.recurrences[span].logged),
        states_(pass.batch.recurrences[span].states[scan.layer]),
        log_(pass.batch.recurrences[span].logs[scan.layer]),
        columns_(work),
        factors_(reinterpret_cast<Factors*>(work + scan.key_dims * kScanVectors * kLanes)) {}

  void run() const {
    const float rate = __builtin_expf(s_.log_rates[head_]);
    for (int64_t token = 0; token < span_.tokens; ++token)
      factors_[token] = factors_of(span_.first_row + token, rate);
    int first = 0;
    for (; first + kScanVectors * kLanes <= s_.value_dims; first += kScanVectors * kLanes)
      run_columns<kScanVectors>(first);
    for (; first + 2 * kLanes <= s_.value_dims; first += 2 * kLanes) run_columns<2>(first);
    for (; first < s_.value_dims; first += kLanes) run_columns<1>(first);
    for (int64_t i = committed_; i < updates_; ++i) {
      __builtin_memmove(entry(i - committed_), key(i), s_.key_dims * sizeof(float));
      entry(i - committed_)[s_.key_dims + s_.value_dims] = decay(i);
    }
  }

 private:
  Factors factors_of(int64_t row, float rate) const {
    const float raw = *buffers_.piece(s_.time_steps, row, head_) + s_.time_bias[head_];
    const float softplus = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));
    const float step = min(s_.most_step, max(s_.least_step, softplus));
    // A smaller decay would only fill the state with subnormal numbers, which are slow.
    const float decay = rate * step > 40 ? 0 : __builtin_expf(-rate * step);
    if (!is_delta_) return {decay, step, 1, 1};
    const auto gain = [&](const Operand& of) {
      const float* x = buffers_.piece(of, row, key_head_);
      return 1 / __builtin_sqrtf(dot(x, x, s_.key_dims) + 1e-6f);
    };
    return {decay, 1 / (1 + __builtin_expf(-*buffers_.piece(s_.strengths, row, head_))),
            gain(s_.keys), gain(s_.queries) / __builtin_sqrtf(float(s_.key_dims))};
  }

  float* entry(int64_t index) const {
    return log_ + (index * s_.heads + head_) * (s_.key_dims + s_.value_dims + 1);
  }
  int64_t row_of(int64_t update) const { return span_.first_row + update - replayed_; }
  const float* key(int64_t update) const {
    return update < replayed_ ? entry(update) : buffers_.piece(s_.keys, row_of(update), key_head_);
  }
  float decay(int64_t update) const {
    return update < replayed_ ? entry(update)[s_.key_dims + s_.value_dims]
                              : factors_[update - replayed_].decay;
  }

  // The rows of a buffer lie too far apart for the processor to fetch them ahead by itself.
  void prefetch(int64_t row, int first, int count) const {
    for (int i = 0; i < s_.key_dims; i += 16) {
      __builtin_prefetch(buffers_.piece(s_.keys, row, key_head_) + i);
      __builtin_prefetch(buffers_.piece(s_.queries, row, key_head_) + i);
    }
    for (int i = first; i < first + count; i += 16) {
      __builtin_prefetch(buffers_.piece(s_.values, row, head_) + i);
      __builtin_prefetch(buffers_.row(s_.output, row) + head_ * s_.value_dims + i, 1);
    }
  }

  template <int Vectors>
  void run_columns(int first) const {
    const int rows = s_.key_dims;
    const int64_t size = int64_t{rows} * s_.value_dims;
    const Columns scratch{columns_, Vectors * kLanes},
        state = states_ ? Columns{states_ + head_ * size + first, s_.value_dims} : scratch;
    if (!states_) __builtin_memset(columns_, 0, rows * Vectors * sizeof(F32));
    const float* ahead = states_ ? states_ + (head_ + 1) * size + first * rows : columns_;
    ScanSums<Vectors> sums{};
    if (is_delta_ && replayed_ == 0) sum_rows(state, key(0), sums.by_next_key);

    Columns from = state;
    for (int64_t i = 0; i < updates_; ++i) {
      const bool is_new = i >= replayed_;
      const Factors f = is_new ? factors_[i - replayed_] : Factors{};
      const float* values = is_new ? buffers_.piece(s_.values, row_of(i), head_) : entry(i) + rows;
      if (is_new && i + 2 < updates_) prefetch(row_of(i + 2), first, Vectors * kLanes);
      FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) {
        F32& change = sums.change[v] = load<F32>(values + first + v * kLanes);
        if (is_new && is_delta_) change -= sums.by_next_key[v] * (f.decay * f.key_gain);
        if (is_new) change *= f.strength * f.key_gain;
        if (i >= committed_) store(entry(i - committed_) + rows + first + v * kLanes, change);
      }
      const Columns to = i + 1 == committed_ ? state : scratch;
      const float* query = is_new ? buffers_.piece(s_.queries, row_of(i), key_head_) : key(i);
      with_constant<0, 3>(2 * is_delta_ + (i == 0), [&](auto flags) {
        update_columns<Vectors, flags.value / 2, flags.value % 2>(
            from, to, rows, decay(i), key(i), query, key(min(i + 1, updates_ - 1)), ahead, sums);
      });
      from = to;
      if (!is_new) continue;
      float* out = buffers_.row(s_.output, row_of(i)) + head_ * s_.value_dims + first;
      FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) {
        F32 result = sums.by_query[v] * f.query_gain;
        if (s_.skips) result += load<F32>(values + first + v * kLanes) * s_.skips[head_];
        store(out + v * kLanes, result);
      }
    }
  }

  // This must round as `update_columns` does.
  template <int Vectors>
  void sum_rows(Columns from, const float* weights, F32 (&sums)[Vectors]) const {
    F32 total[Vectors] = {};
    for (int i = 0, rows = s_.key_dims; i < rows; ++i, from.data += from.stride) {
      FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) {
        total[v] = fma(splat(weights[i]), load<F32>(from.data + v * kLanes), total[v]);
      }
    }
    FEWBITS_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = total[v];
  }

  const Scan& s_;
  const Buffers& buffers_;
  const fewbits::Span& span_;
  const int head_, key_head_;
  const bool is_delta_;
  const int64_t replayed_, updates_, committed_;
  float *const states_, *const log_, *const columns_;
  Factors* const factors_;
};

inline void reserve(const Scan& s, const Pass& pass, Workspace& workspace) {
  workspace.include(0, int64_t{s.key_dims} * kScanVectors * sizeof(F32) +
                           pass.batch.rows * sizeof(HeadScan::Factors));
}

inline void run(const Scan& s, const Pass& pass, Team& team, Memory memory) {
  // A thread takes the same heads of every span, so that short spans and long ones even out.
  team.share(team.size, [&](int64_t thread) {
    for (int64_t span = 0; span < pass.batch.span_count; ++span) {
      for (int64_t h = s.heads * thread / team.size; h < s.heads * (thread + 1) / team.size; ++h)
        HeadScan(s, pass, span, int(h), reinterpret_cast<float*>(memory.own)).run();
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
