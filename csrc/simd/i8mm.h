// Arm's int8 matrix instructions, as the matrix unit of the NEON kernels. Only the functions that
// use them are compiled for them, so that one build serves processors with and without.
#pragma once

#include "core.h"

#define FEWBITS_MATRIX_UNIT
#ifdef __clang__
#define FEWBITS_MATRIX_TARGET __attribute__((target("i8mm")))
#else
#define FEWBITS_MATRIX_TARGET __attribute__((target("+i8mm")))
#endif

namespace fewbits::FEWBITS_ISA {

// smmla multiplies eight columns of two rows of activations with those of two rows of weights. Its
// four sums are the first activation row's two, and then the second's.
class MatrixUnit {
 public:
  // With four rows, the integer sums and the float totals all stay in registers.
  static constexpr int kRows = 4, kPiece = 8, kSpansAhead = 0, kLeastSpanChunks = 1;

  void acquire(int64_t) {}
  void release() const {}

  // Turns two quads of four rows into eight columns of the first two rows, and of the last two.
  static FEWBITS_INLINE void arrange(U32* weights, int64_t chunks) {
    for (U32* end = weights + chunks * 2 * kQuads; weights < end; weights += 2) {
      const auto first = uint32x4_t(weights[0]), second = uint32x4_t(weights[1]);
      weights[0] = U32(vzip1q_u32(first, second)), weights[1] = U32(vzip2q_u32(first, second));
    }
  }

  FEWBITS_MATRIX_TARGET FEWBITS_INLINE void multiply(const int8_t* x, const U32* weights,
                                                     int64_t begin, int64_t end,
                                                     I32 (&sums)[kRows][2]) const {
    I32 blocks[kRows / 2][4] = {};  // [pair of activation rows][pair of weight rows]
    x += begin * kRows * kChunk, weights += begin * 2 * kQuads;
    for (int64_t chunk = begin; chunk < end; ++chunk, weights += 2 * kQuads) {
      FEWBITS_UNROLL for (int quad = 0; quad < kQuads; quad += 2, x += kRows * kPiece) {
        FEWBITS_UNROLL for (int w = 0; w < 4; ++w) {
          FEWBITS_UNROLL for (int r = 0; r < kRows / 2; ++r) {
            asm("smmla %0.4s, %1.16b, %2.16b"
                : "+w"(blocks[r][w])
                : "w"(load<I32>(x + 2 * r * kPiece)), "w"(weights[w / 2 * kQuads + quad + w % 2]));
          }
        }
      }
    }
    FEWBITS_UNROLL for (int r = 0; r < kRows / 2; ++r) {
      FEWBITS_UNROLL for (int p = 0; p < 2; ++p) {
        const auto low = int64x2_t(blocks[r][2 * p]), high = int64x2_t(blocks[r][2 * p + 1]);
        sums[2 * r][p] = I32(vzip1q_s64(low, high));
        sums[2 * r + 1][p] = I32(vzip2q_s64(low, high));
      }
    }
  }

 private:
  static constexpr int kQuads = kChunk / 4;
};

}  // namespace fewbits::FEWBITS_ISA
