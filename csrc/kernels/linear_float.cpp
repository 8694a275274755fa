// The products of float compute, for each way of storing a weight.
#include "kernels/linear_float.h"

#include <type_traits>

#include "kernels/readers.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kStreamBurstBytes = 512;  // read from one stream before the next has its turn

// Adds the products of the chunks from `first` to `end`, which lie in one group, to the totals.
// With two `Parts`, it takes that `part` of one chunk.
template <int Parts, class Reader>
FEWBITS_INLINE void add_group(const Reader& reader, const Strip& strip, int64_t group,
                              int64_t first, int64_t end, int part, const float* x,
                              const float* x_sums, F32 (&total)[kPanels]) {
  F32 sums[kPanels][2] = {};
  const F32 zero[kPanels] = {strip.zero(group, 0), strip.zero(group, 1)};
  for (int64_t chunk = first; chunk < end; ++chunk) {
    const uint8_t* codes = strip.codes() + chunk * Reader::kChunkBytes;
    FEWBITS_UNROLL for (int i = 0; i < kQuads / Parts; ++i) {
      const int quad = part * kQuads / Parts + i;
      begin_quad<Reader::kChunkBytes>(codes, quad);
      reader.read(codes, chunk, quad, [&](int col, int p, F32 value) FEWBITS_INLINE_LAMBDA {
        if (Reader::kHasZero) value -= zero[p];
        sums[p][col % 2] = fma(value, splat(x[chunk * kChunk + col]), sums[p][col % 2]);
      });
    }
  }
  FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
    total[p] = fma(sums[p][0] + sums[p][1], strip.scale(group, p), total[p]);
  }
  if (!Reader::kHasZero || !strip.has_group_offsets()) return;
  float x_sum = 0;
  for (int64_t chunk = first; chunk < end; ++chunk) x_sum += x_sums[chunk * Parts + part];
  FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) total[p] += strip.group_offset(group, p) * x_sum;
}

// Multiplies one row of activations. `Parts` is 2 for groups of half a chunk, and otherwise 1. `x`
// is padded to whole chunks. If the weight has group offsets, the sum of each part of each chunk
// follows the row. A strip that is left over, with a stride of 0, takes the same code as a set of
// them. It then rounds alike, however the threads divide the strips.
template <int Parts, class Reader>
__attribute__((noinline)) void multiply_one_row(const Linear& job, const Reader reader,
                                                const Strip first_strip, int64_t stride,
                                                const float* x) {
  const Weight& w = *job.weight;
  const int64_t chunks = ceil_div(w.shape.cols, kChunk), group_chunks = ceil_div(w.group, kChunk);
  constexpr int64_t burst = max(1, kStreamBurstBytes / Reader::kChunkBytes);
  const int streams = stride ? kStreams : 1;
  StripSet<kStreams> strips(first_strip, stride);
  F32 total[kStreams][kPanels] = {}, scales[kStreams][kOctetVectors];
  for (int64_t group = 0, first = 0, group_end = 0; first < chunks;) {
    if (first == group_end) {
      group_end = min(chunks, first + group_chunks);
      if (first_strip.has_integer_scales() && group % kOctet == 0) {
        strips.multiply_out_scales(w, group / kOctet, scales);
      }
    }
    const int64_t end = Parts == 2     ? first + 1
                        : kStreams > 1 ? min(group_end, first + burst)
                                       : group_end;
    _Pragma("GCC unroll 1") for (int s = 0; s < streams; ++s) {
      FEWBITS_UNROLL for (int part = 0; part < Parts; ++part) {
        if (part > 0 && group + part == w.groups) break;
        add_group<Parts>(reader, strips[s], group + part, first, end, part, x, x + chunks * kChunk,
                         total[s]);
      }
    }
    first = end;
    if (end == group_end) group += Parts;
  }
  for (int s = 0; s < streams; ++s)
    strips[s].write(job, 0, total[s], Reader::kGain * w.outer_scale);
}

