// Attention over a quantized KV cache, with an online softmax. Each block of keys is dequantized
// once for all the query heads that share it.
#pragma once

#include "kernels/attention_row.h"
#include "kernels/rows.h"
#include "kernels/visibility.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kKeyBlock = 48;
constexpr int kQueryLanes = kPanels * kLanes;  // the queries that lie side by side in vector lanes
constexpr int kQueryTile = 64;                 // the queries that share one dequantization
constexpr float kMasked = -__builtin_inff();

class AttentionKernel {
 public:
  AttentionKernel(const Attention& attention, const ForwardPass& pass, const Buffers& buffers)
      : a_(attention),
        pass_(pass),
        buffers_(buffers),
        context_(pass.contexts[attention.context]),
        f_(layer(0).format),
        dims_(attention.dims),
        heads_per_kv_(attention.heads / attention.kv_heads),
        all_heads_(pass.sequences * attention.kv_heads) {}

  void reserve(int threads, Workspace& workspace) const {
    const int64_t decode_size = heads_per_kv_ * (kRowBlock + kLanes + 1),
                  prefill_size = (2 * dims_ + 3) * kQueryTile + kKeyBlock * kQueryLanes;
    workspace.include(
        pass_.sequences * a_.heads * threads * (dims_ + 2) * sizeof(float),
        (kKeyBlock * 2 * dims_ + (pass_.tokens == 1 ? decode_size : prefill_size)) * sizeof(float));
  }

  void run(Team& team, Memory memory) const {
    const bool attends = a_.queries.buffer >= 0;
    // If the heads do not divide evenly among the threads, each is split along its keys.
    // Splits change the rounding, so tokens that are kept apart are split as one alone would be.
    const int64_t heads = pass_.first_layers ? a_.kv_heads : all_heads_;
    const bool is_even = heads % team.size == 0;
    const int splits = is_even || heads >= 4 * team.size ? 1 : team.size;
    // A token needs the keys of those before it in the pass, so one thread must take them all.
    const bool is_one_phase =
        attends && pass_.tokens == 1 && splits == 1 && (is_even || !pass_.first_layers);
    if (!is_one_phase) {
      // One token's heads are dealt out singly, so that every thread gets some.
      const int each = pass_.tokens == 1 ? 1 : a_.kv_heads, pieces = a_.kv_heads / each;
      share_evenly(team, buffers_.rows * pieces, [&](int64_t i) {
        const auto row = uint32_t(i) / pieces, tokens = uint32_t(pass_.tokens);
        const int first = int(uint32_t(i) % pieces);
        prepare(row / tokens, row % tokens, first, first + each);
      });
    }
    if (!attends) return;
    float* work = reinterpret_cast<float*>(memory.own);
    if (pass_.tokens > 1) {
      const int64_t tiles = ceil_div(pass_.tokens * heads_per_kv_, kQueryTile);
      team.share(all_heads_ * tiles, [&](int64_t task) {
        // A head's tiles follow one another, so its keys stay in the cache. The longest go first.
        attend_prefill(task / tiles, (tiles - 1 - task % tiles) * kQueryTile, work);
      });
      return;
    }
    float* partials = reinterpret_cast<float*>(memory.shared);
    share_evenly(team, all_heads_ * splits, [&](int64_t piece) {
      // A KV head's tokens follow one another, so those of one cache find its keys in the L2 cache.
      const auto count = uint32_t(pass_.sequences), part = uint32_t(piece) / count;
      const int64_t sequence = uint32_t(piece) % count;
      const int kv_head = int(part / splits);
      const int64_t head = sequence * a_.kv_heads + kv_head;
      if (is_one_phase) prepare(sequence, 0, kv_head, kv_head + 1);
      attend_decode(head, int(part % splits), splits, work, partials);
      if (is_one_phase) merge(head, splits, partials);
    });
    if (!is_one_phase)
      share_evenly(team, all_heads_, [&](int64_t head) { merge(head, splits, partials); });
  }

