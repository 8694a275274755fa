// Runs linear layers that share their input on a team of threads. The activations are normalized if
// there is a norm, converted for the kernel, and multiplied with each weight's strips.
#pragma once

#include "kernels/linear_float.h"
#include "kernels/linear_int8.h"
#include "kernels/rotation.h"

namespace fewbits::FEWBITS_ISA {

constexpr int64_t kTaskWork = 1 << 20;  // multiplications; a smaller task is not worth handing out

// The sizes of a team's shared memory and of each thread's own. A single row of activations is
// prepared by every thread in its own memory.
struct Workspace {
  int64_t shared_bytes = 0, own_bytes = 0;
  void include(int64_t shared, int64_t own) {
    shared_bytes = max(shared_bytes, shared), own_bytes = max(own_bytes, own);
  }
};
struct Memory {
  uint8_t *shared, *own;
};

// The rows of float32 activations that a projection reads.
struct InputRows {
  const float* data;
  const int32_t* chosen = nullptr;  // their indices; null if they are simply the first ones
  int64_t stride = 0;               // 0 if they lie end to end
  uint8_t* prepared = nullptr;      // what `prepare_alone` made of each, if anything
};

FEWBITS_INLINE int64_t pad_to_cache_lines(int64_t bytes) { return ceil_div(bytes, 64) * 64; }

// Grows the workspace to what the kernel needs.
template <class Kernel>
void reserve(const Kernel& kernel, int64_t cols, Workspace& workspace) {
  const int64_t own =
      pad_to_cache_lines(2 * cols * sizeof(float)) + pad_to_cache_lines(kernel.bytes(1));
  workspace.include(kernel.bytes(kernel.block_rows), own + kernel.work_bytes());
}

template <class Kernel>
void project_with(const Kernel& kernel, Team& team, Memory memory, const Projection& p, InputRows x,
                  int64_t rows, float* out, int64_t out_stride) {
  const int64_t cols = p.outputs[0].weight->shape.cols;
  float *normalized = reinterpret_cast<float*>(memory.own), *buffer = normalized + cols;
  uint8_t* own_row = memory.own + pad_to_cache_lines(2 * cols * sizeof(float));
  uint8_t* work = own_row + pad_to_cache_lines(kernel.bytes(1));
  int64_t outputs = 0;
  for (int i = 0; i < p.count; ++i) outputs += p.outputs[i].weight->shape.rows;

  for (int64_t first = 0; first < rows; first += kernel.block_rows) {
    const int64_t count = min(kernel.block_rows, rows - first);
    uint8_t* prepared = count == 1 ? own_row : memory.shared;
    const auto prepare = [&](int64_t tile) {
      for (int64_t row = tile * Kernel::kRows; row < min(count, (tile + 1) * Kernel::kRows);
           ++row) {
        const int64_t index = x.chosen ? x.chosen[first + row] : first + row;
        if constexpr (Kernel::kIsInteger) {
          if (uint8_t* alone = x.prepared) {
            kernel.place(alone + index * pad_to_cache_lines(kernel.bytes(1)), row, count, prepared);
            continue;
          }
        }
        const float* values = x.data + index * (x.stride ? x.stride : cols);
        if (p.norm.kind != Norm::Kind::none)
          normalize(values, cols, p.norm, normalized), values = normalized;
        kernel.prepare(transformed(*p.outputs[0].weight, values, buffer), row, count, prepared);
      }
    };
    count == 1 ? prepare(0) : team.share(ceil_div(count, Kernel::kRows), prepare);

    // A task takes the same share of every weight, so that one output can gate on another.
    // A few rows get long tasks, since the first strip of each is not prefetched.
    const int64_t most = count > kIntegerRows && count < 4 * kMinRowsToUnpack ? 2 : 8;
    const int64_t each =
        min<int64_t>(most, max<int64_t>(1, count * outputs * cols / (team.size * kTaskWork * 2)));
    const int64_t tasks = each * team.size;
    team.share(tasks, [&](int64_t task) {
      for (int i = 0; i < p.count; ++i) {
        const Output& o = p.outputs[i];
        const Linear job{count,      o.weight,  o.bias, out + first * out_stride + o.column,
                         out_stride, o.epilogue};
        const int64_t strips = Strip::count(*o.weight);
        kernel.multiply(job, prepared, strips * task / tasks, strips * (task + 1) / tasks, work);
      }
    });
  }
}

template <class Body>
void with_kernel(const Projection& p, int64_t rows, const Body& body) {
  p.is_integer ? body(IntegerKernel(p, rows)) : body(FloatKernel(p, rows));
}

// A weight with a residual is its projection's only output, and has no epilogue. The products with
// the residual wait at the start of the shared memory, for this many rows at a time.
constexpr int64_t kResidualRows = 64;

inline Projection residual_of(Projection p) {
  p.outputs[0] = {p.outputs[0].weight->residual, nullptr, 0, {}};
  return p;
}

inline int64_t residual_bytes(const Weight& residual, int64_t rows) {
  return pad_to_cache_lines(min(rows, kResidualRows) * residual.shape.rows * sizeof(float));
}

inline void reserve(const Projection& p, int64_t rows, Workspace& workspace) {
  if (const Weight* residual = p.outputs[0].weight->residual) {
    Workspace own;
    reserve(residual_of(p), rows, own);
    workspace.include(residual_bytes(*residual, rows) + own.shared_bytes, own.own_bytes);
  }
  with_kernel(p, rows, [&](const auto& kernel) {
    reserve(kernel, p.outputs[0].weight->shape.cols, workspace);
  });
}

inline void project(Team& team, Memory memory, const Projection& p, InputRows x, int64_t rows,
                    float* out, int64_t out_stride) {
  with_kernel(p, rows, [&](const auto& kernel) {
    project_with(kernel, team, memory, p, x, rows, out, out_stride);
  });
  const Weight& w = *p.outputs[0].weight;
  if (!w.residual) return;
  const Projection second = residual_of(p);
  const int64_t outputs = w.residual->shape.rows, stride = x.stride ? x.stride : w.shape.cols;
  float* products = reinterpret_cast<float*>(memory.shared);
  memory.shared += residual_bytes(*w.residual, rows);
  for (int64_t first = 0; first < rows; first += kResidualRows) {
    const int64_t count = min(kResidualRows, rows - first);
    with_kernel(second, rows, [&](const auto& kernel) {
      const InputRows own{x.data + first * stride, nullptr, stride};
      project_with(kernel, team, memory, second, own, count, products, outputs);
    });
    team.share(count, [&](int64_t row) {
      float* to = out + (first + row) * out_stride + p.outputs[0].column;
      for (int64_t i = 0; i < outputs; ++i) to[w.residual_rows[i]] += products[row * outputs + i];
    });
  }
}

// Returns the bytes of a row that is prepared once for many integer products, such as its experts'.
inline int64_t prepared_bytes(const Projection& p) {
  return p.is_integer ? pad_to_cache_lines(IntegerKernel(p, 1).bytes(1)) : 0;
}

// The projection has no norm, and `buffer` has room for a row.
inline void prepare_alone(const Projection& p, const float* x, float* buffer, uint8_t* prepared) {
  IntegerKernel(p, 1).prepare(transformed(*p.outputs[0].weight, x, buffer), 0, 1, prepared);
}

// Calls body(team, memory) on each thread.
template <class Body>
void run_with_workspace(const Workspace& workspace, int threads, const Body& body) {
  const Scratch shared(workspace.shared_bytes), own(workspace.own_bytes, threads);
  as_team(threads, [&](Team& team) {
    body(team, Memory{static_cast<uint8_t*>(shared.slot()),
                      static_cast<uint8_t*>(own.slot(team.thread))});
  });
}

inline void linear(const Projection& p, const float* x, int64_t rows, float* out, int threads) {
  if (rows == 0) return;
  const Shape shape = p.outputs[0].weight->shape;
  Workspace workspace;
  reserve(p, rows, workspace);
  run_with_workspace(
      workspace, threads_for(rows * shape.rows * shape.cols, kLinearGrain, threads),
      [&](Team& team, Memory memory) { project(team, memory, p, {x}, rows, out, shape.rows); });
}

// Dequantizes the chosen rows of a weight, as an embedding layer does.
inline void look_up(const Weight& w, const int64_t* rows, int64_t count, float* out, int threads) {
  threads = threads_for(count * w.shape.cols, kElementwiseGrain, threads);
  const Scratch buffers(w.column_scale ? w.shape.cols * sizeof(float) : 0, threads);
  parallel_for(count, threads, [&](int64_t begin, int64_t end, int thread) {
    float* buffer = static_cast<float*>(buffers.slot(thread));
    F32 slice[kSliceCols * kPanels];
    for (int64_t next = begin; next < end;) {
      // Consecutive rows of one strip share its decoding.
      const int64_t run = next, index = rows[run] / kStripRows;
      while (next < end && rows[next] / kStripRows == index) ++next;
      for (int64_t first = 0; first < w.shape.cols; first += kSliceCols) {
        const int width = int(min<int64_t>(kSliceCols, w.shape.cols - first));
        decode_slice(w, Strip(w, index), first, width, slice);
        for (int64_t i = run; i < next; ++i) {
          const float* lane = reinterpret_cast<float*>(slice) + rows[i] % kStripRows;
          float* to = out + i * w.shape.cols;
          for (int c = 0; !w.order && c < width; ++c) to[first + c] = lane[c * kStripRows];
          for (int c = 0; w.order && c < width; ++c) to[w.order[first + c]] = lane[c * kStripRows];
        }
      }
      for (int64_t i = run; w.column_scale && i < next; ++i) {
        undo_rotation(w, out + i * w.shape.cols, buffer);
      }
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
