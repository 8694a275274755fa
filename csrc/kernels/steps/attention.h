// The step of attention over a KV cache of any format, with an online softmax.
#pragma once

#include "kernels/attention/prompts.h"
#include "kernels/attention/tokens.h"

namespace fewbits::FEWBITS_ISA {

inline void reserve(const Attend& a, const Pass& pass, Workspace& workspace) {
  TokenAttention(a, pass).reserve(pass.threads, workspace);
  if (pass.batch.decode_rows < pass.batch.rows) PromptAttention(a, pass).reserve(workspace);
}

inline void run(const Attend& a, const Pass& pass, Team& team, Memory memory) {
  const ForwardPass& b = pass.batch;
  const bool attends = a.queries.buffer >= 0, has_prompts = b.decode_rows < b.rows;
  // If the heads do not divide evenly among the threads, each is split along its keys. Splits
  // change the rounding, so an invariant pass splits every token as one alone would be.
  const int64_t heads = a.kv_heads * (b.is_batch_invariant ? 1 : b.decode_rows);
  const int splits = heads % team.size == 0 || heads >= 4 * team.size ? 1 : team.size;
  // A token needs the keys of those before it in its span, so one thread must take them all.
  const bool is_in_order = b.rows == b.span_count || a.kv_heads % team.size == 0;
  const bool is_one_phase = attends && !has_prompts && splits == 1 && is_in_order;
  if (!is_one_phase) {
    // In decode, heads are dealt out singly, so that every thread gets some.
    const int each = has_prompts ? a.kv_heads : 1, pieces = a.kv_heads / each;
    const AttentionHeads all(a, pass);
    share_evenly(team, b.rows * pieces, [&](int64_t i) {
      const int first = int(uint32_t(i) % pieces);
      all.prepare(uint32_t(i) / pieces, first, first + each);
    });
  }
  if (attends && has_prompts)
    PromptAttention(a, pass).run(team, reinterpret_cast<float*>(memory.own));
  if (attends && b.decode_rows > 0) TokenAttention(a, pass).run(team, memory, splits, is_one_phase);
}

}  // namespace fewbits::FEWBITS_ISA