 private:
  const CacheLayer& layer(int64_t sequence) const {
    return pass_.layers[(pass_.first_layers ? pass_.first_layers[sequence] : 0) + a_.layer];
  }
  // Returns the cached keys or values of one of a sequence's KV heads.
  CacheRows rows(bool values, int64_t sequence, int64_t kv_head) const {
    const CacheLayer& l = layer(sequence);
    const int64_t index = pass_.first_layers ? 0 : pass_.first_sequence + sequence;
    const int64_t head = (values * l.sequences + index) * a_.kv_heads + kv_head;
    return {f_, l.codes, l.scales, head * l.capacity};
  }
  // A 64-bit division takes older processors as long as a key's whole product.
  static int64_t cache_row(int64_t token, int64_t capacity) {
    return token < capacity ? token : uint32_t(token) % uint32_t(capacity);
  }
  // Returns how many keys from `first` on make a block. None crosses the end of the cache's rows.
  static int block_size(int64_t first, int64_t end, int64_t most, int64_t capacity) {
    return int(min(min(most, end - first), capacity - cache_row(first, capacity)));
  }
  // A query is prepared in the place that its result then takes.
  float* query(int64_t row, int64_t head) const {
    return buffers_.row(a_.output, row) + head * dims_;
  }
  // Returns the bias of a query's score with one of its visible keys, which the later keys' follow.
  const float* bias(int64_t sequence, int64_t head, int64_t token, int64_t key) const {
    const auto& b = context_.bias;
    return b.data + sequence * b.sequence_stride + head * b.head_stride + token * b.token_stride +
           (b.width - context_.lengths[sequence] + key);
  }
  FEWBITS_INLINE F32 capped(F32 scores) const {
    return a_.soft_cap * tanh(scores * (1 / a_.soft_cap));
  }

  void read_head(const Operand& from, const Norm& norm, int64_t row, int head, float* to) const {
    const float* x = buffers_.piece(from, row, head);
    if (norm.kind != Norm::Kind::none) return normalize(x, dims_, norm, to);
    for (int i = 0, dims = dims_; i < dims; i += kLanes) store(to + i, load<F32>(x + i));
  }

  void rotate(float* __restrict x, int64_t sequence, int64_t token) const {
    if (!a_.is_rotary) return;
    const auto& r = context_.rotary;
    const int64_t at = sequence * r.sequence_stride + token * r.token_stride;
    const float* __restrict cos = r.cos + at, * __restrict sin = r.sin + at;
    for (int i = 0, half = r.pairs; i < half; ++i) {
      const float first = x[i], second = x[half + i];
      x[i] = first * cos[i] - second * sin[i], x[half + i] = second * cos[i] + first * sin[i];
    }
  }

