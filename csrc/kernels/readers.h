// A reader converts four columns of a tiled chunk to floats, and calls use(column, panel, vector)
// for each. It is given the chunk's address and its index in the row. There is one reader for each
// way of storing a value, whatever the dtype. The caller subtracts the zero point and multiplies by
// kGain.
#pragma once

#include "kernels/trellis.h"

namespace fewbits::FEWBITS_ISA {

template <int Bits>
struct ReaderTraits {
  static constexpr int kChunkBytes = Bits * kWordStride;
  static constexpr float kGain = 1;
  static constexpr bool kHasZero = false;
};

// Reads codes that are tiled by quads. Convert::look_up turns a quad into four vectors of floats.
template <int Bits, class Convert, bool HasZero = false>
struct QuadReader : ReaderTraits<Bits> {
  static constexpr bool kHasZero = HasZero;
  explicit QuadReader(Convert convert) : convert(convert) {}
  template <class Use>
  FEWBITS_INLINE void read(const uint8_t* chunk, int64_t, int quad, const Use& use) const {
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      F32 four[4];
      convert.look_up(read_quad<Bits>(chunk + p * sizeof(U32), quad), four);
      FEWBITS_UNROLL for (int i = 0; i < 4; ++i) use(4 * quad + i, p, four[i]);
      // Without this barrier the compiler keeps what `use` loaded, and spills the sums.
      asm volatile("" ::: "memory");
    }
  }
  Convert convert;
};

struct Integers {
  FEWBITS_INLINE void look_up(U32 quad, F32* four) const {
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) four[i] = to_float(I32(quad >> 8 * i & 255));
  }
};

struct LargeTable {
  FEWBITS_INLINE void look_up(U32 quad, F32* four) const {
    FEWBITS_UNROLL for (int i = 0; i < 4; ++i) four[i] = gather(values, quad >> 8 * i & 255);
  }
  const float* values;
};

template <int Bits>
struct TrellisReader : ReaderTraits<Bits> {
  explicit TrellisReader(const Element& e) : decoder(e) {}
  template <class Use>
  FEWBITS_INLINE void read(const uint8_t* chunk, int64_t index, int quad, const Use& use) const {
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      auto opened = decoder.open(chunk + p * sizeof(U32), index);
      if (quad % 2) decoder.read(opened, quad - 1);
      F32 four[4];
      Integers{}.look_up(decoder.read(opened, quad), four);
      FEWBITS_UNROLL for (int i = 0; i < 4; ++i)
          use(4 * quad + i, p, four[i] - float(kLevelOffset));
      asm volatile("" ::: "memory");  // as in QuadReader
    }
  }
  TrellisDecoder<Bits> decoder;
};

// Reads floats that are tiled by columns.
template <int Bits, NativeFloat Type>
struct ColumnReader : ReaderTraits<Bits> {
  static constexpr float kGain = Type == NativeFloat::e4m3 ? 256 : 1;
  explicit ColumnReader(const float* values) : values(values) {}
  template <class Use>
  FEWBITS_INLINE void read(const uint8_t* chunk, int64_t, int quad, const Use& use) const {
    FEWBITS_UNROLL for (int col = 4 * quad; col < 4 * quad + 4; ++col) {
      const uint8_t* column = chunk + col * kStripRows * Bits / 8;
      F32 two[kPanels];
      if constexpr (Type == NativeFloat::e4m3) load_e4m3(column, two);
      if constexpr (Type == NativeFloat::e5m2) load_e5m2(column, two);
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        [[maybe_unused]] const uint8_t* at = column + p * kLanes * Bits / 8;
        if constexpr (Type == NativeFloat::none) two[p] = gather(values, load_bytes(at));
        if constexpr (Type == NativeFloat::float16) two[p] = load_float16(at);
        if constexpr (Type == NativeFloat::bfloat16) two[p] = load_bfloat16(at);
        if constexpr (Type == NativeFloat::float32) two[p] = load<F32>(at);
        use(col, p, two[p]);
      }
    }
  }
  const float* values;
};

template <class Body>
void with_reader(const Element& e, const Body& body) {
  switch (e.native) {
    case NativeFloat::e4m3:
      return body(ColumnReader<8, NativeFloat::e4m3>(e.values));
    case NativeFloat::e5m2:
      return body(ColumnReader<8, NativeFloat::e5m2>(e.values));
    case NativeFloat::float16:
      return body(ColumnReader<16, NativeFloat::float16>(e.values));
    case NativeFloat::bfloat16:
      return body(ColumnReader<16, NativeFloat::bfloat16>(e.values));
    case NativeFloat::float32:
      return body(ColumnReader<32, NativeFloat::float32>(e.values));
    case NativeFloat::none:
      break;
  }
  if (e.kind == Kind::integer) {
    with_constant<2, 8>(e.bits, [&](auto b) { body(QuadReader<b.value, Integers, true>({})); });
  } else if (e.kind == Kind::trellis) {
    with_constant<2, 5>(e.bits, [&](auto b) { body(TrellisReader<b.value>(e)); });
  } else if (e.bits <= 4) {
    with_constant<1, 4>(
        e.bits, [&](auto b) { body(QuadReader<b.value, FloatTable>(FloatTable(e.values))); });
  } else if (e.kind == Kind::floating && e.bits == 8) {
    body(ColumnReader<8, NativeFloat::none>(e.values));
  } else {
    with_constant<5, 8>(e.bits, [&](auto b) { body(QuadReader<b.value, LargeTable>({e.values})); });
  }
}

}  // namespace fewbits::FEWBITS_ISA
