// Checks one instruction set's kernels against the portable ones, with no Python, so that it can
// run under an emulator. The Makefile builds the former into the namespace `checked`.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <list>
#include <random>
#include <string>
#include <type_traits>

#include "elements.h"
#include "steps.h"

namespace fewbits {
namespace portable {
extern const Kernels kernels;
}
namespace checked {
extern const Kernels kernels;
}
}  // namespace fewbits

using namespace fewbits;
using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

namespace {

constexpr RoundingRule kNearest{Rounding::nearest_even, true, 0};
int checks = 0, failures = 0;

Floats noise(size_t count, float size, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, size);
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

// The results may differ by `tolerance` times their norm.
template <class Values>
void compare_values(const std::string& name, double tolerance, const Values& expected,
                    const Values& actual) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (expected[i] != expected[i] && actual[i] != actual[i]) continue;
    if (expected[i] != actual[i]) error += std::pow(double(expected[i]) - actual[i], 2);
    if (std::isfinite(double(expected[i]))) norm += std::pow(double(expected[i]), 2);
  }
  ++checks;
  if (norm > 0 && error <= tolerance * tolerance * norm) return;
  ++failures;
  std::printf("%s differs by %g\n", name.c_str(), std::sqrt(error / norm));
}

// Runs `work` on both sets of kernels.
template <class Work>
void compare(const std::string& name, double tolerance, const Work& work) {
  compare_values(name, tolerance, work(portable::kernels), work(checked::kernels));
}

enum class Top { numbers, nan, infinity };

Element float_type(int exponent, int mantissa, Top top, NativeFloat native) {
  const int bits = 1 + exponent + mantissa, bias = (1 << (exponent - 1)) - 1;
  const uint32_t all = (1u << (bits - 1)) - 1, infinity = all >> mantissa << mantissa;
  const bool is_ieee = top == Top::infinity;
  const uint32_t max_code = is_ieee ? infinity - 1 : all - (top == Top::nan);
  Floats values(bits <= 8 ? 1 << bits : 0);
  for (uint32_t code = 0; code < values.size(); ++code) {
    const int field = (code & all) >> mantissa, fraction = code & ((1 << mantissa) - 1);
    const float size =
        std::ldexp(fraction + (field ? 1 << mantissa : 0), std::max(field, 1) - bias - mantissa);
    values[code] = code > all ? -size : size;
  }
  return float_element(bits, exponent, mantissa, bias, 0, true, true, max_code,
                       is_ieee ? std::optional(infinity) : std::nullopt,
                       top == Top::numbers ? std::nullopt : std::optional(all), native, values);
}

const Element kFloat16 = float_type(5, 10, Top::infinity, NativeFloat::float16);

struct Type {
  std::string name;
  Element element;
  float size;  // the standard deviation of values that use the type's range
  bool has_int8_kernel() const { return element.kind == Kind::integer || element.step > 0; }
};

Type integers(int bits, bool is_signed) {
  return {(is_signed ? "int" : "uint") + std::to_string(bits), integer_element(bits, is_signed),
          float(1 << (bits - is_signed))};
}