  // Stores one token's keys and values for some KV heads in the cache, and gives the queries that
  // share them the same rotary embedding and Hadamard rotation.
  void prepare(int64_t sequence, int64_t token, int first, int end) const {
    const int64_t row = sequence * pass_.tokens + token;
    for (int h = first * heads_per_kv_; h < end * heads_per_kv_; ++h) {
      float* x = query(row, h);
      read_head(a_.queries, a_.query_norm, row, h, x);
      rotate(x, sequence, token);
      hadamard(x, dims_, f_.rotation);
      for (int i = 0, dims = dims_; i < dims; i += kLanes)
        store(x + i, load<F32>(x + i) * a_.scale);
    }
    if (a_.keys.buffer < 0) return;
    const int64_t index =
        cache_row(context_.lengths[sequence] - pass_.tokens + token, layer(sequence).capacity);
    alignas(64) float x[kRun];
    for (int h = first; h < end; ++h) {
      read_head(a_.keys, a_.key_norm, row, h, x);
      rotate(x, sequence, token);
      write_row(f_, x, rows(false, sequence, h), index);
      read_head(a_.values, a_.value_norm, row, h, x);
      write_row(f_, x, rows(true, sequence, h), index);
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
  void attend_decode(int64_t head, int split, int splits, float* work, float* partials) const {
    const int64_t sequence = head / a_.kv_heads, first_head = head % a_.kv_heads * heads_per_kv_;
    const VisibleKeys seen(a_, context_, sequence, 0, 1);
    const int64_t count = seen.end - seen.first, begin = seen.first + count * split / splits,
                  end = seen.first + count * (split + 1) / splits, stride = splits * (dims_ + 2);
    const float* queries = query(sequence, first_head);
    float* results = partials + head * heads_per_kv_ * stride + split * (dims_ + 2);
    auto* scores = reinterpret_cast<float (*)[kRowBlock]>(work + kRowBlock * dims_);
    F32* totals = reinterpret_cast<F32*>(scores + heads_per_kv_);
    float* rescale = reinterpret_cast<float*>(totals + heads_per_kv_);
    for (int h = 0; h < heads_per_kv_; ++h) {
      __builtin_memset(results + h * stride, 0, dims_ * sizeof(float));
      results[h * stride + dims_] = kLowest, totals[h] = F32{};
      if (a_.sinks && split == 0)
        results[h * stride + dims_] = max(kLowest, a_.sinks[first_head + h]), totals[h][0] = 1;
    }

    const int64_t kv_head = head - sequence * a_.kv_heads, capacity = layer(sequence).capacity;
    const CacheRows keys = rows(false, sequence, kv_head), values = rows(true, sequence, kv_head);
    for (int64_t first = begin; first < end;) {
      const int count = block_size(first, end, kRowBlock, capacity);
      const int64_t at = cache_row(first, capacity);
      ReadAhead ahead{keys.codes, values.codes, (at + kRowBlock) * keys.code_bytes};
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
          const float* added = bias(sequence, first_head + h, 0, first);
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

  // sums[row][panel] = sums * rescale + the sum over steps of scalars[row, step] *
  // lanes[step][panel]
  static FEWBITS_INLINE void multiply(const float* scalars, int rows, int row_stride, int steps,
                                      int step_stride, const F32* lanes, const F32* rescale,
                                      F32* sums) {
    for (int first = 0; first < rows; first += kFloatRows) {
      with_constant<1, kFloatRows>(
          min(kFloatRows, rows - first), [&](auto height) FEWBITS_INLINE_LAMBDA {
            F32 partial[height.value][kPanels] = {};
            const float* at = scalars + first * row_stride;
            _Pragma("GCC unroll 2") for (int step = 0; step < steps; ++step, at += step_stride) {
              FEWBITS_UNROLL for (int r = 0; r < height.value; ++r) {
                FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
                  partial[r][p] =
                      fma(splat(at[r * row_stride]), lanes[step * kPanels + p], partial[r][p]);
                }
              }
            }
            FEWBITS_UNROLL for (int r = 0; r < height.value; ++r) {
              FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
                F32& sum = sums[(first + r) * kPanels + p];
                sum = rescale ? fma(sum, rescale[p], partial[r][p]) : partial[r][p];
              }
            }
          });
    }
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
    int64_t sequence;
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
          context_.bias.data ? bias(q.sequence, q.head[lane], q.token[lane], begin) : nullptr;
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
    multiply(keys, count, dims_, dims_, 1, q.lanes, nullptr, scores);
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
    multiply(values, dims_, 1, count, dims_, scores, rescale, q.sums);
  }

  // Puts `count` queries of a KV head in the lanes. The last one fills any lanes that are left.
  void load_queries(Queries& q, int64_t head, int64_t first_query, int count) const {
    const int32_t first_head = int32_t(head % a_.kv_heads) * heads_per_kv_;
    q.sequence = head / a_.kv_heads, q.has_gaps = false;
    q.first = q.common_end = INT64_MAX, q.end = q.common_first = 0;
    for (int lane = 0; lane < kQueryLanes; ++lane) {
      const int32_t index = int32_t(first_query + min(lane, count - 1));
      const int32_t token = q.token[lane] = index / heads_per_kv_;
      q.head[lane] = first_head + index % heads_per_kv_;
      const VisibleKeys& seen = q.seen[lane] =
          lane > 0 && token == q.token[lane - 1]
              ? q.seen[lane - 1]
              : VisibleKeys(a_, context_, q.sequence, token, pass_.tokens);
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
    return query(q.sequence * pass_.tokens + q.token[lane], q.head[lane]);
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
  void attend_prefill(int64_t head, int64_t first_query, float* work) const {
    const int count = int(min<int64_t>(kQueryTile, pass_.tokens * heads_per_kv_ - first_query));
    const int sets = int(ceil_div(count, kQueryLanes)), dims = dims_;
    const auto size_of = [&](int set) { return min(kQueryLanes, count - set * kQueryLanes); };
    F32* scores = reinterpret_cast<F32*>(work + 2 * kKeyBlock * dims);
    Queries queries[kQueryTile / kQueryLanes];
    int64_t first = INT64_MAX, end = 0;
    for (int s = 0; s < sets; ++s) {
      Queries& q = queries[s];
      q.lanes = scores + (kKeyBlock + 2 * s * dims) * kPanels, q.sums = q.lanes + dims * kPanels;
      load_queries(q, head, first_query + s * kQueryLanes, size_of(s));
      first = min(first, q.first), end = max(end, q.end);
    }

    const int64_t sequence = head / a_.kv_heads, capacity = layer(sequence).capacity;
    const CacheRows key_rows = rows(false, sequence, head % a_.kv_heads),
                    value_rows = rows(true, sequence, head % a_.kv_heads);
    while (first < end) {
      // Blocks end at fixed keys, so that a query's rounding does not depend on its tile.
      const int height = block_size(first, end, kKeyBlock - uint32_t(first) % kKeyBlock, capacity);
      const int64_t at = cache_row(first, capacity);
      const float* keys = read_rows(f_, key_rows, at, height, work);
      const float* values = read_rows(f_, value_rows, at, height, work + kKeyBlock * dims);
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
  const Attention& a_;
  const ForwardPass& pass_;
  const Buffers& buffers_;
  const Context& context_;
  const CacheFormat& f_;
  const int dims_, heads_per_kv_;
  const int64_t all_heads_;
};

}  // namespace fewbits::FEWBITS_ISA
