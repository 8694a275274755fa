// Kernels that make one pass over a matrix of floats or of packed codes.
#pragma once

#include "kernels/codec.h"
#include "runtime.h"

namespace fewbits::FEWBITS_ISA {

// The fewest elements that are worth waking another thread for.
constexpr int64_t kElementwiseGrain = 1 << 14;

// Calls body(row, first column, count) for each run of each row.
template <class Body>
void for_each_run(Shape shape, int threads, const Body& body) {
  const int64_t runs = ceil_div(shape.cols, kRun);
  threads = threads_for(shape.rows * shape.cols, kElementwiseGrain, threads);
  parallel_for(shape.rows * runs, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin / runs, run = begin % runs; begin < end; ++begin) {
      body(row, run * kRun, int(min<int64_t>(kRun, shape.cols - run * kRun)));
      if (++run == runs) run = 0, ++row;
    }
  });
}

// Calls body(group, begin, end) for each stretch of a run that lies in one group.
template <class Body>
FEWBITS_INLINE void for_each_group(int64_t size, int64_t col, int count, const Body& body) {
  int64_t group = col / size;
  for (int begin = 0; begin < count; ++group) {
    const int end = int(min<int64_t>(count, (group + 1) * size - col));
    body(group, begin, end);
    begin = end;
  }
}

// Repeats each group's value for each of its elements. `out` needs kLanes floats of slack.
inline void expand_groups(const float* per_group, int64_t size, int64_t col, int count,
                          float* out) {
  for_each_group(size, col, count, [&](int64_t group, int begin, int end) {
    for (int i = begin; i < end; i += kLanes) store(out + i, splat(per_group[group]));
  });
}

// A run's scales and zero points, one for each element.
struct RunScaling {
  RunScaling(const Scaling& s, int64_t row, int64_t col, int count) : has_zero(s.zero) {
    if (s.scale) expand_groups(s.scale + row * s.groups, s.group, col, count, scale);
    if (s.zero) expand_groups(s.zero + row * s.groups, s.group, col, count, zero);
  }
  template <class Real>
  void divide(const Real* __restrict x, int count, Real* __restrict out) const {
    for (int i = 0; i < count; ++i) out[i] = x[i] / (scale[i] == 0 ? __builtin_inff() : scale[i]);
  }
  void subtract_zero(float* __restrict values, int count) const {
    if (!has_zero) return;
    for (int i = 0; i < count; ++i) values[i] -= zero[i];
  }
  const float* zero_points() const { return has_zero ? zero : nullptr; }

  alignas(64) float scale[kRun + kLanes], zero[kRun + kLanes];
  bool has_zero;
};

// Sets a flag that several threads share to false.
inline void clear(bool& shared_flag) { __atomic_store_n(&shared_flag, false, __ATOMIC_RELAXED); }

// Treats a matrix as one long row, if it has no scales and its rows end on a whole byte.
inline Shape merge_rows(Shape shape, const Element& e, const Scaling& scaling) {
  return !scaling.scale && shape.cols * e.bits % 8 == 0 ? Shape{1, shape.rows * shape.cols} : shape;
}

template <class Real>
bool encode(const Real* x, Shape shape, const Element& e, Scaling scaling, RoundingRule rule,
            uint8_t* packed, int threads) {
  shape = merge_rows(shape, e, scaling);
  const int64_t row_bytes = packed_bytes(shape.cols, e.bits);
  bool expressed = true;
  for_each_run(shape, threads, [&](int64_t row, int64_t col, int count) {
    alignas(64) Real scaled[kRun];
    const int64_t index = row * shape.cols + col;
    const RunScaling local(scaling, row, col, count);
    if (scaling.scale) local.divide(x + index, count, scaled);
    const Run<Real> run{scaling.scale ? scaled : x + index, local.zero_points(), count,
                        uint64_t(index)};
    if (!write_run(run, e, rule, packed + row * row_bytes + col * e.bits / 8)) clear(expressed);
  });
  return expressed;
}

