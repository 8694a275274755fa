// Linear layers with float32 products. For one row of activations, the weights are dequantized in
// registers. Several rows share a dequantized slice of a strip, which fits the L1 cache.
#pragma once

#include "kernels/strip.h"

namespace fewbits::FEWBITS_ISA {

#ifndef FEWBITS_PAIR_PRODUCTS
constexpr bool kMayHavePairProducts = false;
inline bool has_pair_products() { return false; }
FEWBITS_INLINE F32 add_pairs(F32, F32, F32 sum) { return sum; }
#endif

constexpr int kSliceCols = 128;       // at most 16 KiB of dequantized weights
constexpr int kFloatBlockRows = 264;  // activation rows that share one decoding of the weight
constexpr int kRowsApart = 32;        // single tokens that take turns at a strip in the L2 cache
static_assert(kFloatBlockRows % kFloatRows == 0);

// Decodes `cols` columns from `first` on into slice[column][panel]. They lie within one slice.
void decode_slice(const Weight& w, const Strip& strip, int64_t first, int cols, F32* slice);

class FloatKernel {
 public:
  static constexpr bool kIsInteger = false;
  static constexpr int kRows = kFloatRows;

  FloatKernel(int64_t cols, int64_t rows, FloatRounding rounding)
      : block_rows(min<int64_t>(kFloatBlockRows, rows)),
        cols_(cols),
        round_to_(rounding.weights),
        in_pairs_(rounding.is_all_bfloat16 && has_pair_products()) {}
  FloatKernel(const Projection& p, int64_t rows)
      : FloatKernel(p.outputs[0].weight->shape.cols,
                    p.row_kind == RowKind::tokens ? min<int64_t>(kRowsApart, rows) : rows,
                    p.rounding) {
    const Weight& w = *p.outputs[0].weight;
    has_group_offsets_ = Strip::has_group_offsets(w);
    in_halves_ = w.group == kHalfChunk && cols_ > kHalfChunk;
    is_tiled_ = p.row_kind == RowKind::prompts;
    are_apart_ = p.row_kind == RowKind::tokens;
  }

  int64_t bytes(int64_t rows) const {
    const int64_t padding = kChunk + ceil_div(cols_, kHalfChunk);
    return (rows * cols_ + (are_apart_ ? rows : 1) * padding) * sizeof(float);
  }
  int64_t work_bytes() const { return (kSliceCols + block_rows) * kPanels * sizeof(F32); }

  // Copies one row of activations to the order that is read: [slice][tile][column][row of tile].
  void prepare(const float* x, int64_t row, int64_t rows, uint8_t* prepared) const {
    if (are_apart_) prepared += row * bytes(1), row = 0, rows = 1;
    float* to = reinterpret_cast<float*>(prepared);
    if (rows == 1 && !in_pairs_) {
      __builtin_memcpy(to, x, cols_ * sizeof(float));
      __builtin_memset(to + cols_, 0, kChunk * sizeof(float));
      float* sums = to + ceil_div(cols_, kChunk) * kChunk;
      const int width = in_halves_ ? kHalfChunk : kChunk;
      for (int64_t first = 0; has_group_offsets_ && first < cols_; first += width) {
        float sum = 0;
        for (int i = 0; i < width; ++i) sum += to[first + i];
        *sums++ = sum;
      }
      return;
    }
    const int64_t tile_row = row / kRows * kRows, height = min<int64_t>(kRows, rows - tile_row);
    for (int64_t first = 0; first < cols_; first += kSliceCols) {
      const int width = int(min<int64_t>(kSliceCols, cols_ - first));
      float* lane = to + steps(first) * rows + tile_row * steps(width) + row - tile_row;
      for (int c = 0; !in_pairs_ && c < width; ++c) lane[c * height] = x[first + c];
      for (int c = 0; in_pairs_ && c < width; c += 2) {
        const uint32_t odd = c + 1 < width ? load<uint32_t>(x + first + c + 1) : 0;
        store(lane + c / 2 * height, load<uint32_t>(x + first + c) >> 16 | odd);
      }
    }
  }

  // Multiplies the prepared activations with the weight's strips from `begin` to `end`.
  void multiply(const Linear& job, uint8_t* prepared, int64_t begin, int64_t end,
                uint8_t* work) const;

  // Adds the products of a decoded slice, of the columns from `first` on, to the rows' sums.
  void add_products(F32* slice, int64_t first, int width, const float* x, int rows,
                    F32* sums) const;

  int64_t block_rows;

 private:
  int64_t steps(int64_t cols) const { return in_pairs_ ? ceil_div(cols, 2) : cols; }

  template <class Reader>
  void multiply_strip(const Linear& job, const Reader& reader, const Strip& strip, const float* x,
                      F32* slice) const;

  int64_t cols_;
  const Element* round_to_;
  bool in_pairs_, has_group_offsets_ = false, in_halves_ = false, is_tiled_ = false;
  bool are_apart_ = false;  // whether each row is prepared and multiplied as if it were alone
};

}  // namespace fewbits::FEWBITS_ISA
