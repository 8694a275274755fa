// Attention over a packed cache, with a running softmax. A block of keys is decoded once for the
// query heads that share it.
#pragma once

#include "kernels/attention_row.h"
#include "kernels/projection.h"

namespace fewbits::FEWBITS_ISA {

constexpr int kKeyBlock = 48;
constexpr int kQueryLanes = kPanels * kLanes;  // queries that lie side by side, as lanes
constexpr int kQueryTile = 64;                 // queries that share one decoding
constexpr float kMasked = -__builtin_inff();

class Attender {
 public:
  Attender(const Attention& attention, const Pass& pass)
      : a_(attention),
        pass_(pass),
        f_(pass.format),
        dims_(attention.dims),
        sharing_(attention.heads / attention.kv_heads),
        width_((attention.heads + 2 * attention.kv_heads) * attention.dims),
        all_heads_(pass.sequences * attention.kv_heads),
        length_(pass.past + pass.tokens) {}

  void reserve(int threads, Workspace& workspace) const {
    const int64_t one = sharing_ * (kRowBlock + kLanes + 1),
                  many = (2 * dims_ + 3) * kQueryTile + kKeyBlock * kQueryLanes;
    workspace.include(pass_.sequences * a_.heads * threads * (dims_ + 2) * sizeof(float),
                      (kKeyBlock * 2 * dims_ + (pass_.tokens == 1 ? one : many)) * sizeof(float));
  }

  // `turns`: for each row, the cosines and then the sines of its position.
  void run(Team& team, Memory memory, const float* turns, float* qkv, float* out) const {
    const int64_t appends = pass_.sequences * pass_.tokens * a_.kv_heads,
                  tasks = min<int64_t>(appends, team.size * (pass_.tokens == 1 ? 1 : 8));
    team.share(tasks, [&](int64_t task) {
      for (int64_t i = appends * task / tasks; i < appends * (task + 1) / tasks; ++i) {
        append(i / a_.kv_heads, int(i % a_.kv_heads), turns, qkv);
      }
    });
    float* work = reinterpret_cast<float*>(memory.own);
    if (pass_.tokens > 1) {
      const int64_t tiles = ceil_div(pass_.tokens * sharing_, kQueryTile);
      team.share(all_heads_ * tiles, [&](int64_t task) {  // the longest first
        attend_many(task % all_heads_, (tiles - 1 - task / all_heads_) * kQueryTile, qkv, work,
                    out);
      });
      return;
    }
    // Heads that do not go evenly into the team are cut along their keys.
    const int cuts = all_heads_ % team.size == 0 || all_heads_ >= 4 * team.size ? 1 : team.size;
    float* partials = reinterpret_cast<float*>(memory.shared);
    team.share(team.size, [&](int64_t thread) {
      const int64_t pieces = all_heads_ * cuts;
      for (int64_t piece = thread; piece < pieces; piece += team.size) {
        attend_one(piece / cuts, int(piece % cuts), cuts, qkv, work, partials);
        if (cuts == 1) merge(piece, cuts, partials, out);
      }
    });
    if (cuts == 1) return;
    team.share(team.size, [&](int64_t thread) {
      for (int64_t head = thread; head < all_heads_; head += team.size)
        merge(head, cuts, partials, out);
    });
  }

 private:
  // `head` counts through the batch.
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

  void place(float* __restrict x, const Norm& norm, const float* __restrict turn) const {
    if (norm.weight) normalize(x, dims_, norm, x);
    if (!a_.is_rotary) return;
    const int half = dims_ / 2;
    for (int i = 0; i < half; ++i) {
      const float first = x[i], second = x[half + i], cos = turn[i], sin = turn[half + i];
      x[i] = first * cos - second * sin, x[half + i] = second * cos + first * sin;
    }
  }

  // Stores one token's key and value, and brings the queries that share them to the same basis.
  void append(int64_t row, int kv_head, const float* turns, float* qkv) const {
    float* heads = qkv + row * width_;
    const float* turn = turns + row * dims_;
    for (int h = kv_head * sharing_; h < (kv_head + 1) * sharing_; ++h) {
      float* query = heads + h * dims_;
      place(query, a_.query_norm, turn);
      hadamard(query, dims_, f_.rotation);
      for (int i = 0, dims = dims_; i < dims; i += kLanes)
        store(query + i, load<F32>(query + i) * a_.scale);
    }
    float* key = heads + (a_.heads + kv_head) * dims_;
    place(key, a_.key_norm, turn);
    const int64_t head = row / pass_.tokens * a_.kv_heads + kv_head,
                  index = pass_.past + row % pass_.tokens;
    write_row(f_, key, rows(false, head), index);
    write_row(f_, key + a_.kv_heads * dims_, rows(true, head), index);
  }

