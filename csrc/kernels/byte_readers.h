// The readers of int8 compute, and the unpacking of a strip for many rows of activations.
#pragma once

#include <new>

#include "kernels/trellis.h"

namespace fewbits::FEWBITS_ISA {

// A byte reader returns a quad of unsigned weights of at most kBits bits. It reads from what `open`
// makes of the address of one panel's part of a chunk, and the chunk's index.
template <int CodeBits, int ValueBits>
struct ByteTraits {
  // Widths that multiply alike then share their kernels, which take long to compile.
  static constexpr int kBits = Dot<ValueBits>::kWidestBits, kChunkBytes = CodeBits * kWordStride,
                       kPanelBytes = sizeof(U32);
  static constexpr bool kIsInCache = false, kCanFold = true;
  using Weights = typename Dot<kBits>::Weights;
  // Without VNNI, a byte has to be split in two.
  static constexpr bool kIsSlow = sizeof(Weights) > sizeof(U32);
  static FEWBITS_INLINE const uint8_t* open(const uint8_t* chunk, int64_t) { return chunk; }
};

template <int Bits>
struct IntegerBytes : ByteTraits<Bits, Bits> {
  FEWBITS_INLINE auto read(const uint8_t* chunk, int quad) const {
    return read_quad<Bits>(chunk, quad);
  }
};

template <int Bits, int ValueBits>
struct TableBytes : ByteTraits<Bits, ValueBits> {
  explicit TableBytes(const uint8_t* sixteen) : table(sixteen) {}
  FEWBITS_INLINE auto read(const uint8_t* chunk, int quad) const {
    return table.look_up(read_quad<Bits>(chunk, quad));
  }
  ByteTable table;
};

template <int Bits>
struct TrellisBytes : ByteTraits<Bits, kLevelBits> {
  using Chunk = typename TrellisDecoder<Bits>::Chunk;
  static constexpr bool kIsSlow = true, kCanFold = false;  // It has one scale for a row.
  explicit TrellisBytes(const Element& e) : decoder(e) {}
  FEWBITS_INLINE Chunk open(const uint8_t* chunk, int64_t index) const {
    return decoder.open(chunk, index);
  }
  FEWBITS_INLINE auto read(Chunk& chunk, int quad) const { return decoder.read(chunk, quad); }
  TrellisDecoder<Bits> decoder;
};

// Reads a strip that has been unpacked into the form that `Dot` takes.
template <int Bits>
struct UnpackedBytes {
  using Weights = typename Dot<Bits>::Weights;
  static constexpr int kBits = Bits, kPanelBytes = kQuads * sizeof(Weights),
                       kChunkBytes = kPanels * kPanelBytes;
  static constexpr bool kIsInCache = true;
  static FEWBITS_INLINE const uint8_t* open(const uint8_t* chunk, int64_t) { return chunk; }
  FEWBITS_INLINE const Weights& read(const uint8_t* chunk, int quad) const {
    return reinterpret_cast<const Weights*>(chunk)[quad];
  }
};

template <class Reader>
__attribute__((noinline)) void unpack_strip(const Reader reader, const uint8_t* codes,
                                            int64_t chunks, uint8_t* unpacked) {
  auto* to = reinterpret_cast<typename Reader::Weights*>(unpacked);
  for (int64_t chunk = 0; chunk < chunks; ++chunk, codes += Reader::kChunkBytes) {
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      auto opened = reader.open(codes + p * Reader::kPanelBytes, chunk);
      FEWBITS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        new (to++) typename Reader::Weights(reader.read(opened, quad));
      }
    }
  }
}

}  // namespace fewbits::FEWBITS_ISA