template <class Integer>
void clamp_to_bytes(const Integer* __restrict x, int count, Integer low,
                    uint8_t* __restrict bytes) {
  for_each_value(x, count, [&](int i) FEWBITS_INLINE_LAMBDA {
    bytes[i] = uint8_t(max(min<Integer>(x[i], low + 255), low));
  });
}

// Encodes int32 or int64 values. A large one is first rounded to odd as a double, which avoids
// double rounding.
template <class Integer>
bool encode_from_integers(const Integer* x, Shape shape, const Element& e, RoundingRule rule,
                          uint8_t* packed, int threads) {
  shape = merge_rows(shape, e, {});
  bool expressed = true;
  for_each_run(shape, threads, [&](int64_t row, int64_t col, int count) {
    const int64_t index = row * shape.cols + col;
    uint8_t* to = packed + row * packed_bytes(shape.cols, e.bits) + col * e.bits / 8;
    const Integer* from = x + index;
    if (e.kind == Kind::integer && e.bits == 8 && rule.saturate) {
      return clamp_to_bytes(from, count, Integer(e.is_signed ? -128 : 0), to);
    }
    alignas(64) float small[kRun];
    Integer high_bits = 0;
    for_each_value(from, count, [&](int i) FEWBITS_INLINE_LAMBDA {
      small[i] = float(int32_t(from[i]));
      high_bits |= (from[i] >> 24) ^ (from[i] >> (8 * sizeof(Integer) - 1));
    });
    if (!high_bits) {
      if (!write_run(Run<float>{small, nullptr, count, uint64_t(index)}, e, rule, to))
        clear(expressed);
      return;
    }
    alignas(64) double large[kRun];
    for (int i = 0; i < count; ++i) {
      const uint64_t size = from[i] < 0 ? -uint64_t(from[i]) : from[i];
      const uint64_t last = uint64_t{1} << max(0, 11 - __builtin_clzll(size | 1));
      const double odd = double((size & -last) | (size & (last - 1) ? last : 0));
      large[i] = from[i] < 0 ? -odd : odd;
    }
    if (!write_run(Run<double>{large, nullptr, count, uint64_t(index)}, e, rule, to))
      clear(expressed);
  });
  return expressed;
}

// Converts from one unscaled type to another, without a float copy of the whole matrix.
inline bool convert(const uint8_t* source, Shape shape, const Element& from, const Element& to,
                    RoundingRule rule, uint8_t* packed, int threads) {
  if (shape.cols * from.bits % 8 == 0) shape = merge_rows(shape, to, {});
  bool expressed = true;
  for_each_run(shape, threads, [&](int64_t row, int64_t col, int count) {
    const auto offset = [&](int bits) {
      return row * packed_bytes(shape.cols, bits) + col * bits / 8;
    };
    alignas(64) float values[kRun];
    read_run(source + offset(from.bits), count, from, values);
    const Run<float> run{values, nullptr, count, uint64_t(row * shape.cols + col)};
    if (!write_run(run, to, rule, packed + offset(to.bits))) clear(expressed);
  });
  return expressed;
}

inline bool round_to_int32(const float* x, int64_t count, int32_t* out, int threads) {
  constexpr int32_t end = 0x4F000000;  // the bits of 2^31
  bool in_range = true;
  for_each_run({1, count}, threads, [&](int64_t, int64_t first, int length) {
    const float* __restrict from = x + first;
    int32_t* __restrict to = out + first;
    int32_t largest = 0;
    for_each_value(from, length, [&](int i) FEWBITS_INLINE_LAMBDA {
      const int32_t bits = load<int32_t>(from + i), magnitude = bits & 0x7FFFFFFF;
      const float size = bit_cast<float>(min(magnitude, end - 1));
      const float magic = size < 0x1p23f ? 0x1p23f : 0;
      const int32_t whole = int32_t(size + magic - magic);
      to[i] = bits < 0 ? -whole : whole;
      largest = max(largest, magnitude);
    });
    if (largest >= end) clear(in_range);
  });
  return in_range;
}

