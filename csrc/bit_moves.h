// Moves bits within each of many records, which turns another program's layout into the packed one.
//
// A batch of records is transposed into planes, each of which holds one byte of every record. A
// move is then a shift and a mask of a whole plane, whatever the layout. Memory limits the speed,
// so this is compiled once, with the 16-byte vectors that every processor has.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime.h"

namespace fewbits {

class BitMoves {
 public:
  // A record of the source has `pieces` pieces, and the same piece of all records lies together.
  BitMoves(int64_t pieces, int64_t piece_bytes, int64_t target_bytes)
      : pieces_(pieces), piece_bytes_(piece_bytes), target_bytes_(target_bytes) {}

  // Adds a move of `width` bits. Positions count from the lowest bit of a record's first byte.
  void add(uint32_t from, uint32_t to, uint32_t width) {
    while (width > 0) {
      const uint32_t taken = std::min({width, 8 - from % 8, 8 - to % 8});
      const uint8_t mask = ((1 << taken) - 1) << to % 8;
      terms_.push_back({from / 8, to / 8, uint8_t(from % 8), uint8_t(to % 8), mask});
      first_ = std::min<int64_t>(first_, from / 8), end_ = std::max<int64_t>(end_, from / 8 + 1);
      from += taken, to += taken, width -= taken;
    }
  }

  // Writes each record as `flip` XOR the bits that were moved. Moves to one place are ORed.
  void run(const uint8_t* source, int64_t records, const uint8_t* flip, uint8_t* target,
           int threads) const {
    const int64_t source_bytes = pieces_ * piece_bytes_;
    threads = threads_for(records * target_bytes_, kGrain, threads);
    const Scratch scratch((source_bytes + target_bytes_) * sizeof(Plane), threads);
    parallel_for((records + kBatch - 1) / kBatch, threads, [&](int64_t begin, int64_t end, int id) {
      Plane *in = static_cast<Plane*>(scratch.slot(id)), *out = in + source_bytes;
      for (int64_t first = begin * kBatch; first < end * kBatch; first += kBatch) {
        const int count = int(std::min<int64_t>(kBatch, records - first));
        read(source + first * piece_bytes_, records * piece_bytes_, count, in);
        apply(in, flip, out);
        write(out, count, target + first * target_bytes_);
      }
    });
  }

 private:
  static constexpr int kVectors = 4, kBatch = 16 * kVectors;
  static constexpr int64_t kGrain = 1 << 17;
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using Words = uint64_t __attribute__((vector_size(16)));
  struct Plane {
    Bytes vectors[kVectors];
  };
  // The part of a move that stays within one byte at each end.
  struct Term {
    uint32_t from, to;
    uint8_t down, up, mask;
  };

  template <int Half>
  static Bytes zip(Bytes a, Bytes b) {
    constexpr int i = 8 * Half, j = i + 16;
#define FEWBITS_ZIP                                                                                \
  i, j, i + 1, j + 1, i + 2, j + 2, i + 3, j + 3, i + 4, j + 4, i + 5, j + 5, i + 6, j + 6, i + 7, \
      j + 7
#ifdef __clang__
    return __builtin_shufflevector(a, b, FEWBITS_ZIP);
#else
    return __builtin_shuffle(a, b, Bytes{FEWBITS_ZIP});
#endif
#undef FEWBITS_ZIP
  }

  // Transposes a matrix of `Rows` rows of bytes, which fills `Count` vectors. Each perfect shuffle
  // rotates every byte's index by one bit.
  template <int Rows, int Count>
  static void transpose(Bytes (&x)[Count]) {
    if constexpr (Rows > 1 && Count > 1) {
      Bytes y[Count];
      for (int i = 0; i < Count / 2; ++i) {
        y[2 * i] = zip<0>(x[i], x[i + Count / 2]), y[2 * i + 1] = zip<1>(x[i], x[i + Count / 2]);
      }
      for (int i = 0; i < Count; ++i) x[i] = y[i];
      transpose<Rows / 2>(x);
    }
  }

  // Covers the bytes from `at` to `end` with calls of body(at, width), for constant powers of two.
  template <int Width = 16, class Body>
  static void by_widths(int64_t at, int64_t end, const Body& body) {
    for (; at + Width <= end; at += Width) body(at, std::integral_constant<int, Width>{});
    if constexpr (Width > 1) by_widths<Width / 2>(at, end, body);
  }

  void read(const uint8_t* source, int64_t piece_stride, int count, Plane* planes) const {
    const int64_t size = piece_bytes_;
    for (int64_t piece = first_ / size; piece * size < end_; ++piece) {
      const uint8_t* from = source + piece * piece_stride;
      if (piece + 8 < pieces_) {  // Pieces lie too far apart for the processor to prefetch them.
        for (int64_t i = 0; i < count * size; i += 64)
          __builtin_prefetch(from + 8 * piece_stride + i);
      }
      const int64_t start = piece * size, end = std::min(size, end_ - start);
      by_widths(std::max<int64_t>(0, first_ - start), end, [&](int64_t at, auto constant) {
        constexpr int width = decltype(constant)::value;
        uint8_t rows[kBatch][width];
        if (count < kBatch) std::memset(rows, 0, sizeof rows);
        if (size == width) {
          std::memcpy(rows, from, count * width);
        } else {
          for (int i = 0; i < count; ++i) std::memcpy(rows[i], from + i * size + at, width);
        }
        for (int v = 0; v < kVectors; ++v) {
          Bytes x[width];
          std::memcpy(x, rows + 16 * v, sizeof x);
          transpose<16>(x);
          for (int i = 0; i < width; ++i) planes[start + at + i].vectors[v] = x[i];
        }
      });
    }
  }

  void apply(const Plane* in, const uint8_t* flip, Plane* out) const {
    std::memset(out, 0, target_bytes_ * sizeof(Plane));
    for (const Term term : terms_) {
      const uint64_t mask = term.mask * 0x0101010101010101u;
      for (int v = 0; v < kVectors; ++v) {
        const Words moved = Words(in[term.from].vectors[v]) >> term.down << term.up & mask;
        out[term.to].vectors[v] |= Bytes(moved);
      }
    }
    for (int64_t i = 0; i < target_bytes_; ++i) {
      if (const uint8_t bits = flip[i]) {
        for (Bytes& vector : out[i].vectors) vector ^= bits;
      }
    }
  }

  void write(const Plane* planes, int count, uint8_t* target) const {
    const int64_t size = target_bytes_;
    // Sixteen records at a time, since more long ones would evict each other from the cache.
    for (int v = 0; 16 * v < count; ++v, target += 16 * size) {
      const int rows = std::min(16, count - 16 * v);
      by_widths(0, size, [&](int64_t at, auto constant) {
        constexpr int width = decltype(constant)::value;
        Bytes x[width];
        for (int i = 0; i < width; ++i) x[i] = planes[at + i].vectors[v];
        transpose<width>(x);
        const auto* bytes = reinterpret_cast<const uint8_t*>(x);
        for (int i = 0; i < rows; ++i)
          std::memcpy(target + i * size + at, bytes + i * width, width);
      });
    }
  }

  int64_t pieces_, piece_bytes_, target_bytes_;
  int64_t first_ = INT64_MAX / 2, end_ = 0;  // the bytes of the source that some move reads
  std::vector<Term> terms_;
};

}  // namespace fewbits
