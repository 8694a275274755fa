// The two products of attention during decode, in floats: one token's queries with a block of
// cached rows. The vector lanes are a head's dimensions. Common formats are dequantized in
// registers, once for up to three query heads.
#pragma once

#include "kernels/attention/heads.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kRowBlock = 32;
constexpr int kMaxHeadsAtOnce = 3;

// Calls body(first head, Constant<heads>) on sets that cover the query heads of one KV head.
template <class Body>
FEWBITS_INLINE void for_each_head_set(int count, const Body& body) {
  for (int first = 0; first < count;) {
    const int left = count - first, heads = left == 4 ? 2 : min(left, kMaxHeadsAtOnce);
    with_constant<1, kMaxHeadsAtOnce>(heads,
                                      [&](auto set) FEWBITS_INLINE_LAMBDA { body(first, set); });
    first += heads;
  }
}

enum class Lanes { float32, float16, bfloat16, int8, int4 };

// Reads a block of up to kRowBlock cached rows.
template <Lanes Type>
struct RowBlock {
  static constexpr bool kIsScaled = Type == Lanes::int8 || Type == Lanes::int4;

  FEWBITS_INLINE F32 read(int row, int dim, int group) const {
    const uint8_t* from = codes + row * row_bytes;
    if constexpr (Type == Lanes::float32) return load<F32>(from + 4 * dim);
    if constexpr (Type == Lanes::float16) return load_float16(from + 2 * dim);
    if constexpr (Type == Lanes::bfloat16) return load_bfloat16(from + 2 * dim);
    if constexpr (Type == Lanes::int8)
      return to_float(load_signed_bytes(from + dim)) * scales[row * groups + group];
    U32 words = {}, shifts = {};
    FEWBITS_UNROLL for (int i = 0; i < kLanes; ++i) {
      words[i] =
          kLanes < 8 ? load<uint16_t>(from + dim / 2) : load<uint32_t>(from + dim / 2 + i / 8 * 4);
      shifts[i] = 28 - i % 8 * 4;
    }
    return to_float(I32(words << shifts) >> 28) * scales[row * groups + group];
  }

  const uint8_t* codes;
  int64_t row_bytes;
  const float* scales;
  int count, dims, group, groups;
};

// Calls body(RowBlock) on `count` rows. `buffer` is scratch space for their values or scales.
template <class Body>
FEWBITS_INLINE void with_row_block(const CacheFormat& f, const CacheRows& rows, int64_t first,
                                   int count, float* buffer, const Body& body) {
  const Element& e = *f.element;
  const auto in_place = [&](auto type) FEWBITS_INLINE_LAMBDA {
    body(RowBlock<Lanes(type.value)>{rows.codes + first * rows.code_bytes, rows.code_bytes, buffer,
                                     count, f.dims, f.group, f.groups});
  };
  if (f.scale && e.kind == Kind::integer && (e.bits == 8 || e.bits == 4) &&
      count * f.groups <= kRun) {
    read_run(rows.scales + first * rows.scale_bytes, count * f.groups, *f.scale, buffer);
    return e.bits == 8 ? in_place(Constant<int(Lanes::int8)>{})
                       : in_place(Constant<int(Lanes::int4)>{});
  }
  if (!f.scale && e.native == NativeFloat::float16)
    return in_place(Constant<int(Lanes::float16)>{});
  if (!f.scale && e.native == NativeFloat::bfloat16)
    return in_place(Constant<int(Lanes::bfloat16)>{});
  const auto* values = reinterpret_cast<const uint8_t*>(read_rows(f, rows, first, count, buffer));
  body(RowBlock<Lanes::float32>{values, f.dims * 4, nullptr, count, f.dims, f.dims, 1});
}

// Prefetches a later block of keys and of values, a few cache lines at a time.
struct ReadAhead {
  FEWBITS_INLINE void step(int64_t bytes) {
    for (const int64_t end = done + bytes; done < end; done += 64) {
      __builtin_prefetch(first + done, 0, 2);
      __builtin_prefetch(second + done, 0, 2);
    }
  }
  const uint8_t *first, *second;
  int64_t done;
};

