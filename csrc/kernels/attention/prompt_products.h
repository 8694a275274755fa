// The two products of attention over a prompt: a block of keys with queries, and their weights
// with the block's values. Each vector lane holds one query.
#pragma once

#include "kernels/attention/heads.h"
#include "kernels/panels.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kQueryLanes = kPanels * kLanes;

struct QueryLanes {
  F32 *lanes, *sums;   // [dimension][panel]
  F32 scale[kPanels];  // of the lanes, if they have been converted to integers
};

// Dequantizes a block of any format.
class FloatProducts {
 public:
  static constexpr int kKeys = 48;
  static void convert(QueryLanes&, int) {}

  FloatProducts(const CacheFormat& f, const PagedHead::Block& b, float* work)
      : dims_(f.dims),
        keys_(read_rows(f, b.keys, b.row, b.count, work)),
        values_(b.values.codes == b.keys.codes
                    ? keys_
                    : read_rows(f, b.values, b.row, b.count, work + kKeys * dims_)) {}

  FEWBITS_INLINE void score(const QueryLanes& q, int count, F32* scores) const {
    multiply_panels(keys_, count, dims_, dims_, 1, q.lanes, nullptr, scores);
  }
  FEWBITS_INLINE void add_values(F32* weights, int count, const F32* rescale, QueryLanes& q) const {
    multiply_panels(values_, dims_, 1, count, dims_, weights, rescale, q.sums);
  }

 private:
  const int dims_;
  const float *keys_, *values_;
};

// Returns the room that either kind of products needs for a block.
inline int64_t block_floats(int dims) { return 2 * FloatProducts::kKeys * dims; }

// Multiplies the codes of a plain int8 cache as they are. Each query is rounded to int8, and its
// weights in a block, times the values' scales, to unsigned bytes under a scale of their own.
class Int8Products {
  using Bytes = Dot<8>::Weights;
  static constexpr int kQueryZero = 128, kBias = Dot<8>::kWeightBias;

 public:
  static constexpr int kKeys = 96;

  static void convert(QueryLanes& q, int dims) {
    F32 gain[kPanels];
    for (int p = 0; p < kPanels; ++p) {
      I32 largest = {};  // As integers, so that NaN is the largest.
      for (int i = 0; i < dims; ++i)
        largest = max(largest, I32(q.lanes[i * kPanels + p]) & INT32_MAX);
      q.scale[p] = F32(largest) / 127, gain[p] = gain_for(q.scale[p]);
    }
    to_bytes(q.lanes, dims, gain, kQueryZero);
  }

  Int8Products(const CacheFormat& f, const PagedHead::Block& b, float* work)
      : dims_(f.dims),
        quads_(int(ceil_div(b.count, 4))),
        keys_(b.keys.codes + b.row * dims_),
        key_scales_(b.keys.scales + b.row * sizeof(float)),
        value_starts_(reinterpret_cast<int32_t*>(work)),
        values_(reinterpret_cast<uint8_t*>(work + dims_)) {
    const int dims = dims_;
    for (int k = 0; k < b.count; ++k) {
      key_starts_[k] =
          (kBias - kQueryZero) * sum_of(keys_ + k * dims, kBias == kQueryZero ? 0 : dims);
      value_scales_[k] = load<float>(b.values.scales + (b.row + k) * sizeof(float));
      nan_or_zero_ += value_scales_[k] * 0;
    }
    // A quad of values is one dimension of four keys. The last key fills the last quad.
    for (int dim = 0; dim < dims; dim += kLanes) {
      I32 sums = {};
      for (int quad = 0; quad < quads_; ++quad) {
        U32 four = {};
        FEWBITS_UNROLL for (int i = 0; i < 4; ++i) {
          const uint8_t* from =
              b.values.codes + (b.row + min(4 * quad + i, b.count - 1)) * dims + dim;
          four |= load_bytes(from) << 8 * i, sums += kBias * load_signed_bytes(from);
        }
        store(values_ + 4 * (quad * dims + dim), four);
      }
      store(value_starts_ + dim, sums);
    }
  }

  FEWBITS_INLINE void score(const QueryLanes& q, int count, F32* scores) const {
    multiply(keys_, count, dims_, dims_ / 4, 4, q.lanes, key_starts_,
             [&](int key, int p, F32 sum) FEWBITS_INLINE_LAMBDA {
               scores[key * kPanels + p] = sum * load<float>(key_scales_ + 4 * key) * q.scale[p];
             });
  }