template <class Reader>
__attribute__((noinline)) void decode_slice(const Weight& w, const Reader reader, Strip strip,
                                            int64_t first, int cols, F32* slice) {
  static_assert(kOctet * kHalfChunk % kSliceCols == 0, "a slice lies within one octet");
  F32 scales[kOctetVectors];
  if (strip.has_integer_scales()) strip.multiply_out_scales(w, first / w.group / kOctet, 1, scales);
  const float gain = Reader::kGain * w.outer_scale;
  const bool aligned = whole_chunks(w.group, w.shape.cols);
  for (int at = 0; at < cols; at += kChunk) {
    const int64_t chunk = (first + at) / kChunk;
    const uint8_t* codes = strip.codes() + chunk * Reader::kChunkBytes;
    const int64_t group = (first + at) / w.group;
    F32 scale[kPanels], zero[kPanels];
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      scale[p] = aligned ? strip.scale(group, p) * gain : splat(1.f);
      zero[p] = aligned ? strip.zero(group, p) : F32{};
    }
    FEWBITS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      begin_quad<Reader::kChunkBytes>(codes, quad);
      reader.read(codes, chunk, quad, [&](int col, int p, F32 value) FEWBITS_INLINE_LAMBDA {
        slice[(at + col) * kPanels + p] = (Reader::kHasZero ? value - zero[p] : value) * scale[p];
      });
    }
  }
  if (!aligned) {
    for_each_group(w.group, first, cols, [&](int64_t group, int begin, int end) {
      for (int p = 0; p < kPanels; ++p) {
        const F32 scale = strip.scale(group, p) * gain, zero = strip.zero(group, p);
        for (int i = begin * kPanels + p; i < end * kPanels; i += kPanels) {
          slice[i] = (slice[i] - zero) * scale;
        }
      }
    });
  }
  if (!Reader::kHasZero || !strip.has_group_offsets()) return;
  for_each_group(w.group, first, cols, [&](int64_t group, int begin, int end) {
    for (int p = 0; p < kPanels; ++p) {
      const F32 group_offset = strip.group_offset(group, p);
      for (int i = begin * kPanels + p; i < end * kPanels; i += kPanels) slice[i] += group_offset;
    }
  });
}

void decode_slice(const Weight& w, const Strip& strip, int64_t first, int cols, F32* slice) {
  with_reader(*w.codes.element,
              [&](const auto& reader) { decode_slice(w, reader, strip, first, cols, slice); });
}

inline void round_slice(F32* slice, int cols, const Element& e) {
  alignas(64) uint32_t codes[kRun];
  float* values = reinterpret_cast<float*>(slice);
  for (int left = cols * kStripRows; left > 0; left -= kRun, values += kRun) {
    const Run<float> run{values, nullptr, min(left, kRun), 0};
    encode_run(run, e, {Rounding::nearest_even, !e.has_infinity, 0}, codes);
    decode_run(codes, run.count, e, values);
  }
}

// Rounds two columns to bfloat16 and packs them into one lane, as `add_pairs` takes them.
template <class Word>
FEWBITS_INLINE Word as_pair(Word even, Word odd) {
  const auto rounded = [](Word x) FEWBITS_INLINE_LAMBDA { return x + 0x7FFF + (x >> 16 & 1); };
  return rounded(even) >> 16 | (rounded(odd) & 0xFFFF0000);
}

inline void pair_columns(F32* slice, int cols) {
  for (int col = 0; col < cols; col += 2) {
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      const U32 odd = col + 1 < cols ? U32(slice[(col + 1) * kPanels + p]) : U32{};
      slice[col / 2 * kPanels + p] = F32(as_pair(U32(slice[col * kPanels + p]), odd));
    }
  }
}

