// The tiled layout, in which the linear kernels read a weight. Its terms:
//   panel  kLanes consecutive rows, one in each lane of a vector
//   strip  two panels, whose rows are interleaved in memory
//   chunk  kChunk consecutive columns
//   quad   four consecutive columns, whose codes take one byte each of a 32-bit lane
// Each lane computes one output, so no sum crosses lanes, and a kernel reads memory as one stream,
// which hardware prefetches best. Rows are padded to a whole strip, and codes to a whole chunk.
//
// Floats of 8 bits or more, float scales and zero points are tiled by columns: the strip's codes of
// column 0, then those of column 1, and so on.
// All other weights are tiled by quads: a chunk of a row is `bits` 32-bit words, each beside the
// same word of the strip's other rows. Codes are cut into fields of 8, 4, 2 or 1 bits, so that a
// shift and a mask of a word give one field of a whole quad.
// Integer scales and offsets are tiled by octets, which are eight consecutive groups. An octet of a
// row is `bits` bytes, each beside the same byte of the strip's other rows. It is cut into the same
// fields as a chunk, with one group in place of each quad. Rows are padded to a whole octet.
//
// Signed integers are stored with half their range added, because the dot-product instructions
// take one unsigned operand.
#pragma once

#include "kernels/elementwise.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kQuads = kChunk / 4;
constexpr int kOctet = kQuads;
constexpr int kPanels = 2;
constexpr int kStripRows = kPanels * kLanes;
constexpr int kWordStride = kStripRows * 4;  // in bytes, from one word of a row to its next

struct Tiling {
  Tiling(int64_t cols, const Element& e, Part part)
      : by_quads(part == Part::codes && (e.kind != Kind::floating || e.bits < 8)),
        by_octets(part == Part::integer_scales),
        bits(by_quads || by_octets ? e.bits : max(e.bits, 8)),
        offset(e.kind == Kind::integer && e.is_signed ? 1 << (e.bits - 1) : 0),
        padded_cols(part == Part::codes ? ceil_div(cols, kChunk) * kChunk
                    : by_octets         ? ceil_div(cols, kOctet) * kOctet
                                        : cols),
        strip_bytes(padded_cols * bits / 8 * kStripRows) {}
  bool by_quads, by_octets;
  int bits;
  uint32_t offset;
  int64_t padded_cols, strip_bytes;
};

// The position of one bit field of one quad. Wider fields hold a code's lower bits and come first.
// Two neighbouring quads have the same place in the two nibbles of a byte, so that a trellis is
// decoded for both at once.
struct Field {
  constexpr Field(int bits, int width, int quad)
      : low_bit(bits & ~(2 * width - 1)),
        word(low_bit + quad / (8 / width)),
        shift(width == 8 ? 0 : quad % 2 * 4 + quad / 2 * width % 4),
        mask(0x01010101u * ((1 << width) - 1)) {}
  int low_bit, word, shift;
  uint32_t mask;
};

// Returns a quad of codes, one per byte. Word is U32 to read a panel, or uint32_t to read one row.
template <int Bits, class Word = U32>
FEWBITS_INLINE Word read_quad(const uint8_t* chunk, int quad) {
  Word codes = {};
  FEWBITS_UNROLL for (int width = 8; width > 0; width /= 2) {
    if (!(Bits & width)) continue;
    const Field field(Bits, width, quad);
    const Word word = load<Word>(chunk + field.word * kWordStride);
    codes |= (word >> field.shift & field.mask) << field.low_bit;
  }
  return codes;
}

template <int Bits>
void write_quads(const uint32_t* codes, int count, uint8_t* chunk) {
  uint8_t bytes[kRun];
  for (int i = 0; i < count; ++i) bytes[i] = uint8_t(codes[i]);
  for (int col = 0; col < count; col += kChunk, chunk += Bits * kWordStride) {
    uint32_t words[Bits] = {};
    FEWBITS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const uint32_t four = load<uint32_t>(bytes + col + 4 * quad);
      FEWBITS_UNROLL for (int width = 8; width > 0; width /= 2) {
        if (!(Bits & width)) continue;
        const Field field(Bits, width, quad);
        words[field.word] |= (four >> field.low_bit & field.mask) << field.shift;
      }
    }
    for (int i = 0; i < Bits; ++i) store(chunk + i * kWordStride, words[i]);
  }
}

