// The product x . weight of a backward pass. It sums over the weight's rows, so each dequantized
// chunk is transposed and then multiplied as in the forward kernel.
#pragma once

#include "kernels/projection.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kBands = kChunk / kStripRows;  // the strips in a transposed chunk
constexpr int kBandVectors = kSliceCols * kPanels;

// Transposes a square of kLanes vectors, which lie kPanels apart in both `from` and `to`.
FEWBITS_INLINE void transpose(const F32* from, F32* to) {
  F32 square[kLanes];
  FEWBITS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = from[i * kPanels];
  transpose(square);
  FEWBITS_UNROLL for (int i = 0; i < kLanes; ++i) to[i * kPanels] = square[i];
}

// Decodes `depth` rows from `first_row` on, in one chunk of columns, into bands[band][row][panel].
inline void decode_transposed(const Weight& w, int64_t first_row, int depth, int64_t col,
                              F32* bands) {
  const int width = int(min<int64_t>(kChunk, w.shape.cols - col));
  F32 chunk[kChunk * kPanels];
  Strip strip(w, first_row / kStripRows);
  for (int row = 0; row < depth; row += kStripRows, strip.advance(1)) {
    decode_slice(w, strip, col, width, chunk);
    for (int part = 0; part < kChunk / kLanes; ++part) {
      F32* band = bands + part / kPanels * kBandVectors + part % kPanels;
      for (int p = 0; p < kPanels; ++p) {
        transpose(chunk + part * kLanes * kPanels + p, band + (row + p * kLanes) * kPanels);
      }
    }
  }
}

inline void linear_backward(const Weight& w, FloatRounding rounding, const float* x, int64_t rows,
                            float* out, int threads) {
  if (rows == 0) return;
  const int64_t depth = w.shape.rows, cols = w.shape.cols;
  const FloatKernel kernel(depth, rows, rounding);
  const int64_t band_sums = kernel.block_rows * kPanels;
  Workspace workspace{kernel.bytes(kernel.block_rows),
                      int64_t(kBands * (kBandVectors + band_sums) * sizeof(F32))};
  workspace.include(0, cols * sizeof(float));
  threads = threads_for(rows * depth * cols, kLinearGrain, threads);
  run_with_workspace(workspace, threads, [&](Team& team, Memory memory) {
    const float* prepared = reinterpret_cast<float*>(memory.shared);
    F32 *bands = reinterpret_cast<F32*>(memory.own), *sums = bands + kBands * kBandVectors;
    for (int64_t first = 0; first < rows; first += kernel.block_rows) {
      const int count = int(min(kernel.block_rows, rows - first));
      team.share(ceil_div(count, kFloatRows), [&](int64_t tile) {
        for (int64_t row = tile * kFloatRows; row < min<int64_t>(count, (tile + 1) * kFloatRows);
             ++row) {
          kernel.prepare(x + (first + row) * depth, row, count, memory.shared);
        }
      });
      team.share(ceil_div(cols, kChunk), [&](int64_t chunk) {
        const int64_t col = chunk * kChunk;
        for (int i = 0; i < kBands * band_sums; ++i) sums[i] = F32{};
        for (int64_t at = 0; at < depth; at += kSliceCols) {
          const int height = int(min<int64_t>(kSliceCols, depth - at));
          decode_transposed(w, at, height, col, bands);
          for (int band = 0; band < kBands; ++band) {
            kernel.add_products(bands + band * kBandVectors, at, height, prepared, count,
                                sums + band * band_sums);
          }
        }
        for (int row = 0; row < count; ++row) {
          float values[kChunk], *to = out + (first + row) * cols;
          for (int i = 0; i < kBands * kPanels; ++i) {
            store(values + i * kLanes, sums[i / kPanels * band_sums + row * kPanels + i % kPanels]);
          }
          const int width = int(min<int64_t>(kChunk, cols - col));
          if (!w.order) __builtin_memcpy(to + col, values, width * sizeof(float));
          for (int i = 0; w.order && i < width; ++i) to[w.order[col + i]] = values[i];
        }
      });
      if (!w.column_scale) continue;
      team.share(count, [&](int64_t row) {
        undo_rotation(w, out + (first + row) * cols, reinterpret_cast<float*>(memory.own));
      });
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
