// The fused steps of a forward pass. Python lists them once, and one call runs them all.
#pragma once

#include "core.h"

namespace fewbits {

constexpr int kLongestHead = 576;  // DeepSeek's latent, with the part of a key that is rotated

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

  // Tells whether a row is int8 under one float32 scale, which is never negative.
  __attribute__((always_inline)) bool is_plain_int8() const {
    return element->kind == Kind::integer && element->bits == 8 && groups == 1 && scale &&
           scale->bits == 32 && divisor_count == 1;
  }
};

// Cached keys and values, as rows indexed by [key or value][slot][head][token]. The engine's slots
// are layers, and those of a transformers cache are sequences.
struct Page {
  CacheFormat format;
  uint8_t *codes, *scales;
  int64_t slots, heads, tokens;
  bool has_values;  // In latent attention, the keys are the values too.
};

// One sequence's pages. Token t is in row t % tokens of page t / tokens - first. A ring is a single
// page, whose new tokens overwrite those that have left a sliding window.
struct PageTable {
  const Page* const* pages;
  int64_t first;
  bool is_ring;
};

// Pieces of a buffer's row, such as heads. Piece i starts at column + i * stride.
struct Operand {
  int buffer = -1;  // -1: absent
  int64_t column = 0, stride = 0;
};

// Linear layers, from one buffer to another.
struct Project {
  int input, output;
  Projection projection;
};

// Multiplies each of `heads` pieces of a row by its own matrix. The projection has one output,
// which is a stack of those.
struct ProjectHeads {
  Operand x, out;
  int heads;
  Projection projection;
};

// A linear layer whose weight is plain float32, such as a router or half of a LoRA. It writes
// scale * (x . weight^T + bias) to `outputs` values of a row, or adds that.
struct Dense {
  int input;
  Operand out;
  int64_t outputs;
  const float *weight, *bias;
  float scale;
  bool adds;
};

// out = scale * activation(norm(x)) * factor, or out += that, for each of `count` pieces of a row.
struct Elementwise {
  Operand x, factor, out;
  int64_t count, size;
  bool is_x_scalar;  // one value of x stands for a whole piece
  Norm norm;
  Activation activation;
  float scale;
  const float* learned_scale;  // multiplies `scale`; may be null
  bool adds;
};

// Which two dimensions of a head turn together: i and i + pairs, or 2i and 2i + 1. The third kind
// reads neighbours, and writes them to the two halves.
enum class Pairing { halves, neighbours, neighbours_to_halves };

// Appends keys and values to a cache layer, and attends over it. A step without keys reads what
// another one appended, and a step without queries only appends.
struct Attend {
  Operand queries, keys, values;
  int output, layer, context;  // indices of a buffer, a cache layer and a context
  int heads, kv_heads, dims;
  float scale;
  Norm query_norm, key_norm, value_norm;  // applied to each head
  bool is_rotary, is_causal;
  int64_t window;      // the most keys that a causal query sees, its own included
  float soft_cap;      // scores become soft_cap * tanh(score / soft_cap); 0 for none
  const float* sinks;  // for each head, the score of one more key, whose value is 0; may be null
  Pairing pairing;
  int64_t first_key;  // No query sees an earlier one.
};

// A causal convolution with its own taps for each channel. Its state is its last `taps` inputs, as
// [token][channel], and an entry of its log is one input.
struct Convolve {
  Operand x, out;
  int64_t channels;
  int taps, layer;             // The layer is an index among the recurrent ones.
  const float *weight, *bias;  // [channel][tap]; the bias may be null
  Activation activation;
};

// A recurrence over a state S[head][key dimension][value dimension]. For each token,
//   step = clamp(softplus(time step + time_bias)),  S *= exp(-exp(log_rate) * step),
//   S += key * change^T,  output = S^T query + skip * value.
// In Mamba-2, change = step * value. With strengths it is the gated delta rule: keys have unit
// length, queries that over sqrt(key_dims), and change = sigmoid(strength) * (value - S^T key).
struct Scan {
  Operand queries, keys, values, time_steps, strengths;
  int output, layer;
  int heads, key_heads, key_dims, value_dims;  // Neighbouring heads share their queries and keys.
  const float *log_rates, *time_bias, *skips;  // one for each head; the skips may be null
  float least_step, most_step;
};