template <int Bits>
void read_quads(const uint8_t* chunk, int count, uint32_t* codes) {
  uint8_t bytes[kRun];
  for (int col = 0; col < count; col += kChunk, chunk += Bits * kWordStride) {
    FEWBITS_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      store(bytes + col + 4 * quad, read_quad<Bits, uint32_t>(chunk, quad));
    }
  }
  for (int i = 0; i < count; ++i) codes[i] = bytes[i];
}

// Returns one group's codes, one per byte. Word is uint8_t to read one row, or a vector for a
// strip.
template <int Bits, class Word>
FEWBITS_INLINE Word read_octet(const uint8_t* octet, int group) {
  Word codes = {};
  FEWBITS_UNROLL for (int width = 8; width > 0; width /= 2) {
    if (!(Bits & width)) continue;
    const Field field(Bits, width, group);
    const Word word = load<Word>(octet + field.word * kStripRows);
    codes |= (word >> field.shift & field.mask) << field.low_bit;
  }
  return codes;
}

template <int Bits>
void write_octets(const uint32_t* codes, int count, uint8_t* octet) {
  for (int first = 0; first < count; first += kOctet, octet += Bits * kStripRows) {
    uint32_t bytes[Bits] = {};
    FEWBITS_UNROLL for (int group = 0; group < kOctet; ++group) {
      FEWBITS_UNROLL for (int width = 8; width > 0; width /= 2) {
        if (!(Bits & width)) continue;
        const Field field(Bits, width, group);
        bytes[field.word] |= (codes[first + group] >> field.low_bit & field.mask) << field.shift;
      }
    }
    for (int i = 0; i < Bits; ++i) octet[i * kStripRows] = uint8_t(bytes[i]);
  }
}

template <int Bits>
void read_octets(const uint8_t* octet, int count, uint32_t* codes) {
  _Pragma("GCC unroll 1") for (int first = 0; first < count; first += kOctet) {
    FEWBITS_UNROLL for (int i = 0; i < kOctet; ++i) codes[first + i] =
        read_octet<Bits, uint8_t>(octet, i);
    octet += Bits * kStripRows;
  }
}

// Returns the byte offset of a row's codes from `col` on, which must be a multiple of kChunk.
inline int64_t tiled_offset(const Tiling& t, int64_t row, int64_t col) {
  const int lane_bytes = t.by_quads ? 4 : t.by_octets ? 1 : t.bits / 8;
  return row / kStripRows * t.strip_bytes + col * t.bits / 8 * kStripRows +
         row % kStripRows * lane_bytes;
}

template <class Body>
FEWBITS_INLINE void with_unsigned(int bits, const Body& body) {
  bits == 8 ? body(uint8_t{}) : bits == 16 ? body(uint16_t{}) : body(uint32_t{});
}

inline int64_t tiled_bytes(Shape shape, const Element& e, Part part) {
  return ceil_div(shape.rows, kStripRows) * Tiling(shape.cols, e, part).strip_bytes;
}

// Tiles a row of whole chunks of 4 or 8 bits, where each packed word becomes one tiled word. This
// is most of the work of loading a usual model, so it unpacks nothing.
template <int Bits>
void tile_words(const uint8_t* packed, int64_t words, uint32_t offset, uint8_t* tiled) {
  const uint32_t flip = offset * uint32_t(low_fields(1, Bits));
  for (int64_t first = 0; first < words; first += kRun) {
    const int count = int(min<int64_t>(kRun, words - first));
    uint32_t run[kRun];
    for (int i = 0; i < count; ++i) {
      uint32_t word = load<uint32_t>(packed + 4 * (first + i)) ^ flip;
      if constexpr (Bits == 4) {  // Two swaps interleave the nibbles of the word's halves.
        uint32_t change = (word ^ word >> 8) & 0x0000ff00u;
        word ^= change | change << 8;
        change = (word ^ word >> 4) & 0x00f000f0u;
        word ^= change | change << 4;
      }
      run[i] = word;
    }
    for (int i = 0; i < count; ++i) store(tiled + (first + i) * kWordStride, run[i]);
  }
}

