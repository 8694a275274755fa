// A mixture of experts: routes the tokens, sorts them by expert, runs each expert on its own
// tokens, and sums each token's results in a fixed order, so that the threads do not change them.
#pragma once

#include "kernels/routing.h"
#include "kernels/stacks.h"
#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

constexpr int64_t kRoutedRows = 512;  // the tokens routed at once, which bounds the memory
constexpr int64_t kExpertRows = 96;   // the tokens that share one reading of an expert

class ExpertsKernel {
 public:
  ExpertsKernel(const Experts& experts, const Buffers& buffers, RowKind row_kind)
      : e_(experts),
        buffers_(buffers),
        count_(experts.routing.experts),
        top_k_(experts.routing.top_k),
        width_(buffers.widths[experts.output]),
        inner_(experts.down.outputs[0].weight->shape.cols),
        routed_rows_(min(buffers.rows, kRoutedRows)),
        expert_rows_(min(buffers.rows, kExpertRows)),
        prepared_bytes_(prepared_bytes(experts.gate_up)) {
    e_.gate_up.row_kind = e_.down.row_kind = row_kind;
    FEWBITS_ISA::reserve(e_.gate_up, expert_rows_, products_);
    FEWBITS_ISA::reserve(e_.down, expert_rows_, products_);
    products_.include(0, 3 * count_ * sizeof(float));
  }

  void reserve(Workspace& workspace) const {
    Arena shared{nullptr};
    tables(shared);
    workspace.include(shared.used + expert_bytes(),
                      pad_to_cache_lines(products_.own_bytes) + expert_bytes());
  }

  void run(Team& team, Memory memory) const {
    Arena shared{memory.shared};
    const Tables t = tables(shared);
    for (int64_t first = 0; first < buffers_.rows; first += routed_rows_) {
      const int64_t rows = min(routed_rows_, buffers_.rows - first);
      const auto route_row = [&](int64_t row) {
        route(e_.routing, buffers_.row(e_.logits, first + row),
              reinterpret_cast<float*>(memory.own), t.chosen + row * top_k_,
              t.weights + row * top_k_);
        if (!prepared_bytes_) return;
        prepare_alone(e_.gate_up, buffers_.row(e_.input, first + row),
                      reinterpret_cast<float*>(memory.own), t.prepared + row * prepared_bytes_);
      };
      if (rows > 1) share_evenly(team, rows, route_row);
      team.share(1, [&](int64_t) {
        if (rows == 1) route_row(0);
        sort_by_expert(t, rows);
      });

      const float* x = buffers_.row(e_.input, first);
      const int tasks = *t.task_count;
      // A thread is fastest on an expert of its own, as long as there are enough to go round.
      if (tasks >= 4 * team.size || (rows == 1 && tasks % team.size == 0)) {
        uint8_t* own = memory.own + pad_to_cache_lines(products_.own_bytes);
        team.share(tasks, [&](int64_t task) {
          as_team(1, [&](Team& alone) { run_task(alone, {own, memory.own}, t, t.tasks[task], x); });
        });
      } else {
        for (int task = 0; task < tasks; ++task)
          run_task(team, {memory.shared + shared.used, memory.own}, t, t.tasks[task], x);
      }
      share_evenly(team, rows, [&](int64_t row) { sum_results(t, row, first); });
    }
  }

 private:
  // One expert's product with `rows` of the sorted assignments, from `first` on.
  struct Task {
    int32_t expert, first, rows;
  };
  // An assignment is one of a token's experts. These are in the order of the tokens, but for
  // `sorted_rows` and `results`.
  struct Tables {
    int32_t *chosen, *sorted_index, *sorted_rows, *next, *task_count;
    Task* tasks;
    float *weights, *results;
    uint8_t* prepared;  // each token's input in int8, which all of its experts take
  };
  // Hands out memory in whole cache lines. Without a base, it only counts the bytes.
  struct Arena {
    template <class T>
    T* take(int64_t count) {
      T* taken = base ? reinterpret_cast<T*>(base + used) : nullptr;
      used += pad_to_cache_lines(count * sizeof(T));
      return taken;
    }
    uint8_t* base;
    int64_t used = 0;
  };