// How a token's experts and their weights follow from the router's logits.
struct Routing {
  int experts, top_k;
  // Given scores are the weights themselves, and 0 for the experts that a token does not take.
  enum class Scores { softmax, sigmoid, given } scores;
  bool normalizes;           // whether the chosen scores are divided by their sum
  const float* choice_bias;  // changes which experts are chosen, but not their weights; may be null
  // Only the best `top_groups` groups of experts are eligible, ranked by their two best scores.
  int groups, top_groups;
  float scale;
  const float* expert_scales;  // may be null
};

// A mixture of MLPs. Each projection has one output: a stack with a matrix for each expert.
struct Experts {
  int input, logits, output;
  Routing routing;
  Projection gate_up, down;
  Activation activation;
  // With a limit, the gate is gpt-oss's: gates and values alternate, both are clamped, and the
  // result is gate * sigmoid(alpha * gate) * (value + 1).
  float limit, alpha;
  bool adds, is_gated;
};

// Each kind of step has a `reserve` and a `run` in kernels/steps, and a binding that checks it.
#define FEWBITS_STEPS(X) \
  X(Project) X(ProjectHeads) X(Dense) X(Elementwise) X(Attend) X(Convolve) X(Scan) X(Experts)

struct Step {
#define FEWBITS_KIND(name) name,
  enum class Kind { FEWBITS_STEPS(FEWBITS_KIND) } kind;
#undef FEWBITS_KIND
  const void* fields;  // the struct of that kind
};

struct Program {
  const Step* steps;
  int count;
  const int64_t* widths;  // of each buffer's rows
  int buffers;
};

// What attention needs to know about the tokens of one pass. Layers of one kind share a context.
// The last column of a mask or a bias belongs to each span's last key.
struct Context {
  const int64_t* lengths;  // the keys of each span, the new ones included
  struct {
    const uint8_t* data;  // 1 shows a key, and 0 hides it; may be null
    int64_t span_stride, token_stride, width;
    bool is_complete;  // whether it replaces the causal mask and the window, or only adds to them
  } mask;
  struct {
    const float* data;  // added to the scores; may be null
    int64_t span_stride, head_stride, token_stride, width;
  } bias;
  struct {
    const float *cos, *sin;
    int64_t rows, stride;  // A pass of more rows goes through the table again.
    int pairs;             // Any later dimensions stay as they are.
  } rotary;
  // For each row, the keys after its own that it sees, as within an image; may be null.
  const int64_t* later_keys;
};

// Consecutive new tokens of one sequence, each of which has a row in every buffer.
struct Span {
  int64_t first_row, tokens;
  int64_t first_table, slot;  // These are added to those of a layer's place.
};

// What one span's sequence keeps for each recurrent layer. A state cannot be taken back, so tokens
// that may be are kept out of it, and their updates wait in a log. A pass first applies `replayed`
// entries of the log, and then its own tokens. It leaves the last `logged` of all those in the log.
struct Recurrence {
  float *const *states, *const *logs;  // A null state starts as zeros, and is not kept.
  int64_t replayed, logged;
};

// Where a cache layer's keys and values are.
struct Place {
  int64_t table, slot;
};

// One forward pass over a ragged batch. The spans that decode come first. Their rows take the
// kernels for single tokens, and the other rows those for prompts.
struct ForwardPass {
  const Span* spans;
  const int32_t* span_of_row;
  int64_t span_count, rows, decode_spans, decode_rows;
  bool is_batch_invariant;  // whether a row's result must not depend on the other rows
  float* const* buffers;    // null for those that the caller does not need
  const PageTable* tables;
  const Place* places;  // of each cache layer
  const Context* contexts;
  const Recurrence* recurrences;  // of each span
};

// Calls body(step) on each step, as the struct of its kind.
template <class Body>
void for_each_step(const Program& program, const Body& body) {
  for (const Step* step = program.steps; step < program.steps + program.count; ++step) {
#define FEWBITS_CASE(name) \
  if (step->kind == Step::Kind::name) body(*static_cast<const name*>(step->fields));
    FEWBITS_STEPS(FEWBITS_CASE)
#undef FEWBITS_CASE
  }
}

}  // namespace fewbits
