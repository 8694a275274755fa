// Linear layers with int8 activations: integer sums within a span, float32 across spans.
#pragma once

#include "kernels/activations.h"
#include "kernels/byte_readers.h"
#include "kernels/folding.h"
#include "kernels/matrix_unit.h"

namespace fewbits::FEWBITS_ISA {

constexpr int64_t kIntegerBlockBytes = 1 << 19;  // the activations that stay in the L2 cache
constexpr int64_t kMaxSpanChunks = 1024;         // 2^15 columns * 255 * 128 fits int32

// From this many activation rows on, it pays to unpack a strip to bytes once for all of them.
constexpr int kMinRowsToUnpack = 24;

// Returns the largest number of chunks that divides both operands' groups. A group that fills the
// row sets no limit.
inline int64_t span_chunks(int64_t group_a, int64_t group_b, int64_t cols) {
  int64_t a = group_a < cols ? group_a / kChunk : 0, b = group_b < cols ? group_b / kChunk : 0;
  while (b != 0) {
    const int64_t rest = a % b;
    a = b, b = rest;
  }
  int64_t span = a == 0 ? kMaxSpanChunks : min(a, kMaxSpanChunks);
  while (a % span != 0) --span;
  return span;
}

class IntegerKernel {
 public:
  static constexpr int kRows = kIntegerRows;
  static constexpr bool kIsInteger = true;

  IntegerKernel(const Projection& p, int64_t rows)
      : scaling_(p.scaling), may_use_matrix_unit_(p.uses_matrix_unit) {
    const Weight& w = *p.outputs[0].weight;
    const Element& e = *w.codes.element;
    cols_ = w.shape.cols, chunks_ = ceil_div(cols_, kChunk);
    value_bits_ = e.bits, offset_ = e.is_signed ? 1 << (e.bits - 1) : 0;
    if (e.kind == Kind::trellis) {
      value_bits_ = kLevelBits, offset_ = kLevelOffset;
    } else if (e.kind != Kind::integer) {
      bool is_small = true;
      for (const int8_t value : e.integers) is_small &= value >= -16 && value < 16;
      value_bits_ = is_small ? 5 : 8, offset_ = is_small ? 16 : 128;
    }
    const bool are_prompts =
        p.row_kind == RowKind::prompts || (p.row_kind == RowKind::any && rows >= kMinRowsToUnpack);
    folds_ = are_prompts && can_fold(p);
    in_halves_ = !whole_chunks(w.group, cols_) || !whole_chunks(scaling_.group, cols_);
    span_ = in_halves_ ? 1 : span_chunks(w.group, scaling_.group, cols_);
    const int64_t span_cols = in_halves_ ? kHalfChunk : span_ * kChunk;
    spans_ = ceil_div(cols_, span_cols);
    group_spans_ = w.group < cols_ ? w.group / span_cols : spans_;
    if (folds_) {
      in_halves_ = false, span_ = kFoldedChunks, spans_ = ceil_div(cols_, kFoldedSpan);
      group_spans_ = 1, chunks_ = spans_ * span_;
    }
    octets_ = w.super_scale.data ? ceil_div(w.groups, kOctet) : 0;
    // Each block folds the weights anew, which takes as long as multiplying about 30 rows.
    block_rows = max<int64_t>(8, kIntegerBlockBytes / (chunks_ * kChunk * kRows)) * kRows << folds_;
    block_rows = min(rows, uses_matrix_unit(rows) ? padded_rows(block_rows) : block_rows);
  }

  // Tells whether prompts' rows meet folded weights. Those are bytes, so folding pays only where
  // bytes multiply as fast as narrower codes.
  static bool can_fold(const Projection& p) {
    const Weight& w = *p.outputs[0].weight;
    return Dot<8>::kTakesBytes && p.scaling.may_fold && w.groups > 1 && w.group < kFoldedSpan &&
           kFoldedSpan % w.group == 0 && w.codes.element->kind != Kind::trellis;
  }

  int64_t bytes(int64_t rows) const {
    return code_bytes(rows) + stored_rows(rows) * spans_ * sizeof(Span);
  }
  int64_t work_bytes() const {
    return unpacked_bytes() + (octets_ * kOctetVectors + folds_ * spans_ * kPanels) * sizeof(F32);
  }

