// Folds the scales of a weight's groups into its codes, as a strip is unpacked. Both operands then
// have int8 codes under one scale for each span of 128 columns, so sums stay integers for longer.
//
// One scale for so many activations would triple their error, because of their outliers. So both
// operands are first rotated: a Hadamard transform mixes the 32 quads of each span, which
// leaves the product as it was.
#pragma once

#include <new>

#include "kernels/activations.h"
#include "kernels/rotation.h"
#include "kernels/strip.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kFoldedSpan = 128, kFoldedChunks = kFoldedSpan / kChunk;
constexpr int kHalves = kFoldedSpan / kHalfChunk, kHalfQuads = kQuads / 2,
              kMixed = kHalves * kHalfQuads;
constexpr int kFoldedOffset = 128;

template <int Count>
FEWBITS_INLINE void mix(I16 (&x)[Count]) {
  FEWBITS_UNROLL for (int width = 1; width < Count; width *= 2) {
    FEWBITS_UNROLL for (int i = 0; i < Count; ++i) {
      if (i & width) continue;
      const I16 a = x[i], b = x[i + width];
      x[i] = a + b, x[i + width] = a - b;
    }
  }
}

// Is `quantize_row` for a folded weight. The row is padded to a whole span.
template <int Piece>
void quantize_mixed_row(const float* x, int64_t cols, int32_t weight_offset, RowPlace to) {
  for (int64_t first = 0; first < cols; first += kFoldedSpan) {
    float span[kFoldedSpan];
    if (first + kFoldedSpan <= cols) {
      __builtin_memcpy(span, x + first, sizeof span);
    } else {
      for (int i = 0; i < kFoldedSpan; ++i) span[i] = first + i < cols ? x[first + i] : 0;
    }
    hadamard<kFoldedSpan / kMixed>(span, kFoldedSpan, kFoldedSpan);
    quantize_row<Piece>(span, kFoldedSpan, {kFoldedSpan, false}, weight_offset, kFoldedChunks, to);
    to.codes += kFoldedSpan / Piece * to.piece_stride, to.spans += to.span_stride;
  }
}

// One span of one panel, as 16-bit multiples of a unit for each row. A row's lane holds two columns
// of a quad: its even ones or its odd ones.
class FoldedSpan {
 public:
  // Reads the scales for bytes of `bits` bits, of which `offset` stands for zero.
  __attribute__((noinline)) FoldedSpan(const Strip& strip, const Weight& w, int64_t span, int panel,
                                       int bits, int offset) {
    const int halves =
        int(min<int64_t>(kHalves, ceil_div(w.shape.cols - span * kFoldedSpan, kHalfChunk)));
    const int group_shift = __builtin_ctzll(w.group / kHalfChunk), half_range = 1 << (bits - 1);
    F32 reaches[kHalves] = {}, centres[kHalves] = {};
    I32 largest = {};  // As integers, so that NaN is the largest.
    for (int i = 0; i < halves; ++i) {
      const int64_t group = (span * kHalves + i) >> group_shift;
      const F32 scale = strip.scale(group, panel);
      const F32 shift = strip.has_shifts() ? strip.shift(group, panel, scale) : F32{};
      reaches[i] = scale * float(half_range),
      centres[i] = scale * float(half_range - offset) + shift;
      const F32 most = F32(I32(reaches[i]) & INT32_MAX) + F32(I32(centres[i]) & INT32_MAX);
      largest = max(largest, I32(most) & INT32_MAX);
    }
    unit_ = F32(largest) / kMostUnits;
    const F32 inverse = unit_ < __FLT_MIN__ ? F32{} : 1 / unit_;
    FEWBITS_UNROLL for (int i = 0; i < kHalves; ++i) {
      reaches_[i] = rounded(reaches[i] * inverse),
      centres_[i] = rounded(centres[i] * inverse * kHalfQuads);
    }
  }