// sums[row][panel] += x[column][row] * slice[column][panel]
template <int Rows, bool InPairs>
void multiply_slice(const F32* slice, int cols, const float* x, F32* sums) {
  F32 partial[Rows][kPanels] = {};
  _Pragma("GCC unroll 4") for (int col = 0; col < cols; ++col) {
    FEWBITS_UNROLL for (int row = 0; row < Rows; ++row) {
      const F32 value = F32(splat(load<int32_t>(x + col * Rows + row)));
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        const F32 weights = slice[col * kPanels + p], sum = partial[row][p];
        partial[row][p] = InPairs ? add_pairs(weights, value, sum) : fma(weights, value, sum);
      }
    }
  }
  FEWBITS_UNROLL for (int row = 0; row < Rows; ++row) {
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) sums[row * kPanels + p] += partial[row][p];
  }
}

template <bool InPairs>
__attribute__((noinline)) void multiply_tiles(const F32* slice, int cols, const float* x, int rows,
                                              F32* sums) {
  for (int row = 0; row < rows; row += kFloatRows) {
    with_constant<1, kFloatRows>(min(kFloatRows, rows - row), [&](auto height) {
      multiply_slice<height.value, InPairs>(slice, cols, x + row * cols, sums + row * kPanels);
    });
  }
}

void FloatKernel::add_products(F32* slice, int64_t first, int width, const float* x, int rows,
                               F32* sums) const {
  if constexpr (kMayHavePairProducts) {
    if (in_pairs_) {
      pair_columns(slice, width);
      return multiply_tiles<true>(slice, steps(width), x + steps(first) * rows, rows, sums);
    }
  }
  if (round_to_) round_slice(slice, width, *round_to_);
  multiply_tiles<false>(slice, width, x + first * rows, rows, sums);
}

template <class Reader>
void FloatKernel::multiply_strip(const Linear& job, const Reader& reader, const Strip& strip,
                                 const float* x, F32* slice) const {
  const int rows = int(job.rows);
  F32* sums = slice + kSliceCols * kPanels;
  for (int i = 0; i < rows * kPanels; ++i) sums[i] = F32{};
  for (int64_t first = 0; first < cols_; first += kSliceCols) {
    const int width = int(min<int64_t>(kSliceCols, cols_ - first));
    decode_slice(*job.weight, reader, strip, first, width, slice);
    add_products(slice, first, width, x, rows, sums);
  }
  for (int row = 0; row < rows; ++row) strip.write(job, row, sums + row * kPanels, 1);
}

void FloatKernel::multiply(const Linear& job, uint8_t* prepared, int64_t begin, int64_t end,
                           uint8_t* work) const {
  const Weight& w = *job.weight;
  const int64_t together = are_apart_ ? 1 : job.rows;
  const auto in_turn = [&](const auto& body) {
    Linear own = job;
    own.rows = together;
    for (int64_t row = 0; row < job.rows; row += together, own.out += job.out_stride) {
      body(own, reinterpret_cast<const float*>(prepared + row * bytes(1)));
    }
  };
  with_reader(*w.codes.element, [&](const auto& reader) {
    const auto one_row = [&](auto parts) {
      for_each_strip_set(w, begin, end, [&](const Strip& strip, int64_t stride, auto) {
        in_turn([&](const Linear& own, const float* x) {
          multiply_one_row<decltype(parts)::value>(own, reader, strip, stride, x);
        });
      });
    };
    using Reader = std::decay_t<decltype(reader)>;
    if (together == 1 && !round_to_ && !is_tiled_) {
      if (whole_chunks(w.group, cols_)) return one_row(Constant<1>{});
      // Wider floats are seldom in groups of 16, and are not worth the time to compile.
      if constexpr (Reader::kHasZero || Reader::kChunkBytes <= 4 * kWordStride) {
        if (in_halves_) return one_row(Constant<2>{});
      }
    }
    for (int64_t index = begin; index < end; ++index) {
      in_turn([&](const Linear& own, const float* x) {
        multiply_strip(own, reader, Strip(w, index), x, reinterpret_cast<F32*>(work));
      });
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