  // Calls body(first head, Constant<heads>) on sets that cover the query heads of one KV head.
  template <class Body>
  FEWBITS_INLINE void for_each_set(const Body& body) const {
    for (int first = 0; first < sharing_;) {
      const int left = sharing_ - first, heads = left == 4 ? 2 : min(left, kMostSharing);
      with_constant<1, kMostSharing>(heads,
                                     [&](auto count) FEWBITS_INLINE_LAMBDA { body(first, count); });
      first += heads;
    }
  }

  // One new token. For each query head, a cut of the keys gives its weighted values, its greatest
  // score and its sum of weights.
  void attend_one(int64_t head, int cut, int cuts, const float* qkv, float* work,
                  float* partials) const {
    const int64_t visible = length_ - first_key(0), begin = first_key(0) + visible * cut / cuts;
    const int64_t end = first_key(0) + visible * (cut + 1) / cuts, stride = cuts * (dims_ + 2);
    const float* queries =
        qkv + head / a_.kv_heads * width_ + head % a_.kv_heads * sharing_ * dims_;
    float* results = partials + head * sharing_ * stride + cut * (dims_ + 2);
    auto* scores = reinterpret_cast<float (*)[kRowBlock]>(work + kRowBlock * dims_);
    F32* totals = reinterpret_cast<F32*>(scores + sharing_);
    float* keep = reinterpret_cast<float*>(totals + sharing_);
    for (int h = 0; h < sharing_; ++h) {
      __builtin_memset(results + h * stride, 0, dims_ * sizeof(float));
      results[h * stride + dims_] = kLowest, totals[h] = F32{};
    }

    const CacheRows keys = rows(false, head), values = rows(true, head);
    const uint8_t* counts = mask(head);
    ReadAhead ahead{keys.codes, values.codes, (begin + kRowBlock) * keys.code_bytes};
    for (int64_t first = begin; first < end; first += kRowBlock) {
      const int count = int(min<int64_t>(kRowBlock, end - first));
      with_row_block(f_, keys, first, count, work, [&](const auto& block) FEWBITS_INLINE_LAMBDA {
        for_each_set([&](int h, auto heads) FEWBITS_INLINE_LAMBDA {
          score_rows<heads.value>(block, queries + h * dims_, scores + h, ahead,
                                  h == 0 ? keys.code_bytes : 0);
        });
      });
      for (int h = 0; h < sharing_; ++h) {
        for (int i = count; i < kRowBlock; ++i) scores[h][i] = kMasked;
        for (int i = 0; counts && i < count; ++i)
          scores[h][i] = counts[first + i] ? scores[h][i] : kMasked;
        keep[h] = weigh(scores[h], results[h * stride + dims_], totals[h]);
      }
      with_row_block(f_, values, first, count, work, [&](const auto& block) FEWBITS_INLINE_LAMBDA {
        for_each_set([&](int h, auto heads) FEWBITS_INLINE_LAMBDA {
          add_rows<heads.value>(block, scores + h, keep + h, results + h * stride, stride);
        });
      });
    }
    for (int h = 0; h < sharing_; ++h) results[h * stride + dims_ + 1] = add_lanes(totals[h]);
  }

  // Turns a block's scores into weights. Returns the factor by which earlier ones shrink.
  static FEWBITS_INLINE float weigh(float* scores, float& top, F32& total) {
    F32 tops = splat(top);
    FEWBITS_UNROLL for (int i = 0; i < kRowBlock; i += kLanes) tops =
        max(load<F32>(scores + i), tops);
    float keep = 1;
    if (add_lanes(tops > top ? splat(1.f) : F32{}) > 0) {
      const float before = top;
      for (int i = 0; i < kLanes; ++i) top = max(top, tops[i]);
      keep = exp(splat(before - top))[0];
    }
    total *= keep;
    FEWBITS_UNROLL for (int i = 0; i < kRowBlock; i += kLanes) {
      const F32 weights = exp(load<F32>(scores + i) - top);
      store(scores + i, weights), total += weights;
    }
    return keep;
  }

  void merge(int64_t head, int cuts, const float* partials, float* out) const {
    const int dims = dims_;
    for (int64_t h = head * sharing_; h < (head + 1) * sharing_; ++h) {
      const float* pieces = partials + h * cuts * (dims + 2);
      float* __restrict result = out + h * dims;
      float top = kLowest, total = 0;
      for (int c = 0; c < cuts; ++c) top = max(top, pieces[c * (dims + 2) + dims]);
      for (int i = 0; i < dims; ++i) result[i] = 0;
      for (int c = 0; c < cuts; ++c, pieces += dims + 2) {
        const float weight = exp(splat(pieces[dims] - top))[0];
        total += weight * pieces[dims + 1];
        for (int i = 0; i < dims; ++i) result[i] += weight * pieces[i];
      }
      finish(result, total);
    }
  }

