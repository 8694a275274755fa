// The step of a linear layer with a plain float32 weight, which is read in place.
#pragma once

#include "kernels/panels.h"
#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kDenseRows = 192;    // the rows that share one transposition of the weight
constexpr int kDenseCols = 128;    // the columns that are transposed at once
constexpr int kLeastDotCols = 64;  // In a shorter dot product, adding up the lanes dominates.

FEWBITS_INLINE void write_dense(const Dense& d, int64_t output, float sum, float* out) {
  const float value = (d.bias ? sum + d.bias[output] : sum) * d.scale;
  out[output] = d.adds ? out[output] + value : value;
}

inline void dense_by_dots(const Dense& d, Buffers b, Team& team) {
  const int64_t cols = b.widths[d.input];
  share_evenly(team, d.outputs, [&](int64_t output) {
    for (int64_t row = 0; row < b.rows; ++row) {
      const float sum = dot(b.row(d.input, row), d.weight + output * cols, cols);
      write_dense(d, output, sum, b.piece(d.out, row, 0));
    }
  });
}

// Each vector lane holds one output.
inline void dense_by_tiles(const Dense& d, Buffers b, Team& team, Memory memory) {
  const int64_t cols = b.widths[d.input], strips = ceil_div(d.outputs, kStripRows);
  // A narrow layer has too few strips to go round, so its rows are dealt out too.
  const int64_t blocks =
      max(ceil_div(b.rows, kDenseRows), min<int64_t>(b.rows, team.size / strips));
  F32 *lanes = reinterpret_cast<F32*>(memory.own), *sums = lanes + kDenseCols * kPanels,
      ones[kPanels];
  for (F32& one : ones) one = splat(1.f);
  share_evenly(team, blocks * strips, [&](int64_t task) {
    const int64_t block = task / strips, first_row = b.rows * block / blocks,
                  first = task % strips * kStripRows;
    const int rows = int(b.rows * (block + 1) / blocks - first_row);
    const int outputs = int(min<int64_t>(kStripRows, d.outputs - first));
    for (int64_t col = 0; col < cols; col += kDenseCols) {
      const int width = int(min<int64_t>(kDenseCols, cols - col));
      for (int lane = 0; lane < kStripRows; ++lane) {
        const float* from = d.weight + (first + min(lane, outputs - 1)) * cols + col;
        for (int c = 0; c < width; ++c)
          reinterpret_cast<float*>(lanes)[c * kStripRows + lane] = from[c];
      }
      multiply_panels(b.row(d.input, first_row) + col, rows, cols, width, 1, lanes,
                      col ? ones : nullptr, sums);
    }
    for (int row = 0; row < rows; ++row) {
      const float* __restrict from = reinterpret_cast<float*>(sums + row * kPanels);
      float* __restrict out = b.piece(d.out, first_row + row, 0);
      const Dense step = d;  // The compiler then knows that no write changes it.
      for (int lane = 0; lane < outputs; ++lane) write_dense(step, first + lane, from[lane], out);
    }
  });
}

inline void reserve(const Dense&, const Pass&, Workspace& workspace) {
  workspace.include(0, (kDenseCols + kDenseRows) * kPanels * sizeof(F32));
}

inline void run(const Dense& d, const Pass& pass, Team& team, Memory memory) {
  pass.for_each_part(false, [&](Buffers part, RowKind rows) {
    const bool are_few = rows == RowKind::tokens || (rows == RowKind::any && part.rows < 16);
    if (are_few && part.widths[d.input] >= kLeastDotCols) return dense_by_dots(d, part, team);
    dense_by_tiles(d, part, team, memory);
  });
}

}  // namespace fewbits::FEWBITS_ISA