// Converts a matrix from the packed layout to the tiled one.
inline void tile(const uint8_t* packed, Shape shape, const Element& e, Part part, uint8_t* tiled,
                 int threads) {
  const Tiling t(shape.cols, e, part);
  const int64_t row_bytes = packed_bytes(shape.cols, e.bits);
  const bool by_words = t.by_quads && t.bits % 4 == 0 && shape.cols == t.padded_cols;
  threads = threads_for(shape.rows * shape.cols, kElementwiseGrain, threads);
  parallel_for(ceil_div(shape.rows, kStripRows), threads, [&](int64_t begin, int64_t end, int) {
    alignas(64) uint32_t codes[kRun];
    for (int64_t row = begin * kStripRows; row < end * kStripRows; ++row) {
      if (by_words && row < shape.rows) {
        const auto tile_row = t.bits == 4 ? tile_words<4> : tile_words<8>;
        tile_row(packed + row * row_bytes, row_bytes / 4, t.offset,
                 tiled + tiled_offset(t, row, 0));
        continue;
      }
      for (int64_t col = 0; col < shape.cols; col += kRun) {
        const int count = int(min<int64_t>(kRun, t.padded_cols - col));
        const int real = row < shape.rows ? int(min<int64_t>(kRun, shape.cols - col)) : 0;
        if (real) unpack(packed + row * row_bytes + col * e.bits / 8, real, e.bits, codes);
        for (int i = 0; i < real; ++i) codes[i] ^= t.offset;
        for (int i = real; i < count; ++i) codes[i] = 0;
        uint8_t* to = tiled + tiled_offset(t, row, col);
        if (t.by_quads) {
          with_constant<1, 8>(t.bits, [&](auto b) { write_quads<b.value>(codes, count, to); });
        } else if (t.by_octets) {
          with_constant<4, 8>(t.bits, [&](auto b) { write_octets<b.value>(codes, count, to); });
        } else {
          with_unsigned(t.bits, [&](auto unit) {
            for (int i = 0; i < count; ++i)
              store(to + i * kStripRows * sizeof unit, unit = codes[i]);
          });
        }
      }
    }
  });
}

// Converts the chosen rows from the tiled layout to the packed one.
inline void untile(const uint8_t* tiled, Shape shape, const Element& e, Part part,
                   const int64_t* rows, int64_t row_count, uint8_t* packed, int threads) {
  const Tiling t(shape.cols, e, part);
  const int64_t row_bytes = packed_bytes(shape.cols, e.bits);
  for_each_run({row_count, shape.cols}, threads, [&](int64_t row, int64_t col, int count) {
    alignas(64) uint32_t codes[kRun];
    const uint8_t* from = tiled + tiled_offset(t, rows[row], col);
    if (t.by_quads) {
      with_constant<1, 8>(t.bits, [&](auto b) { read_quads<b.value>(from, count, codes); });
    } else if (t.by_octets) {
      with_constant<4, 8>(t.bits, [&](auto b) { read_octets<b.value>(from, count, codes); });
    } else {
      with_unsigned(t.bits, [&](auto unit) {
        for (int i = 0; i < count; ++i) {
          codes[i] = load<decltype(unit)>(from + i * kStripRows * sizeof unit);
        }
      });
    }
    for (int i = 0; i < count; ++i) codes[i] ^= t.offset;
    pack(codes, count, e.bits, packed + row * row_bytes + col * e.bits / 8);
  });
}

}  // namespace fewbits::FEWBITS_ISA
