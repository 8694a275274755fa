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
// It pays sooner for codes that take long to decode, as when an expert gets only a few rows.
constexpr int kMinRowsToUnpackSlowCodes = 9;

// A kernel's position along the columns.
struct SpanCursor {
  int64_t chunk, chunks;  // the span's first chunk, and its length in chunks
  const int8_t* x;
  const Span* span;
  SharedPrefetch ahead;
};

// A tile of several rows makes this many shared prefetches in a chunk. An unpacked strip has so
// many tiles that two reach every cache line.
template <class Reader>
constexpr int kPrefetches = Reader::kIsInCache ? 2 : (Reader::kChunkBytes + 63) / 64;

// Adds one span's products to the totals of `Panels` panels from `first_panel` on. With two
// `Parts`, the span is that `part` of one chunk.
template <int Parts, int Rows, int Panels, class Reader>
FEWBITS_INLINE void add_span(const Reader& reader, const Strip& strip, int first_panel,
                             SpanCursor& at, int part, int64_t group, F32 (&total)[Rows][Panels]) {
  using Products = Dot<Reader::kBits>;
  constexpr bool one_product_a_line = Rows * kQuads * kPanels * 64 <= Reader::kChunkBytes;
  constexpr bool prefetches = !one_product_a_line && !Reader::kIsInCache;
  constexpr int quads = kQuads / Parts, shared = Rows > 1 ? kPrefetches<Reader> : 0;
  const uint8_t* codes =
      strip.codes() + first_panel * Reader::kPanelBytes + at.chunk * Reader::kChunkBytes;
  const int8_t *x = at.x, *end = x + at.chunks * Rows * kChunk;
  const Span* span = at.span + part * Rows;
  // Where registers are short, the totals must give way to the sums, which change more often.
  if constexpr (Panels < kPanels) asm("" : "+m"(total));
  I32 sums[Rows][Panels];
  FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
    FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] = splat(span[r].start);
  }
  int64_t chunk = at.chunk;
  do {
    Products dots[Rows][Panels];
    decltype(reader.open(codes, 0)) opened[Panels];
    FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) {
      opened[p] = reader.open(codes + p * Reader::kPanelBytes, chunk);
    }
    FEWBITS_UNROLL for (int i = 0; i < quads; ++i) {
      const int quad = part * quads + i;
      begin_quad<Reader::kChunkBytes, prefetches, prefetches && Rows == 1>(codes, quad);
      FEWBITS_UNROLL for (int k = quad * shared / kQuads; k < (quad + 1) * shared / kQuads; ++k) {
        at.ahead.next();
      }
      FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) {
        const typename Reader::Weights weights(reader.read(opened[p], quad));
        FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
          // `Dot` completes its sum at a chunk's last quad, so each half counts as the second.
          dots[r][p].add(sums[r][p], weights, splat(load<int32_t>(x + r * kChunk + 4 * quad)),
                         kQuads - quads + i);
        }
      }
    }
    codes += Reader::kChunkBytes, ++chunk;
  } while (Parts == 1 && (x += Rows * kChunk) < end);
  add_scaled(sums, span, 1, strip, group, first_panel, total);
}

