// The products of int8 compute, for each way of storing a weight. It takes so long to compile
// that linear_int8.cpp and linear_int8_halves.cpp each take a part.
#pragma once

#include "kernels/linear_int8.h"

namespace fewbits::FEWBITS_ISA {

// Unpacking pays sooner for codes that are slow to decode, as when an expert gets only a few rows.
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

// Computes a strip's outputs for every tile. Each tile prefetches `share` bytes after the last.
template <int Parts, class Reader>
__attribute__((noinline)) void multiply_rows(const Linear& job, const Reader& reader,
                                             const Strip& strip, int64_t group_spans,
                                             const Activations& a, float gain, SharedPrefetch ahead,
                                             int64_t share) {
  for (int64_t row = 0; row < job.rows; row += kIntegerRows, ahead.at += share) {
    with_constant<1, kIntegerRows>(int(min<int64_t>(kIntegerRows, job.rows - row)), [&](auto rows) {
      multiply_tile<rows.value, 1, Parts>(job, reader, strip, 0, group_spans, a, row, gain, ahead);
    });
  }
}

template <int Parts, int ValueBits, class Reader>
void IntegerKernel::multiply_strips(const Linear& job, const Reader& reader, const Activations& a,
                                    int64_t begin, int64_t end, float gain, uint8_t* work) const {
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
      multiply_rows<Parts>(job, source, strip, group_spans_, a, gain, {ahead, step}, share);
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
        fold_strip<ValueBits>(reader, strip, *job.weight, offset_, work, scales);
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

template <int Parts>
void IntegerKernel::multiply_in_parts(const Linear& job, uint8_t* prepared, int64_t begin,
                                      int64_t end, uint8_t* work) const {
  const Element& e = *job.weight->codes.element;
  const auto run = [&](const auto& reader, auto value_bits, float step) {
    multiply_strips<Parts, decltype(value_bits)::value>(job, reader,
                                                        activations(prepared, job.rows), begin, end,
                                                        step * job.weight->outer_scale, work);
  };
  if (e.kind == Kind::integer) {
    return with_constant<2, 8>(e.bits, [&](auto b) { run(IntegerBytes<b.value>{}, b, 1); });
  }
  if (e.kind == Kind::trellis) {
    return with_constant<2, 5>(
        e.bits, [&](auto b) { run(TrellisBytes<b.value>(e), Constant<kLevelBits>{}, 1); });
  }
  uint8_t bytes[16];
  for (int i = 0; i < 16; ++i) bytes[i] = uint8_t(e.integers[i] + offset_);
  with_constant<1, 4>(e.bits, [&](auto b) {
    if (value_bits_ == 5)
      return run(TableBytes<b.value, Dot<5>::kWidestBits>(bytes), Constant<5>{}, e.step);
    run(TableBytes<b.value, 8>(bytes), Constant<8>{}, e.step);
  });
}

}  // namespace fewbits::FEWBITS_ISA
