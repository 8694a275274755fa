// Attention from the tokens of prompts. A tile of queries shares each reading of a block of keys.
#pragma once

#include "kernels/attention/prompt_products.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kQueryTile = 64;

class PromptAttention : AttentionHeads {
 public:
  using AttentionHeads::AttentionHeads;

  void reserve(Workspace& workspace) const {
    const int64_t tile = 2 * dims_ * kQueryTile + Int8Products::kKeys * kQueryLanes;
    workspace.include(0, (block_floats(dims_) + tile) * sizeof(float));
  }

  void run(Team& team, float* work) const {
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
      const int64_t first_query = (tiles - 1 - own % tiles) * kQueryTile;
      if constexpr (Dot<8>::kTakesBytes) {
        if (f_.is_plain_int8())
          return attend<Int8Products>(span, int(own / tiles), first_query, work);
      }
      attend<FloatProducts>(span, int(own / tiles), first_query, work);
    });
  }

 private:
  // The online softmax of kQueryLanes queries.
  struct Queries : QueryLanes {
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

  template <class Products>
  __attribute__((noinline)) void add_block(Queries& q, int64_t first, int count,
                                           const Products& block, F32* scores) const {
    block.score(q, count, scores);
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
    block.add_values(scores, count, rescale, q);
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
  template <class Products>
  void attend(int64_t span, int kv_head, int64_t first_query, float* work) const {
    const int count =
        int(min<int64_t>(kQueryTile, pass_.spans[span].tokens * heads_per_kv_ - first_query));
    const int sets = int(ceil_div(count, kQueryLanes)), dims = dims_;
    const auto size_of = [&](int set) { return min(kQueryLanes, count - set * kQueryLanes); };
    F32* scores = reinterpret_cast<F32*>(work + block_floats(dims));
    Queries queries[kQueryTile / kQueryLanes];
    int64_t first = INT64_MAX, end = 0;
    for (int s = 0; s < sets; ++s) {
      Queries& q = queries[s];
      q.lanes = scores + (Int8Products::kKeys + 2 * s * dims) * kPanels,
      q.sums = q.lanes + dims * kPanels;
      load_queries(q, span, kv_head, first_query + s * kQueryLanes, size_of(s));
      Products::convert(q, dims);
      first = min(first, q.first), end = max(end, q.end);
    }

    const PagedHead head = cached(span, kv_head);
    while (first < end) {
      const PagedHead::Block block = head.block<Products::kKeys>(first, end);
      const int height = block.count;
      const Products products(f_, block, work);
      for (int s = 0; s < sets; ++s) {
        Queries& q = queries[s];
        if (first >= q.end || first + height <= q.first) continue;
        add_block(q, first, int(min<int64_t>(height, q.end - first)), products, scores);
      }
      first += height;
    }
    for (int s = 0; s < sets; ++s) store_results(queries[s], size_of(s));
  }
};

}  // namespace fewbits::FEWBITS_ISA
