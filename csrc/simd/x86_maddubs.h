// The dot product of x86 processors without VNNI. The including header defines maddubs, madd
// and hold_in_register first.
#pragma once

namespace fewbits::FEWBITS_ISA {

// maddubs saturates at 16 bits. Those hold a whole chunk of products with 4-bit weights
// (16 * 15 * 128), and half as many for each further bit. Bytes are multiplied a nibble at a time.
template <int Bits>
struct Dot {
  static constexpr int kParts = Bits == 8 ? 2 : 1,
                       kQuadsInShorts = Bits > 4 && Bits < 8 ? 128 >> Bits : 8;
  static constexpr bool kTakesBytes = false;
  static constexpr int kRowsWithTwoPanels = 4, kWeightBias = 0, kWidestBits = max(Bits, 4);
  struct Weights {
    FEWBITS_INLINE explicit Weights(U32 quad) {
      for (int i = 0; i < kParts; ++i) parts[i] = kParts == 1 ? quad : quad >> 4 * i & 0x0F0F0F0F;
    }
    U32 parts[kParts];
  };
  FEWBITS_INLINE void add(I32& sum, const Weights& weights, I32 activations, int quad) {
    FEWBITS_UNROLL for (int i = 0; i < kParts; ++i) {
      const I16 pairs = maddubs(weights.parts[i], activations);
      partial[i] = quad % kQuadsInShorts == 0 ? pairs : partial[i] + pairs;
      // Without this barrier the compiler reorders the sum and runs out of registers.
      hold_in_register(partial[i]);
      if ((quad + 1) % kQuadsInShorts != 0) continue;
      sum += madd(partial[i], 1 << 4 * i);
    }
  }
  I16 partial[kParts] = {};
};

}  // namespace fewbits::FEWBITS_ISA
