// Quantizes rows into a KV cache, and dequantizes them.
#pragma once

#include "kernels/activations.h"
#include "kernels/rotation.h"
#include "steps.h"

namespace fewbits::FEWBITS_ISA {

constexpr RoundingRule kNearest{Rounding::nearest_even, true, 0};

// One head's keys or values.
struct CacheRows {
  CacheRows(const CacheFormat& f, uint8_t* all_codes, uint8_t* all_scales, int64_t first)
      : code_bytes(packed_bytes(f.dims, f.element->bits)),
        scale_bytes(f.scale ? f.groups * f.scale->bits / 8 : 0),
        codes(all_codes + first * code_bytes),
        scales(all_scales + first * scale_bytes) {}
  int64_t code_bytes, scale_bytes;
  uint8_t *codes, *scales;
};

inline void scale_row(const CacheFormat& f, const float* x, const float* scales,
                      float* __restrict scaled) {
  for_each_group(f.group, 0, f.dims, [&](int64_t g, int begin, int end) {
    const float divisor = scales[g] == 0 ? __builtin_inff() : scales[g];
    for (int i = begin; i < end; ++i) scaled[i] = x[i] / divisor;
  });
}

// Calls body(first, count) on runs that cover `size` values, since a head may be longer than one.
template <class Body>
FEWBITS_INLINE void in_runs(int size, const Body& body) {
  for (int first = 0; first < size; first += kRun) body(first, min(kRun, size - first));
}

// Chooses each group's scale, rounded as it will be stored. A value that is not finite makes its
// group's scale NaN.
inline void choose_scales(const CacheFormat& f, const float* x, float* best) {
  alignas(64) float extremes[kRun], trial[kRun], least_error[kRun], scaled[kLongestHead],
      grid[kLongestHead];
  alignas(64) uint32_t codes[kRun];
  for_each_group(f.group, 0, f.dims, [&](int64_t g, int begin, int end) {
    uint32_t largest = 0;  // with the sign moved to the lowest bit
    for (int i = begin; i < end; ++i) {
      const uint32_t bits = load<uint32_t>(x + i);
      largest = max(largest, bits << 1 | bits >> 31);
    }
    const bool is_finite = largest >> 1 < uint32_t{kInfinityBits};
    const uint32_t sign = f.is_plain_int8() ? 0 : largest << 31;
    extremes[g] = is_finite ? bit_cast<float>(largest >> 1 | sign) : __builtin_nanf("");
  });
  for (int r = 0; r < f.divisor_count; ++r) {
    for (int g = 0; g < f.groups; ++g) trial[g] = extremes[g] / f.divisors[r];
    encode_run(Run<float>{trial, nullptr, f.groups, 0}, *f.scale, kNearest, codes);
    decode_run(codes, f.groups, *f.scale, r == 0 ? best : trial);
    if (f.divisor_count == 1) return;
    const float* scales = r == 0 ? best : trial;
    scale_row(f, x, scales, scaled);
    in_runs(f.dims, [&](int first, int count) {
      encode_run(Run<float>{scaled + first, nullptr, count, 0}, *f.element, kNearest, codes);
      decode_run(codes, count, *f.element, grid + first);
    });
    for_each_group(f.group, 0, f.dims, [&](int64_t g, int begin, int end) {
      F32 squares = {};
      int i = begin;
      for (; i + kLanes <= end; i += kLanes) {
        const F32 residual = load<F32>(x + i) - load<F32>(grid + i) * scales[g];
        squares += residual * residual;
      }
      float error = add_lanes(squares);
      for (; i < end; ++i) error += (x[i] - grid[i] * scales[g]) * (x[i] - grid[i] * scales[g]);
      if (r == 0 || error < least_error[g]) least_error[g] = error, best[g] = scales[g];
    });
  }
}

// Applies the format's orthonormal Hadamard transform, which is its own inverse, to a row.
inline void spread_outliers(const CacheFormat& f, float* x) {
  if (f.rotation < 2) return;
  hadamard(x, f.dims, f.rotation);
  const float gain = 1 / __builtin_sqrtf(float(f.rotation));
  for (int i = 0, dims = f.dims; i < dims; ++i) x[i] *= gain;
}

// Quantizes one row into the cache. It overwrites `x` with its Hadamard rotation.
inline void write_row(const CacheFormat& f, float* x, const CacheRows& rows, int64_t index) {
  alignas(64) float scales[kRun], scaled[kLongestHead];
  spread_outliers(f, x);
  if (!f.scale && f.element->native == NativeFloat::float32 && !f.element->padding) {
    __builtin_memcpy(rows.codes + index * rows.code_bytes, x, rows.code_bytes);
    return;
  }
  if (f.is_plain_int8() && f.dims % kHalfChunk == 0) {
    const float scale = int8_scale(x, f.dims, false);
    auto* codes = reinterpret_cast<int8_t*>(rows.codes + index * f.dims);
    for (int i = 0; i < f.dims; i += kHalfChunk)
      quantize_chunk<kHalfChunk>(x + i, scale, codes + i);
    return store(rows.scales + index * sizeof scale, scale);
  }
  if (f.scale) {
    choose_scales(f, x, scales);
    write_run(Run<float>{scales, nullptr, f.groups, 0}, *f.scale, kNearest,
              rows.scales + index * rows.scale_bytes);
    scale_row(f, x, scales, scaled);
  }
  const RoundingRule rule{Rounding::nearest_even, f.scale || !f.element->has_infinity, 0};
  in_runs(f.dims, [&](int first, int count) {
    write_run(Run<float>{(f.scale ? scaled : x) + first, nullptr, count, 0}, *f.element, rule,
              rows.codes + index * rows.code_bytes + first * f.element->bits / 8);
  });
}

inline void write_rows(const CacheFormat& f, const float* x, int64_t count, uint8_t* codes,
                       uint8_t* scales, int threads) {
  const CacheRows rows(f, codes, scales, 0);
  threads = threads_for(count * f.dims * f.divisor_count, kElementwiseGrain, threads);
  parallel_for(count, threads, [&](int64_t begin, int64_t end, int) {
    alignas(64) float row[kLongestHead];
    for (int64_t i = begin; i < end; ++i) {
      __builtin_memcpy(row, x + i * f.dims, f.dims * sizeof(float));
      write_row(f, row, rows, i);
    }
  });
}

// Returns the values of `count` rows, with the Hadamard rotation still applied. They are written to
// `buffer` unless the cache is float32. Rows and groups must be whole vectors.
inline const float* read_rows(const CacheFormat& f, const CacheRows& rows, int64_t first, int count,
                              float* buffer) {
  const uint8_t* codes = rows.codes + first * rows.code_bytes;
  if (f.element->native == NativeFloat::float32) return reinterpret_cast<const float*>(codes);
  for (int row = 0; f.is_plain_int8() && row < count; ++row) {
    const float scale = load<float>(rows.scales + (first + row) * sizeof scale);
    for (int i = row * f.dims, end = i + f.dims; i < end; i += kLanes)
      store(buffer + i, to_float(load_signed_bytes(codes + i)) * scale);
  }
  if (f.is_plain_int8()) return buffer;
  const int step = max(1, kRun / f.dims);
  for (int row = 0; row < count; row += step, codes += step * rows.code_bytes) {
    const int height = min(step, count - row);
    float* __restrict values = buffer + row * f.dims;
    for (int at = 0; at < height * rows.code_bytes; at += 64) __builtin_prefetch(codes + at + 2048);
    in_runs(height * f.dims, [&](int at, int size) {
      read_run(codes + at * f.element->bits / 8, size, *f.element, values + at);
    });
    if (!f.scale) continue;
    alignas(64) float scales[kRun];
    read_run(rows.scales + (first + row) * rows.scale_bytes, height * f.groups, *f.scale, scales);
    const float* scale = scales;
    for (int r = 0; r < height; ++r) {
      for (int begin = 0; begin < f.dims; begin += f.group, ++scale) {
        for (const float* end = values + min(f.group, f.dims - begin); values < end;
             values += kLanes) {
          store(values, load<F32>(values) * *scale);
        }
      }
    }
  }
  return buffer;
}

}  // namespace fewbits::FEWBITS_ISA
