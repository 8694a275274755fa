// 64-bit Arm with the dot-product instructions.
#pragma once

#include <arm_neon.h>

namespace fewbits::FEWBITS_ISA {
constexpr int kLanes = 4;
constexpr int kStreams = 1, kPrefetchBytes = 2048, kFarPrefetchBytes = 0;
constexpr int kFloatRows = 8;
}  // namespace fewbits::FEWBITS_ISA

#include "simd/vectors.h"

namespace fewbits::FEWBITS_ISA {

FEWBITS_INLINE F32 fma(F32 a, F32 b, F32 c) {
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

FEWBITS_INLINE I16 multiply_fractions(I16 a, I16 b) {
  return I16(vqrdmulhq_s16(int16x8_t(a), int16x8_t(b)));
}

FEWBITS_INLINE I16 interleave_low(I16 a, I16 b) {
  return I16(vzip1q_s16(int16x8_t(a), int16x8_t(b)));
}
FEWBITS_INLINE I16 interleave_high(I16 a, I16 b) {
  return I16(vzip2q_s16(int16x8_t(a), int16x8_t(b)));
}
FEWBITS_INLINE void add_pair_products(I32& sum, I16 a, I16 b) {
  const auto x = int16x8_t(a), y = int16x8_t(b);
  sum += I32(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}

FEWBITS_INLINE U32 load_bytes(const uint8_t* from) {
  return U32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}
FEWBITS_INLINE I32 load_signed_bytes(const uint8_t* from) {
  return I32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
}
FEWBITS_INLINE F32 load_bfloat16(const uint8_t* from) {
  return F32(vshll_n_u16(load<uint16x4_t>(from), 16));
}
FEWBITS_INLINE F32 load_float16(const uint8_t* from) {
  return F32(vcvt_f32_f16(load<float16x4_t>(from)));
}

FEWBITS_INLINE void widen_halves(U16 halves, F32* two) {
  two[0] = F32(vcvt_f32_f16(vget_low_f16(float16x8_t(halves))));
  two[1] = F32(vcvt_high_f32_f16(float16x8_t(halves)));
}
FEWBITS_INLINE void load_e4m3(const uint8_t* from, F32* two) {
  widen_halves(e4m3_as_float16(U16(vmovl_s8(load<int8x8_t>(from)))), two);
}
FEWBITS_INLINE void load_e5m2(const uint8_t* from, F32* two) {
  widen_halves(U16(vshll_n_u8(vld1_u8(from), 8)), two);
}

FEWBITS_INLINE F32 gather(const float* table, U32 index) {
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

struct FloatTable {
  explicit FloatTable(const float* sixteen) : bytes(load<uint8x16x4_t>(sixteen)) {}
  FEWBITS_INLINE void look_up(U32 quad, F32* four) const {
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) {
      four[i] = F32(vqtbl4q_u8(bytes, uint8x16_t((quad >> 8 * i & 15) * 0x04040404 + 0x03020100)));
    }
  }
  uint8x16x4_t bytes;
};

FEWBITS_INLINE U32 choose_bytes(U32 flags, U32 set, U32 clear) {
  return U32(I8(flags) < 0 ? I8(set) : I8(clear));
}

struct ByteTable {
  explicit ByteTable(const uint8_t* sixteen) : values(vld1q_u8(sixteen)) {}
  FEWBITS_INLINE U32 look_up(U32 quad) const { return U32(vqtbl1q_u8(values, uint8x16_t(quad))); }
  uint8x16_t values;
};

// The sdot instruction takes signed weights, so 128 is subtracted from 8-bit codes.
template <int Bits>
struct Dot {
  static constexpr bool kTakesBytes = true;
  static constexpr int kRowsWithTwoPanels = 4, kWeightBias = Bits == 8 ? 128 : 0,
                       kWidestBits = max(Bits, 7);
  struct Weights {
    FEWBITS_INLINE explicit Weights(U32 quad)
        : bytes(int8x16_t(quad ^ 0x01010101u * kWeightBias)) {}
    int8x16_t bytes;
  };
  FEWBITS_INLINE void add(I32& sum, const Weights& weights, I32 activations, int) {
    sum = I32(vdotq_s32(int32x4_t(sum), weights.bytes, int8x16_t(activations)));
  }
};

}  // namespace fewbits::FEWBITS_ISA

#ifdef FEWBITS_HAS_i8mm
#include "simd/i8mm.h"
#endif
