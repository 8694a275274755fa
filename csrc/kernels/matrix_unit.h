// Multiplies many rows of int8 activations with an unpacked strip on a matrix unit: AMX or i8mm.
// The integer sums are exact and are scaled as the dot-product kernel's are, so the two agree to
// the bit.
//
// An instruction set that has such a unit defines FEWBITS_MATRIX_UNIT, and a class MatrixUnit with:
//   kRows             the activation rows in a tile
//   kPiece            the columns of a row that lie together: [tile][piece][row of tile][kPiece]
//   kSpansAhead       how many more spans are multiplied before one span's sums are scaled
//   kLeastSpanChunks  the shortest span on which the unit beats the dot products
//   acquire, release  enclose one thread's use of the unit
//   arrange           reorders an unpacked strip in place, for `multiply`
//   multiply          gives a tile's sums over a range of chunks; it may read on to a piece's end
// FEWBITS_MATRIX_TARGET is the attribute that a caller of `multiply` needs.
#pragma once

#include "kernels/activations.h"
#include "kernels/strip.h"

namespace fewbits::FEWBITS_ISA {

#ifdef FEWBITS_MATRIX_UNIT
constexpr bool kMayHaveMatrixUnit = true;
#else
#define FEWBITS_MATRIX_TARGET
constexpr bool kMayHaveMatrixUnit = false;
struct MatrixUnit {
  static constexpr int kRows = 1, kPiece = kChunk, kSpansAhead = 0, kLeastSpanChunks = 1;
  void acquire(int64_t) {}
  void release() const {}
  static void arrange(U32*, int64_t) {}
  void multiply(const int8_t*, const U32*, int64_t, int64_t, I32 (&)[kRows][kPanels]) const {}
};
#endif

// Adds a span's integer sums, scaled, to the totals of `Panels` panels from `first_panel` on. The
// rows' spans lie `stride` apart.
template <int Rows, int Panels>
FEWBITS_INLINE void add_scaled(const I32 (&sums)[Rows][Panels], const Span* span, int64_t stride,
                               const Strip& strip, int64_t group, int first_panel,
                               F32 (&total)[Rows][Panels]) {
  FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) {
    const F32 scale = strip.scale(group, first_panel + p);
    FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
      total[r][p] = fma(to_float(sums[r][p]) * span[r * stride].scale, scale, total[r][p]);
    }
    if (!strip.has_shifts()) continue;
    const F32 shift = strip.shift(group, first_panel + p, scale);
    FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
      total[r][p] = fma(splat(span[r * stride].value_sum), shift, total[r][p]);
    }
  }
}

// A matrix unit's activations are padded to whole tiles and whole pieces. Their spans are in the
// order [row][span], so that threads that prepare rows of one tile seldom share a cache line.
FEWBITS_INLINE int64_t padded_rows(int64_t rows) {
  return ceil_div(rows, MatrixUnit::kRows) * MatrixUnit::kRows;
}
FEWBITS_INLINE int64_t padded_chunks(int64_t chunks) {
  return ceil_div(chunks * kChunk, MatrixUnit::kPiece) * MatrixUnit::kPiece / kChunk;
}

inline RowPlace place_for_matrix_unit(const Activations& a, int64_t row) {
  const int64_t in_tile = row % MatrixUnit::kRows;
  return {
      a.codes + (row - in_tile) * padded_chunks(a.chunks) * kChunk + in_tile * MatrixUnit::kPiece,
      MatrixUnit::kRows * MatrixUnit::kPiece, a.span_data + row * a.spans, 1};
}

// Computes all of a strip's outputs. The codes in the activations' padding may be anything: they
// meet zero weights, or give rows that are not written.
FEWBITS_MATRIX_TARGET __attribute__((noinline)) inline void multiply_on_matrix_unit(
    const MatrixUnit& unit, const Linear& job, const Strip strip, uint8_t* unpacked,
    int64_t group_spans, const Activations a, float gain) {
  constexpr int height = MatrixUnit::kRows, ahead = MatrixUnit::kSpansAhead;
  constexpr int chunk_vectors = kPanels * kQuads;
  U32* weights = reinterpret_cast<U32*>(unpacked);
  const int64_t chunks = padded_chunks(a.chunks);
  for (int64_t i = a.chunks * chunk_vectors; i < chunks * chunk_vectors; ++i) weights[i] = U32{};
  MatrixUnit::arrange(weights, chunks);

  for (int64_t row = 0; row < job.rows; row += height) {
    const RowPlace tile = place_for_matrix_unit(a, row);
    I32 pending[ahead + 1][height][kPanels] = {};
    F32 total[height][kPanels] = {};
    for (int64_t next = 0, group = 0, in_group = 0; next < a.spans + ahead; ++next) {
      if (ahead == 0 || next < a.spans) {
        unit.multiply(tile.codes, weights, next * a.span_chunks,
                      min(a.chunks, (next + 1) * a.span_chunks), pending[next % (ahead + 1)]);
      }
      if (next < ahead) continue;
      const Span* span = tile.spans + (next - ahead);
      I32 sums[height][kPanels];
      FEWBITS_UNROLL for (int r = 0; r < height; ++r) {
        FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
          sums[r][p] = pending[(next - ahead) % (ahead + 1)][r][p] + span[r * a.spans].start;
        }
      }
      add_scaled(sums, span, a.spans, strip, group, 0, total);
      if (++in_group == group_spans) in_group = 0, ++group;
    }
    F32 out[height][kPanels];  // This copy lets the totals stay in registers.
    FEWBITS_UNROLL for (int r = 0; r < height; ++r) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) out[r][p] = total[r][p];
    }
    for (int r = 0; r < min<int64_t>(height, job.rows - row); ++r) {
      strip.write(job, row + r, out[r], gain);
    }
  }
}

}  // namespace fewbits::FEWBITS_ISA
