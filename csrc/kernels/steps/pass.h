// What each kind of step gets. A kind defines two functions, which kernels/program.h calls:
//   reserve(step, pass, workspace)   includes the scratch memory that it needs
//   run(step, pass, team, memory)    runs on every thread, and ends with a call that shares work
#pragma once

#include "kernels/projection.h"
#include "steps.h"

namespace fewbits::FEWBITS_ISA {

// Some consecutive rows of every buffer.
struct Buffers {
  FEWBITS_INLINE float* row(int buffer, int64_t index) const {
    return data[buffer] + (first + index) * widths[buffer];
  }
  FEWBITS_INLINE float* piece(const Operand& o, int64_t index, int64_t piece) const {
    return row(o.buffer, index) + o.column + piece * o.stride;
  }
  float* const* data;
  const int64_t* widths;
  int64_t first, rows;
};

struct Pass {
  // Calls body(rows, their kind) on parts that cover the pass. It is one part if the products are
  // plain integer sums, which never depend on their batch.
  template <class Body>
  void for_each_part(bool is_integer, const Body& body, bool folds = false) const {
    if (!folds && (is_integer || !batch.is_batch_invariant)) return body(buffers, RowKind::any);
    const int64_t cut = batch.decode_rows;
    if (cut > 0) body({buffers.data, buffers.widths, 0, cut}, RowKind::tokens);
    if (cut < batch.rows)
      body({buffers.data, buffers.widths, cut, batch.rows - cut}, RowKind::prompts);
  }
  const ForwardPass& batch;
  Buffers buffers;
  int threads;
};

// Calls body(index) for each of `count` indices, giving every thread one run of them.
template <class Body>
void share_evenly(Team& team, int64_t count, const Body& body) {
  team.share(team.size, [&](int64_t thread) {
    const int64_t end = count * (thread + 1) / team.size;
    for (int64_t i = count * thread / team.size; i < end; ++i) body(i);
  });
}

}  // namespace fewbits::FEWBITS_ISA
