// Decodes tiled trellis codes. kernels/base/trellis.py describes the code.
//
// One step of the trellis is eight columns, which are two quads. Both lie in one word of each
// field, a nibble apart, so the path bits of earlier steps come from whole words of this chunk or
// of the two before it.
#pragma once

#include "kernels/tiles.h"

namespace fewbits::FEWBITS_ISA {

// A decoded level is a byte of this many bits, with the offset added.
constexpr int kLevelBits = 7, kLevelOffset = 64;
// The earlier steps whose path bits choose a level's subset, and its sign.
constexpr int kSubsetDelays[] = {2, 5}, kSignDelay = 3;

template <int Bits>
class TrellisDecoder {
 public:
  // One panel's part of a chunk.
  struct Chunk {
    const uint8_t* words[3];                          // its own, and those of the chunks before it
    U32 index = U32{}, subset = U32{}, sign = U32{};  // of the step that was read last
  };

  explicit TrellisDecoder(const Element& e) : tables_{table(e, 0), table(e, 1)} {}

  FEWBITS_INLINE Chunk open(const uint8_t* words, int64_t index) const {
    constexpr int bytes = Bits * kWordStride;
    alignas(64) static constexpr uint8_t before_the_row[bytes] = {};
    const uint8_t* const none = before_the_row;
    return {{words, index > 0 ? words - bytes : none, index > 1 ? words - 2 * bytes : none}};
  }

  // Returns a quad of levels. An odd quad must be read after the one before it.
  FEWBITS_INLINE U32 read(Chunk& chunk, int quad) const {
    if (quad % 2 == 0) read_step(chunk, quad / 2);
    const U32 index = (quad % 2 ? chunk.index >> 4 : chunk.index) & 0x0F0F0F0F;
    const auto choose = [&](U32 flags, U32 set, U32 clear) FEWBITS_INLINE_LAMBDA {
      return choose_bytes(quad % 2 ? flags : flags << 4, set, clear);
    };
    const U32 first = tables_[0].look_up(index);
    if constexpr (Bits < 4) return first;
    if constexpr (Bits == 4) return choose(chunk.sign, tables_[1].look_up(index), first);
    const U32 level = choose(chunk.subset, tables_[1].look_up(index), first);
    return choose(chunk.sign, 0x01010101u * 2 * kLevelOffset - level, level);
  }

 private:
  static constexpr uint32_t kNibbles = 0x11111111;

  // Returns 16 entries of the table of levels, which its negation follows.
  static ByteTable table(const Element& e, int part) {
    uint8_t bytes[16];
    for (int i = 0; i < 16; ++i) {
      const int entry = 16 * part + i, level = int(e.values[entry % (1 << Bits)]);
      bytes[i] = uint8_t(kLevelOffset + (entry >> Bits & 1 ? -level : level));
    }
    return ByteTable(bytes);
  }

  // Returns a word in whose nibbles this bit of a step's codes is at `place`. Other bits are junk.
  static FEWBITS_INLINE U32 align(const Chunk& chunk, int step, int bit, int place) {
    constexpr int steps = kQuads / 2, widest = Bits & 4 ? 4 : 2;
    const int back = (steps - 1 - step) / steps;
    const Field field(Bits, bit < widest ? widest : 1, 2 * (step + back * steps));
    const U32 word = load<U32>(chunk.words[back] + field.word * kWordStride);
    const int shift = field.shift + bit - field.low_bit - place;
    return shift >= 0 ? word >> shift : word << -shift;
  }

  static FEWBITS_INLINE void read_step(Chunk& chunk, int step) {
    constexpr int top = Bits < 4 ? Bits - 1 : 3;
    const auto path = [&](int delay, int place) FEWBITS_INLINE_LAMBDA {
      return align(chunk, step - delay, Bits - 1, place);
    };
    const U32 low = align(chunk, step, 0, 0);
    const U32 parity = path(kSubsetDelays[0], top) ^ path(kSubsetDelays[1], top);
    chunk.sign = path(kSignDelay, Bits < 4 ? Bits : 3);
    if constexpr (Bits == 5) {
      chunk.index = low, chunk.subset = path(0, top) ^ parity;
    } else if constexpr (Bits == 4) {
      chunk.index = low ^ (parity & kNibbles << top);
    } else {
      chunk.index = (low & kNibbles * ((1 << top) - 1)) |
                    ((path(0, top) ^ parity) & kNibbles << top) | (chunk.sign & kNibbles << Bits);
    }
  }

  ByteTable tables_[2];
};

}  // namespace fewbits::FEWBITS_ISA
