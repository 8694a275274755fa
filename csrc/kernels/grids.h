// Rounds a group of columns under each of several scales and offsets, and keeps each row's best.
// Each lane holds one row, so the error feedback from column to column needs no shuffles.
#pragma once

#include "kernels/elementwise.h"

namespace fewbits::FEWBITS_ISA {

// A column waits for the one before it, so this many candidates are tried side by side.
constexpr int kCandidatesAtOnce = kLanes / 2;

// Rounds one group of kLanes rows.
class GroupRounder {
 public:
  GroupRounder(const GridSearch& job, const Element& e, int64_t index, int64_t first_row)
      : job_(job),
        element_(e),
        lanes_(int(min<int64_t>(kLanes, job.rows - first_row))),
        costs_(job.costs + index * job.cols),
        feedback_(job.feedback ? job.feedback + index * job.cols * job.cols : nullptr),
        first_value_(index * job.cols * job.rows + first_row),
        first_candidate_(index * job.candidates * job.rows + first_row),
        first_choice_(index * job.rows + first_row) {
    for (int j = 0; j < job.cols; ++j) x_[j] = read(job.x + first_value_ + j * job.rows);
  }

  void run() {
    F32 least = splat(__builtin_inff()), best_scale = {}, best_offset = {};
    for (int64_t first = 0; first < job_.candidates; first += kCandidatesAtOnce) {
      F32 scale[kCandidatesAtOnce], offset[kCandidatesAtOnce], cost[kCandidatesAtOnce];
      for (int c = 0; c < kCandidatesAtOnce; ++c) {
        const int64_t at = first_candidate_ + min(first + c, job_.candidates - 1) * job_.rows;
        scale[c] = read(job_.scales + at);
        offset[c] = job_.offsets ? read(job_.offsets + at) : F32{};
      }
      round(scale, offset, cost, [](int, F32) {});
      for (int c = 0; c < kCandidatesAtOnce; ++c) {
        // The first candidate stands even if every cost has overflowed.
        const I32 wins = (cost[c] < least) | splat(-int32_t(first + c == 0));
        least = wins ? cost[c] : least;
        best_scale = wins ? scale[c] : best_scale;
        best_offset = wins ? offset[c] : best_offset;
      }
    }
    F32 cost[1];
    round({best_scale}, {best_offset}, cost,
          [&](int j, F32 value) { write(job_.rounded + first_value_ + j * job_.rows, value); });
    write(job_.best_scale + first_choice_, best_scale);
    write(job_.best_offset + first_choice_, best_offset);
  }

 private:
  FEWBITS_INLINE F32 read(const float* from) const {
    if (lanes_ == kLanes) return load<F32>(from);
    F32 values = {};
    __builtin_memcpy(&values, from, lanes_ * sizeof(float));
    return values;
  }
  FEWBITS_INLINE void write(float* to, F32 values) const {
    lanes_ == kLanes ? store(to, values) : void(__builtin_memcpy(to, &values, 4 * lanes_));
  }

  // Rounds the columns from the last to the first, and calls keep(column, its rounded values).
  template <int Count, class Keep>
  FEWBITS_INLINE void round(const F32 (&scale)[Count], const F32 (&offset)[Count],
                            F32 (&cost)[Count], const Keep& keep) const {
    const Element& e = element_;
    const bool is_integer = e.kind == Kind::integer;
    const F32 low = splat(e.is_signed ? -float(1 << (e.bits - 1)) : 0.f);
    const F32 high = low + float((1 << e.bits) - 1);
    F32 errors[kMaxGridColumns][Count], inverse[Count];
    for (int c = 0; c < Count; ++c)
      cost[c] = F32{}, inverse[c] = scale[c] == 0 ? F32{} : 1 / scale[c];
    for (int j = job_.cols - 1; j >= 0; --j) {
      F32 wanted[Count], steps[Count], grid[Count];
      FEWBITS_UNROLL for (int c = 0; c < Count; ++c) wanted[c] = x_[j];
      for (int k = feedback_ ? job_.cols - 1 : j; k > j; --k) {
        const F32 share = splat(feedback_[j * job_.cols + k]);
        FEWBITS_UNROLL for (int c = 0; c < Count; ++c) {
          wanted[c] = fma(share, errors[k][c], wanted[c]);
        }
      }
      FEWBITS_UNROLL for (int c = 0; c < Count; ++c) {
        steps[c] = (wanted[c] - offset[c]) * inverse[c];
        grid[c] =
            is_integer ? min(max(steps[c], low), high) + 0x1.8p23f - 0x1.8p23f : splat(e.sorted[0]);
      }
      for (int i = 1; !is_integer && i < e.size; ++i) {
        const F32 midpoint = splat(e.midpoints_rounded_down[i - 1]), above = splat(e.sorted[i]);
        FEWBITS_UNROLL for (int c = 0; c < Count; ++c) {
          grid[c] = steps[c] > midpoint ? above : grid[c];
        }
      }
      FEWBITS_UNROLL for (int c = 0; c < Count; ++c) {
        const F32 value = grid[c] * scale[c] + offset[c], error = wanted[c] - value;
        errors[j][c] = error;
        cost[c] = fma(error * costs_[j], error, cost[c]);
        keep(j, value);
      }
    }
  }

  const GridSearch& job_;
  const Element& element_;
  int lanes_;
  const float *costs_, *feedback_;
  int64_t first_value_, first_candidate_, first_choice_;
  F32 x_[kMaxGridColumns];
};

inline void search_grids(const GridSearch& job, const Element& e, int threads) {
  const int64_t panels = ceil_div(job.rows, kLanes), count = job.groups * panels;
  threads = threads_for(count * kLanes * job.cols * job.candidates, 8 * kElementwiseGrain, threads);
  parallel_for(count, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i)
      GroupRounder(job, e, i / panels, i % panels * kLanes).run();
  });
}

}  // namespace fewbits::FEWBITS_ISA
