// Runs the steps of a decoder's forward pass, with one team of threads for all of them.
#pragma once

#include "kernels/attention.h"

namespace fewbits::FEWBITS_ISA {

inline void run_program(const Program& program, const ForwardPass& pass, int threads) {
  const int64_t rows = pass.sequences * pass.tokens, half = pass.frequency_count;
  threads = max(threads, 1);
  Workspace workspace;
  for (const Step* step = program.steps; step < program.steps + program.count; ++step) {
    if (step->kind == Step::Kind::project) reserve(step->projection, rows, workspace);
    if (step->kind == Step::Kind::attend)
      AttentionKernel(step->attention, pass).reserve(threads, workspace);
  }
  int64_t starts[kMaxBuffers], floats = ceil_div(rows * 2 * half, 16) * 16;
  for (int i = 1; i < kMaxBuffers; ++i)
    starts[i] = floats, floats += ceil_div(rows * program.widths[i], 16) * 16;
  const Scratch scratch(floats * sizeof(float));
  float* cos_sin = static_cast<float*>(scratch.slot());
  const auto buffer = [&](int index) { return index == 0 ? pass.hidden : cos_sin + starts[index]; };

  run_with_workspace(workspace, threads, [&](Team& team, Memory memory) {
    const auto for_each_row = [&](const auto& body) {
      team.share(team.size, [&](int64_t thread) {
        for (int64_t row = rows * thread / team.size; row < rows * (thread + 1) / team.size; ++row)
          body(row);
      });
    };
    for_each_row([&](int64_t row) {
      for (int i = 0; i < half; ++i) {
        const float angle = float(pass.positions[row]) * pass.frequencies[i];
        cos_sin[2 * half * row + i] = __builtin_cosf(angle) * pass.rotary_scale;
        cos_sin[2 * half * row + half + i] = __builtin_sinf(angle) * pass.rotary_scale;
      }
    });
    for (const Step* step = program.steps; step < program.steps + program.count; ++step) {
      float *x = buffer(step->input), *out = buffer(step->output);
      const int64_t width = program.widths[step->output];
      switch (step->kind) {
        case Step::Kind::project:
          project(team, memory, step->projection, x, rows, out, width);
          break;
        case Step::Kind::attend:
          AttentionKernel(step->attention, pass).run(team, memory, cos_sin, x, out);
          break;
        case Step::Kind::normalize:
          for_each_row([&](int64_t row) {
            normalize(x + row * width, width, step->projection.norm, out + row * width);
          });
      }
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
