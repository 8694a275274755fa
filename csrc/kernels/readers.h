// Readers turn four columns of a tiled chunk into four vectors of floats: one reader for each way
// of storing a value, whatever the dtype. The true values are kGain times these, less the zero.
#pragma once

#include "kernels/tiles.h"

namespace fewbits::FEWBITS_ISA {

template <int Bits>
struct ReaderTraits {
  static constexpr int kChunkBytes = Bits * kVectorBytes;
  static constexpr float kGain = 1;
  static constexpr bool kHasZero = false;
};

template <int Bits>
struct IntegerReader : ReaderTraits<Bits> {
  static constexpr bool kHasZero = true;
  FEWBITS_INLINE void read(const uint8_t* chunk, int quad, F32* four) const {
    const U32 codes = read_quad<Bits>(chunk, quad);
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) four[i] = to_float(I32(codes >> 8 * i & 255));
  }
};

template <int Bits>
struct RegisterTableReader : ReaderTraits<Bits> {
  explicit RegisterTableReader(const float* values) : table(values) {}
  FEWBITS_INLINE void read(const uint8_t* chunk, int quad, F32* four) const {
    table.look_up(read_quad<Bits>(chunk, quad), four);
  }
  FloatTable table;
};

template <int Bits, bool ByQuads>
struct MemoryTableReader : ReaderTraits<Bits> {
  explicit MemoryTableReader(const float* values) : table(values) {}
  FEWBITS_INLINE void read(const uint8_t* chunk, int quad, F32* four) const {
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) {
      four[i] = gather(table, ByQuads ? read_quad<Bits>(chunk, quad) >> 8 * i & 255
                                      : load_bytes(chunk + (4 * quad + i) * kLanes));
    }
  }
  const float* table;
};

template <Hardware Type, int Bits>
struct HardwareReader : ReaderTraits<Bits> {
  static constexpr float kGain = Type == Hardware::e4m3 ? 256 : 1;
  FEWBITS_INLINE void read(const uint8_t* chunk, int quad, F32* four) const {
    FEWBITS_UNROLL for (int i = 0; i < 4; i += Bits == 8 ? 2 : 1) {
      const uint8_t* column = chunk + (4 * quad + i) * kLanes * Bits / 8;
      if constexpr (Type == Hardware::e4m3) load_e4m3(column, four + i);
      if constexpr (Type == Hardware::e5m2) load_e5m2(column, four + i);
      if constexpr (Type == Hardware::float16) four[i] = load_float16(column);
      if constexpr (Type == Hardware::bfloat16) four[i] = load_bfloat16(column);
      if constexpr (Type == Hardware::float32) four[i] = load<F32>(column);
    }
  }
};

template <class Body>
void with_reader(const Element& e, const Body& body) {
  switch (e.hardware) {
    case Hardware::e4m3:
      return body(HardwareReader<Hardware::e4m3, 8>{});
    case Hardware::e5m2:
      return body(HardwareReader<Hardware::e5m2, 8>{});
    case Hardware::float16:
      return body(HardwareReader<Hardware::float16, 16>{});
    case Hardware::bfloat16:
      return body(HardwareReader<Hardware::bfloat16, 16>{});
    case Hardware::float32:
      return body(HardwareReader<Hardware::float32, 32>{});
    case Hardware::none:
      break;
  }
  if (e.kind == Kind::integer) {
    with_constant<2, 8>(e.bits, [&](auto b) { body(IntegerReader<b.value>{}); });
  } else if (e.bits <= 4) {
    with_constant<1, 4>(e.bits, [&](auto b) { body(RegisterTableReader<b.value>(e.values)); });
  } else if (e.kind == Kind::floating && e.bits == 8) {
    body(MemoryTableReader<8, false>(e.values));
  } else {
    with_constant<5, 8>(e.bits, [&](auto b) { body(MemoryTableReader<b.value, true>(e.values)); });
  }
}

}  // namespace fewbits::FEWBITS_ISA
