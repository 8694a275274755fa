// Attention over a quantized KV cache, with an online softmax. Each block of keys is dequantized
// once for all the query heads that share it.
#pragma once

#include "kernels/attention_row.h"
#include "kernels/panels.h"
#include "kernels/steps/pass.h"
#include "kernels/visibility.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kKeyBlock = 48;
constexpr int kQueryLanes = kPanels * kLanes;  // the queries that lie side by side in vector lanes
constexpr int kQueryTile = 64;                 // the queries that share one dequantization
constexpr float kMasked = -__builtin_inff();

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

class AttentionKernel {
 public:
  AttentionKernel(const Attend& attention, const Pass& pass)
      : a_(attention),
        pass_(pass.batch),
        buffers_(pass.buffers),
        context_(pass_.contexts[attention.context]),
        f_(table(0).pages[0]->format),
        dims_(attention.dims),
        heads_per_kv_(attention.heads / attention.kv_heads) {}

  void reserve(int threads, Workspace& workspace) const {
    const int64_t decode_size = heads_per_kv_ * (kRowBlock + kLanes + 1),
                  prefill_size = (2 * dims_ + 3) * kQueryTile + kKeyBlock * kQueryLanes;
    const int64_t own = max(decode_size, pass_.decode_rows < pass_.rows ? prefill_size : 0);
    workspace.include(pass_.decode_rows * a_.heads * threads * (dims_ + 2) * sizeof(float),
                      (kKeyBlock * 2 * dims_ + own) * sizeof(float));
  }

  void run(Team& team, Memory memory) const {
    const bool attends = a_.queries.buffer >= 0, has_prompts = pass_.decode_rows < pass_.rows;
    // If the heads do not divide evenly among the threads, each is split along its keys. Splits
    // change the rounding, so an invariant pass splits every token as one alone would be.
    const int64_t heads = a_.kv_heads * (pass_.is_batch_invariant ? 1 : pass_.decode_rows);
    const int splits = heads % team.size == 0 || heads >= 4 * team.size ? 1 : team.size;
    // A token needs the keys of those before it in its span, so one thread must take them all.
    const bool is_in_order = pass_.rows == pass_.span_count || a_.kv_heads % team.size == 0;
    const bool is_one_phase = attends && !has_prompts && splits == 1 && is_in_order;
    if (!is_one_phase) {
      // In decode, heads are dealt out singly, so that every thread gets some.
      const int each = has_prompts ? a_.kv_heads : 1, pieces = a_.kv_heads / each;
      share_evenly(team, pass_.rows * pieces, [&](int64_t i) {
        const int first = int(uint32_t(i) % pieces);
        prepare(uint32_t(i) / pieces, first, first + each);
      });
    }
    if (attends && has_prompts) attend_prompts(team, reinterpret_cast<float*>(memory.own));
    if (attends && pass_.decode_rows > 0) attend_tokens(team, memory, splits, is_one_phase);
  }

 private:
  void attend_prompts(Team& team, float* work) const {
    const auto tiles_of = [&](int64_t span) {
      return ceil_div(pass_.spans[span].tokens * heads_per_kv_, kQueryTile);
    };
    int64_t tasks = 0, span = pass_.decode_spans, before = 0;
    for (int64_t i = span; i < pass_.span_count; ++i) tasks += a_.kv_heads * tiles_of(i);
    team.share(tasks, [&](int64_t task) {
      // A thread's tasks only ever rise.
      while (task - before >= a_.kv_heads * tiles_of(span))
        before += a_.kv_heads * tiles_of(span++);
      // A head's tiles follow one another, so its keys stay in the cache. The longest go first.
      const int64_t tiles = tiles_of(span), own = task - before;
      attend_prefill(span, int(own / tiles), (tiles - 1 - own % tiles) * kQueryTile, work);
    });
  }