  // A query that sees no key, as padding does, gives zeros.
  void finish(float* result, float total) const {
    const float gain = total == 0 ? 0 : 1 / total;
    for (int i = 0; i < dims_; i += kLanes) store(result + i, load<F32>(result + i) * gain);
    hadamard(result, dims_, f_.rotation);
  }

  // sums[row][panel] = sums * keep + the sum over steps of scalars[row, step] * lanes[step][panel]
  static FEWBITS_INLINE void multiply(const float* scalars, int rows, int row_stride, int steps,
                                      int step_stride, const F32* lanes, const F32* keep,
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
                sum = keep ? fma(sum, keep[p], partial[r][p]) : partial[r][p];
              }
            }
          });
    }
  }

  // The running softmax of kQueryLanes queries.
  struct Queries {
    F32 *lanes, *sums;  // [dimension][panel]
    F32 top[kPanels], total[kPanels];
    I32 last_key[kPanels];
    int64_t first, least,
        end;  // the keys that any sees start at `first`; all see those below `least`
  };

  __attribute__((noinline)) void add_block(Queries& q, int64_t first, int count, const float* keys,
                                           const float* values, const uint8_t* counts,
                                           F32* scores) const {
    multiply(keys, count, dims_, dims_, 1, q.lanes, nullptr, scores);
    const int32_t window = int32_t(min<int64_t>(a_.window, INT32_MAX));
    if (counts || first + count > q.least || q.end - first > window) {
      for (int k = 0; k < count; ++k) {
        const bool is_padding = counts && !counts[first + k];
        FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
          const U32 distance = U32(q.last_key[p] - int32_t(first + k));
          scores[k * kPanels + p] = distance < uint32_t(is_padding ? 0 : window)
                                        ? scores[k * kPanels + p]
                                        : splat(kMasked);
        }
      }
    }
    F32 keep[kPanels];
    FEWBITS_UNROLL for (int p = 0; p < kPanels; ++p) {
      F32 top = q.top[p], total = {};
      for (int k = 0; k < count; ++k) top = max(top, scores[k * kPanels + p]);
      for (int k = 0; k < count; ++k)
        total += scores[k * kPanels + p] = exp(scores[k * kPanels + p] - top);
      keep[p] = exp(q.top[p] - top);
      q.top[p] = top, q.total[p] = fma(q.total[p], keep[p], total);
    }
    multiply(values, dims_, 1, count, dims_, scores, keep, q.sums);
  }

  // A tile of the queries that share a head, token by token, with queries as lanes.
  void attend_many(int64_t head, int64_t first_query, const float* qkv, float* work,
                   float* out) const {
    const int count = int(min<int64_t>(kQueryTile, pass_.tokens * sharing_ - first_query));
    const int sets = int(ceil_div(count, kQueryLanes)), dims = dims_;
    const auto offset = [&](int64_t query, int64_t width) {
      const int64_t row = head / a_.kv_heads * pass_.tokens + query / sharing_;
      return row * width + (head % a_.kv_heads * sharing_ + query % sharing_) * dims;
    };
    F32* scores = reinterpret_cast<F32*>(work + 2 * kKeyBlock * dims);
    Queries queries[kQueryTile / kQueryLanes];
    for (int s = 0; s < sets; ++s) {
      Queries& q = queries[s];
      q.lanes = scores + (kKeyBlock + 2 * s * dims) * kPanels, q.sums = q.lanes + dims * kPanels;
      for (int i = 0; i < dims * kPanels; ++i) q.sums[i] = F32{};
      for (int lane = 0; lane < kQueryLanes; ++lane) {
        const int64_t query = first_query + min(s * kQueryLanes + lane, count - 1),
                      token = query / sharing_;
        const float* from = qkv + offset(query, width_);
        for (int i = 0; i < dims; ++i)
          reinterpret_cast<float*>(q.lanes)[i * kQueryLanes + lane] = from[i];
        const int p = lane / kLanes, l = lane % kLanes;
        q.top[p][l] = kLowest, q.total[p][l] = 0, q.last_key[p][l] = int32_t(pass_.past + token);
        q.end = pass_.past + token + 1;
        if (lane == 0) q.first = first_key(token), q.least = q.end;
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
  const Pass& pass_;
  const CacheFormat& f_;
  const int dims_, sharing_;
  const int64_t width_, all_heads_, length_;
};

}  // namespace fewbits::FEWBITS_ISA
