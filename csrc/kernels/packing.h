// The packed layout: each row is a stream of codes, lowest bits first, padded to a whole byte.
#pragma once

#include "core.h"
#include FEWBITS_SIMD_HEADER

namespace fewbits::FEWBITS_ISA {

constexpr int kRun = 512;  // the most elements in one call, whose buffers then stay in the L1 cache

// Returns a mask of the lowest `width` bits of every `period` bits.
constexpr uint64_t low_fields(int width, int period) {
  uint64_t mask = 0;
  for (int at = 0; at < 64; at += period) mask |= ((uint64_t{1} << width) - 1) << at;
  return mask;
}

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
    const int64_t words = ceil_div(count, 8);
    uint8_t narrow[kRun], joined[kRun];
    for (int64_t i = 0; i < 8 * words; ++i) narrow[i] = uint8_t(codes[i]);
    for (int64_t i = 0; i < words; ++i) {
      uint64_t eight = load<uint64_t>(narrow + 8 * i);
      FEWBITS_UNROLL for (int n = 1; n < 8; n *= 2) {
        eight = (eight & low_fields(n * Bits, 16 * n)) |
                (eight >> 8 * n & low_fields(n * Bits, 16 * n)) << n * Bits;
      }
      store(narrow + 8 * i, eight);
    }
    for (int64_t i = 0; i < words; ++i) store(joined + i * Bits, load<uint64_t>(narrow + 8 * i));
    __builtin_memcpy(packed, joined, bytes);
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
    const int64_t words = ceil_div(count, 8);
    uint8_t joined[kRun + 8], narrow[kRun];
    __builtin_memcpy(joined, packed, bytes);
    store(joined + bytes, uint64_t{0}), store(joined + min<int64_t>(bytes + 8, kRun), uint64_t{0});
    for (int64_t i = 0; i < words; ++i) store(narrow + 8 * i, load<uint64_t>(joined + i * Bits));
    for (int64_t i = 0; i < words; ++i) {
      uint64_t eight = load<uint64_t>(narrow + 8 * i);
      FEWBITS_UNROLL for (int n = 4; n > 0; n /= 2) {
        eight = (eight & low_fields(n * Bits, 16 * n)) |
                (eight >> n * Bits & low_fields(n * Bits, 16 * n)) << 8 * n;
      }
      store(narrow + 8 * i, eight);
    }
    for (int64_t i = 0; i < 8 * words; ++i) codes[i] = narrow[i];
  }
}

// The `codes` of pack and unpack need room up to the next multiple of 8.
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