  void prepare(const float* x, int64_t row, int64_t rows, uint8_t* prepared) const {
    const int32_t offset =
        (folds_ ? kFoldedOffset : offset_) - (folds_ || value_bits_ == 8 ? Dot<8>::kWeightBias : 0);
    const Activations a = activations(prepared, rows);
    if (!uses_matrix_unit(rows)) {
      const RowPlace to = place_for_dot_products(a, row, rows);
      if (folds_) return quantize_mixed_row<kChunk>(x, cols_, offset, to);
      const auto quantize = in_halves_ ? quantize_row<kChunk, kHalfChunk> : quantize_row<kChunk>;
      return quantize(x, cols_, scaling_, offset, span_, to);
    }
    const RowPlace to = place_for_matrix_unit(a, row);
    folds_ ? quantize_mixed_row<MatrixUnit::kPiece>(x, cols_, offset, to)
           : quantize_row<MatrixUnit::kPiece>(x, cols_, scaling_, offset, span_, to);
    if (row == rows - 1) clear_padding(a, rows);
  }

  // Is `prepare` for a row that has been prepared alone already, in whole cache lines.
  void place(uint8_t* alone, int64_t row, int64_t rows, uint8_t* prepared) const {
    const Activations from = activations(alone, 1), a = activations(prepared, rows);
    const auto copy = [&](const RowPlace& to, auto piece) {
      for (int64_t i = 0; i < ceil_div(chunks_ * kChunk, piece.value); ++i)
        __builtin_memcpy(to.codes + i * to.piece_stride, from.codes + i * piece.value, piece.value);
      for (int64_t i = 0; i < spans_; ++i) to.spans[i * to.span_stride] = from.span_data[i];
    };
    if (!uses_matrix_unit(rows))
      return copy(place_for_dot_products(a, row, rows), Constant<kChunk>{});
    copy(place_for_matrix_unit(a, row), Constant<MatrixUnit::kPiece>{});
    if (row == rows - 1) clear_padding(a, rows);
  }

  // Multiplies the prepared activations with the weight's strips from `begin` to `end`.
  void multiply(const Linear& job, uint8_t* prepared, int64_t begin, int64_t end,
                uint8_t* work) const {
    if (in_halves_) return multiply_in_parts<2>(job, prepared, begin, end, work);
    multiply_in_parts<1>(job, prepared, begin, end, work);
  }

  int64_t block_rows;

 private:
  bool uses_matrix_unit(int64_t rows) const {
    return kMayHaveMatrixUnit && may_use_matrix_unit_ && !in_halves_ &&
           span_ >= MatrixUnit::kLeastSpanChunks && rows >= kMinRowsToUnpack;
  }
  // The padding's sums are scaled too, which would be slow if its scales were subnormal.
  void clear_padding(const Activations& a, int64_t rows) const {
    for (int64_t i = rows * spans_; i < stored_rows(rows) * spans_; ++i) a.span_data[i] = {};
  }
  int64_t unpacked_bytes() const { return padded_chunks(chunks_) * UnpackedBytes<8>::kChunkBytes; }
  int64_t stored_rows(int64_t rows) const {
    return uses_matrix_unit(rows) ? padded_rows(rows) : rows;
  }
  int64_t code_bytes(int64_t rows) const {
    return stored_rows(rows) * (uses_matrix_unit(rows) ? padded_chunks(chunks_) : chunks_) * kChunk;
  }

  Activations activations(uint8_t* prepared, int64_t rows) const {
    return {chunks_, span_, spans_, reinterpret_cast<int8_t*>(prepared),
            reinterpret_cast<Span*>(prepared + code_bytes(rows))};
  }

  // kernels/int8_tiles.h defines these two.
  template <int Parts>
  void multiply_in_parts(const Linear& job, uint8_t* prepared, int64_t begin, int64_t end,
                         uint8_t* work) const;
  template <int Parts, int ValueBits, class Reader>
  void multiply_strips(const Linear& job, const Reader& reader, const Activations& a, int64_t begin,
                       int64_t end, float gain, uint8_t* work) const;

  ActivationScaling scaling_;
  bool may_use_matrix_unit_, folds_, in_halves_;
  int64_t cols_, chunks_, span_, spans_, group_spans_, octets_;
  int value_bits_, offset_;  // of the unsigned bytes that the weights are read as
};

}  // namespace fewbits::FEWBITS_ISA
