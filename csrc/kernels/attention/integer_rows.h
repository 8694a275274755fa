// The two products of attention during decode, on the codes of a plain int8 cache. Queries and
// weights are rounded to 16-bit integers, whose error is far below the cache's own.
#pragma once

#include "kernels/attention/float_rows.h"

namespace fewbits::FEWBITS_ISA {

class IntegerRows {
  static constexpr int kStep = sizeof(I16);  // the dimensions in a vector of codes
  // A code is read as the top byte of 16 bits, so the factors of one sum may add up to this.
  static constexpr int kMostFactors = INT32_MAX >> 15;

 public:
  static bool reads(const CacheFormat& f) { return f.is_plain_int8() && f.dims % kStep == 0; }
  static int64_t work_floats(int dims, int heads) { return heads * (dims + 1); }

  IntegerRows(const CacheFormat& f, const float* queries, int heads, float* work)
      : dims_(f.dims), heads_(heads), queries_(work), query_scales_(work + heads * dims_) {
    const int most = min(kMostFactors / (dims_ / kLanes), int{INT16_MAX});
    for (int h = 0; h < heads; ++h, queries += dims_) {
      const float scale = int8_scale(queries, dims_, false) * 127 / float(most);
      const float gain = scale < __FLT_MIN__ ? 0 : 1 / scale;
      query_scales_[h] = scale / 256;
      // Each vector of even dimensions is followed by that of the odd ones.
      for (int dim = 0; dim < dims_; dim += kStep) {
        int16_t both[2][kStep / 2];
        for (int i = 0; i < kStep / 2; ++i) {
          FEWBITS_UNROLL for (int odd = 0; odd < 2; ++odd) both[odd][i] =
              int16_t(nearest_integer(queries[dim + 2 * i + odd] * gain));
        }
        __builtin_memcpy(queries_ + (h * dims_ + dim) / 2, both, sizeof both);
      }
    }
  }

  FEWBITS_INLINE void score(const PagedHead::Block& b, float (*scores)[kRowBlock],
                            ReadAhead& ahead) const {
    for_each_head_set(heads_, [&](int h, auto set) FEWBITS_INLINE_LAMBDA {
      score_set<set.value>(b, h, scores + h, ahead);
    });
  }

  FEWBITS_INLINE void add_values(const PagedHead::Block& b, const float (*weights)[kRowBlock],
                                 const float* rescale, float* results, int64_t stride) const {
    for_each_head_set(heads_, [&](int h, auto set) FEWBITS_INLINE_LAMBDA {
      add_to_set<set.value>(b, weights + h, rescale + h, results + h * stride, stride);
    });
  }

  // `add_values` leaves each step's dimensions in the order in which its vectors hold them.
  void put_in_order(float* result) const {
    for (float* step = result; step < result + dims_; step += kStep) {
      float held[4][kLanes];
      __builtin_memcpy(held, step, sizeof held);
      for (int i = 0; i < kStep; ++i) step[i] = held[i / 8 % 2 * 2 + i % 2][i / 16 * 4 + i % 8 / 2];
    }
  }

 private:
  static FEWBITS_INLINE I16 even_codes(I16 codes) { return I16(U16(codes) << 8); }
  static FEWBITS_INLINE I16 odd_codes(I16 codes) { return I16(U16(codes) & 0xFF00); }

  // Returns a block's scales. Those past its end are zeros.
  static FEWBITS_INLINE void read_scales(const CacheRows& rows, const PagedHead::Block& b,
                                         F32 (&scales)[kRowBlock / kLanes]) {
    const uint8_t* from = rows.scales + b.row * sizeof(float);
    if (b.count == kRowBlock) return void(__builtin_memcpy(scales, from, sizeof scales));
    __builtin_memset(scales, 0, sizeof scales);
    __builtin_memcpy(scales, from, b.count * sizeof(float));
  }

