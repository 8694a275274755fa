// Runs the steps of a forward pass, with one team of threads for all of them.
#pragma once

#include "kernels/steps/attention.h"
#include "kernels/steps/convolve.h"
#include "kernels/steps/dense.h"
#include "kernels/steps/elementwise.h"
#include "kernels/steps/experts.h"
#include "kernels/steps/project.h"
#include "kernels/steps/project_heads.h"
#include "kernels/steps/scan.h"

namespace fewbits::FEWBITS_ISA {

inline void run_program(const Program& program, const ForwardPass& batch, int threads) {
  const auto bytes = [&](int buffer) {
    return batch.buffers[buffer] ? 0 : pad_to_cache_lines(batch.rows * program.widths[buffer] * 4);
  };
  int64_t total = pad_to_cache_lines(program.buffers * sizeof(float*)), used = total;
  for (int i = 0; i < program.buffers; ++i) total += bytes(i);
  const Scratch scratch(total);
  float** data = static_cast<float**>(scratch.slot());
  for (int i = 0; i < program.buffers; used += bytes(i++))
    data[i] = batch.buffers[i] ? batch.buffers[i] : static_cast<float*>(scratch.slot()) + used / 4;

  const Pass pass{batch, {data, program.widths, 0, batch.rows}, max(threads, 1)};
  Workspace workspace;
  for_each_step(program, [&](const auto& step) { reserve(step, pass, workspace); });
  run_with_workspace(workspace, pass.threads, [&](Team& team, Memory memory) {
    for_each_step(program, [&](const auto& step) { run(step, pass, team, memory); });
  });
}

}  // namespace fewbits::FEWBITS_ISA