  FEWBITS_INLINE void add_values(F32* weights, int count, const F32* rescale, QueryLanes& q) const {
    F32 scale[kPanels] = {}, gain[kPanels];
    for (int i = count * kPanels; i < 4 * quads_ * kPanels; ++i) weights[i] = F32{};
    for (int k = 0; k < count; ++k) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        scale[p] = max(scale[p], weights[k * kPanels + p] *= value_scales_[k]);
      }
    }
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      scale[p] = scale[p] / 255 + nan_or_zero_, gain[p] = gain_for(scale[p]);
    }
    to_bytes(weights, 4 * quads_, gain, 0);
    multiply(values_, dims_, 4, quads_, 4 * dims_, weights, value_starts_,
             [&](int dim, int p, F32 sum) FEWBITS_INLINE_LAMBDA {
               F32& total = q.sums[dim * kPanels + p];
               total = fma(total, rescale[p], sum * scale[p]);
             });
  }

 private:
  static FEWBITS_INLINE F32 gain_for(F32 scale) { return scale < __FLT_MIN__ ? F32{} : 1 / scale; }

  static FEWBITS_INLINE int32_t sum_of(const uint8_t* codes, int count) {
    int32_t sum = 0;
    for (int i = 0; i < count; ++i) sum += int8_t(codes[i]);
    return sum;
  }

  // Turns floats[count][panel] into Bytes[count / 4][panel], in place.
  static FEWBITS_INLINE void to_bytes(F32* floats, int count, const F32* gain, int zero) {
    for (int quad = 0; quad < count / 4; ++quad) {
      U32 four[kPanels] = {};
      FEWBITS_UNROLL for (int i = 0; i < 4 * kPanels; ++i) {
        const int p = i % kPanels;
        // The sum leaves the nearest integer in its lowest bits.
        const F32 sum = fma(floats[4 * quad * kPanels + i], gain[p], splat(0x1p23f + zero));
        four[p] |= (U32(sum) & 255) << i / kPanels * 8;
      }
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        store(reinterpret_cast<Bytes*>(floats) + quad * kPanels + p, Bytes(four[p]));
      }
    }
  }

  // Calls use(row, panel, starts[row] + the sum over steps of the quad at codes[row, step] times
  // lanes[step][panel]).
  template <class Use>
  static FEWBITS_INLINE void multiply(const uint8_t* codes, int rows, int row_stride, int steps,
                                      int step_stride, const void* lanes, const int32_t* starts,
                                      const Use& use) {
    asm volatile("" ::: "memory");  // The lanes were floats, which the compiler may not alias.
    for (int first = 0; first < rows; first += kFloatRows) {
      with_constant<1, kFloatRows>(
          min(kFloatRows, rows - first), [&](auto height) FEWBITS_INLINE_LAMBDA {
            I32 sums[height.value][kPanels];
            FEWBITS_UNROLL for (int i = 0; i < height.value * kPanels; ++i) {
              sums[i / kPanels][i % kPanels] = splat(starts[first + i / kPanels]);
            }
            const uint8_t* at = codes + first * row_stride;
            const Bytes* bytes = static_cast<const Bytes*>(lanes);
            for (int step = 0; step < steps; ++step, at += step_stride, bytes += kPanels) {
              FEWBITS_UNROLL for (int r = 0; r < height.value; ++r) {
                FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
                  Dot<8>().add(sums[r][p], bytes[p], splat(load<int32_t>(at + r * row_stride)), 0);
                }
              }
            }
            FEWBITS_UNROLL for (int i = 0; i < height.value * kPanels; ++i) {
              use(first + i / kPanels, i % kPanels, to_float(sums[i / kPanels][i % kPanels]));
            }
          });
    }
    asm volatile("" ::: "memory");
  }

  const int dims_, quads_;
  const uint8_t *keys_, *key_scales_;
  // The starts cancel the offsets of the bytes in the lanes.
  int32_t key_starts_[kKeys], *value_starts_;
  uint8_t* values_;
  float value_scales_[kKeys], nan_or_zero_ = 0;
};

}  // namespace fewbits::FEWBITS_ISA