  template <int Heads>
  __attribute__((noinline)) void score_set(const PagedHead::Block& b, int head,
                                           float (*scores)[kRowBlock], ReadAhead& ahead) const {
    constexpr int height = Heads < 3 ? 4 : 2;
    const int dims = dims_, count = b.count;
    const uint8_t* codes = b.keys.codes + b.row * dims;
    const float* queries = queries_ + head * dims / 2;
    F32 scales[kRowBlock / kLanes];
    read_scales(b.keys, b, scales);
    for (int first = 0; first < count; first += kLanes) {
      F32 lanes[Heads][kLanes];
      for (int part = 0; part < kLanes; part += height) {
        if (head == 0) ahead.step(height * dims);
        I32 sums[height][Heads] = {};
        for (int dim = 0; dim < dims; dim += kStep) {
          FEWBITS_UNROLL for (int k = 0; k < height; ++k) {
            const I16 key = load<I16>(codes + min(first + part + k, count - 1) * dims + dim);
            FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) {
              const float* query = queries + (h * dims + dim) / 2;
              add_pair_products(sums[k][h], even_codes(key), load<I16>(query));
              add_pair_products(sums[k][h], odd_codes(key), load<I16>(query + kLanes));
            }
          }
        }
        FEWBITS_UNROLL for (int i = 0; i < height * Heads; ++i) {
          lanes[i % Heads][part + i / Heads] = to_float(sums[i / Heads][i % Heads]);
        }
      }
      FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) {
        store(scores[h] + first,
              add_each(lanes[h]) * scales[first / kLanes] * query_scales_[head + h]);
      }
    }
  }

  template <int Heads>
  __attribute__((noinline)) void add_to_set(const PagedHead::Block& b,
                                            const float (*weights)[kRowBlock], const float* rescale,
                                            float* results, int64_t stride) const {
    const int dims = dims_, count = b.count, pairs = (count + 1) / 2;
    F32 scales[kRowBlock / kLanes];
    read_scales(b.values, b, scales);
    int16_t factors[Heads][kRowBlock];
    float units[Heads];
    for (int h = 0; h < Heads; ++h) {
      F32 products[kRowBlock / kLanes], sums = {};
      FEWBITS_UNROLL for (int i = 0; i < kRowBlock / kLanes; ++i) {
        sums += products[i] = load<F32>(weights[h] + i * kLanes) * scales[i];
      }
      const float unit = add_lanes(sums) / INT16_MAX, gain = unit < __FLT_MIN__ ? 0 : 1 / unit;
      units[h] = unit / 256;
      FEWBITS_UNROLL for (int i = 0; i < kRowBlock / kLanes; ++i) {
        using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
        // The sum leaves the nearest integer in its lowest bits.
        store(factors[h] + i * kLanes,
              __builtin_convertvector(I32(fma(products[i], splat(gain), splat(0x1p23f))), Shorts));
      }
    }
    for (int dim = 0; dim < dims; dim += kStep) {
      const uint8_t* codes = b.values.codes + b.row * dims + dim;
      I32 sums[Heads][4] = {};
      for (int pair = 0; pair < pairs; ++pair) {
        const I16 first = load<I16>(codes + 2 * pair * dims),
                  second = load<I16>(codes + min(2 * pair + 1, count - 1) * dims);
        const I16 both[] = {interleave_low(first, second), interleave_high(first, second)};
        FEWBITS_UNROLL for (int i = 0; i < 4; ++i) {
          const I16 values = i % 2 ? odd_codes(both[i / 2]) : even_codes(both[i / 2]);
          FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) {
            add_pair_products(sums[h][i], values, I16(splat(load<int32_t>(factors[h] + 2 * pair))));
          }
        }
      }
      FEWBITS_UNROLL for (int i = 0; i < 4 * Heads; ++i) {
        float* to = results + i / 4 * stride + dim + i % 4 * kLanes;
        store(to, fma(to_float(sums[i / 4][i % 4]), splat(units[i / 4]),
                      load<F32>(to) * rescale[i / 4]));
      }
    }
  }

  const int dims_, heads_;
  float *queries_, *query_scales_;  // The queries are 16-bit integers.
};

}  // namespace fewbits::FEWBITS_ISA
