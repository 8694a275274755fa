// The types that the bindings and the kernels share, and the table of kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fewbits {

enum class Kind { integer, floating, codebook, trellis };
enum class Rounding { nearest_even, nearest_away, toward_zero, up, down, stochastic, to_odd };

// The standard floats that the kernels convert with vector instructions. Any other float of 8 bits
// or fewer is decoded through a table.
enum class NativeFloat { none, e4m3, e5m2, float16, bfloat16, float32 };

// Describes one dtype. Python derives every field, so the core knows no dtype by name.
struct Element {
  Kind kind;
  int bits;  // in storage: 1 to 8, 16 or 32
  bool is_signed;
  NativeFloat native;

  // These describe a float. The codes here are magnitudes: they leave out the sign bit and the
  // `padding` zero bits at the low end.
  int mantissa_bits, bias, padding;
  int sign_shift;
  uint32_t max_code, overflow_code, nan_code;
  bool has_infinity, has_nan, has_zero, has_negative_zero;

  // The value of each code, for types of 8 bits or fewer. A trellis has its table of levels here.
  float values[256];

  // A codebook's values in ascending order, with their codes and the midpoints between them.
  int size;
  float sorted[256];
  uint8_t sorted_codes[256];
  double midpoints[256];
  float midpoints_rounded_down[256];

  // Int8 compute reads a float or codebook of 4 bits or fewer as integers[code] * step.
  int8_t integers[16];
  float step;  // 0 where there is no such table
};

struct Shape {
  int64_t rows, cols;
};

// One scale, and maybe a zero point, for each run of `group` columns of each row.
struct Scaling {
  const float* scale;  // null: unscaled
  const float* zero;
  int64_t group, groups;
};

struct RoundingRule {
  Rounding mode;
  bool saturate;
  uint64_t seed;
};

// A matrix of codes in the tiled layout (see kernels/tiles.h).
struct Plane {
  const uint8_t* data;  // null: absent
  const Element* element;
};

// A plane holds a weight's codes, or a value for each group or super-block. Integer scales and
// offsets keep their own width, where any other value takes a byte or more.
enum class Part { codes, per_group, integer_scales };

constexpr int kSuperBlock = 256;  // the columns that share a scale of the second level

struct Weight {
  Shape shape;
  Plane codes, scale;
  // This holds group offsets, which are added after scaling, if it has floats or a second level.
  // Otherwise it holds zero points.
  Plane zero;
  int64_t group, groups;
  float outer_scale;
  // Stored column i is the weight's column order[i]. It is null if the columns are in order.
  const int32_t* order = nullptr;
  // Integer scales and offsets are multiplied by these, which hold a float16 for each super-block.
  Plane super_scale = {}, super_offset = {};
  // If this is not null, the stored columns are rotated (see kernels/rotation.h). These scales are
  // in the order of the blocks.
  const float* column_scale = nullptr;
  // Row i of this matrix, if there is one, is added to row residual_rows[i]. Those rise.
  const Weight* residual = nullptr;
  const int32_t* residual_rows = nullptr;
};

// How int8 compute quantizes the activations.
struct ActivationScaling {
  int64_t group;
  bool float16_scales;
  bool may_fold = false;  // whether prompts may take the arithmetic of kernels/folding.h
};

// out = x / its RMS * (offset + weight) + bias. A layer norm subtracts the mean from x first.
struct Norm {
  enum class Kind { none, rms, layer } kind;
  const float *weight, *bias;  // either may be null
  float epsilon, offset;
};

enum class Activation {
  none,
  silu,
  gelu,
  gelu_tanh,
  quick_gelu,
  relu,
  relu_squared,
  sigmoid,
  tanh
};

// How a product y is written: out = activation(y), out += scale * y, or out = activation(out) * y.
struct Epilogue {
  enum class Kind { store, add, gate } kind = Kind::store;
  Activation activation = Activation::none;
  float scale = 1;
};

// One linear layer, x . weight^T + bias, which is written to the output from `column` on.
struct Output {
  const Weight* weight;
  const float* bias;  // may be null
  int64_t column;
  Epilogue epilogue;
};

// How float compute rounds its operands.
struct FloatRounding {
  const Element* weights;  // what the decoded weights are rounded to; may be null
  bool is_all_bfloat16;    // both the rounded weights and the activations are bfloat16
};

// Float products and those that may fold have one kernel for single tokens and one for prompts,
// which round differently. Naming one makes a row's result independent of the other rows.
enum class RowKind { any, tokens, prompts };

// Up to three linear layers that share their input and their weight format.
struct Projection {
  Norm norm;
  bool is_integer;
  ActivationScaling scaling;  // used only by int8 compute
  FloatRounding rounding;
  Output outputs[3];
  int count;
  bool uses_matrix_unit = false;  // as the table of kernels says; only int8 compute does
  RowKind row_kind = RowKind::any;
};

struct CacheFormat;
struct Program;
struct ForwardPass;

// A matrix product with an emulated accumulator:
//   out[batch, rows, outputs] = x[batch, rows, cols] . w[batch, outputs, cols]^T + bias
// With scales, each span of columns is summed separately, scaled, and added in float32.
struct Product {
  const double *x, *w;
  int64_t batch, rows, outputs, cols;
  const double* bias;              // may be null
  const float *x_scale, *w_scale;  // [batch, rows or outputs, spans]; both or neither
  int64_t span;
  double* out;
};

