// Intel's AMX-INT8, as the matrix unit of the AVX-512 kernels. It is written as assembly so that
// one build serves processors with and without it.
#pragma once

#include "core.h"

#define FEWBITS_MATRIX_UNIT
#define FEWBITS_MATRIX_TARGET

namespace fewbits::FEWBITS_ISA {

// Tile registers 0 and 1 hold the sums of the two panels, 2 the activations, and 3 and 4 the
// panels' weights. A step multiplies two chunks, which fill a register, unless scales change
// between them.
class MatrixUnit {
 public:
  // Sums come back through memory, so they are read only once the next span is under way.
  static constexpr int kRows = 16, kPiece = 2 * kChunk, kSpansAhead = 1;
  // With shorter spans, scaling the sums takes all the time.
  static constexpr int kLeastSpanChunks = 4;

  // The configuration belongs to the thread, and torch's own kernels set theirs on the same
  // threads. So it is loaded for every call, and `release` puts back what was there.
  void acquire(int64_t span_chunks) {
    step_chunks_ = span_chunks % 2 == 0 ? 2 : 1;
    const uint8_t cols = uint8_t(step_chunks_ * kChunk), quads = cols / 4;
    const Configuration ours{1, 0, {}, {64, 64, cols, 64, 64}, {kRows, kRows, kRows, quads, quads}};
    asm volatile("sttilecfg %0" : "=m"(previous_));
    asm volatile("ldtilecfg %0" : : "m"(ours));
  }

  void release() const {
    if (previous_.palette == 0) {
      asm volatile("tilerelease");
    } else {
      asm volatile("ldtilecfg %0" : : "m"(previous_));
    }
  }

  // Brings together each panel's part of two chunks, so that one load takes both.
  static FEWBITS_INLINE void arrange(U32* weights, int64_t chunks) {
    for (U32* end = weights + chunks * 2 * kQuads; weights < end; weights += 4 * kQuads) {
      FEWBITS_UNROLL for (int i = kQuads; i < 2 * kQuads; ++i) {
        const U32 second_panel = weights[i];
        weights[i] = weights[i + kQuads], weights[i + kQuads] = second_panel;
      }
    }
  }

  FEWBITS_INLINE void multiply(const int8_t* x, const U32* weights, int64_t begin, int64_t end,
                               I32 (&sums)[kRows][2]) const {
    asm volatile("tilezero %tmm0; tilezero %tmm1");
    for (int64_t chunk = begin; chunk < end; chunk += step_chunks_) {
      const int64_t piece = chunk >> 1, half = chunk & 1;
      const U32* panel = weights + (4 * piece + half) * kQuads;
      // The activations are signed and the weights unsigned. AT&T syntax names them in reverse.
      asm volatile(
          "tileloadd (%0,%3), %%tmm2\n"
          "tileloadd (%1,%3), %%tmm3\n"
          "tdpbsud %%tmm3, %%tmm2, %%tmm0\n"
          "tileloadd (%2,%3), %%tmm4\n"
          "tdpbsud %%tmm4, %%tmm2, %%tmm1"
          :
          : "r"(x + piece * kRows * kPiece + half * kChunk), "r"(panel), "r"(panel + 2 * kQuads),
            "r"(int64_t{64})
          : "memory");
    }
    asm volatile(
        "tilestored %%tmm0, (%0,%1)\n"
        "tilestored %%tmm1, 64(%0,%1)"
        :
        : "r"(sums), "r"(sizeof sums[0])
        : "memory");
  }

 private:
  static constexpr int kQuads = kChunk / 4;

  struct Configuration {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static_assert(sizeof(Configuration) == 64);

  Configuration previous_{};
  int64_t step_chunks_ = 1;
};

}  // namespace fewbits::FEWBITS_ISA
