// Quantizes activations to int8, in the order that the integer kernel reads them.
#pragma once

#include "kernels/elementwise.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kIntegerRows = 4;  // activation rows in a tile

// A span is a run of columns in which neither operand's scale changes, so its sum is an integer. It
// is a number of chunks, or half of one.
struct Span {
  float scale;
  int32_t start;    // cancels the offset of the stored weights
  float value_sum;  // the sum of the span's activations, for the weights' zero points
};

struct Activations {
  int64_t chunks, span_chunks, spans;  // `span_chunks` is 1 for spans of half a chunk
  int8_t* codes;
  Span* span_data;
};

// Where one row's codes and spans go. The codes lie in pieces of consecutive columns.
struct RowPlace {
  int8_t* codes;
  int64_t piece_stride;
  Span* spans;
  int64_t span_stride;
};

// The dot-product kernel reads codes as [tile][chunk][row of tile][kChunk], and spans as
// [tile][span][row of tile]. The last tile may be lower than the others.
inline RowPlace place_for_dot_products(const Activations& a, int64_t row, int64_t rows) {
  const int64_t tile_row = row / kIntegerRows * kIntegerRows;
  const int64_t height = min<int64_t>(kIntegerRows, rows - tile_row);
  return {a.codes + (tile_row * a.chunks + row - tile_row) * kChunk, height * kChunk,
          a.span_data + tile_row * a.spans + row - tile_row, height};
}

// Returns the scale that `quantize` gives a group of int8 codes. A scale that float16 cannot hold
// stays float32, and a value that is not finite makes it NaN.
FEWBITS_INLINE float int8_scale(const float* x, int64_t count, bool float16) {
  int32_t top = 0;
  for (int64_t i = 0; i < count; ++i) top = max(top, load<int32_t>(x + i) & 0x7FFFFFFF);
  if (top >= kInfinityBits) return __builtin_nanf("");
  const float largest = bit_cast<float>(top), exact = largest / 127;
  if (!float16 || !(exact >= 0x1p-22f && exact <= 65504)) return exact;
  if (exact >= 0x1p-14f) {
    const uint32_t bits = bit_cast<uint32_t>(exact);
    return bit_cast<float>((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu);
  }
  const float subnormal = (exact + 0.5f) - 0.5f;
  return largest / subnormal > 127.5f ? subnormal + 0x1p-24f : subnormal;
}

// Quantizes a chunk or half of one, and returns the sum of its codes.
template <int Cols>
FEWBITS_INLINE int32_t quantize_chunk(const float* __restrict x, float scale,
                                      int8_t* __restrict codes) {
  const float divisor = scale == 0 ? __builtin_inff() : scale;
  int32_t wide[Cols], sum = 0;
  _Pragma("GCC unroll 1") for (int i = 0; i < Cols; ++i) {
    wide[i] = nearest_integer(max(min(x[i] / divisor, 127.f), -127.f));
    sum += wide[i];
  }
  _Pragma("GCC unroll 1") for (int i = 0; i < Cols; ++i) codes[i] = int8_t(wide[i]);
  return sum;
}

// Quantizes the chunk that starts at column `col` into its place, and returns the sum of its codes.
template <int Piece, int Cols>
FEWBITS_INLINE int32_t quantize_chunk_into(const RowPlace& to, uint64_t col, const float* x,
                                           float scale) {
  int8_t* first = to.codes + col / Piece * to.piece_stride + col % Piece;
  if constexpr (Piece >= Cols) {
    return quantize_chunk<Cols>(x, scale, first);
  } else {
    int8_t codes[Cols];
    const int32_t sum = quantize_chunk<Cols>(x, scale, codes);
    for (int i = 0; i < Cols / Piece; ++i) {
      __builtin_memcpy(first + i * to.piece_stride, codes + i * Piece, Piece);
    }
    return sum;
  }
}

// Quantizes one row, `Cols` columns at a time.
template <int Piece, int Cols = kChunk>
void quantize_row(const float* x, int64_t cols, ActivationScaling scaling, int32_t weight_offset,
                  int64_t span_chunks, const RowPlace to) {
  Span* span = to.spans;
  for (int64_t first = 0; first < cols; first += scaling.group) {
    const int64_t end = min(cols, first + scaling.group);
    const float scale = int8_scale(x + first, end - first, scaling.float16_scales);
    for (int64_t col = first; col < end; span += to.span_stride) {
      int32_t sum = 0;
      for (int64_t left = span_chunks; left > 0 && col < end; --left, col += Cols) {
        if (col + Cols <= cols) {
          sum += quantize_chunk_into<Piece, Cols>(to, col, x + col, scale);
        } else {
          float padded[Cols] = {};
          __builtin_memcpy(padded, x + col, (cols - col) * sizeof(float));
          sum += quantize_chunk_into<Piece, Cols>(to, col, padded, scale);
        }
      }
      *span = {scale, -weight_offset * sum, scale * float(sum)};
    }
  }
}

}  // namespace fewbits::FEWBITS_ISA
