// The fused steps of a decoder's forward pass. Python lists them once, and one call runs them all.
#pragma once

#include "core.h"

namespace fewbits {

// The format of a KV cache. One token of one head is a packed row; its scales are stored apart.
struct CacheFormat {
  const Element* element;
  const Element* scale;  // null: unscaled
  int dims, group, groups;
  int rotation;  // the size of the Hadamard blocks applied first; 0 for none
  // A group's scale is its value of largest magnitude, divided by whichever of these gives the
  // least squared error.
  float divisors[8];
  int divisor_count;
};

// One layer of a KV cache, as rows indexed by [key or value][sequence][head][capacity].
struct CacheLayer {
  uint8_t *codes, *scales;
  int64_t capacity;
};

// An attention step. An input row holds the query, key and value heads of one token, and an output
// row holds the result for each query head.
struct Attention {
  int layer, heads, kv_heads, dims;
  float scale;
  Norm query_norm, key_norm;  // applied to each head
  bool is_rotary;
  int64_t window;  // the most keys that a query sees, its own included
};

struct Step {
  enum class Kind { project, attend, normalize } kind;
  int input, output;      // buffer indices; buffer 0 holds the hidden states
  Projection projection;  // a normalize step uses only its norm
  Attention attention;
};

constexpr int kMaxBuffers = 8;

struct Program {
  const Step* steps;
  int count;
  int64_t widths[kMaxBuffers];
};

// One forward pass over the new tokens of a batch. Every sequence has `past` tokens in the cache.
struct ForwardPass {
  int64_t sequences, tokens, past;
  float* hidden;             // [sequence][token][width]: the input, and then the result
  const int64_t* positions;  // [sequence][token]
  const uint8_t* mask;       // [sequence][past + tokens]: 0 hides a key; may be null
  const float* frequencies;  // of the rotary embedding
  int frequency_count;
  float rotary_scale;
  CacheFormat format;
  const CacheLayer* layers;
};

}  // namespace fewbits
