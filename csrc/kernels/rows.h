// The steps that work on each row of a buffer by itself.
#pragma once

#include "kernels/projection.h"
#include "steps.h"

namespace fewbits::FEWBITS_ISA {

struct Buffers {
  FEWBITS_INLINE float* row(int buffer, int64_t index) const {
    return data[buffer] + index * widths[buffer];
  }
  FEWBITS_INLINE float* piece(const Operand& o, int64_t index, int64_t piece) const {
    return row(o.buffer, index) + o.column + piece * o.stride;
  }
  float* const* data;
  const int64_t* widths;
  int64_t rows;
};

// Calls body(index) for each of `count` indices, giving every thread one run of them.
template <class Body>
void share_evenly(Team& team, int64_t count, const Body& body) {
  team.share(team.size, [&](int64_t thread) {
    const int64_t end = count * (thread + 1) / team.size;
    for (int64_t i = count * thread / team.size; i < end; ++i) body(i);
  });
}

inline void run_dense(Team& team, const Dense& d, const Buffers& buffers) {
  const int64_t cols = buffers.widths[d.input], outputs = buffers.widths[d.output];
  share_evenly(team, buffers.rows * outputs, [&](int64_t i) {
    const int64_t output = i % outputs;
    const float sum = dot(buffers.row(d.input, i / outputs), d.weight + output * cols, cols);
    buffers.data[d.output][i] = d.bias ? sum + d.bias[output] : sum;
  });
}

inline void run_elementwise(Team& team, Memory memory, const Elementwise& e,
                            const Buffers& buffers) {
  const float scale = e.learned_scale ? e.scale * *e.learned_scale : e.scale;
  float* y = reinterpret_cast<float*>(memory.own);
  share_evenly(team, buffers.rows, [&](int64_t row) {
    const int64_t size = e.size;
    for (int64_t piece = 0; piece < e.count; ++piece) {
      const float* x = buffers.piece(e.x, row, piece);
      const int64_t values = e.is_x_scalar ? 1 : size;
      if (e.norm.kind != Norm::Kind::none) normalize(x, values, e.norm, y), x = y;
      if (e.activation != Activation::none) activate(e.activation, x, values, y), x = y;
      if (e.is_x_scalar) {
        const float value = *x;
        for (int64_t i = 0; i < size; ++i) y[i] = value;
        x = y;
      }
      if (e.factor.buffer >= 0) {
        const float* factor = buffers.piece(e.factor, row, piece);
        for (int64_t i = 0; i < size; ++i) y[i] = x[i] * factor[i];
        x = y;
      }
      float* out = buffers.piece(e.out, row, piece);
      for (int64_t i = 0; e.adds && i < size; ++i) out[i] += x[i] * scale;
      for (int64_t i = 0; !e.adds && i < size; ++i) out[i] = x[i] * scale;
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
