// Multiplies out the two levels of a weight's scales. Kernels do so for a few groups at a time, and
// then read the products from the cache as they read any float32 scales.
#pragma once

#include "kernels/tiles.h"

namespace fewbits::FEWBITS_ISA {

// The vectors that one octet's scales and offsets take as float32.
constexpr int kOctetVectors = 2 * kOctet * kPanels;

// Writes out[group][panel] for one octet of one strip. The products are exact.
template <int Bits>
FEWBITS_INLINE void multiply_out_octet(const Weight& w, const Plane& integers, const Plane& supers,
                                       int64_t strip, int64_t octet, F32* out) {
  constexpr int octet_bytes = Bits * kStripRows, super_bytes = 2 * kStripRows;
  const uint8_t* from = integers.data + (strip * ceil_div(w.groups, kOctet) + octet) * octet_bytes;
  const uint64_t group = w.group, cols = w.shape.cols, first_col = octet * kOctet * group;
  const uint8_t* super =
      supers.data + (strip * ceil_div(cols, kSuperBlock) + first_col / kSuperBlock) * super_bytes;
  FEWBITS_UNROLL for (int at = 0; at < octet_bytes; at += 64) {
    __builtin_prefetch(from + 4 * octet_bytes + at);
  }
  __builtin_prefetch(super + 4 * 64);

  using StripBytes = uint32_t __attribute__((vector_size(kStripRows)));
  uint8_t codes[kOctet][kStripRows];
  FEWBITS_UNROLL for (int i = 0; i < kOctet; ++i) {
    store(codes[i], read_octet<Bits, StripBytes>(from, i));
  }
  asm volatile("" : "+m"(codes));  // Bytes widen faster from memory than from a register's halves.

  const float offset = integers.element->is_signed ? 1 << (Bits - 1) : 0;
  F32 factor[kPanels], start[kPanels];
  FEWBITS_UNROLL for (int i = 0; i < kOctet; ++i) {
    // An octet of groups of 64 or 128 covers several super-blocks.
    if (i == 0 ||
        (i % 2 == 0 && __builtin_expect(group > kChunk, 0) && first_col + i * group < cols)) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        factor[p] = load_float16(super + i * group / kSuperBlock * super_bytes + 2 * p * kLanes);
        start[p] = factor[p] * -offset;
      }
    }
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      const F32 code = to_float(I32(load_bytes(codes[i] + p * kLanes)));
      out[i * kPanels + p] = fma(code, factor[p], start[p]);
    }
  }
}

// Writes the scales of `count` octets from `first` on, and after them any offsets.
__attribute__((noinline)) inline void multiply_out(const Weight& w, int64_t strip, int64_t first,
                                                   int64_t count, F32* out) {
  const int parts = w.super_offset.data ? 2 : 1;
  with_constant<4, 8>(w.scale.element->bits, [&](auto b) FEWBITS_INLINE_LAMBDA {
    _Pragma("GCC unroll 1") for (int part = 0; part < parts; ++part) {
      for (int64_t octet = first; octet < first + count; ++octet, out += kOctet * kPanels) {
        multiply_out_octet<b.value>(w, part ? w.zero : w.scale,
                                    part ? w.super_offset : w.super_scale, strip, octet, out);
      }
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