  void attend_tokens(Team& team, Memory memory, int splits, bool is_one_phase) const {
    float *work = reinterpret_cast<float*>(memory.own),
          *partials = reinterpret_cast<float*>(memory.shared);
    const int64_t all_heads = pass_.decode_rows * a_.kv_heads;
    share_evenly(team, all_heads * splits, [&](int64_t piece) {
      // A KV head's tokens follow one another, so those of one span find its keys in the L2 cache.
      const auto count = uint32_t(pass_.decode_rows), part = uint32_t(piece) / count;
      const int64_t row = uint32_t(piece) % count;
      const int kv_head = int(part / splits);
      if (is_one_phase) prepare(row, kv_head, kv_head + 1);
      attend_decode(row, kv_head, int(part % splits), splits, work, partials);
      if (is_one_phase) merge(row * a_.kv_heads + kv_head, splits, partials);
    });
    if (!is_one_phase)
      share_evenly(team, all_heads, [&](int64_t head) { merge(head, splits, partials); });
  }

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

  // Stores one token's keys and values for some KV heads in the cache, and gives the queries that
  // share them the same rotary embedding and Hadamard rotation.
  void prepare(int64_t row, int first, int end) const {
    for (int h = first * heads_per_kv_; h < end * heads_per_kv_; ++h) {
      float* x = query(row, h);
      read_head(a_.queries, a_.query_norm, row, h, x);
      rotate(x, row);
      hadamard(x, dims_, f_.rotation);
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

  // Calls body(first head, Constant<heads>) on sets that cover the query heads of one KV head.
  template <class Body>
  FEWBITS_INLINE void for_each_head_set(const Body& body) const {
    for (int first = 0; first < heads_per_kv_;) {
      const int left = heads_per_kv_ - first, heads = left == 4 ? 2 : min(left, kMaxHeadsAtOnce);
      with_constant<1, kMaxHeadsAtOnce>(
          heads, [&](auto count) FEWBITS_INLINE_LAMBDA { body(first, count); });
      first += heads;
    }
  }

  // Attends from one new token to one split of the keys. For each query head, it writes the
  // weighted sum of values, the maximum score and the sum of weights to `partials`.
  void attend_decode(int64_t row, int kv_head, int split, int splits, float* work,
                     float* partials) const {
    const int64_t span = pass_.span_of_row[row], token = row - pass_.spans[span].first_row;
    const int64_t first_head = kv_head * heads_per_kv_, stride = splits * (dims_ + 2);
    const VisibleKeys seen(a_, context_, span, pass_.spans[span], token);
    const int64_t count = seen.end - seen.first, begin = seen.first + count * split / splits,
                  end = seen.first + count * (split + 1) / splits;
    const float* queries = query(row, first_head);
    float* results = partials + (row * a_.heads + first_head) * stride + split * (dims_ + 2);
    auto* scores = reinterpret_cast<float (*)[kRowBlock]>(work + kRowBlock * dims_);
    F32* totals = reinterpret_cast<F32*>(scores + heads_per_kv_);
    float* rescale = reinterpret_cast<float*>(totals + heads_per_kv_);
    for (int h = 0; h < heads_per_kv_; ++h) {
      __builtin_memset(results + h * stride, 0, dims_ * sizeof(float));
      results[h * stride + dims_] = kLowest, totals[h] = F32{};
      if (a_.sinks && split == 0)
        results[h * stride + dims_] = max(kLowest, a_.sinks[first_head + h]), totals[h][0] = 1;
    }

    const PagedHead head = cached(span, kv_head);
    for (int64_t first = begin; first < end;) {
      const PagedHead::Block now = head.block<kRowBlock>(first, end);
      const PagedHead::Block next = head.block<kRowBlock>(min(first + now.count, end - 1), end);
      const CacheRows &keys = now.keys, &values = now.values;
      const int count = now.count;
      const int64_t at = now.row;
      ReadAhead ahead{next.keys.codes, next.values.codes, next.row * keys.code_bytes};
      with_row_block(f_, keys, at, count, work, [&](const auto& block) FEWBITS_INLINE_LAMBDA {
        for_each_head_set([&](int h, auto heads) FEWBITS_INLINE_LAMBDA {
          score_rows<heads.value>(block, queries + h * dims_, scores + h, ahead,
                                  h == 0 ? keys.code_bytes : 0);
        });
      });
      for (int h = 0; h < heads_per_kv_; ++h) {
        float* row = scores[h];
        for (int i = 0; a_.soft_cap != 0 && i < count; i += kLanes)
          store(row + i, capped(load<F32>(row + i)));
        if (context_.bias.data) {
          const float* added = bias(span, first_head + h, token, first);
          for (int i = 0; i < count; ++i) row[i] += added[i];
        }
        for (int i = count; i < kRowBlock; ++i) row[i] = kMasked;
        for (int i = 0; seen.mask && i < count; ++i)
          row[i] = seen.is_in_gap(first + i) ? kMasked : row[i];
        rescale[h] = update_softmax(scores[h], results[h * stride + dims_], totals[h]);
      }
      with_row_block(f_, values, at, count, work, [&](const auto& block) FEWBITS_INLINE_LAMBDA {
        for_each_head_set([&](int h, auto heads) FEWBITS_INLINE_LAMBDA {
          add_rows<heads.value>(block, scores + h, rescale + h, results + h * stride, stride);
        });
      });
      first += count;
    }
    for (int h = 0; h < heads_per_kv_; ++h) results[h * stride + dims_ + 1] = add_lanes(totals[h]);
  }

  // Turns a block's scores into softmax weights. Returns the factor that rescales the earlier sums.
  static FEWBITS_INLINE float update_softmax(float* scores, float& max_score, F32& total) {
    F32 max_scores = splat(max_score);
    FEWBITS_UNROLL for (int i = 0; i < kRowBlock; i += kLanes) max_scores =
        max(load<F32>(scores + i), max_scores);
    float rescale = 1;
    if (add_lanes(max_scores > max_score ? splat(1.f) : F32{}) > 0) {
      const float before = max_score;
      for (int i = 0; i < kLanes; ++i) max_score = max(max_score, max_scores[i]);
      rescale = exp(splat(before - max_score))[0];
    }
    total *= rescale;
    FEWBITS_UNROLL for (int i = 0; i < kRowBlock; i += kLanes) {
      const F32 weights = exp(load<F32>(scores + i) - max_score);
      store(scores + i, weights), total += weights;
    }
    return rescale;
  }

  // Combines the partial results of a head's splits.
  void merge(int64_t head, int splits, const float* partials) const {
    const int dims = dims_;
    for (int64_t h = head * heads_per_kv_; h < (head + 1) * heads_per_kv_; ++h) {
      const float* pieces = partials + h * splits * (dims + 2);
      float* __restrict result = query(0, h);
      float max_score = kLowest, total = 0;
      for (int c = 0; c < splits; ++c) max_score = max(max_score, pieces[c * (dims + 2) + dims]);
      for (int i = 0; i < dims; ++i) result[i] = 0;
      for (int c = 0; c < splits; ++c, pieces += dims + 2) {
        const float weight = exp(splat(pieces[dims] - max_score))[0];
        total += weight * pieces[dims + 1];
        for (int i = 0; i < dims; ++i) result[i] += weight * pieces[i];
      }
      finish(result, total);
    }
  }

  // Normalizes a result and undoes its Hadamard rotation. A query that sees no key, such as a
  // padding token, gives zeros.
  void finish(float* result, float total) const {
    const float gain = total == 0 ? 0 : 1 / total;
    for (int i = 0; i < dims_; i += kLanes) store(result + i, load<F32>(result + i) * gain);
    hadamard(result, dims_, f_.rotation);
  }

  // The online softmax of kQueryLanes queries.
  struct Queries {
    F32 *lanes, *sums;  // [dimension][panel]
    F32 max_score[kPanels], total[kPanels];
    VisibleKeys seen[kQueryLanes];
    I32 first_key[kPanels], key_count[kPanels];  // the same, in vectors
    // Some query sees keys from `first` up to `end`, and all see those of the common range.
    int64_t first, end, common_first, common_end;
    bool has_gaps;
    int64_t span;
    int32_t head[kQueryLanes], token[kQueryLanes];
  };

  // Applies the soft cap, the bias and the mask to the scores of `count` keys from `first` on.
  FEWBITS_INLINE void adjust(const Queries& q, int64_t first, int count, F32* scores) const {
    for (int i = 0; a_.soft_cap != 0 && i < count * kPanels; ++i) scores[i] = capped(scores[i]);
    for (int lane = 0; (q.has_gaps || context_.bias.data) && lane < kQueryLanes; ++lane) {
      const VisibleKeys& seen = q.seen[lane];
      const int64_t begin = max(first, seen.first), end = min(first + count, seen.end);
      if (begin >= end) continue;
      const float* added =
          context_.bias.data ? bias(q.span, q.head[lane], q.token[lane], begin) : nullptr;
      for (int64_t key = begin; key < end; ++key) {
        float& score = reinterpret_cast<float*>(scores)[(key - first) * kQueryLanes + lane];
        score = seen.is_in_gap(key) ? kMasked : added ? score + added[key - begin] : score;
      }
    }
    if (first >= q.common_first && first + count <= q.common_end) return;
    for (int k = 0; k < count; ++k) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        const auto is_seen = U32(int32_t(first + k) - q.first_key[p]) < U32(q.key_count[p]);
        scores[k * kPanels + p] = is_seen ? scores[k * kPanels + p] : splat(kMasked);
      }
    }
  }