// Computes scores[head][row]. The last row's score is repeated to fill a whole vector.
template <int Heads, class Block>
__attribute__((noinline)) void score_rows(const Block keys, const float* queries,
                                          float (*scores)[kRowBlock], ReadAhead& ahead,
                                          int64_t row_bytes) {
  constexpr int rows_at_once = 4;
  for (int first = 0; first < keys.count; first += kLanes) {
    F32 lanes[Heads][kLanes];
    for (int part = 0; part < kLanes; part += rows_at_once) {
      ahead.step(rows_at_once * row_bytes);
      F32 sums[rows_at_once][Heads] = {};
      for (int dim = 0, group = 0, left = keys.group; dim < keys.dims; dim += kLanes) {
        FEWBITS_UNROLL for (int k = 0; k < rows_at_once; ++k) {
          const F32 key = keys.read(min(first + part + k, keys.count - 1), dim, group);
          FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) sums[k][h] =
              fma(key, load<F32>(queries + h * keys.dims + dim), sums[k][h]);
        }
        if ((left -= kLanes) == 0) left = keys.group, ++group;
      }
      FEWBITS_UNROLL for (int i = 0; i < rows_at_once * Heads; ++i)
          lanes[i % Heads][part + i / Heads] = sums[i / Heads][i % Heads];
    }
    FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) store(scores[h] + first, add_each(lanes[h]));
  }
}

// results[head][dimension] = results * rescale[head] + the sum of weights[head][row] * values
template <int Heads, class Block>
__attribute__((noinline)) void add_rows(const Block values, const float (*weights)[kRowBlock],
                                        const float* rescale, float* results, int64_t stride) {
  const auto add_dims = [&](int dim, auto vectors) FEWBITS_INLINE_LAMBDA {
    constexpr int width = vectors.value;
    F32 sums[Heads][width];
    int groups[width];
    FEWBITS_UNROLL for (int v = 0; v < width; ++v) {
      groups[v] = Block::kIsScaled ? (dim + v * kLanes) / values.group : 0;
      FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) sums[h][v] =
          load<F32>(results + h * stride + dim + v * kLanes) * rescale[h];
    }
    for (int row = 0; row < values.count; ++row) {
      FEWBITS_UNROLL for (int v = 0; v < width; ++v) {
        const F32 value = values.read(row, dim + v * kLanes, groups[v]);
        FEWBITS_UNROLL for (int h = 0; h < Heads; ++h) sums[h][v] =
            fma(splat(weights[h][row]), value, sums[h][v]);
      }
    }
    FEWBITS_UNROLL for (int i = 0; i < Heads * width; ++i)
        store(results + i / width * stride + dim + i % width * kLanes, sums[i / width][i % width]);
  };
  int dim = 0;
  if constexpr (Heads == 1) {
    for (; dim + 8 * kLanes <= values.dims; dim += 8 * kLanes) add_dims(dim, Constant<8>{});
  }
  for (; dim + 4 * kLanes <= values.dims; dim += 4 * kLanes) add_dims(dim, Constant<4>{});
  for (; dim < values.dims; dim += kLanes) add_dims(dim, Constant<1>{});
}

class FloatRows {
 public:
  static int64_t work_floats(int dims, int) { return kRowBlock * dims; }

  FloatRows(const CacheFormat& f, const float* queries, int heads, float* work)
      : f_(f), queries_(queries), heads_(heads), work_(work) {}

  FEWBITS_INLINE void score(const PagedHead::Block& b, float (*scores)[kRowBlock],
                            ReadAhead& ahead) const {
    with_row_block(f_, b.keys, b.row, b.count, work_, [&](const auto& keys) FEWBITS_INLINE_LAMBDA {
      for_each_head_set(heads_, [&](int h, auto set) FEWBITS_INLINE_LAMBDA {
        score_rows<set.value>(keys, queries_ + h * f_.dims, scores + h, ahead,
                              h == 0 ? b.keys.code_bytes : 0);
      });
    });
  }

  FEWBITS_INLINE void add_values(const PagedHead::Block& b, const float (*weights)[kRowBlock],
                                 const float* rescale, float* results, int64_t stride) const {
    with_row_block(
        f_, b.values, b.row, b.count, work_, [&](const auto& values) FEWBITS_INLINE_LAMBDA {
          for_each_head_set(heads_, [&](int h, auto set) FEWBITS_INLINE_LAMBDA {
            add_rows<set.value>(values, weights + h, rescale + h, results + h * stride, stride);
          });
        });
  }

  void put_in_order(float*) const {}

 private:
  const CacheFormat& f_;
  const float* queries_;
  const int heads_;
  float* work_;
};

}  // namespace fewbits::FEWBITS_ISA