  Tables tables(Arena& arena) const {
    const int64_t assignments = routed_rows_ * top_k_;
    return {arena.take<int32_t>(assignments),
            arena.take<int32_t>(assignments),
            arena.take<int32_t>(assignments),
            arena.take<int32_t>(count_),
            arena.take<int32_t>(1),
            arena.take<Task>(count_ + assignments / expert_rows_),
            arena.take<float>(assignments),
            arena.take<float>(assignments * width_),
            arena.take<uint8_t>(routed_rows_ * prepared_bytes_)};
  }

  // The memory that the threads on one task share.
  int64_t expert_bytes() const {
    return pad_to_cache_lines(products_.shared_bytes) + 3 * expert_rows_ * inner_ * sizeof(float);
  }

  void sort_by_expert(const Tables& t, int64_t rows) const {
    for (int expert = 0; expert < count_; ++expert) t.next[expert] = 0;
    for (int64_t i = 0; i < rows * top_k_; ++i) ++t.next[t.chosen[i]];
    int32_t tasks = 0;
    for (int32_t expert = 0, start = 0; expert < count_; ++expert) {
      const int32_t size = t.next[expert], pieces = int32_t(ceil_div(size, expert_rows_));
      for (int32_t i = 0; i < pieces; ++i) {
        const int32_t begin = size * i / pieces;
        t.tasks[tasks++] = {expert, start + begin, size * (i + 1) / pieces - begin};
      }
      t.next[expert] = start, start += size;
    }
    *t.task_count = tasks;
    for (int64_t i = 0; i < rows * top_k_; ++i)
      t.sorted_rows[t.sorted_index[i] = t.next[t.chosen[i]]++] = int32_t(i / top_k_);
  }

  void run_task(Team& team, Memory memory, const Tables& t, Task task, const float* x) const {
    const auto multiply = [&](const Projection& p, InputRows from, float* out, int64_t width) {
      project_by_one(team, memory, p, task.expert, count_, from, task.rows, out, width);
    };
    float* gated =
        reinterpret_cast<float*>(memory.shared + pad_to_cache_lines(products_.shared_bytes));
    float* both = gated + expert_rows_ * inner_;
    const InputRows chosen{x, t.sorted_rows + task.first, 0,
                           prepared_bytes_ ? t.prepared : nullptr};
    multiply(e_.gate_up, chosen, both, 2 * inner_);
    share_evenly(team, task.rows,
                 [&](int64_t row) { gate(both + 2 * row * inner_, gated + row * inner_); });
    multiply(e_.down, {gated}, t.results + task.first * width_, width_);
  }

  void gate(const float* __restrict both, float* __restrict out) const {
    const int64_t inner = inner_;
    if (e_.limit == 0) {
      activate(e_.activation, both, inner, out);
      for (int64_t i = 0; e_.is_gated && i < inner; ++i) out[i] *= both[inner + i];
      return;
    }
    const float limit = e_.limit, alpha = e_.alpha;
    for (int64_t i = 0; i < inner; ++i) out[i] = min(limit, both[2 * i]);
    map(out, inner, out, [&](F32 x) FEWBITS_INLINE_LAMBDA { return x * sigmoid(x * alpha); });
    for (int64_t i = 0; i < inner; ++i) out[i] *= max(-limit, min(limit, both[2 * i + 1])) + 1;
  }

  void sum_results(const Tables& t, int64_t row, int64_t first) const {
    const int64_t width = width_;
    float* __restrict out = buffers_.row(e_.output, first + row);
    if (!e_.adds) __builtin_memset(out, 0, width * sizeof(float));
    for (int64_t i = row * top_k_; i < (row + 1) * top_k_; ++i) {
      const float *result = t.results + t.sorted_index[i] * width, weight = t.weights[i];
      for (int64_t col = 0; col < width; ++col) out[col] += weight * result[col];
    }
  }

  Experts e_;
  const Buffers& buffers_;
  const int count_, top_k_;
  const int64_t width_, inner_, routed_rows_, expert_rows_, prepared_bytes_;
  Workspace products_;
};

inline void reserve(const Experts& e, const Pass& pass, Workspace& workspace) {
  pass.for_each_part(e.gate_up.is_integer && e.down.is_integer, [&](Buffers part, RowKind rows) {
    ExpertsKernel(e, part, rows).reserve(workspace);
  });
}

inline void run(const Experts& e, const Pass& pass, Team& team, Memory memory) {
  pass.for_each_part(e.gate_up.is_integer && e.down.is_integer, [&](Buffers part, RowKind rows) {
    ExpertsKernel(e, part, rows).run(team, memory);
  });
}

}  // namespace fewbits::FEWBITS_ISA
