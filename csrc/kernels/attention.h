// Attention over a quantized KV cache, with an online softmax. Each block of keys is dequantized
// once for all the query heads that share it.
#pragma once

#include "kernels/attention_row.h"
#include "kernels/projection.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kKeyBlock = 48;
constexpr int kQueryLanes = kPanels * kLanes;  // the queries that lie side by side in vector lanes
constexpr int kQueryTile = 64;                 // the queries that share one dequantization
constexpr float kMasked = -__builtin_inff();

class AttentionKernel {
 public:
  AttentionKernel(const Attention& attention, const ForwardPass& pass)
      : a_(attention),
        pass_(pass),
        f_(pass.format),
        dims_(attention.dims),
        heads_per_kv_(attention.heads / attention.kv_heads),
        width_((attention.heads + 2 * attention.kv_heads) * attention.dims),
        all_heads_(pass.sequences * attention.kv_heads),
        length_(pass.past + pass.tokens) {}

  void reserve(int threads, Workspace& workspace) const {
    const int64_t decode_size = heads_per_kv_ * (kRowBlock + kLanes + 1),
                  prefill_size = (2 * dims_ + 3) * kQueryTile + kKeyBlock * kQueryLanes;
    workspace.include(
        pass_.sequences * a_.heads * threads * (dims_ + 2) * sizeof(float),
        (kKeyBlock * 2 * dims_ + (pass_.tokens == 1 ? decode_size : prefill_size)) * sizeof(float));
  }

  // `cos_sin` holds the rotary embedding of each row: its cosines, and then its sines.
  void run(Team& team, Memory memory, const float* cos_sin, float* qkv, float* out) const {
    const int64_t appends = pass_.sequences * pass_.tokens * a_.kv_heads,
                  tasks = min<int64_t>(appends, team.size * (pass_.tokens == 1 ? 1 : 8));
    team.share(tasks, [&](int64_t task) {
      for (int64_t i = appends * task / tasks; i < appends * (task + 1) / tasks; ++i) {
        append(i / a_.kv_heads, int(i % a_.kv_heads), cos_sin, qkv);
      }
    });
    float* work = reinterpret_cast<float*>(memory.own);
    if (pass_.tokens > 1) {
      const int64_t tiles = ceil_div(pass_.tokens * heads_per_kv_, kQueryTile);
      team.share(all_heads_ * tiles, [&](int64_t task) {  // longest tiles first
        attend_prefill(task % all_heads_, (tiles - 1 - task / all_heads_) * kQueryTile, qkv, work,
                       out);
      });
      return;
    }
    // If the heads do not divide evenly among the threads, each is split along its keys.
    const int splits = all_heads_ % team.size == 0 || all_heads_ >= 4 * team.size ? 1 : team.size;
    float* partials = reinterpret_cast<float*>(memory.shared);
    team.share(team.size, [&](int64_t thread) {
      const int64_t pieces = all_heads_ * splits;
      for (int64_t piece = thread; piece < pieces; piece += team.size) {
        attend_decode(piece / splits, int(piece % splits), splits, qkv, work, partials);
        if (splits == 1) merge(piece, splits, partials, out);
      }
    });
    if (splits == 1) return;
    team.share(team.size, [&](int64_t thread) {
      for (int64_t head = thread; head < all_heads_; head += team.size)
        merge(head, splits, partials, out);
    });
  }

 private:
  // Returns the cached keys or values of a head. `head` indexes the KV heads of the whole batch.
  CacheRows rows(bool values, int64_t head) const {
    const CacheLayer& layer = pass_.layers[a_.layer];
    return {f_, layer.codes, layer.scales, (values * all_heads_ + head) * layer.capacity};
  }
  int64_t first_key(int64_t token) const {
    return max<int64_t>(0, pass_.past + token + 1 - a_.window);
  }
  const uint8_t* mask(int64_t head) const {
    return pass_.mask ? pass_.mask + head / a_.kv_heads * length_ : nullptr;
  }

  void norm_and_rotate(float* __restrict x, const Norm& norm,
                       const float* __restrict cos_sin) const {
    if (norm.weight) normalize(x, dims_, norm, x);
    if (!a_.is_rotary) return;
    const int half = dims_ / 2;
    for (int i = 0; i < half; ++i) {
      const float first = x[i], second = x[half + i], cos = cos_sin[i], sin = cos_sin[half + i];
      x[i] = first * cos - second * sin, x[half + i] = second * cos + first * sin;
    }
  }

