// What the bindings and the kernels agree on: element types, jobs, and the table of kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fewbits {

enum class Kind { integer, floating, codebook };
enum class Rounding { nearest_even, nearest_away, toward_zero, up, down, stochastic };

// The kernels that read a type without a table. Every other float of 8 bits or fewer has one.
enum class Hardware { none, e4m3, e5m2, float16, bfloat16, float32 };

// One dtype. Python derives every field, so the core knows no dtype by name.
struct Element {
  Kind kind;
  int bits;  // in storage: 1 to 8, 16 or 32
  bool is_signed;
  Hardware hardware;

  // Floats. The codes are magnitudes, below the sign bit and above `padding` zero bits.
  int mantissa_bits, bias, padding;
  int sign_shift;
  uint32_t max_code, overflow_code, nan_code;
  bool has_infinity, has_nan, has_zero, has_negative_zero;

  // Types of 8 bits or fewer: the value of each code.
  float values[256];

  // Codebooks: the values in rising order, with their codes and the midpoints between them.
  int size;
  float sorted[256];
  uint8_t sorted_codes[256];
  double midpoints[256];
  float midpoints_rounded_down[256];

  // Types of 4 bits or fewer that int8 compute can read: value = integers[code] * step.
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

// What a plane holds decides how it is tiled.
enum class Part { codes, per_group };

struct Weight {
  Shape shape;
  Plane codes, scale;
  Plane zero;  // integers are zero points; floats are added to the scaled values instead
  int64_t group, groups;
  float outer_scale;
  const int32_t* order = nullptr;  // the column that each stored one stands for; null: its own
};

// How int8 compute quantizes the activations.
struct ActivationScaling {
  int64_t group;
  bool float16_scales;
};

// Division by the root mean square, and then a weight for each column.
struct Norm {
  const float* weight;  // null: no norm
  float epsilon;
};

// What becomes of a product y: out = y; out += y; out = silu(out) * y.
enum class Epilogue { store, add, gate };

// x . weight^T + bias, which goes to the output's columns from `column` on.
struct Output {
  const Weight* weight;
  const float* bias;  // may be null
  int64_t column;
  Epilogue epilogue;
};

// Of float compute.
struct FloatRounding {
  const Element* weights;  // what the decoded weights are rounded to; may be null
  bool is_all_bfloat16;    // that is bfloat16, and so are the activations' values
};

// Weights that are stored alike and take the same input.
struct Projection {
  Norm norm;
  bool is_integer;
  ActivationScaling scaling;  // of int8 compute
  FloatRounding rounding;
  Output outputs[3];
  int count;
};

struct CacheFormat;
struct Program;
struct Pass;

// out[batch, rows, outputs] = x[batch, rows, cols] . w[batch, outputs, cols]^T + bias, summed in a
// given way. With scales, each span of columns is summed apart, scaled, and added in float32.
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
  bool saturates;
  bool is_float64;
  bool has_wide_operands;  // a product may not fit a double
};

// One kind of matrix instruction; numeric/tensor_cores.py explains the fields.
struct TensorCore {
  int block, alignment_bits, result_bits;
  double least_binade, x_least_normal, w_least_normal;
};

enum class Moments { float32, bfloat16, e4m3, int8 };
constexpr int kMomentBlock = 256;
constexpr int32_t kLeastMomentScale = 127 - 44;
constexpr float kLargestGradient = 0x1p62f;

// kernels/adamw.py explains the fields of these two.
struct AdamRates {
  float beta1, rest1, beta2, rest2, decay, step_size, root_gain, epsilon;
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
  uint32_t moment_key, parameter_key;
};

constexpr int kChunk = 32;  // the columns that a kernel takes in one step

// Every kernel of one instruction set. Each takes the number of threads last.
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
  // To the nearest even. Returns whether every value was in range; if not, `out` is of no use.
  bool (*round_to_int32)(const float* x, int64_t count, int32_t* out, int);
  void (*decode)(const uint8_t* packed, Shape, const Element&, Scaling, float* out, int);
  void (*residuals)(const float* x, Shape, const Element&, Scaling, const float* importance,
                    float* sums, int);
  int64_t (*tiled_bytes)(Shape, const Element&, Part);
  void (*tile)(const uint8_t* packed, Shape, const Element&, Part, uint8_t* tiled, int);
  void (*untile)(const uint8_t* tiled, Shape, const Element&, Part, const int64_t* rows,
                 int64_t count, uint8_t* packed, int);
  void (*linear)(const Projection&, const float* x, int64_t rows, float* out, int);
  void (*combine_rows)(const Weight&, FloatRounding, const float* x, int64_t rows, float* out, int);
  void (*look_up)(const Weight&, const int64_t* rows, int64_t count, float* out, int);
  void (*write_cache)(const CacheFormat&, const float* x, int64_t rows, uint8_t* codes,
                      uint8_t* scales, int);
  void (*run_program)(const Program&, const Pass&, int);
  void (*rounded_sums)(const Product&, SumType, int);
  void (*tensor_core_sums)(const Product&, TensorCore, int);
  bool (*are_tame)(const void* gradients, int64_t count, bool is_bfloat16, int);
  void (*adamw)(const AdamStep&, int);
};

}  // namespace fewbits