// Computes the outputs of a tile of activation rows, for `Streams` strips `stride` strips apart.
// `Parts` is 2 if a span is half a chunk, and otherwise 1. Only a tile of one row takes strips
// whose scales are still integers.
template <int Rows, int Streams, int Parts, class Reader>
__attribute__((noinline)) void multiply_tile(const Linear& job, const Reader reader,
                                             const Strip first_strip, int64_t stride,
                                             int64_t group_spans, const Activations a,
                                             int64_t tile_row, float gain,
                                             SharedPrefetch ahead = {}) {
  constexpr int panels = Rows <= Dot<Reader::kBits>::kRowsWithTwoPanels ? kPanels : 1;
  const bool by_octets = Rows == 1 && !Reader::kIsInCache && first_strip.has_integer_scales();
  const int64_t run = by_octets ? ceil_div(kOctet * job.weight->group, kChunk) : a.chunks;
  StripSet<Streams> strips(first_strip, stride);
  F32 out[Streams][Rows][kPanels], scales[Streams][kOctetVectors];
  for (int r = 0; Reader::kIsInCache && r < Rows; ++r)
    first_strip.prefetch_outputs(job, tile_row + r);
  for (int first = 0; first < kPanels; first += panels) {
    F32 total[Streams][Rows][panels] = {};
    SpanCursor at{0, 0, a.codes + tile_row * a.chunks * kChunk, a.span_data + tile_row * a.spans,
                  ahead};
    int64_t group = 0, in_group = 0;
    do {
      if (by_octets) strips.multiply_out_scales(*job.weight, group / kOctet, scales);
      for (const int64_t end = min(a.chunks, at.chunk + run); at.chunk < end;) {
        at.chunks = Parts == 1 ? min(a.span_chunks, a.chunks - at.chunk) : 1;
        int64_t groups[Parts];
        FEWBITS_UNROLL for (int part = 0; part < Parts; ++part) {
          groups[part] = group;
          if (++in_group == group_spans) in_group = 0, ++group;
        }
        _Pragma("GCC unroll 1") for (int s = 0; s < Streams; ++s) {
          FEWBITS_UNROLL for (int part = 0; part < Parts; ++part) {
            if (part > 0 && at.chunk * Parts + part == a.spans) break;
            add_span<Parts>(reader, strips[s], first, at, part, groups[part], total[s]);
          }
        }
        at.chunk += at.chunks;
        at.x += at.chunks * Rows * kChunk;
        at.span += Parts * Rows;
      }
    } while (by_octets && at.chunk < a.chunks);
    FEWBITS_UNROLL for (int s = 0; s < Streams; ++s) {
      FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
        FEWBITS_UNROLL for (int p = 0; p < panels; ++p) out[s][r][first + p] = total[s][r][p];
      }
    }
  }
  for (int s = 0; s < Streams; ++s) {
    FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
      strips[s].write(job, tile_row + r, out[s][r], gain);
    }
  }
}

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
    const Element& e = *job.weight->codes.element;
    const auto run = [&](const auto& reader, float step) {
      with_constant<1, 2>(in_halves_ ? 2 : 1, [&](auto parts) {
        multiply_strips<parts.value>(job, reader, activations(prepared, job.rows), begin, end,
                                     step * job.weight->outer_scale, work);
      });
    };
    if (e.kind == Kind::integer) {
      return with_constant<2, 8>(e.bits, [&](auto b) { run(IntegerBytes<b.value>{}, 1); });
    }
    if (e.kind == Kind::trellis) {
      return with_constant<2, 5>(e.bits, [&](auto b) { run(TrellisBytes<b.value>(e), 1); });
    }
    uint8_t bytes[16];
    for (int i = 0; i < 16; ++i) bytes[i] = uint8_t(e.integers[i] + offset_);
    with_constant<1, 4>(e.bits, [&](auto b) {
      if (value_bits_ == 5) return run(TableBytes<b.value, 5>(bytes), e.step);
      run(TableBytes<b.value, 8>(bytes), e.step);
    });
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

  template <int Parts, class Reader>
  void multiply_strips(const Linear& job, const Reader& reader, const Activations& a, int64_t begin,
                       int64_t end, float gain, uint8_t* work) const {
    if (job.rows == 1 && !folds_) {
      return for_each_strip_set(*job.weight, begin, end,
                                [&](const Strip& strip, int64_t stride, auto streams) {
                                  multiply_tile<1, streams.value, Parts>(job, reader, strip, stride,
                                                                         group_spans_, a, 0, gain);
                                });
    }
    MatrixUnit unit;
    const bool uses_unit = uses_matrix_unit(job.rows);
    if (uses_unit) unit.acquire(span_);
    const int64_t tiles = max<int64_t>(1, ceil_div(job.rows - 1, kRows));  // but a last single row
    const int64_t share = chunks_ * Reader::kChunkBytes / tiles;
    const bool unpacks =
        folds_ || job.rows >= (Reader::kIsSlow ? kMinRowsToUnpackSlowCodes : kMinRowsToUnpack);
    const int64_t lead = share * (unpacks ? tiles : tiles - 1);
    for (int64_t index = begin; index < end; ++index) {
      Strip strip(*job.weight, index);
      F32* scales = reinterpret_cast<F32*>(work + unpacked_bytes());
      if (strip.has_integer_scales()) strip.multiply_out_scales(*job.weight, 0, octets_, scales);
      // The next strip after the last is another thread's.
      const uint8_t* ahead = strip.codes() + kFarPrefetchBytes + (index + 1 < end ? lead : 0);
      const auto multiply_tiles = [&](auto source) {
        const int64_t step = ceil_div(Reader::kChunkBytes, tiles * kPrefetches<decltype(source)>);
        for (int64_t row = 0; row < job.rows; row += kRows, ahead += share) {
          with_constant<1, kRows>(int(min<int64_t>(kRows, job.rows - row)), [&](auto rows) {
            multiply_tile<rows.value, 1, Parts>(job, source, strip, 0, group_spans_, a, row, gain,
                                                {ahead, step});
          });
        }
      };
      if (!unpacks) {
        multiply_tiles(reader);
        continue;
      }
      const auto multiply_unpacked = [&](auto source) {
        strip.read_codes_from(work);
        if (!uses_unit) return multiply_tiles(source);
        multiply_on_matrix_unit(unit, job, strip, work, group_spans_, a, gain);
      };
      if constexpr (Dot<8>::kTakesBytes && Parts == 1 && Reader::kCanFold) {
        if (folds_) {
          scales += octets_ * kOctetVectors;
          fold_strip(reader, strip, *job.weight, offset_, work, scales);
          strip.read_scales_from(scales);
          multiply_unpacked(UnpackedBytes<8>{});
          continue;
        }
      }
      unpack_strip(reader, strip.codes(), chunks_, work);
      multiply_unpacked(UnpackedBytes<Reader::kBits>{});
    }
    if (uses_unit) unit.release();
  }

  ActivationScaling scaling_;
  bool may_use_matrix_unit_, folds_, in_halves_;
  int64_t cols_, chunks_, span_, spans_, group_spans_, octets_;
  int value_bits_, offset_;  // of the unsigned bytes that the weights are read as
};

}  // namespace fewbits::FEWBITS_ISA
