// What attention's kernels for prompts and for single tokens share: where the heads lie, and how
// they are prepared.
#pragma once

#include "kernels/attention/visibility.h"
#include "kernels/cache.h"
#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

constexpr float kMasked = -__builtin_inff(), kLowest = -__FLT_MAX__;

// One KV head's keys and values in a sequence's pages.
class PagedHead {
 public:
  struct Block {
    CacheRows keys, values;
    int64_t row;  // of its first token
    int count;
  };

  PagedHead(const PageTable& table, int64_t slot, int64_t kv_head)
      : table_(table), page_(*table.pages[0]), head_(slot * page_.heads + kv_head) {}

  // Returns tokens from `first` on, up to `end`. A block ends at a multiple of `Size`, so that
  // rounding does not depend on where a query's work began, and it never leaves a page.
  template <int Size>
  FEWBITS_INLINE Block block(int64_t first, int64_t end) const {
    // A 64-bit division takes older processors as long as a key's whole product.
    const auto index = uint32_t(first) / uint32_t(page_.tokens);
    const int64_t row = first - index * page_.tokens;
    const Page& page = table_.is_ring ? page_ : *table_.pages[index - table_.first];
    const auto rows = [&](int64_t head) {
      return CacheRows(page_.format, page.codes, page.scales, head * page_.tokens);
    };
    const int64_t count =
        min(min<int64_t>(Size - uint32_t(first) % Size, end - first), page_.tokens - row);
    return {rows(head_), rows(head_ + page_.has_values * page_.slots * page_.heads), row,
            int(count)};
  }

 private:
  const PageTable& table_;
  const Page& page_;
  const int64_t head_;
};

class AttentionHeads {
 public:
  AttentionHeads(const Attend& attention, const Pass& pass)
      : a_(attention),
        pass_(pass.batch),
        buffers_(pass.buffers),
        context_(pass_.contexts[attention.context]),
        f_(table(0).pages[0]->format),
        dims_(attention.dims),
        heads_per_kv_(attention.heads / attention.kv_heads) {}

  // Stores one token's keys and values for some KV heads in the cache, and gives the queries that
  // share them the same rotary embedding and Hadamard rotation.
  void prepare(int64_t row, int first, int end) const {
    for (int h = first * heads_per_kv_; h < end * heads_per_kv_; ++h) {
      float* x = query(row, h);
      read_head(a_.queries, a_.query_norm, row, h, x);
      rotate(x, row);
      spread_outliers(f_, x);
      for (int i = 0, dims = dims_; i < dims; i += kLanes)
        store(x + i, load<F32>(x + i) * a_.scale);
    }
    if (a_.keys.buffer < 0) return;
    const int64_t span = pass_.span_of_row[row];
    const auto& s = pass_.spans[span];
    const int64_t token = context_.lengths[span] - s.tokens + row - s.first_row;
    alignas(64) float x[kLongestHead];
    for (int h = first; h < end; ++h) {
      const PagedHead::Block place = cached(span, h).block<1>(token, token + 1);
      read_head(a_.keys, a_.key_norm, row, h, x);
      rotate(x, row);
      write_row(f_, x, place.keys, place.row);
      if (a_.values.buffer < 0) continue;
      read_head(a_.values, a_.value_norm, row, h, x);
      write_row(f_, x, place.values, place.row);
    }
  }

 protected:
  const PageTable& table(int64_t span) const {
    return pass_.tables[pass_.spans[span].first_table + pass_.places[a_.layer].table];
  }
  PagedHead cached(int64_t span, int kv_head) const {
    return {table(span), pass_.spans[span].slot + pass_.places[a_.layer].slot, kv_head};
  }
  // A query is prepared in the place that its result then takes.
  float* query(int64_t row, int64_t head) const {
    return buffers_.row(a_.output, row) + head * dims_;
  }
  // Returns the bias of a query's score with one of its visible keys, which the later keys' follow.
  const float* bias(int64_t span, int64_t head, int64_t token, int64_t key) const {
    const auto& b = context_.bias;
    return b.data + span * b.span_stride + head * b.head_stride + token * b.token_stride +
           (b.width - context_.lengths[span] + key);
  }
  FEWBITS_INLINE F32 capped(F32 scores) const {
    return a_.soft_cap * tanh(scores * (1 / a_.soft_cap));
  }

  void read_head(const Operand& from, const Norm& norm, int64_t row, int head, float* to) const {
    const float* x = buffers_.piece(from, row, head);
    if (norm.kind != Norm::Kind::none) return normalize(x, dims_, norm, to);
    for (int i = 0, dims = dims_; i < dims; i += kLanes) store(to + i, load<F32>(x + i));
  }

  void rotate(float* __restrict x, int64_t row) const {
    if (!a_.is_rotary) return;
    const auto& r = context_.rotary;
    const int64_t at = uint32_t(row) % uint32_t(r.rows) * r.stride;
    const float* __restrict cos = r.cos + at, * __restrict sin = r.sin + at;
    const int half = r.pairs;
    float copy[kLongestHead];
    if (a_.pairing != Pairing::halves) {
      __builtin_memcpy(copy, x, 2 * half * sizeof(float));
      for (int i = 0; i < half; ++i) x[i] = copy[2 * i], x[half + i] = copy[2 * i + 1];
    }
    for (int i = 0; i < half; ++i) {
      const float first = x[i], second = x[half + i];
      x[i] = first * cos[i] - second * sin[i], x[half + i] = second * cos[i] + first * sin[i];
    }
    if (a_.pairing != Pairing::neighbours) return;
    __builtin_memcpy(copy, x, 2 * half * sizeof(float));
    for (int i = 0; i < half; ++i) x[2 * i] = copy[i], x[2 * i + 1] = copy[half + i];
  }

  // Normalizes a result and undoes its Hadamard rotation. A query that sees no key, such as a
  // padding token, gives zeros.
  void finish(float* result, float total) const {
    const float gain = total == 0 ? 0 : 1 / total;
    for (int i = 0; i < dims_; i += kLanes) store(result + i, load<F32>(result + i) * gain);
    spread_outliers(f_, result);
  }

  const Attend& a_;
  const ForwardPass& pass_;
  const Buffers& buffers_;
  const Context& context_;
  const CacheFormat& f_;
  const int dims_, heads_per_kv_;
};

}  // namespace fewbits::FEWBITS_ISA
