// Linear layers with int8 activations: integer sums within a span, float32 across spans.
#pragma once

#include "kernels/activations.h"
#include "kernels/strip.h"

namespace fewbits::FEWBITS_ISA {

constexpr int64_t kIntegerBlockBytes = 1 << 19;  // of activations, kept in the second cache
constexpr int64_t kLongestSpan = 1024;           // chunks; 2^15 * 255 * 128 fits int32

// Byte readers give a quad of weights as unsigned bytes of at most kBits bits.
template <int Bits>
struct IntegerBytes {
  static constexpr int kBits = Bits, kChunkBytes = Bits * kWordStride;
  FEWBITS_INLINE U32 read(const uint8_t* chunk, int quad) const {
    return read_quad<Bits>(chunk, quad);
  }
};

template <int Bits>
struct TableBytes {
  static constexpr int kBits = 8, kChunkBytes = Bits * kWordStride;
  FEWBITS_INLINE U32 read(const uint8_t* chunk, int quad) const {
    return table.look_up(read_quad<Bits>(chunk, quad));
  }
  ByteTable table;
};

// Where a kernel is in its walk along the columns.
struct SpanCursor {
  int64_t chunk, chunks;  // the span's first, and how many it has
  int64_t group;          // of the weight
  const int8_t* x;
  const Span* span;
};

// Adds one span's products to the totals of `Panels` panels from `first_panel` on.
template <int Rows, int Panels, class Reader>
FEWBITS_INLINE void add_span(const Reader& reader, const Strip& strip, int first_panel,
                             const SpanCursor& at, F32 (&total)[Rows][Panels]) {
  using Products = Dot<Reader::kBits>;
  constexpr bool one_product_a_line = Rows * kQuads * kPanels * 64 <= Reader::kChunkBytes;
  const uint8_t* codes = strip.codes() + first_panel * sizeof(U32) + at.chunk * Reader::kChunkBytes;
  const int8_t *x = at.x, *end = x + at.chunks * Rows * kChunk;
  I32 sums[Rows][Panels];
  FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
    FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] = splat(at.span[r].start);
  }
  do {
    Products dots[Rows][Panels];
    FEWBITS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      begin_quad<Reader::kChunkBytes, !one_product_a_line>(codes, quad);
      FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) {
        const typename Products::Weights weights(reader.read(codes + p * sizeof(U32), quad));
        FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
          dots[r][p].add(sums[r][p], weights, splat(load<int32_t>(x + r * kChunk + 4 * quad)));
        }
      }
    }
    FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) {
      FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) dots[r][p].finish(sums[r][p]);
    }
    codes += Reader::kChunkBytes;
  } while ((x += Rows * kChunk) < end);

  FEWBITS_UNROLL for (int p = 0; p < Panels; ++p) {
    const F32 scale = strip.scale(at.group, first_panel + p);
    FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
      total[r][p] = fma(to_float(sums[r][p]) * at.span[r].scale, scale, total[r][p]);
    }
    if (!strip.has_zero_points()) continue;
    const F32 shift = scale * (strip.offset() - strip.zero(at.group, first_panel + p));
    FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
      total[r][p] = fma(splat(at.span[r].value_sum), shift, total[r][p]);
    }
  }
}

// The outputs of a tile of activation rows, for `Streams` strips that lie `stride` strips apart.
template <int Rows, int Streams, class Reader>
__attribute__((noinline)) void multiply_tile(const Linear& job, const Reader reader,
                                             const Strip first_strip, int64_t stride,
                                             int64_t group_spans, const Activations a,
                                             int64_t tile_row, float gain) {
  constexpr int panels = Rows <= Dot<Reader::kBits>::kRowsWithTwoPanels ? kPanels : 1;
  F32 out[Streams][Rows][kPanels];
  for (int first = 0; first < kPanels; first += panels) {
    F32 total[Streams][Rows][panels] = {};
    SpanCursor at{0, 0, 0, a.codes + tile_row * a.chunks * kChunk,
                  a.span_data + tile_row * a.spans};
    for (int64_t in_group = 0; at.chunk < a.chunks; at.span += Rows) {
      at.chunks = min(a.span_chunks, a.chunks - at.chunk);
      Strip strip = first_strip;
      _Pragma("GCC unroll 1") for (int s = 0; s < Streams; ++s, strip.advance(stride)) {
        add_span(reader, strip, first, at, total[s]);
      }
      at.chunk += at.chunks;
      at.x += at.chunks * Rows * kChunk;
      if (++in_group == group_spans) in_group = 0, ++at.group;
    }
    FEWBITS_UNROLL for (int s = 0; s < Streams; ++s) {
      FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) {
        FEWBITS_UNROLL for (int p = 0; p < panels; ++p) out[s][r][first + p] = total[s][r][p];
      }
    }
  }
  Strip strip = first_strip;
  for (int s = 0; s < Streams; ++s, strip.advance(stride)) {
    FEWBITS_UNROLL for (int r = 0; r < Rows; ++r) strip.write(job, tile_row + r, out[s][r], gain);
  }
}