inline void decode(const uint8_t* packed, Shape shape, const Element& e, Scaling scaling,
                   float* out, int threads) {
  shape = merge_rows(shape, e, scaling);
  const int64_t row_bytes = packed_bytes(shape.cols, e.bits);
  for_each_run(shape, threads, [&](int64_t row, int64_t col, int count) {
    float* __restrict values = out + row * shape.cols + col;
    read_run(packed + row * row_bytes + col * e.bits / 8, count, e, values);
    if (!scaling.scale) return;
    const RunScaling local(scaling, row, col, count);
    local.subtract_zero(values, count);
    for (int i = 0; i < count; ++i) values[i] *= local.scale[i];
  });
}

// Finds each group's minimum and maximum, widened to include zero. A NaN shows in one of the two.
inline void extents(const float* x, Shape shape, int64_t group, float* low, float* high,
                    int threads) {
  const int64_t groups = ceil_div(shape.cols, group);
  threads = threads_for(shape.rows * shape.cols, kElementwiseGrain, threads);
  parallel_for(shape.rows, threads, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t g = 0; g < groups; ++g) {
        const float* values = x + row * shape.cols + g * group;
        const int64_t count = min(group, shape.cols - g * group);
        // As integers, positive floats sort signed and negative ones unsigned, NaN last in both.
        int32_t most_positive = 0;
        uint32_t most_negative = 0x80000000;
        for (int64_t i = 0; i < count; ++i) {
          most_positive = max(most_positive, load<int32_t>(values + i));
          most_negative = max(most_negative, load<uint32_t>(values + i));
        }
        low[row * groups + g] = bit_cast<float>(most_negative);
        high[row * groups + g] = bit_cast<float>(most_positive);
      }
    }
  });
}

// Writes each group's sums of r * r, r * q and q * q, weighted by the columns' importance, as three
// planes of `sums`. Here q is the grid value nearest to x / scale, and r = x / scale - q.
inline void residuals(const float* x, Shape shape, const Element& e, Scaling scaling,
                      const float* importance, float* sums, int threads) {
  const int64_t plane = shape.rows * scaling.groups;
  __builtin_memset(sums, 0, 3 * plane * sizeof(float));
  threads = threads_for(shape.rows * shape.cols, kElementwiseGrain, threads);
  parallel_for(shape.rows, threads, [&](int64_t first_row, int64_t end_row, int) {
    alignas(64) float scaled[kRun], grid[kRun], terms[3][kRun];
    alignas(64) uint32_t codes[kRun];
    for (int64_t row = first_row; row < end_row; ++row) {
      for (int64_t col = 0; col < shape.cols; col += kRun) {
        const int count = int(min<int64_t>(kRun, shape.cols - col));
        const RunScaling local(scaling, row, col, count);
        local.divide(x + row * shape.cols + col, count, scaled);
        encode_run(Run<float>{scaled, local.zero_points(), count, 0}, e,
                   {Rounding::nearest_even, true, 0}, codes);
        decode_run(codes, count, e, grid);
        local.subtract_zero(grid, count);
        for (int i = 0; i < count; ++i) {
          const float q = grid[i], r = scaled[i] - q, weight = importance[col + i];
          terms[0][i] = weight * r * r;
          terms[1][i] = weight * r * q;
          terms[2][i] = weight * q * q;
        }
        for_each_group(scaling.group, col, count, [&](int64_t group, int begin, int end) {
          FEWBITS_UNROLL for (int term = 0; term < 3; ++term) {
            F32 lanes = {};
            int i = begin;
            for (; i + kLanes <= end; i += kLanes) lanes += load<F32>(terms[term] + i);
            float sum = add_lanes(lanes);
            for (; i < end; ++i) sum += terms[term][i];
            sums[term * plane + row * scaling.groups + group] += sum;
          }
        });
      }
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
