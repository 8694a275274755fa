// The fused operations of a decoder. Python lists them; one call then runs the whole list.
#pragma once

#include "core.h"

namespace fewbits {

// How keys and values are stored: each token's row of a head is packed, with its scales apart.
struct CacheFormat {
  const Element* element;
  const Element* scale;  // null: unscaled
  int dims, group, groups;
  int rotation;  // the size of the Hadamard blocks applied first; 0 for none
  // A group's scale is its extreme value divided by one of these: whichever loses least.
  float reaches[8];
  int reach_count;
};

// [keys, values][sequence][head][capacity] rows
struct CacheLayer {
  uint8_t *codes, *scales;
  int64_t capacity;
};

// From rows of [query heads, key heads, value heads] to rows of query heads.
struct Attention {
  int layer, heads, kv_heads, dims;
  float scale;
  Norm query_norm, key_norm;  // of each head
  bool is_rotary;
  int64_t window;  // the most keys that a query sees, its own included
};

struct Step {
  enum class Kind { project, attend, normalize } kind;
  int input, output;      // buffers; the first holds the hidden states
  Projection projection;  // to normalize takes only its norm
  Attention attention;
};

constexpr int kMostBuffers = 8;

struct Program {
  const Step* steps;
  int count;
  int64_t widths[kMostBuffers];
};

// New tokens of a batch of sequences, which all have `past` tokens in the cache.
struct Pass {
  int64_t sequences, tokens, past;
  float* hidden;             // [sequence][token][width]: the input, and then the result
  const int64_t* positions;  // [sequence][token]
  const uint8_t* mask;       // [sequence][past + tokens]: which keys count; null for all
  const float* frequencies;  // of the rotary embedding
  int frequency_count;
  float rotary_gain;
  CacheFormat format;
  const CacheLayer* layers;
};

}  // namespace fewbits