// The most chunks that divide both operands' groups. A group that fills the row divides nothing.
inline int64_t span_chunks(int64_t group_a, int64_t group_b, int64_t cols) {
  int64_t a = group_a < cols ? group_a / kChunk : 0, b = group_b < cols ? group_b / kChunk : 0;
  while (b != 0) {
    const int64_t rest = a % b;
    a = b, b = rest;
  }
  int64_t span = a == 0 ? kLongestSpan : min(a, kLongestSpan);
  while (a % span != 0) --span;
  return span;
}

template <class Reader>
void linear_bytes(const Linear& job, const Reader& reader, int32_t offset, float gain,
                  ActivationScaling scaling, int threads) {
  const Weight& w = *job.weight;
  const int64_t cols = w.shape.cols, chunks = ceil_div(cols, kChunk);
  const int64_t span = span_chunks(w.group, scaling.group, cols), spans = ceil_div(chunks, span);
  const int64_t group_spans = w.group < cols ? w.group / kChunk / span : spans;
  const int64_t fitting = max<int64_t>(8, kIntegerBlockBytes / (chunks * kChunk * kIntegerRows));
  const int64_t block_rows = min(job.rows, fitting * kIntegerRows);
  const Scratch codes(block_rows * chunks * kChunk), span_data(block_rows * spans * sizeof(Span));
  const Activations a{chunks, span, spans, static_cast<int8_t*>(codes.slot()),
                      static_cast<Span*>(span_data.slot())};

  for (int64_t first = 0; first < job.rows; first += block_rows) {
    const Linear block{job.x + first * cols, min(block_rows, job.rows - first), &w, job.bias,
                       job.out + first * w.shape.rows};
    parallel_for(ceil_div(block.rows, kIntegerRows),
                 threads_for(block.rows * cols, kElementwiseGrain, threads),
                 [&](int64_t begin, int64_t end, int) {
                   const int64_t end_row = min(block.rows, end * kIntegerRows);
                   for (int64_t row = begin * kIntegerRows; row < end_row; ++row) {
                     quantize_row(block.x + row * cols, cols, row, block.rows, scaling, offset, a);
                   }
                 });
    if (block.rows == 1) {
      for_each_bundle(w, threads, [&](const Strip& strip, int64_t stride, auto streams) {
        multiply_tile<1, streams.value>(block, reader, strip, stride, group_spans, a, 0, gain);
      });
      continue;
    }
    parallel_for(Strip::count(w), threads, [&](int64_t begin, int64_t end, int) {
      for (int64_t index = begin; index < end; ++index) {
        const Strip strip(w, index);
        for (int64_t row = 0; row < block.rows; row += kIntegerRows) {
          const int height = int(min<int64_t>(kIntegerRows, block.rows - row));
          with_constant<1, kIntegerRows>(height, [&](auto rows) {
            multiply_tile<rows.value, 1>(block, reader, strip, 0, group_spans, a, row, gain);
          });
        }
      }
    });
  }
}

inline void linear_int8(const Linear& job, ActivationScaling scaling, int threads) {
  const Weight& w = *job.weight;
  const Element& e = *w.codes.element;
  threads = threads_for(job.rows * w.shape.rows * w.shape.cols, kLinearGrain, threads);
  if (e.kind == Kind::integer) {
    const int32_t offset = Tiling(w.shape.cols, e, Part::codes).offset;
    with_constant<2, 8>(e.bits, [&](auto b) {
      linear_bytes(job, IntegerBytes<b.value>{}, offset, w.outer_scale, scaling, threads);
    });
    return;
  }
  uint8_t bytes[16];
  for (int i = 0; i < 16; ++i) bytes[i] = uint8_t(e.integers[i] + 128);
  with_constant<1, 4>(e.bits, [&](auto b) {
    linear_bytes(job, TableBytes<b.value>{ByteTable(bytes)}, 128, e.step * w.outer_scale, scaling,
                 threads);
  });
}

}  // namespace fewbits::FEWBITS_ISA