// A float or an integer type that a running sum is rounded to.
struct SumType {
  double eps, least_step;  // the step at x is the larger of eps * (x's binade) and least_step
  double min, max;
  RoundingRule rule;
  bool flushes;  // whether a sum that rounds to a subnormal becomes zero
  bool is_float64;
  bool has_wide_operands;  // a product may not fit a double
};

// One kind of matrix instruction; numeric/tensor_cores.py explains the fields.
struct TensorCore {
  int block, alignment_bits, result_bits;
  double least_binade, x_least_normal, w_least_normal;
};

enum class Moments { float32, bfloat16, e4m3, int8 };
// These repeat constants of kernels/base/adamw.py, which gives the reasons for them.
constexpr int kMomentBlock = 256;
constexpr int32_t kLeastRootShift = 17, kMostRootShift = 21, kLeastMeanScale = 127 - 7;
constexpr float kMeanLimit = 248;
constexpr float kGradientLimit = 0x1p62f;

// kernels/base/interface.py explains the fields of AdamRates and AdamStep.
struct AdamRates {
  float beta1, rest1, beta2, rest2, decay, step_size, root_gain, epsilon, least_root;
};
struct AdamStep {
  Shape shape;
  void* parameters;
  const void* gradients;
  bool has_bfloat16_parameters;
  Moments moments;
  void *mean, *square;
  uint8_t *mean_scale, *square_scale;
  AdamRates rates;
  int64_t first_index;
  uint32_t mean_key, parameter_key, phase;
};

constexpr int kMaxGridColumns = 128;

// The arrays of kernels/ops/grids.py, which describes them. Rows are the last axis of each.
struct GridSearch {
  int64_t groups, rows, candidates;
  int cols;
  const float *x, *costs, *feedback, *scales, *offsets;  // feedback and offsets may be null
  float *rounded, *best_scale, *best_offset;
};

// The arrays of kernels/ops/trellis.py, which describes them. Each is [steps, rows], but for
// `feedback`, which is [steps, steps] and may be null, and `costs`.
struct TrellisSearch {
  int64_t steps, rows;
  const float *targets, *values, *costs, *feedback;
  float* errors;
  uint8_t* codes;
};

constexpr int kChunk = 32;              // the columns that a kernel takes in one step
constexpr int kHalfChunk = kChunk / 2;  // Int8 compute takes groups that are multiples of this.

// The kernels of one instruction set. The last argument of each is the number of threads.
struct Kernels {
  const char* name;
  void (*extents)(const float* x, Shape, int64_t group, float* low, float* high, int);
  // These five return whether the type could express every value.
  bool (*encode_float)(const float* x, Shape, const Element&, Scaling, RoundingRule, uint8_t*, int);
  bool (*encode_double)(const double* x, Shape, const Element&, Scaling, RoundingRule, uint8_t*,
                        int);
  bool (*encode_int32)(const int32_t* x, Shape, const Element&, RoundingRule, uint8_t*, int);
  bool (*encode_int64)(const int64_t* x, Shape, const Element&, RoundingRule, uint8_t*, int);
  bool (*convert)(const uint8_t* source, Shape, const Element& from, const Element& to,
                  RoundingRule, uint8_t* packed, int);
  // Rounds to nearest even. Returns whether every value was in range; if not, `out` is invalid.
  bool (*round_to_int32)(const float* x, int64_t count, int32_t* out, int);
  void (*decode)(const uint8_t* packed, Shape, const Element&, Scaling, float* out, int);
  void (*residuals)(const float* x, Shape, const Element&, Scaling, const float* importance,
                    float* sums, int);
  void (*search_grids)(const GridSearch&, const Element&, int);
  void (*search_trellis)(const TrellisSearch&, const Element&, int);
  int64_t (*tiled_bytes)(Shape, const Element&, Part);
  void (*tile)(const uint8_t* packed, Shape, const Element&, Part, uint8_t* tiled, int);
  void (*untile)(const uint8_t* tiled, Shape, const Element&, Part, const int64_t* rows,
                 int64_t count, uint8_t* packed, int);
  void (*linear)(const Projection&, const float* x, int64_t rows, float* out, int);
  void (*linear_backward)(const Weight&, FloatRounding, const float* x, int64_t rows, float* out,
                          int);
  void (*look_up)(const Weight&, const int64_t* rows, int64_t count, float* out, int);
  void (*write_cache)(const CacheFormat&, const float* x, int64_t rows, uint8_t* codes,
                      uint8_t* scales, int);
  void (*run_program)(const Program&, const ForwardPass&, int);
  void (*rounded_sums)(const Product&, SumType, int);
  void (*tensor_core_sums)(const Product&, TensorCore, int);
  bool (*gradients_in_range)(const void* gradients, int64_t count, bool is_bfloat16, int);
  void (*adamw)(const AdamStep&, int);
  // `amx` and `i8mm` are copies of another table that set this, for callers to put in a Projection.
  bool uses_matrix_unit = false;
};

}  // namespace fewbits
