// The step of linear layers with packed weights.
#pragma once

#include "kernels/steps/pass.h"

namespace fewbits::FEWBITS_ISA {

inline void reserve(const Project& step, const Pass& pass, Workspace& workspace) {
  Projection p = step.projection;
  pass.for_each_part(
      p.is_integer,
      [&](Buffers part, RowKind rows) {
        p.row_kind = rows;
        reserve(p, part.rows, workspace);
      },
      p.is_integer && IntegerKernel::can_fold(p));
}

inline void run(const Project& step, const Pass& pass, Team& team, Memory memory) {
  Projection p = step.projection;
  pass.for_each_part(
      p.is_integer,
      [&](Buffers part, RowKind rows) {
        p.row_kind = rows;
        project(team, memory, p, {part.row(step.input, 0)}, part.rows, part.row(step.output, 0),
                part.widths[step.output]);
      },
      p.is_integer && IntegerKernel::can_fold(p));
}

}  // namespace fewbits::FEWBITS_ISA
