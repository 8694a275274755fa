// Hadamard's transform, and the rotation of a weight's columns, which kernels/storage/transform.py
// describes.
#pragma once

#include "kernels/elementwise.h"

namespace fewbits::FEWBITS_ISA {

constexpr int64_t kMaxRotation = 128;

// Returns the number of columns that are rotated together. `cols` is a multiple of kChunk.
inline int64_t rotation_size(int64_t cols) { return min(kMaxRotation, cols & -cols); }

// Multiplies each `block` values of a row by Hadamard's matrix. Its elements are runs of `Least`
// values, which is at most 4.
template <int Least = 1>
void hadamard(float* x, int64_t cols, int64_t block) {
  const bool has_vectors = block >= kLanes;
  for (int64_t col = 0; has_vectors && col < cols; col += kLanes) {
    F32 values = load<F32>(x + col);
    FEWBITS_UNROLL for (int width = Least; width < kLanes; width *= 2) {
      const I32 lane = lane_numbers(), sign = ((lane & width) != 0) & INT32_MIN;
      values = shuffle(values, values, lane ^ width) + F32(I32(values) ^ sign);
    }
    store(x + col, values);
  }
  const auto combine = [&](auto value, int64_t width) FEWBITS_INLINE_LAMBDA {
    for (float* pair = x; pair < x + cols; pair += 2 * width) {
      for (float* low = pair; low < pair + width; low += sizeof value / sizeof(float)) {
        const auto a = load<decltype(value)>(low), b = load<decltype(value)>(low + width);
        store(low, a + b), store(low + width, a - b);
      }
    }
  };
  for (int64_t width = has_vectors ? kLanes : Least; width < block; width *= 2)
    has_vectors ? combine(F32{}, width) : combine(0.f, width);
}

// Returns a row of activations as the weight's stored columns multiply it, in `buffer` if need be.
inline const float* transformed(const Weight& w, const float* x, float* __restrict buffer) {
  const int64_t cols = w.shape.cols;
  if (const int32_t* order = w.order) {
    for (int64_t col = 0; col < cols; ++col) buffer[col] = x[order[col]];
    return buffer;
  }
  const float* scale = w.column_scale;
  if (!scale) return x;
  const int64_t size = rotation_size(cols), blocks = cols / size;
  for (int64_t block = 0; block < blocks; ++block) {
    float* to = buffer + block * size;
    for (int64_t i = 0; i < size; i += 8) {
      FEWBITS_UNROLL for (int64_t j = i; j < i + 8; ++j) to[j] = x[j * blocks + block];
    }
    for (int64_t i = 0; i < size; ++i) to[i] *= scale[block * size + i];
  }
  hadamard(buffer, cols, size);
  return buffer;
}

// Converts a row of rotated columns to the weight's own. `buffer` has room for a row.
inline void undo_rotation(const Weight& w, float* __restrict row, float* __restrict buffer) {
  const int64_t cols = w.shape.cols, size = rotation_size(cols), blocks = cols / size;
  hadamard(row, cols, size);
  for (int64_t col = 0; col < cols; ++col) buffer[col] = row[col] * w.column_scale[col];
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t block = 0; block < blocks; ++block) *row++ = buffer[block * size + i];
  }
}

}  // namespace fewbits::FEWBITS_ISA