  // Stores one token's key and value in the cache, and gives the queries that share them the same
  // rotary embedding and Hadamard rotation.
  void append(int64_t row, int kv_head, const float* all_cos_sin, float* qkv) const {
    float* heads = qkv + row * width_;
    const float* cos_sin = all_cos_sin + row * dims_;
    for (int h = kv_head * heads_per_kv_; h < (kv_head + 1) * heads_per_kv_; ++h) {
      float* query = heads + h * dims_;
      norm_and_rotate(query, a_.query_norm, cos_sin);
      hadamard(query, dims_, f_.rotation);
      for (int i = 0, dims = dims_; i < dims; i += kLanes)
        store(query + i, load<F32>(query + i) * a_.scale);
    }
    float* key = heads + (a_.heads + kv_head) * dims_;
    norm_and_rotate(key, a_.key_norm, cos_sin);
    const int64_t head = row / pass_.tokens * a_.kv_heads + kv_head,
                  index = pass_.past + row % pass_.tokens;
    write_row(f_, key, rows(false, head), index);
    write_row(f_, key + a_.kv_heads * dims_, rows(true, head), index);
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
  void attend_decode(int64_t head, int split, int splits, const float* qkv, float* work,
                     float* partials) const {
    const int64_t visible = length_ - first_key(0), begin = first_key(0) + visible * split / splits;
    const int64_t end = first_key(0) + visible * (split + 1) / splits,
                  stride = splits * (dims_ + 2);
    const float* queries =
        qkv + head / a_.kv_heads * width_ + head % a_.kv_heads * heads_per_kv_ * dims_;
    float* results = partials + head * heads_per_kv_ * stride + split * (dims_ + 2);
    auto* scores = reinterpret_cast<float (*)[kRowBlock]>(work + kRowBlock * dims_);
    F32* totals = reinterpret_cast<F32*>(scores + heads_per_kv_);
    float* rescale = reinterpret_cast<float*>(totals + heads_per_kv_);
    for (int h = 0; h < heads_per_kv_; ++h) {
      __builtin_memset(results + h * stride, 0, dims_ * sizeof(float));
      results[h * stride + dims_] = kLowest, totals[h] = F32{};
    }

    const CacheRows keys = rows(false, head), values = rows(true, head);
    const uint8_t* key_mask = mask(head);
    ReadAhead ahead{keys.codes, values.codes, (begin + kRowBlock) * keys.code_bytes};
    for (int64_t first = begin; first < end; first += kRowBlock) {
      const int count = int(min<int64_t>(kRowBlock, end - first));
      with_row_block(f_, keys, first, count, work, [&](const auto& block) FEWBITS_INLINE_LAMBDA {
        for_each_head_set([&](int h, auto heads) FEWBITS_INLINE_LAMBDA {
          score_rows<heads.value>(block, queries + h * dims_, scores + h, ahead,
                                  h == 0 ? keys.code_bytes : 0);
        });
      });
      for (int h = 0; h < heads_per_kv_; ++h) {
        for (int i = count; i < kRowBlock; ++i) scores[h][i] = kMasked;
        for (int i = 0; key_mask && i < count; ++i)
          scores[h][i] = key_mask[first + i] ? scores[h][i] : kMasked;
        rescale[h] = update_softmax(scores[h], results[h * stride + dims_], totals[h]);
      }
      with_row_block(f_, values, first, count, work, [&](const auto& block) FEWBITS_INLINE_LAMBDA {
        for_each_head_set([&](int h, auto heads) FEWBITS_INLINE_LAMBDA {
          add_rows<heads.value>(block, scores + h, rescale + h, results + h * stride, stride);
        });
      });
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
  void merge(int64_t head, int splits, const float* partials, float* out) const {
    const int dims = dims_;
    for (int64_t h = head * heads_per_kv_; h < (head + 1) * heads_per_kv_; ++h) {
      const float* pieces = partials + h * splits * (dims + 2);
      float* __restrict result = out + h * dims;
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
    I32 last_key[kPanels];
    // The queries see keys from `first` up to `end`. The causal mask hides none below `min_end`.
    int64_t first, min_end, end;
  };

  __attribute__((noinline)) void add_block(Queries& q, int64_t first, int count, const float* keys,
                                           const float* values, const uint8_t* key_mask,
                                           F32* scores) const {
    multiply(keys, count, dims_, dims_, 1, q.lanes, nullptr, scores);
    const int32_t window = int32_t(min<int64_t>(a_.window, INT32_MAX));
    if (key_mask || first + count > q.min_end || q.end - first > window) {
      for (int k = 0; k < count; ++k) {
        const bool is_padding = key_mask && !key_mask[first + k];
        FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
          const U32 distance = U32(q.last_key[p] - int32_t(first + k));
          scores[k * kPanels + p] = distance < uint32_t(is_padding ? 0 : window)
                                        ? scores[k * kPanels + p]
                                        : splat(kMasked);
        }
      }
    }
    F32 rescale[kPanels];
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      F32 max_score = q.max_score[p], total = {};
      for (int k = 0; k < count; ++k) max_score = max(max_score, scores[k * kPanels + p]);
      for (int k = 0; k < count; ++k)
        total += scores[k * kPanels + p] = exp(scores[k * kPanels + p] - max_score);
      rescale[p] = exp(q.max_score[p] - max_score);
      q.max_score[p] = max_score, q.total[p] = fma(q.total[p], rescale[p], total);
    }
    multiply(values, dims_, 1, count, dims_, scores, rescale, q.sums);
  }

  // Attends from a tile of the queries that share one KV head. Each vector lane holds one query.
  void attend_prefill(int64_t head, int64_t first_query, const float* qkv, float* work,
                      float* out) const {
    const int count = int(min<int64_t>(kQueryTile, pass_.tokens * heads_per_kv_ - first_query));
    const int sets = int(ceil_div(count, kQueryLanes)), dims = dims_;
    const auto offset = [&](int64_t query, int64_t width) {
      const int64_t row = head / a_.kv_heads * pass_.tokens + query / heads_per_kv_;
      return row * width + (head % a_.kv_heads * heads_per_kv_ + query % heads_per_kv_) * dims;
    };
    F32* scores = reinterpret_cast<F32*>(work + 2 * kKeyBlock * dims);
    Queries queries[kQueryTile / kQueryLanes];
    for (int s = 0; s < sets; ++s) {
      Queries& q = queries[s];
      q.lanes = scores + (kKeyBlock + 2 * s * dims) * kPanels, q.sums = q.lanes + dims * kPanels;
      for (int i = 0; i < dims * kPanels; ++i) q.sums[i] = F32{};
      for (int lane = 0; lane < kQueryLanes; ++lane) {
        const int64_t query = first_query + min(s * kQueryLanes + lane, count - 1),
                      token = query / heads_per_kv_;
        const float* from = qkv + offset(query, width_);
        for (int i = 0; i < dims; ++i)
          reinterpret_cast<float*>(q.lanes)[i * kQueryLanes + lane] = from[i];
        const int p = lane / kLanes, l = lane % kLanes;
        q.max_score[p][l] = kLowest, q.total[p][l] = 0,
        q.last_key[p][l] = int32_t(pass_.past + token);
        q.end = pass_.past + token + 1;
        if (lane == 0) q.first = first_key(token), q.min_end = q.end;
      }
    }

    const CacheRows key_rows = rows(false, head), value_rows = rows(true, head);
    for (int64_t first = queries[0].first, end = queries[sets - 1].end; first < end;
         first += kKeyBlock) {
      const int height = int(min<int64_t>(kKeyBlock, end - first));
      const float* keys = read_rows(f_, key_rows, first, height, work);
      const float* values = read_rows(f_, value_rows, first, height, work + kKeyBlock * dims);
      for (int s = 0; s < sets; ++s) {
        Queries& q = queries[s];
        if (first >= q.end || first + height <= q.first) continue;
        add_block(q, first, int(min<int64_t>(height, q.end - first)), keys, values, mask(head),
                  scores);
      }
    }

    for (int i = 0; i < count; ++i) {
      const Queries& q = queries[i / kQueryLanes];
      const int lane = i % kQueryLanes;
      float* result = out + offset(first_query + i, a_.heads * dims);
      for (int d = 0; d < dims; ++d)
        result[d] = reinterpret_cast<const float*>(q.sums)[d * kQueryLanes + lane];
      finish(result, q.total[lane / kLanes][lane % kLanes]);
    }
  }

  static constexpr float kLowest = -__FLT_MAX__;
  const Attention& a_;
  const ForwardPass& pass_;
  const CacheFormat& f_;
  const int dims_, heads_per_kv_;
  const int64_t width_, all_heads_, length_;
};

}  // namespace fewbits::FEWBITS_ISA
