// Checks one instruction set's kernels against the portable ones, with no Python, so that it can
// run under an emulator. The Makefile builds the former into the namespace `checked`.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <string>
#include <type_traits>

#include "decoder.h"
#include "elements.h"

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

// Runs `work` on both sets of kernels. The results may differ by `tolerance` times their norm.
template <class Work>
void compare(const std::string& name, double tolerance, const Work& work) {
  const auto expected = work(portable::kernels), actual = work(checked::kernels);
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
    types.push_back(
        {"int" + std::to_string(bits), integer_element(bits, true), float(1 << (bits - 1))});
  }
  return types;
}

Bytes encoded(const Kernels& k, const Floats& x, Shape shape, const Element& e,
              RoundingRule rule = kNearest) {
  Bytes packed(shape.rows * ((shape.cols * e.bits + 7) / 8));
  k.encode_float(x.data(), shape, e, {nullptr, nullptr, 1, shape.cols}, rule, packed.data(), 1);
  return packed;
}

// A random weight in groups of 32, tiled for these kernels.
class Layer {
 public:
  Layer(const Kernels& k, const Type& type, Shape shape, unsigned seed) {
    const Shape per_group{shape.rows, (shape.cols + 31) / 32};
    const auto tiled = [&](Shape s, float size, const Element& e, Part part) {
      Bytes tiles(k.tiled_bytes(s, e, part));
      k.tile(encoded(k, noise(s.rows * s.cols, size, seed), s, e).data(), s, e, part, tiles.data(),
             1);
      return tiles;
    };
    codes_ = tiled(shape, type.size, type.element, Part::codes);
    scales_ = tiled(per_group, 0.1f / type.size, kFloat16, Part::per_group);
    weight = {
        shape, {codes_.data(), &type.element}, {scales_.data(), &kFloat16}, {}, 32, per_group.cols,
        1};
  }
  Weight weight;

 private:
  Bytes codes_, scales_;
};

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

void check_linear(const Type& type) {
  const Shape shape{75, 300};
  const Floats bias = noise(shape.rows, 1, 3);
  for (int is_integer = 0; is_integer <= type.has_int8_kernel(); ++is_integer) {
    for (const int rows : {1, 3, 27}) {
      Floats x = noise(rows * shape.cols, 1, 4);
      for (int i = 0; i < 64; ++i) x[i] = -1;  // every code at its extreme
      compare("linear on " + type.name + (is_integer ? " in int8" : " in float32"), 1e-5,
              [&](const Kernels& k) {
                const Layer layer(k, type, shape, 5);
                Floats out(rows * shape.rows);
                k.linear({{},
                          bool(is_integer),
                          {32, true},
                          {},
                          {{&layer.weight, bias.data(), 0, Epilogue::store}},
                          1},
                         x.data(), rows, out.data(), 1);
                return out;
              });
    }
  }
  compare("a backward pass through " + type.name, 1e-5, [&](const Kernels& k) {
    Floats out(11 * shape.cols);
    k.linear_backward(Layer(k, type, shape, 5).weight, {}, noise(11 * shape.rows, 1, 4).data(), 11,
                      out.data(), 1);
    return out;
  });
  compare("looking up " + type.name, 0, [&](const Kernels& k) {
    const int64_t rows[] = {74, 0, 33};
    Floats out(3 * shape.cols);
    k.look_up(Layer(k, type, shape, 5).weight, rows, 3, out.data(), 1);
    return out;
  });
}

// Checks a whole decoder layer with a KV cache of this type: a prefill, and then one decode step.
void check_decoder(const Type& type) {
  constexpr int heads = 6, kv_heads = 2, dims = 48, width = 64, inner = 100, capacity = 61;
  const Type int8{"int8", integer_element(8, true), 128};
  const Floats gains = noise(width, 1, 6), frequencies = noise(dims / 2, 1, 7);
  const Norm norm{gains.data(), 1e-5f};
  const bool is_scaled = type.element.bits <= 8;
  const CacheFormat format{&type.element,
                           is_scaled ? &kFloat16 : nullptr,
                           dims,
                           32,
                           2,
                           16,
                           {-type.size, -0.9f * type.size},
                           2};
  compare("a decoder with a cache of " + type.name, 2e-3, [&](const Kernels& k) {
    const Layer qkv(k, int8, {(heads + 2 * kv_heads) * dims, width}, 1),
        o(k, int8, {width, heads * dims}, 2);
    const Layer gate(k, int8, {inner, width}, 3), up(k, int8, {inner, width}, 4),
        down(k, int8, {width, inner}, 5);
    const auto project = [](int from, int to, Norm n, const Layer& layer, Epilogue epilogue) {
      return Step{Step::Kind::project,
                  from,
                  to,
                  {n, false, {}, {}, {{&layer.weight, nullptr, 0, epilogue}}, 1},
                  {}};
    };
    const Step steps[] = {
        project(0, 1, norm, qkv, Epilogue::store),
        {Step::Kind::attend, 1, 2, {}, {0, heads, kv_heads, dims, 0.15f, norm, norm, true, 50}},
        project(2, 0, {}, o, Epilogue::add),
        project(0, 3, norm, gate, Epilogue::store),
        project(0, 3, norm, up, Epilogue::gate),
        project(3, 0, {}, down, Epilogue::add),
    };
    Bytes codes(2 * kv_heads * capacity * dims * 4), scales(codes.size()), mask(capacity, 1);
    mask[0] = mask[40] = 0;
    const CacheLayer layer{codes.data(), scales.data(), capacity};
    Floats hidden = noise(capacity * width, 1, 8);
    int64_t positions[capacity];
    for (int i = 0; i < capacity; ++i) positions[i] = i;
    const Program program{steps, 6, {width, qkv.weight.shape.rows, heads * dims, inner}};
    for (const auto [past, tokens] : {std::pair(0, capacity - 1), std::pair(capacity - 1, 1)}) {
      k.run_program(program,
                    {1, tokens, past, &hidden[past * width], positions + past, mask.data(),
                     frequencies.data(), dims / 2, 1, format, &layer},
                    1);
    }
    return hidden;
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
      return sums(k.rounded_sums, SumType{0x1p-10, 0x1p-24, -65504, 65504, false, false, is_wide});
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
                 {0.9f, 0.1f, 0.99f, 0.01f, 0.999f, 0.1f, 3, 1e-8f},
                 0,
                 step << 20,
                 0},
                1);
      }
      return parameters;
    });
  }
}

}  // namespace

int main(int, char** arguments) {
  for (const Type& type : every_type()) check_codes(type), check_linear(type), check_decoder(type);
  check_accumulators();
  check_optimizer();
  std::printf("%s: %d of %d checks agree with the portable kernels\n", arguments[0],
              checks - failures, checks);
  return failures != 0;
}
