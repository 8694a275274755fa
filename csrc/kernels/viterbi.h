// Viterbi's search through the trellis, with error feedback. kernels/ops/trellis.py describes it.
//
// Each lane holds one row. A survivor keeps its latest levels as bytes, in a ring of quads, so that
// its feedback is an integer dot product and following a branch copies only a few vectors.
#pragma once

#include "kernels/trellis.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kStates = 32;
constexpr int kRingQuads = 12, kPending = 4 * kRingQuads;  // the steps that a survivor keeps

// What one step takes from the errors of the steps that are still pending.
struct PendingFeedback {
  int8_t shares[kPending];  // by place in the ring
  float unit;
};

// What the searches of all panels share.
class TrellisTables {
 public:
  TrellisTables(const TrellisSearch& job, const Element& e)
      : pending_(job.steps * sizeof(PendingFeedback)) {
    const int half = 1 << (e.bits - 1);
    for (int i = 0; i < 2 * half; ++i) entry_of[kLevelOffset + int(e.values[i])] = uint8_t(i);
    for (int i = 0; i < 2 * kCells; ++i) {
      const float sign = i < kCells ? 1 : -1, x = (i % kCells + 0.5f) / 2 - kLevelOffset;
      uint32_t both = 0;
      for (int subset = 0; subset < 2; ++subset) {
        float best = sign * e.values[subset * half];
        for (int j = 1; j < half; ++j) {
          const float level = sign * e.values[subset * half + j];
          if (__builtin_fabsf(level - x) < __builtin_fabsf(best - x)) best = level;
        }
        both |= uint32_t(kLevelOffset + best) << 8 * subset;
      }
      nearest[i / kCells][i % kCells] = bit_cast<float>(both);
    }
    for (int64_t step = 0; job.feedback && step < job.steps; ++step) {
      const float* shares = job.feedback + step * job.steps;
      PendingFeedback& to = static_cast<PendingFeedback*>(pending_.slot())[step] = {};
      float largest = 0x1p-100f;
      for (int64_t i = first_pending(step); i < step; ++i)
        largest = max(largest, __builtin_fabsf(shares[i]));
      to.unit = largest / 127;
      for (int64_t i = first_pending(step); i < step; ++i)
        to.shares[i % kPending] = int8_t(nearest_integer(shares[i] / to.unit));
    }
  }

  static int64_t first_pending(int64_t step) {
    return max<int64_t>(0, step / 4 * 4 + 4 - kPending);
  }
  const PendingFeedback& pending(int64_t step) const {
    return static_cast<const PendingFeedback*>(pending_.slot())[step];
  }

  // Levels are integers, so the nearest of a subset is the same throughout a cell of half a unit.
  static constexpr int kCells = 4 * kLevelOffset;
  float nearest[2][kCells];  // by sign and cell: the bits hold a byte for each subset
  uint8_t entry_of[2 * kLevelOffset] = {};  // by level

 private:
  Scratch pending_;
};

// Searches kLanes rows.
class Viterbi {
 public:
  // `work` has room for two vectors a step.
  Viterbi(const TrellisSearch& job, const TrellisTables& tables, int bits, int64_t row, F32* work)
      : job_(job),
        tables_(tables),
        bits_(bits),
        lanes_(int(min<int64_t>(kLanes, job.rows - row))),
        row_(row),
        values_(work),
        errors_(work + job.steps) {}

  void run() {
    Survivor *now = survivors_[0], *next = survivors_[1];
    for (int state = 0; state < kStates; ++state) now[state] = {{}, splat(state ? kNever : 0.f)};
    for (int64_t step = 0; step < job_.steps; ++step) values_[step] = read(job_.values, step);
    for (int64_t first = 0; first < job_.steps; first += 4) {
      if (first >= kPending) decide(now, first - kPending);
      F32 targets[4];
      add_decided_errors(first, targets);
      for (int i = 0; i < 4; ++i) {
        job_.feedback ? advance<true>(now, next, first + i, targets[i])
                      : advance<false>(now, next, first + i, targets[i]);
        Survivor* const old = now;
        now = next, next = old;
      }
    }
    for (int64_t first = max<int64_t>(0, job_.steps - kPending); first < job_.steps; first += 4)
      decide(now, first);
  }

 private:
  static constexpr float kNever = __builtin_inff();
  struct Survivor {
    U32 ring[kRingQuads];
    F32 cost;
  };

  F32 read(const float* matrix, int64_t step) const {
    F32 values = {};
    __builtin_memcpy(&values, matrix + step * job_.rows + row_, lanes_ * sizeof(float));
    return values;
  }

  void add_decided_errors(int64_t first, F32 (&targets)[4]) const {
    F32 sums[4][2] = {};
    const int64_t steps = job_.steps, end = job_.feedback ? TrellisTables::first_pending(first) : 0;
    for (int64_t earlier = 0; earlier < end; earlier += 2) {
      FEWBITS_UNROLL for (int i = 0; i < 8; ++i) {
        const F32 share = splat(job_.feedback[(first + i / 2) * steps + earlier + i % 2]);
        sums[i / 2][i % 2] = fma(share, errors_[earlier + i % 2], sums[i / 2][i % 2]);
      }
    }
    for (int i = 0; i < 4; ++i)
      targets[i] = read(job_.targets, first + i) + (sums[i][0] + sums[i][1]);
  }

