// The step that applies a norm, an activation and factors to each piece of a row.
#pragma once

#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

inline void reserve(const Elementwise& e, const Pass&, Workspace& workspace) {
  workspace.include(0, e.size * sizeof(float));
}

inline void run(const Elementwise& e, const Pass& pass, Team& team, Memory memory) {
  const Buffers& buffers = pass.buffers;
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
