// The step that multiplies each head by its own matrix, as latent attention does.
#pragma once

#include "kernels/stacks.h"
#include "kernels/steps/project.h"

namespace fewbits::FEWBITS_ISA {

// Each thread takes whole heads, so the memory that a product shares is the thread's own too.
inline Workspace products_of(const ProjectHeads& step, const Pass& pass) {
  Workspace products;
  reserve(Project{-1, -1, step.projection}, pass, products);
  return products;
}

inline void reserve(const ProjectHeads& step, const Pass& pass, Workspace& workspace) {
  const Workspace products = products_of(step, pass);
  workspace.include(0, pad_to_cache_lines(products.own_bytes) + products.shared_bytes);
}

inline void run(const ProjectHeads& step, const Pass& pass, Team& team, Memory memory) {
  const Memory own{memory.own + pad_to_cache_lines(products_of(step, pass).own_bytes), memory.own};
  Projection p = step.projection;
  pass.for_each_part(p.is_integer, [&](Buffers part, RowKind rows) {
    p.row_kind = rows;
    share_evenly(team, step.heads, [&](int64_t head) {
      const InputRows x{part.piece(step.x, 0, head), nullptr, part.widths[step.x.buffer]};
      as_team(1, [&](Team& alone) {
        project_by_one(alone, own, p, int(head), step.heads, x, part.rows,
                       part.piece(step.out, 0, head), part.widths[step.out.buffer]);
      });
    });
  });
}

}  // namespace fewbits::FEWBITS_ISA
