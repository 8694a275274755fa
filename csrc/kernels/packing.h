// The packed layout: each row is a stream of codes, lowest bits first, padded to a whole byte.
#pragma once

#include "core.h"
#include FEWBITS_SIMD_HEADER

namespace fewbits::FEWBITS_ISA {

inline int64_t packed_bytes(int64_t count, int bits) { return ceil_div(count * bits, 8); }

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<value>) for a value from First to Last.
template <int First, int Last, class Body>
FEWBITS_INLINE void with_constant(int value, const Body& body) {
  if constexpr (First < Last) {
    if (value != First) return with_constant<First + 1, Last>(value, body);
  }
  body(Constant<First>{});
}

// `codes` must be readable and zero from `count` up to the next multiple of 8.
template <int Bits>
void pack_narrow(const uint32_t* __restrict codes, int64_t count, uint8_t* __restrict packed) {
  const int64_t bytes = packed_bytes(count, Bits);
  if constexpr (8 % Bits == 0) {
    for (int64_t i = 0; i < bytes; ++i) {
      uint32_t byte = 0;
      for (int j = 0; j < 8 / Bits; ++j) byte |= codes[i * (8 / Bits) + j] << j * Bits;
      packed[i] = uint8_t(byte);
    }
  } else {
    for (int64_t at = 0; at < bytes; at += Bits, codes += 8) {
      uint64_t eight = 0;
      for (int j = 0; j < 8; ++j) eight |= uint64_t{codes[j]} << j * Bits;
      for (int j = 0; j < Bits && at + j < bytes; ++j) packed[at + j] = uint8_t(eight >> 8 * j);
    }
  }
}

// `codes` must have room up to the next multiple of 8.
template <int Bits>
void unpack_narrow(const uint8_t* __restrict packed, int64_t count, uint32_t* __restrict codes) {
  constexpr uint32_t mask = (1 << Bits) - 1;
  const int64_t bytes = packed_bytes(count, Bits);
  if constexpr (8 % Bits == 0) {
    for (int64_t i = 0; i < bytes; ++i) {
      for (int j = 0; j < 8 / Bits; ++j) codes[i * (8 / Bits) + j] = packed[i] >> j * Bits & mask;
    }
  } else {
    for (int64_t at = 0; at < bytes; at += Bits, codes += 8) {
      uint64_t eight = 0;
      for (int j = 0; j < Bits && at + j < bytes; ++j) eight |= uint64_t{packed[at + j]} << 8 * j;
      for (int j = 0; j < 8; ++j) codes[j] = eight >> j * Bits & mask;
    }
  }
}

// Both take a buffer of codes whose length is a multiple of 8.
inline void pack(uint32_t* __restrict codes, int64_t count, int bits, uint8_t* __restrict packed) {
  if (bits == 32) {
    __builtin_memcpy(packed, codes, count * 4);
  } else if (bits == 16) {
    for (int64_t i = 0; i < count; ++i) store(packed + 2 * i, uint16_t(codes[i]));
  } else {
    for (int64_t i = count; i % 8 != 0; ++i) codes[i] = 0;
    with_constant<1, 8>(bits, [&](auto b) { pack_narrow<b.value>(codes, count, packed); });
  }
}

inline void unpack(const uint8_t* __restrict packed, int64_t count, int bits,
                   uint32_t* __restrict codes) {
  if (bits == 32) {
    __builtin_memcpy(codes, packed, count * 4);
  } else if (bits == 16) {
    for (int64_t i = 0; i < count; ++i) codes[i] = load<uint16_t>(packed + 2 * i);
  } else {
    with_constant<1, 8>(bits, [&](auto b) { unpack_narrow<b.value>(packed, count, codes); });
  }
}

}  // namespace fewbits::FEWBITS_ISA