  // Reads and mixes the codes. Chunks from `chunks` on are padding, whose scales are zero.
  template <int Bits, class Reader>
  FEWBITS_INLINE void read(const Reader& reader, const uint8_t* codes, int chunks) {
    FEWBITS_UNROLL for (int half = 0; half < kHalves; ++half) {
      const uint8_t* chunk = codes + min(half / 2, chunks - 1) * Reader::kChunkBytes;
      I16 even[kHalfQuads], odd[kHalfQuads];
      FEWBITS_UNROLL for (int i = 0; i < kHalfQuads; ++i) {
        const U32 bytes = reader.read(chunk, half % 2 * kHalfQuads + i) << (8 - Bits);
        const U16 centred = U16(bytes) ^ 0x8080;
        even[i] = multiply_fractions(I16(centred << 8), reaches_[half]);
        odd[i] = multiply_fractions(I16(centred & 0xFF00), reaches_[half]);
      }
      mix(even), mix(odd);
      // Mixing puts all of a value that the quads have in common into the first.
      even[0] += centres_[half], odd[0] += centres_[half];
      FEWBITS_UNROLL for (int i = 0; i < kHalfQuads; ++i) {
        values_[half * kHalfQuads + i][0] = even[i], values_[half * kHalfQuads + i][1] = odd[i];
      }
    }
    mix_halves();
  }

  // Writes the panel's bytes among those of an unpacked strip, and returns their scales.
  FEWBITS_INLINE F32 write(Dot<8>::Weights* to) const {
    const F32 factor = to_float(__builtin_convertvector(127 * 0x1p15f / largest_, I32));
    const I16 fraction = rounded(factor);
    _Pragma("GCC unroll 8") for (int i = 0; i < kMixed; ++i) {
      const U16 even = U16(multiply_fractions(values_[i][0], fraction)),
                odd = U16(multiply_fractions(values_[i][1], fraction));
      new (to + i / kQuads * kPanels * kQuads + i % kQuads)
          Dot<8>::Weights(U32(((even & 255) | odd << 8) ^ 0x8080));
    }
    return unit_ * (0x1p15f / kMixed) / factor;  // Mixing both operands multiplies their product.
  }

 private:
  static constexpr float kMostUnits = INT16_MAX / kMixed - 2;

  __attribute__((noinline)) void mix_halves() {
    I16 largest = I16{} + 128;
    for (int i = 0; i < 2 * kHalfQuads; ++i) {
      I16 x[kHalves];
      FEWBITS_UNROLL for (int half = 0; half < kHalves; ++half) {
        x[half] = values_[half * kHalfQuads + i / 2][i % 2];
      }
      mix(x);
      FEWBITS_UNROLL for (int half = 0; half < kHalves; ++half) {
        values_[half * kHalfQuads + i / 2][i % 2] = x[half];
        largest = max(largest, x[half] < 0 ? -x[half] : x[half]);
      }
    }
    largest_ = to_float(max(I32(largest) >> 16, I32(largest) & 0xFFFF));
  }

  // Returns each lane's nearest integer, in both of its halves.
  static FEWBITS_INLINE I16 rounded(F32 x) {
    const U32 bits = U32(x + 0x1.8p23f);
    return I16(bits << 16 | (bits & 0xFFFF));
  }

  // A byte stands for its group's centre, plus a fraction from -1 to 1 of its group's reach.
  I16 reaches_[kHalves], centres_[kHalves], values_[kMixed][2];
  F32 unit_, largest_;
};

// Writes a strip as `unpack_strip` writes bytes, in whole spans, and scales[span][panel]. The
// reader's bytes have `Bits` bits.
template <int Bits, class Reader>
__attribute__((noinline)) void fold_strip(const Reader reader, const Strip strip, const Weight& w,
                                          int offset, uint8_t* unpacked, F32* scales) {
  const int64_t chunks = ceil_div(w.shape.cols, kChunk);
  for (int64_t chunk = 0; chunk < chunks; chunk += kFoldedChunks) {
    _Pragma("GCC unroll 1") for (int p = 0; p < kPanels; ++p) {
      FoldedSpan span(strip, w, chunk / kFoldedChunks, p, Bits, offset);
      span.read<Bits>(reader, strip.codes() + chunk * Reader::kChunkBytes + p * Reader::kPanelBytes,
                      int(min<int64_t>(kFoldedChunks, chunks - chunk)));
      *scales++ =
          span.write(reinterpret_cast<Dot<8>::Weights*>(unpacked) + (chunk * kPanels + p) * kQuads);
    }
  }
}

}  // namespace fewbits::FEWBITS_ISA
