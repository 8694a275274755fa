// Runs the steps of a forward pass, with one team of threads for all of them.
#pragma once

#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/rows.h"

namespace fewbits::FEWBITS_ISA {

inline void run_program(const Program& program, const ForwardPass& pass, int threads) {
  const int64_t rows = pass.sequences * pass.tokens;
  const auto bytes = [&](int buffer) {
    return pass.buffers[buffer] ? 0 : pad_to_cache_lines(rows * program.widths[buffer] * 4);
  };
  int64_t total = pad_to_cache_lines(program.buffers * sizeof(float*)), used = total;
  for (int i = 0; i < program.buffers; ++i) total += bytes(i);
  const Scratch scratch(total);
  float** data = static_cast<float**>(scratch.slot());
  for (int i = 0; i < program.buffers; used += bytes(i++))
    data[i] = pass.buffers[i] ? pass.buffers[i] : static_cast<float*>(scratch.slot()) + used / 4;
  const Buffers buffers{data, program.widths, rows};

  threads = max(threads, 1);
  const Step* const end = program.steps + program.count;
  const auto for_pass = [&](Projection p) {
    p.keeps_rows_apart = pass.first_layers != nullptr;
    return p;
  };
  const auto experts_of = [&](const Step* step) {
    Experts e = step->experts;
    e.gate_up = for_pass(e.gate_up), e.down = for_pass(e.down);
    return e;
  };
  Workspace workspace;
  for (const Step* step = program.steps; step < end; ++step) {
    switch (step->kind) {
      case Step::Kind::project:
        reserve(for_pass(step->project.projection), rows, workspace);
        break;
      case Step::Kind::dense:
        break;
      case Step::Kind::elementwise:
        workspace.include(0, step->elementwise.size * sizeof(float));
        break;
      case Step::Kind::attention:
        AttentionKernel(step->attention, pass, buffers).reserve(threads, workspace);
        break;
      case Step::Kind::experts:
        ExpertsKernel(experts_of(step), buffers).reserve(workspace);
    }
  }

  run_with_workspace(workspace, threads, [&](Team& team, Memory memory) {
    for (const Step* step = program.steps; step < end; ++step) {
      const Project& p = step->project;
      switch (step->kind) {
        case Step::Kind::project:
          project(team, memory, for_pass(p.projection), {data[p.input]}, rows, data[p.output],
                  program.widths[p.output]);
          break;
        case Step::Kind::dense:
          run_dense(team, step->dense, buffers);
          break;
        case Step::Kind::elementwise:
          run_elementwise(team, memory, step->elementwise, buffers);
          break;
        case Step::Kind::attention:
          AttentionKernel(step->attention, pass, buffers).run(team, memory);
          break;
        case Step::Kind::experts:
          ExpertsKernel(experts_of(step), buffers).run(team, memory);
      }
    }
  });
}

}  // namespace fewbits::FEWBITS_ISA