  // Extends the survivors by one step.
  template <bool HasFeedback>
  __attribute__((noinline)) void advance(const Survivor* __restrict now, Survivor* __restrict next,
                                         int64_t step, F32 target) const {
    I32 shares[kRingQuads] = {};
    F32 unit = {};
    if constexpr (HasFeedback) {
      const PendingFeedback& pending = tables_.pending(step);
      F32 sum = {};
      for (int64_t i = TrellisTables::first_pending(step); i < step; ++i) {
        sum =
            fma(splat(float(pending.shares[i % kPending])), values_[i] + float(kLevelOffset), sum);
      }
      for (int i = 0; i < kRingQuads; ++i) shares[i] = splat(load<int32_t>(pending.shares + 4 * i));
      unit = splat(pending.unit), target += sum * unit;
    }
    // These loops are apart so that the processor overlaps the long chains of many states.
    F32 wanted[kStates], costs[kStates][2];
    U32 levels[kStates];
    for (int state = 0; state < kStates; ++state) {
      wanted[state] = target;
      if constexpr (HasFeedback) {
        Dot<kLevelBits> dot;
        I32 sum = {};
        FEWBITS_UNROLL for (int i = 0; i < kRingQuads; ++i) {
          dot.add(sum, typename Dot<kLevelBits>::Weights(now[state].ring[i]), shares[i],
                  kQuads - 1);
        }
        wanted[state] -= to_float(sum) * unit;
      }
    }
    const F32 weight = splat(job_.costs[step]), last_cell = splat(TrellisTables::kCells - 1.f);
    for (int state = 0; state < kStates; ++state) {
      const F32 x = wanted[state] + float(kLevelOffset);
      const I32 cell = __builtin_convertvector(max(min(x + x, last_cell), F32{}), I32);
      const int sign = state >> (kSignDelay - 1) & 1;
      // Without feedback, all states of one sign have the same levels.
      const int same = HasFeedback ? state : sign << (kSignDelay - 1);
      levels[state] = same < state ? levels[same] : U32(gather(tables_.nearest[sign], U32(cell)));
      FEWBITS_UNROLL for (int subset = 0; subset < 2; ++subset) {
        const F32 error = x - to_float(I32(subset ? levels[state] >> 8 : levels[state] & 255));
        costs[state][subset] = now[state].cost + error * error * weight;
      }
    }
    const int quad = step / 4 % kRingQuads, shift = step % 4 * 8;
    for (int low = 0; low < kStates / 2; ++low) {
      // The two states that lead to the same two differ in the oldest bit, which flips the subset.
      static_assert(kStates / 2 == 1 << (kSubsetDelays[1] - 1));
      const int high = low + kStates / 2, parity = low >> (kSubsetDelays[0] - 1) & 1;
      FEWBITS_UNROLL for (int subset = 0; subset < 2; ++subset) {
        Survivor& to = next[2 * low + (subset ^ parity)];
        const I32 takes_high = costs[high][1 - subset] < costs[low][subset];
        to.cost = takes_high ? costs[high][1 - subset] : costs[low][subset];
        FEWBITS_UNROLL for (int i = 0; i < kRingQuads; ++i) {
          to.ring[i] = takes_high ? now[high].ring[i] : now[low].ring[i];
        }
        const U32 level = takes_high ? levels[high] >> 8 * (1 - subset) : levels[low] >> 8 * subset;
        to.ring[quad] = (to.ring[quad] & ~(255u << shift)) | (level & 255) << shift;
      }
    }
  }

  // Settles four steps as the best survivor has them, and drops the survivors that disagree.
  void decide(Survivor* survivors, int64_t first) {
    const int quad = first / 4 % kRingQuads;
    F32 least = survivors[0].cost;
    U32 chosen = survivors[0].ring[quad];
    for (int state = 1; state < kStates; ++state) {
      const I32 wins = survivors[state].cost < least;
      least = wins ? survivors[state].cost : least;
      chosen = wins ? survivors[state].ring[quad] : chosen;
    }
    for (Survivor* s = survivors; s < survivors + kStates; ++s) {
      s->cost = s->ring[quad] == chosen ? s->cost - least : splat(kNever);
    }
    for (int64_t step = first; step < first + 4; ++step, chosen >>= 8) {
      const I32 level = I32(chosen & 127) - kLevelOffset;
      errors_[step] = values_[step] - to_float(level);
      const int64_t at = step * job_.rows + row_;
      __builtin_memcpy(job_.errors + at, errors_ + step, lanes_ * sizeof(float));
      for (int lane = 0; lane < lanes_; ++lane)
        job_.codes[at + lane] = code_of(level[lane], path_[lane]);
    }
  }

  // Returns the code that gives `level` after this path, and adds the code's bit to the path.
  uint8_t code_of(int level, uint32_t& path) const {
    const auto bit = [&](int delay) { return path >> (delay - 1) & 1; };
    const uint32_t entry =
        tables_.entry_of[(kLevelOffset + (bit(kSignDelay) ? -level : level)) & 127];
    const uint32_t code = entry ^ (bit(kSubsetDelays[0]) ^ bit(kSubsetDelays[1])) << (bits_ - 1);
    path = path << 1 | code >> (bits_ - 1);
    return uint8_t(code);
  }

  const TrellisSearch& job_;
  const TrellisTables& tables_;
  const int bits_, lanes_;
  const int64_t row_;
  F32 *const values_, *const errors_;
  uint32_t path_[kLanes] = {};
  Survivor survivors_[2][kStates];
};

inline void search_trellis(const TrellisSearch& job, const Element& e, int threads) {
  const TrellisTables tables(job, e);
  threads = threads_for(job.rows * job.steps * kStates, kElementwiseGrain, threads);
  const Scratch work(2 * job.steps * sizeof(F32), threads);
  parallel_for(ceil_div(job.rows, kLanes), threads, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t panel = begin; panel < end; ++panel) {
      Viterbi(job, tables, e.bits, panel * kLanes, static_cast<F32*>(work.slot(thread))).run();
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