  __attribute__((noinline)) void add_block(Queries& q, int64_t first, int count, const float* keys,
                                           const float* values, F32* scores) const {
    multiply_panels(keys, count, dims_, dims_, 1, q.lanes, nullptr, scores);
    adjust(q, first, count, scores);
    F32 rescale[kPanels], max_score[kPanels], total[kPanels] = {};
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) max_score[p] = q.max_score[p];
    for (int k = 0; k < count; ++k) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        max_score[p] = max(max_score[p], scores[k * kPanels + p]);
      }
    }
    for (int k = 0; k < count; ++k) {
      FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
        total[p] += scores[k * kPanels + p] = exp(scores[k * kPanels + p] - max_score[p]);
      }
    }
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      rescale[p] = exp(q.max_score[p] - max_score[p]);
      q.max_score[p] = max_score[p], q.total[p] = fma(q.total[p], rescale[p], total[p]);
    }
    multiply_panels(values, dims_, 1, count, dims_, scores, rescale, q.sums);
  }

  // Puts `count` queries of a KV head in the lanes. The last one fills any lanes that are left.
  void load_queries(Queries& q, int64_t span, int kv_head, int64_t first_query, int count) const {
    const int32_t first_head = kv_head * heads_per_kv_;
    q.span = span, q.has_gaps = false;
    q.first = q.common_end = INT64_MAX, q.end = q.common_first = 0;
    for (int lane = 0; lane < kQueryLanes; ++lane) {
      const int32_t index = int32_t(first_query + min(lane, count - 1));
      const int32_t token = q.token[lane] = index / heads_per_kv_;
      q.head[lane] = first_head + index % heads_per_kv_;
      const VisibleKeys& seen = q.seen[lane] =
          lane > 0 && token == q.token[lane - 1]
              ? q.seen[lane - 1]
              : VisibleKeys(a_, context_, span, pass_.spans[span], token);
      const int p = lane / kLanes, l = lane % kLanes;
      q.max_score[p][l] = a_.sinks ? max(kLowest, a_.sinks[q.head[lane]]) : kLowest;
      q.total[p][l] = a_.sinks ? 1 : 0;
      q.first_key[p][l] = int32_t(seen.first), q.key_count[p][l] = int32_t(seen.end - seen.first);
      q.common_first = max(q.common_first, seen.first), q.common_end = min(q.common_end, seen.end);
      if (seen.first < seen.end) q.first = min(q.first, seen.first), q.end = max(q.end, seen.end);
      q.has_gaps |= seen.mask != nullptr;
    }
    for (int p = 0; p < kPanels; ++p) {
      for (int dim = 0; dim < dims_; dim += kLanes) {
        F32 square[kLanes];
        FEWBITS_UNROLL for (int l = 0; l < kLanes; ++l) {
          square[l] = load<F32>(query_in(q, p * kLanes + l) + dim);
        }
        transpose(square);
        FEWBITS_UNROLL for (int l = 0; l < kLanes; ++l) {
          q.lanes[(dim + l) * kPanels + p] = square[l], q.sums[(dim + l) * kPanels + p] = F32{};
        }
      }
    }
  }

  float* query_in(const Queries& q, int lane) const {
    return query(pass_.spans[q.span].first_row + q.token[lane], q.head[lane]);
  }

  void store_results(const Queries& q, int count) const {
    for (int p = 0; p * kLanes < count; ++p) {
      for (int dim = 0; dim < dims_; dim += kLanes) {
        F32 square[kLanes];
        FEWBITS_UNROLL for (int l = 0; l < kLanes; ++l) square[l] = q.sums[(dim + l) * kPanels + p];
        transpose(square);
        for (int l = 0; l < min(kLanes, count - p * kLanes); ++l)
          store(query_in(q, p * kLanes + l) + dim, square[l]);
      }
    }
    for (int lane = 0; lane < count; ++lane)
      finish(query_in(q, lane), q.total[lane / kLanes][lane % kLanes]);
  }

  // Attends from a tile of the queries that share one KV head. Each vector lane holds one query.
  void attend_prefill(int64_t span, int kv_head, int64_t first_query, float* work) const {
    const int count =
        int(min<int64_t>(kQueryTile, pass_.spans[span].tokens * heads_per_kv_ - first_query));
    const int sets = int(ceil_div(count, kQueryLanes)), dims = dims_;
    const auto size_of = [&](int set) { return min(kQueryLanes, count - set * kQueryLanes); };
    F32* scores = reinterpret_cast<F32*>(work + 2 * kKeyBlock * dims);
    Queries queries[kQueryTile / kQueryLanes];
    int64_t first = INT64_MAX, end = 0;
    for (int s = 0; s < sets; ++s) {
      Queries& q = queries[s];
      q.lanes = scores + (kKeyBlock + 2 * s * dims) * kPanels, q.sums = q.lanes + dims * kPanels;
      load_queries(q, span, kv_head, first_query + s * kQueryLanes, size_of(s));
      first = min(first, q.first), end = max(end, q.end);
    }

    const PagedHead head = cached(span, kv_head);
    while (first < end) {
      const PagedHead::Block block = head.block<kKeyBlock>(first, end);
      const int height = block.count;
      const float* keys = read_rows(f_, block.keys, block.row, height, work);
      const float* values =
          block.values.codes == block.keys.codes
              ? keys
              : read_rows(f_, block.values, block.row, height, work + kKeyBlock * dims);
      for (int s = 0; s < sets; ++s) {
        Queries& q = queries[s];
        if (first >= q.end || first + height <= q.first) continue;
        add_block(q, first, int(min<int64_t>(height, q.end - first)), keys, values, scores);
      }
      first += height;
    }
    for (int s = 0; s < sets; ++s) store_results(queries[s], size_of(s));
  }

  static constexpr float kLowest = -__FLT_MAX__;
  const Attend& a_;
  const ForwardPass& pass_;
  const Buffers& buffers_;
  const Context& context_;
  const CacheFormat& f_;
  const int dims_, heads_per_kv_;
};

inline void reserve(const Attend& a, const Pass& pass, Workspace& workspace) {
  AttentionKernel(a, pass).reserve(pass.threads, workspace);
}

inline void run(const Attend& a, const Pass& pass, Team& team, Memory memory) {
  AttentionKernel(a, pass).run(team, memory);
}

}  // namespace fewbits::FEWBITS_ISA