std::vector<Type> every_type() {
  const std::vector<int8_t> iq4{-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
  Element codebook = codebook_element(4, Floats(iq4.begin(), iq4.end()));
  set_integer_table(codebook, iq4, 1);
  Element fp4 = float_type(2, 1, Top::numbers, NativeFloat::none);
  set_integer_table(fp4, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5);
  std::vector<Type> types{
      {"iq4", codebook, 60},
      {"fp4", fp4, 3},
      {"e3m2", float_type(3, 2, Top::numbers, NativeFloat::none), 9},
      {"e4m3", float_type(4, 3, Top::nan, NativeFloat::e4m3), 3},
      {"e5m2", float_type(5, 2, Top::infinity, NativeFloat::e5m2), 3},
      {"float16", kFloat16, 3},
      {"bfloat16", float_type(8, 7, Top::infinity, NativeFloat::bfloat16), 3},
      {"float32", float_type(8, 23, Top::infinity, NativeFloat::float32), 3},
  };
  for (int bits = 2; bits <= 8; ++bits) {
    types.push_back(integers(bits, true));
  }
  return types;
}

Bytes encoded(const Kernels& k, const Floats& x, Shape shape, const Element& e,
              RoundingRule rule = kNearest) {
  Bytes packed(shape.rows * ((shape.cols * e.bits + 7) / 8));
  k.encode_float(x.data(), shape, e, {nullptr, nullptr, 1, shape.cols}, rule, packed.data(), 1);
  return packed;
}

// How a weight is scaled. `zero` is the type of its zero points or offsets. An integer `scale` has
// a second level, and so do the offsets that go with it.
struct Scales {
  int64_t group = 32;
  const Type *zero = nullptr, *scale = nullptr;
};

// A random weight, tiled for these kernels.
class Layer {
 public:
  Layer(const Kernels& k, const Type& type, Shape shape, unsigned seed, Scales scales = {}) {
    const Shape per_group{shape.rows, (shape.cols + scales.group - 1) / scales.group};
    const Shape supers{shape.rows, (shape.cols + kSuperBlock - 1) / kSuperBlock};
    const auto tiled = [&](Shape s, float size, const Element& e, Part part) {
      Bytes& tiles = planes_.emplace_back(k.tiled_bytes(s, e, part));
      const Floats values = noise(s.rows * s.cols, size, seed + planes_.size());
      k.tile(encoded(k, values, s, e).data(), s, e, part, tiles.data(), 1);
      return Plane{tiles.data(), &e};
    };
    const Type *scale = scales.scale, *zero = scales.zero;
    const bool has_two_levels = scale && scale->element.kind == Kind::integer;
    const Part part = has_two_levels ? Part::integer_scales : Part::per_group;
    weight = {shape,
              tiled(shape, type.size, type.element, Part::codes),
              scale ? tiled(per_group, scale->size, scale->element, part)
                    : tiled(per_group, 0.1f / type.size, kFloat16, part),
              zero ? tiled(per_group, zero->size, zero->element, part) : Plane{},
              scales.group,
              per_group.cols,
              1};
    if (!has_two_levels) return;
    weight.super_scale = tiled(supers, 0.1f / type.size / scale->size, kFloat16, Part::per_group);
    if (zero) weight.super_offset = tiled(supers, 0.1f / zero->size, kFloat16, Part::per_group);
  }
  Weight weight;

 private:
  std::list<Bytes> planes_;
};

std::string name_of(const Type& type, Scales scales) {
  return type.name + ":g" + std::to_string(scales.group) +
         (scales.scale ? " under " + scales.scale->name : "") +
         (scales.zero ? " with " + scales.zero->name : "");
}

// Calls check(type, scales) for each of GGUF's K-quants, for NVFP4, and for wider groups.
template <class Check>
void for_each_scaling(const Check& check) {
  const Type uint4 = integers(4, false), uint6 = integers(6, false), int6 = integers(6, true),
             int8 = integers(8, true), int5 = integers(5, true), uint7 = integers(7, false);
  const std::vector<Type> types = every_type();
  const Type &iq4 = types[0], &fp4 = types[1], &e4m3 = types[3];
  check(integers(2, false), Scales{16, &uint4, &uint4});
  check(integers(3, true), Scales{16, nullptr, &int6});
  check(uint4, Scales{32, &uint6, &uint6});
  check(integers(5, false), Scales{32, &uint6, &uint6});
  check(int6, Scales{16, nullptr, &int8});
  check(iq4, Scales{32, nullptr, &int6});
  check(fp4, Scales{16, nullptr, &e4m3});
  check(int8, Scales{64, nullptr, &int5});
  check(uint4, Scales{128, &uint7, &uint7});
}

void check_codes(const Type& type) {
  const Shape shape{3, 1031};
  const Element& e = type.element;
  Floats x = noise(shape.rows * shape.cols, type.size, 1);
  for (size_t i = 0; i < x.size(); i += 3) x[i] = std::ldexp(x[i], int(i % 61) - 40);
  x[7] = INFINITY, x[8] = -0.f, x[9] = e.has_nan ? NAN : 0;
  for (int mode = 0; mode <= int(Rounding::stochastic); ++mode) {
    compare("encoding " + type.name, 0, [&](const Kernels& k) {
      return encoded(k, x, shape, e, {Rounding(mode), mode % 2 == 0, 7});
    });
  }
  compare("decoding " + type.name, 0, [&](const Kernels& k) {
    Floats values(x.size());
    k.decode(encoded(k, x, shape, e).data(), shape, e, {nullptr, nullptr, 1, shape.cols},
             values.data(), 1);
    return values;
  });
  compare("residuals of " + type.name, 1e-5, [&](const Kernels& k) {
    const Floats finite = noise(x.size(), type.size, 2), ones(x.size(), 1.1f);
    Floats sums(3 * 3 * 33);
    k.residuals(finite.data(), shape, e, {ones.data(), nullptr, 32, 33}, ones.data(), sums.data(),
                1);
    return sums;
  });
}

void check_linear(const Type& type, Scales scales) {
  const Shape shape{75, 300};
  const std::string name = name_of(type, scales);
  const Floats bias = noise(shape.rows, 1, 3);
  for (int is_integer = 0; is_integer <= type.has_int8_kernel(); ++is_integer) {
    for (const int rows : {1, 3, 27}) {
      Floats x = noise(rows * shape.cols, 1, 4);
      for (int i = 0; i < 64; ++i) x[i] = -1;  // every code at its extreme
      compare(
          "linear on " + name + (is_integer ? " in int8" : " in float32"), 1e-5,
          [&](const Kernels& k) {
            const Layer layer(k, type, shape, 5, scales);
            Floats out(rows * shape.rows);
            k.linear(
                {{}, bool(is_integer), {32, true}, {}, {{&layer.weight, bias.data(), 0, {}}}, 1},
                x.data(), rows, out.data(), 1);
            return out;
          });
    }
  }
  compare("a backward pass through " + name, 1e-5, [&](const Kernels& k) {
    Floats out(11 * shape.cols);
    k.linear_backward(Layer(k, type, shape, 5, scales).weight, {},
                      noise(11 * shape.rows, 1, 4).data(), 11, out.data(), 1);
    return out;
  });
  compare("looking up " + name, 0, [&](const Kernels& k) {
    const int64_t rows[] = {74, 0, 33};
    Floats out(3 * shape.cols);
    k.look_up(Layer(k, type, shape, 5, scales).weight, rows, 3, out.data(), 1);
    return out;
  });
}

void check_trellis(int bits) {
  const Shape shape{43, 352};
  Floats table(1 << bits);
  for (size_t i = 0; i < table.size(); ++i) table[i] = int(i * 37 % 127) - 63;
  const Element e = trellis_element(bits, table);
  const std::string name = "tcq" + std::to_string(bits);
  const Floats columns = noise(shape.cols, 1, 6);
  for (const int rows : {1, 3, 27}) {
    for (const bool is_integer : {false, true}) {
      compare("linear on " + name, 1e-5, [&](const Kernels& k) {
        const Type codes = integers(bits, false);
        Layer layer(k, codes, shape, 5, {shape.cols});
        layer.weight.codes.element = &e, layer.weight.column_scale = columns.data();
        Floats out(rows * shape.rows);
        k.linear({{}, is_integer, {128, true}, {}, {{&layer.weight, nullptr, 0, {}}}, 1},
                 noise(rows * shape.cols, 1, 4).data(), rows, out.data(), 1);
        return out;
      });
    }
  }
  constexpr int steps = 100, rows = 19;
  const Floats costs(steps, 1);
  // Short numbers make the feedback's products exact, so that fused multiply-adds change nothing.
  Floats feedback = noise(steps * steps, 1, 2);
  for (float& share : feedback) share = share < 0 ? -127 * 0x1p-12f : 127 * 0x1p-12f;
  Floats whole = noise(steps * rows, 20, 1);
  for (float& value : whole) value = std::round(value);
  for (const float* shares : {static_cast<float*>(nullptr), feedback.data()}) {
    compare("searching " + name, 0, [&](const Kernels& k) {
      Floats errors(whole.size());
      Bytes codes(whole.size());
      k.search_trellis({steps, rows, whole.data(), whole.data(), costs.data(), shares,
                        errors.data(), codes.data()},
                       e, 1);
      return codes;
    });
  }
}

struct MatrixCase {
  int64_t rows, cols, weight_group, activation_group;
  int threads = 1;
  bool may_fold = false;
};

// Checks the matrix unit against the portable kernels, and to the bit against the dot products.
void check_matrix_unit(const Type& type, const Type* zero, MatrixCase c,
                       const Type* scale = nullptr) {
  const Scales scales{c.weight_group, zero, scale};
  const Shape shape{c.cols > 1000 ? 9 : 43, c.cols};
  const Floats bias = noise(shape.rows, 1, 3);
  Floats x = noise(c.rows * c.cols, 1, 4);
  std::fill_n(x.begin(), c.cols, -1);  // every code at its extreme
  const auto product = [&](const Kernels& k, bool uses_matrix_unit) {
    const Layer layer(k, type, shape, 5, scales);
    Projection p{};
    p.is_integer = true, p.uses_matrix_unit = uses_matrix_unit;
    p.scaling = {c.activation_group, true, c.may_fold};
    p.outputs[0].weight = &layer.weight, p.outputs[0].bias = bias.data(), p.count = 1;
    Floats out((c.rows + 16) * shape.rows);  // The extra rows must stay zero.
    k.linear(p, x.data(), c.rows, out.data(), c.threads);
    return out;
  };
  std::string name = "the matrix unit on " + name_of(type, scales) + " at";
  for (const int64_t size : {c.rows, c.cols, c.activation_group}) {
    name += " " + std::to_string(size);
  }
  const Floats actual = product(checked::kernels, true);
  compare_values(name, 1e-5, product(portable::kernels, false), actual);
  compare_values(name + ", to the bit,", 0, product(checked::kernels, false), actual);
}

void check_matrix_unit() {
  // These have whole and ragged tiles, and spans of odd and even lengths. The last span may be
  // short, and a row may have an odd number of chunks.
  const MatrixCase cases[] = {
      {24, 20, 20, 20},    {25, 300, 32, 32},   {26, 270, 64, 64},      {27, 300, 96, 96},
      {31, 330, 128, 330}, {32, 256, 256, 256}, {33, 270, 270, 270},    {47, 200, 200, 32},
      {29, 400, 192, 128}, {30, 290, 64, 256},  {50, 300, 128, 128, 3}, {23, 300, 64, 64},
  };
  const Type offsets{"offsets", kFloat16, 0.1f};
  for (const Type& type : every_type()) {
    if (!type.has_int8_kernel()) continue;
    for (const MatrixCase& c : cases) check_matrix_unit(type, nullptr, c);
  }
  for (const int bits : {4, 8}) {
    const Type type = integers(bits, false);
    for (const MatrixCase& c : cases) {
      check_matrix_unit(type, &type, c), check_matrix_unit(type, &offsets, c);
    }
    // This row is longer than any span. The rows take two blocks, and only the first uses the unit.
    if (bits == 8) check_matrix_unit(type, &type, {35, 32800, 32800, 32800, 2});
  }
  for_each_scaling([](const Type& type, Scales scales) {
    for (const int64_t group : {32, 256}) {
      check_matrix_unit(type, scales.zero, {25, 550, scales.group, group}, scales.scale);
    }
    check_matrix_unit(type, scales.zero, {25, 550, scales.group, 32, 1, true}, scales.scale);
  });
}

// Checks a folded product, unless these kernels do not fold.
void check_folding(const Type& type, Scales scales) {
  const Shape shape{75, 300};
  const Floats x = noise(27 * shape.cols, 1, 4);
  const auto product = [&](const Kernels& k, bool may_fold) {
    const Layer layer(k, type, shape, 5, scales);
    Floats out(27 * shape.rows);
    k.linear({{}, true, {32, true, may_fold}, {}, {{&layer.weight, nullptr, 0, {}}}, 1}, x.data(),
             27, out.data(), 1);
    return out;
  };
  const Floats actual = product(checked::kernels, true);
  const bool folds = actual != product(checked::kernels, false);
  compare_values("folding " + name_of(type, scales), 1e-5, product(portable::kernels, folds),
                 actual);
}

// Checks a whole decoder layer with a KV cache of this type: a prefill, and then one decode step.
void check_decoder(const Type& type, bool is_plain_int8 = false) {
  constexpr int heads = 6, kv_heads = 2, width = 64, inner = 100, capacity = 61, experts = 3;
  const int dims = is_plain_int8 ? 64 : 48;
  const Type int8{"int8", integer_element(8, true), 128};
  const Floats gains = noise(width, 1, 6), turns = noise(capacity + dims, 1, 7),
               router = noise(experts * width, 0.1f, 9);
  const Norm norm{Norm::Kind::rms, gains.data(), nullptr, 1e-5f, 0};
  const Norm layer_norm{Norm::Kind::layer, gains.data(), gains.data(), 1e-5f, 0.5f};
  const bool is_scaled = type.element.bits <= 8;
  CacheFormat format{&type.element,
                     is_scaled ? &kFloat16 : nullptr,
                     dims,
                     32,
                     2,
                     16,
                     {-type.size, -0.9f * type.size},
                     2};
  const Element float32 = float_type(8, 23, Top::infinity, NativeFloat::float32);
  if (is_plain_int8) format = {&type.element, &float32, dims, dims, 1, 16, {127}, 1};
  // Kernels without int8 instructions multiply such a cache in floats.
  compare(
      "a decoder with a cache of " + type.name, is_plain_int8 ? 1e-2 : 2e-3, [&](const Kernels& k) {
        const Layer qkv(k, int8, {(heads + 2 * kv_heads) * dims, width}, 1),
            o(k, int8, {width, heads * dims}, 2);
        const Layer gate(k, int8, {inner, width}, 3), up(k, int8, {inner, width}, 4),
            down(k, int8, {width, inner}, 5);
        const Layer gate_up(k, int8, {experts * 2 * 48, width}, 6),
            stack(k, int8, {experts * width, 48}, 7);
        std::vector<Step> steps;
        std::list<Project> projections;
        const auto product = [](const Layer& layer, Norm n, Epilogue epilogue) {
          return Projection{n, false, {}, {}, {{&layer.weight, nullptr, 0, epilogue}}, 1, false};
        };
        const auto project = [&](int from, int to, Norm n, const Layer& layer, Epilogue epilogue) {
          projections.push_back({from, to, product(layer, n, epilogue)});
          steps.push_back({Step::Kind::Project, &projections.back()});
        };
        const Epilogue added{Epilogue::Kind::add, Activation::none, 0.5f};
        project(0, 1, norm, qkv, {});
        Attend a{};
        steps.push_back({Step::Kind::Attend, &a});
        a.queries = {1, 0, dims}, a.keys = {1, heads * dims, dims};
        a.values = {1, (heads + kv_heads) * dims, dims}, a.output = 2;
        a.heads = heads, a.kv_heads = kv_heads, a.dims = dims, a.scale = 0.15f;
        a.query_norm = a.key_norm = norm, a.is_rotary = a.is_causal = true;
        a.window = 50, a.soft_cap = 3, a.sinks = gains.data();
        project(2, 0, {}, o, added);
        project(0, 3, layer_norm, gate, {Epilogue::Kind::store, Activation::gelu, 1});
        project(0, 3, norm, up, {Epilogue::Kind::gate, Activation::silu, 1});
        project(3, 0, {}, down, added);
        const Elementwise gelu{
            {0}, {}, {4}, 1, width, false, layer_norm, Activation::gelu_tanh, 1, nullptr, false};
        const Dense logits{4, {5}, experts, router.data(), nullptr, 1, false};
        // Every expert is chosen, so that a rounding error cannot change the choice.
        const Routing routing{experts, experts, Routing::Scores::softmax, true, nullptr, 1, 1,
                              1,       nullptr};
        const Experts mixture{
            4, 5, 0,    routing, product(gate_up, {}, {}), product(stack, {}, {}), Activation::silu,
            0, 0, true, true};
        steps.insert(steps.end(), {{Step::Kind::Elementwise, &gelu},
                                   {Step::Kind::Dense, &logits},
                                   {Step::Kind::Experts, &mixture}});

        Bytes codes(2 * kv_heads * capacity * dims * 4), scales(codes.size()), mask(capacity, 1);
        mask[0] = mask[40] = 0;
        const Page page{format, codes.data(), scales.data(), 1, kv_heads, capacity, true},
            *pages = &page;
        const PageTable table{&pages, 0, true};
        const Place place{0, 0};
        const std::vector<int32_t> span_of_row(capacity);
        Floats hidden = noise(capacity * width, 1, 8);
        const int64_t widths[] = {width,  qkv.weight.shape.rows, heads * dims, inner, width,
                                  experts};
        for (const auto& [past, tokens] :
             {std::pair(0, capacity - 1), std::pair(capacity - 1, 1)}) {
          const int64_t length = past + tokens;
          const Context context{&length,
                                {mask.data(), 0, 0, length, false},
                                {},
                                {&turns[past], &turns[past + 1], tokens, 1, 20},
                                nullptr};
          const Span span{0, tokens, 0, 0};
          const int decodes = tokens == 1;
          float* const buffers[6] = {&hidden[past * width]};
          k.run_program({steps.data(), int(steps.size()), widths, 6},
                        {&span, span_of_row.data(), 1, tokens, decodes, decodes, true, buffers,
                         &table, &place, &context, nullptr},
                        1);
        }
        return hidden;
      });
}

// Checks a convolution and a scan: a prompt that ends in three guesses, and a pass that keeps two.
void check_recurrence(bool is_delta) {
  constexpr int heads = 4, key_dims = 24, dims = 112, taps = 4, tokens = 21;
  constexpr int keys = 2 * key_dims, width = 2 * keys + heads * dims;
  const Floats weight = noise(width * taps, 0.5f, 1), rates = noise(3 * heads, 1, 2);
  const Convolve convolve{{0}, {1}, width, taps, 0, weight.data(), weight.data(), Activation::silu};
  const Scan scan{{1, 0, key_dims},
                  {1, keys, key_dims},
                  {1, 2 * keys, dims},
                  {0, 0, 1},
                  is_delta ? Operand{0, heads, 1} : Operand{},
                  2,
                  1,
                  heads,
                  2,
                  key_dims,
                  dims,
                  &rates[0],
                  &rates[heads],
                  is_delta ? nullptr : &rates[2 * heads],
                  0,
                  2};
  const Step steps[] = {{Step::Kind::Convolve, &convolve}, {Step::Kind::Scan, &scan}};
  compare(is_delta ? "the gated delta rule" : "Mamba-2", 1e-4, [&](const Kernels& k) {
    Floats x = noise(tokens * width, 1, 3), out(tokens * heads * dims), inputs(taps * width),
           state(heads * key_dims * dims), input_log(3 * width),
           log(3 * heads * (key_dims + dims + 1));
    float *const states[] = {inputs.data(), state.data()}, *const logs[] = {input_log.data(),
                                                                            log.data()};
    const int64_t widths[] = {width, width, heads * dims};
    const std::vector<int32_t> span_of_row(tokens);
    for (const int first : {0, tokens - 1}) {
      const Span span{0, first ? 1 : tokens - 1, 0, 0};
      const Recurrence recurrence{states, logs, first ? 2 : 0, first ? 0 : 3};
      float* const buffers[] = {&x[first * width], nullptr, &out[first * heads * dims]};
      k.run_program({steps, 2, widths, 3},
                    {&span, span_of_row.data(), 1, span.tokens, 0, 0, true, buffers, nullptr,
                     nullptr, nullptr, &recurrence},
                    1);
    }
    return out;
  });
}

void check_accumulators() {
  const Floats values = noise(42 * 70, 1, 9);
  const std::vector<double> x(values.begin(), values.end());
  const auto sums = [&](const auto& kernel, auto method) {
    std::vector<double> out(5 * 37);
    kernel(Product{&x[0], &x[5 * 70], 1, 5, 37, 70, nullptr, nullptr, nullptr, 70, out.data()},
           method, 1);
    return out;
  };
  for (const bool is_wide : {false, true}) {
    compare("float16 sums", 0, [&](const Kernels& k) {
      return sums(k.rounded_sums,
                  SumType{0x1p-10, 0x1p-24, -65504, 65504, {}, false, false, is_wide});
    });
  }
  compare("tensor-core sums", 0, [&](const Kernels& k) {
    return sums(k.tensor_core_sums, TensorCore{16, 25, 23, 0x1p-133, 0x1p-14, 0x1p-14});
  });
}

void check_optimizer() {
  const Shape shape{3, 300};
  for (int moments = 0; moments <= int(Moments::int8); ++moments) {
    compare("AdamW", 0, [&](const Kernels& k) {
      Floats parameters = noise(900, 1, 1), mean(900), square(900);
      Bytes mean_scale(9), square_scale(9);
      for (uint32_t step = 0; step < 4; ++step) {
        k.adamw({shape,
                 parameters.data(),
                 noise(900, 0.1f, step).data(),
                 false,
                 Moments(moments),
                 mean.data(),
                 square.data(),
                 mean_scale.data(),
                 square_scale.data(),
                 {0.9f, 0.1f, 0.99f, 0.01f, 0.999f, 0.1f, 3, 1e-8f, 1e-10f},
                 0,
                 step << 20,
                 0,
                 step << 30},
                1);
      }
      return parameters;
    });
  }
}

}  // namespace

// With the name of a matrix unit as its argument, it checks that unit alone.
int main(int count, char** arguments) {
  if (count > 1) {
    check_matrix_unit();
  } else {
    for (const Type& type : every_type())
      check_codes(type), check_linear(type, {}), check_decoder(type);
    for (const Type& type : every_type()) check_linear(type, {16});
    for_each_scaling(check_linear), for_each_scaling(check_folding);
    check_decoder(integers(8, true), /*is_plain_int8=*/true);
    for (int bits = 2; bits <= 5; ++bits) check_trellis(bits);
    check_recurrence(false), check_recurrence(true);
    check_accumulators();
    check_optimizer();
  }
  std::printf("%s: %d of %d checks agree with the portable kernels\n", arguments[count - 1],
              checks - failures, checks);
  return failures != 0;
}
