// The Python boundary. Every size is checked here, so that kernels can trust theirs.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "core.h"
#include "runtime.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace fewbits;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <class T>
using Matrix = Array<T, 2>;
template <class T>
using Vector = Array<T, 1>;
using OptionalFloats = std::optional<Matrix<const float>>;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
Shape shape_of(const Matrix<T>& matrix) {
  return {int64_t(matrix.shape(0)), int64_t(matrix.shape(1))};
}

template <class T>
void require_shape(const Matrix<T>& matrix, Shape shape, const char* message) {
  require(shape_of(matrix).rows == shape.rows && shape_of(matrix).cols == shape.cols, message);
}

Shape packed_shape(Shape shape, const Element& e) {
  require(shape.rows >= 0 && shape.cols >= 0 && shape.cols < int64_t{1} << 56, "bad shape");
  return {shape.rows, ceil_div(shape.cols * e.bits, 8)};
}

// A group longer than the row is the row.
int64_t checked_group(int64_t group, int64_t cols) {
  require(group > 0, "a group needs at least one element");
  return std::min(group, std::max<int64_t>(cols, 1));
}

Scaling checked_scaling(Shape shape, const OptionalFloats& scale, const OptionalFloats& zero,
                        int64_t group) {
  group = checked_group(group, shape.cols);
  const Shape per_group{shape.rows, ceil_div(shape.cols, group)};
  require(scale || !zero, "zero points need scales");
  if (scale) require_shape(*scale, per_group, "the scales do not match the groups");
  if (zero) require_shape(*zero, per_group, "the zero points do not match the groups");
  return {scale ? scale->data() : nullptr, zero ? zero->data() : nullptr, group, per_group.cols};
}

Element element_with_values(Kind kind, int bits, const std::vector<float>& values) {
  require((bits >= 1 && bits <= 8) || (kind != Kind::codebook && bits == 16) ||
              (kind == Kind::floating && bits == 32),
          "no such width of code");
  require(values.size() <= size_t{1} << std::min(bits, 8), "more values than codes");
  Element e{};
  e.kind = kind;
  e.bits = bits;
  std::copy(values.begin(), values.end(), e.values);
  return e;
}

Element integer_element(int bits, bool is_signed) {
  require(bits >= 2, "integers have at least 2 bits");
  Element e = element_with_values(Kind::integer, bits, {});
  e.is_signed = is_signed;
  return e;
}

Element float_element(int bits, int exponent_bits, int mantissa_bits, int bias, int padding,
                      bool is_signed, bool has_zero, bool has_negative_zero, uint32_t max_code,
                      std::optional<uint32_t> infinity_code, std::optional<uint32_t> nan_code,
                      Hardware hardware, const std::vector<float>& values) {
  require(exponent_bits >= 1 && exponent_bits <= 8 && mantissa_bits >= 0 && mantissa_bits <= 23 &&
              bias >= 1 && bias <= 127 && padding >= 0 &&
              is_signed + exponent_bits + mantissa_bits + padding <= bits &&
              (has_zero || bits <= 8),
          "the fields do not describe a float that float32 holds");
  constexpr int hardware_bits[] = {0, 8, 8, 16, 16, 32};
  require(hardware == Hardware::none || hardware_bits[int(hardware)] == bits, "wrong width");
  Element e = element_with_values(Kind::floating, bits, values);
  e.is_signed = is_signed;
  e.hardware = hardware;
  e.mantissa_bits = mantissa_bits;
  e.bias = bias;
  e.padding = padding;
  e.sign_shift = exponent_bits + mantissa_bits;
  e.max_code = max_code;
  e.nan_code = nan_code.value_or(0);
  e.overflow_code = infinity_code.value_or(nan_code.value_or(max_code));
  e.has_infinity = infinity_code.has_value();
  e.has_nan = nan_code.has_value();
  e.has_zero = has_zero;
  e.has_negative_zero = has_negative_zero;
  return e;
}

Element codebook_element(int bits, const std::vector<float>& values) {
  require(values.size() >= 2, "a codebook has at least 2 values");
  Element e = element_with_values(Kind::codebook, bits, values);
  e.size = int(values.size());
  std::iota(e.sorted_codes, e.sorted_codes + e.size, 0);
  std::stable_sort(e.sorted_codes, e.sorted_codes + e.size,
                   [&](int a, int b) { return values[a] < values[b]; });
  for (int i = 0; i < e.size; ++i) e.sorted[i] = values[e.sorted_codes[i]];
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (int i = 0; i < 256; ++i) {
    const double exact = i + 1 < e.size ? (double{e.sorted[i]} + e.sorted[i + 1]) / 2 : infinity;
    const float nearest = float(exact);
    e.midpoints[i] = exact;
    e.midpoints_rounded_down[i] = nearest > exact ? std::nextafter(nearest, -infinity) : nearest;
  }
  return e;
}

void set_integer_table(Element& e, const std::vector<int8_t>& integers, float step) {
  require(e.bits <= 4 && integers.size() <= 16 && step > 0, "bad integer table");
  std::copy(integers.begin(), integers.end(), e.integers);
  e.step = step;
}

void extents(const Kernels& k, Matrix<const float> x, int64_t group, Matrix<float> low,
             Matrix<float> high, int threads) {
  const Shape shape = shape_of(x);
  group = checked_group(group, shape.cols);
  require_shape(low, {shape.rows, ceil_div(shape.cols, group)}, "low does not match the groups");
  require_shape(high, shape_of(low), "high does not match the groups");
  k.extents(x.data(), shape, group, low.data(), high.data(), threads);
}

template <class Real, auto Kernel>
bool encode(const Kernels& k, Matrix<const Real> x, const Element& e, OptionalFloats scale,
            OptionalFloats zero, int64_t group, Rounding mode, bool saturate, uint64_t seed,
            Matrix<uint8_t> packed, int threads) {
  const Shape shape = shape_of(x);
  require_shape(packed, packed_shape(shape, e), "the packed rows do not match the values");
  return (k.*Kernel)(x.data(), shape, e, checked_scaling(shape, scale, zero, group),
                     {mode, saturate, seed}, packed.data(), threads);
}

void decode(const Kernels& k, Matrix<const uint8_t> packed, const Element& e, OptionalFloats scale,
            OptionalFloats zero, int64_t group, Matrix<float> out, int threads) {
  const Shape shape = shape_of(out);
  require_shape(packed, packed_shape(shape, e), "the packed rows do not match the values");
  k.decode(packed.data(), shape, e, checked_scaling(shape, scale, zero, group), out.data(),
           threads);
}

void residuals(const Kernels& k, Matrix<const float> x, const Element& e, Matrix<const float> scale,
               OptionalFloats zero, int64_t group, Vector<const float> importance,
               Array<float, 3> sums, int threads) {
  const Shape shape = shape_of(x);
  const Scaling scaling = checked_scaling(shape, scale, zero, group);
  require(int64_t(importance.size()) == shape.cols, "the importance does not match the columns");
  require(sums.size() == 3 * scale.size(), "the sums do not match the groups");
  if (x.size() == 0) return;
  k.residuals(x.data(), shape, e, scaling, importance.data(), sums.data(), threads);
}

int64_t tiled_bytes(const Kernels& k, int64_t rows, int64_t cols, const Element& e, Part part) {
  require(rows >= 0 && cols >= 0 && (double(rows) + 64) * (double(cols) + 64) < 0x1p56,
          "bad shape");
  return k.tiled_bytes({rows, cols}, e, part);
}

template <class T>
void require_tiled(const Kernels& k, const Vector<T>& tiled, Shape shape, const Element& e,
                   Part part) {
  require(int64_t(tiled.size()) == tiled_bytes(k, shape.rows, shape.cols, e, part),
          "the tiles do not match the shape");
}

void tile(const Kernels& k, Matrix<const uint8_t> packed, int64_t cols, const Element& e, Part part,
          Vector<uint8_t> tiled, int threads) {
  const Shape shape{shape_of(packed).rows, cols};
  require_shape(packed, packed_shape(shape, e), "the packed rows do not match the columns");
  require_tiled(k, tiled, shape, e, part);
  k.tile(packed.data(), shape, e, part, tiled.data(), threads);
}

void untile(const Kernels& k, Vector<const uint8_t> tiled, int64_t rows, int64_t cols,
            const Element& e, Part part, Vector<const int64_t> chosen, Matrix<uint8_t> packed,
            int threads) {
  const int64_t count = chosen.size();
  require_tiled(k, tiled, {rows, cols}, e, part);
  require_shape(packed, packed_shape({count, cols}, e), "the packed rows do not match the choice");
  for (int64_t i = 0; i < count; ++i) {
    if (chosen(i) < 0 || chosen(i) >= rows) throw std::out_of_range("index out of range");
  }
  k.untile(tiled.data(), {rows, cols}, e, part, chosen.data(), count, packed.data(), threads);
}

// A weight's tiled planes, checked once and kept alive, so that a call converts only its own
// arrays.
class TiledWeight {
 public:
  using OwnedPlane = std::pair<Vector<const uint8_t>, Element>;

  TiledWeight(const Kernels& k, int64_t rows, int64_t cols, OwnedPlane codes,
              std::optional<OwnedPlane> scale, std::optional<OwnedPlane> zero, int64_t group,
              float outer_scale)
      : kernels_(k), codes_(std::move(codes)), scale_(std::move(scale)), zero_(std::move(zero)) {
    require(rows > 0 && cols > 0, "a tiled weight is not empty");
    require(scale_ || !zero_, "zero points need scales");
    require(!scale_ || scale_->second.kind == Kind::floating, "scales are floats");
    require(!zero_ || (zero_->second.kind == Kind::integer && codes_.second.kind == Kind::integer),
            "zero points are for integers");
    group = scale_ ? checked_group(group, cols) : cols;
    const Shape shape{rows, cols}, per_group{rows, ceil_div(cols, group)};
    weight_ = {shape,
               checked(codes_, shape, Part::codes),
               scale_ ? checked(*scale_, per_group, Part::per_group) : Plane{},
               zero_ ? checked(*zero_, per_group, Part::per_group) : Plane{},
               group,
               per_group.cols,
               outer_scale};
  }
  TiledWeight(const TiledWeight&) = delete;

  void linear_float(Matrix<const float> x, std::optional<Vector<const float>> bias,
                    Matrix<float> out, const Element* round_to, int threads) const {
    kernels_.linear_float(job(x, bias, out), round_to, threads);
  }

  void linear_int8(Matrix<const float> x, std::optional<Vector<const float>> bias,
                   Matrix<float> out, int64_t group, bool float16_scales, int threads) const {
    const int64_t cols = weight_.shape.cols;
    group = checked_group(group, cols);
    for (const int64_t size : {group, weight_.group}) {
      require(size % kChunk == 0 || size == cols, "int8 compute needs groups of whole chunks");
    }
    require(codes_.second.kind == Kind::integer || codes_.second.step > 0,
            "int8 compute needs integer weights or an integer table");
    kernels_.linear_int8(job(x, bias, out), {group, float16_scales}, threads);
  }

 private:
  Plane checked(const OwnedPlane& plane, Shape shape, Part part) const {
    const Element& e = plane.second;
    require(e.bits <= 8 || e.hardware != Hardware::none, "no kernel reads this wide type");
    require_tiled(kernels_, plane.first, shape, e, part);
    return {plane.first.data(), &e};
  }

  Linear job(const Matrix<const float>& x, const std::optional<Vector<const float>>& bias,
             const Matrix<float>& out) const {
    const int64_t rows = shape_of(x).rows;
    require_shape(x, {rows, weight_.shape.cols}, "the activations do not match the weight");
    require_shape(out, {rows, weight_.shape.rows}, "the output does not match the weight");
    require(!bias || int64_t(bias->size()) == weight_.shape.rows, "the bias does not match");
    return {x.data(), rows, &weight_, bias ? bias->data() : nullptr, out.data()};
  }

  const Kernels& kernels_;
  OwnedPlane codes_;
  std::optional<OwnedPlane> scale_, zero_;
  Weight weight_;
};

// An array that would need converting is refused: results written to a copy would be lost.
constexpr auto exact(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // torch keeps some tensors alive past the module at exit
  const auto no_gil = nb::call_guard<nb::gil_scoped_release>();

  nb::enum_<Rounding>(m, "Rounding")
      .value("nearest_even", Rounding::nearest_even)
      .value("nearest_away", Rounding::nearest_away)
      .value("toward_zero", Rounding::toward_zero)
      .value("up", Rounding::up)
      .value("down", Rounding::down)
      .value("stochastic", Rounding::stochastic);
  nb::enum_<Hardware>(m, "Hardware")
      .value("none", Hardware::none)
      .value("e4m3", Hardware::e4m3)
      .value("e5m2", Hardware::e5m2)
      .value("float16", Hardware::float16)
      .value("bfloat16", Hardware::bfloat16)
      .value("float32", Hardware::float32);
  nb::enum_<Part>(m, "Part").value("codes", Part::codes).value("per_group", Part::per_group);

  nb::class_<Element>(m, "Element")
      .def("set_integer_table", set_integer_table, "integers"_a, "step"_a);
  m.def("integer_element", integer_element, "bits"_a, "is_signed"_a);
  m.def("codebook_element", codebook_element, "bits"_a, "values"_a);
  m.def("float_element", float_element, "bits"_a, "exponent_bits"_a, "mantissa_bits"_a, "bias"_a,
        "padding"_a, "is_signed"_a, "has_zero"_a, "has_negative_zero"_a, "max_code"_a,
        "infinity_code"_a.none(), "nan_code"_a.none(), "hardware"_a, "values"_a);

  nb::class_<Kernels> kernels(m, "Kernels");
  const auto define_encode = [&](const char* name, auto function) {
    kernels.def(name, function, exact("x"), "element"_a, exact("scale").none(),
                exact("zero").none(), "group"_a, "mode"_a, "saturate"_a, "seed"_a, exact("packed"),
                "threads"_a, no_gil);
  };
  define_encode("encode_float", encode<float, &Kernels::encode_float>);
  define_encode("encode_double", encode<double, &Kernels::encode_double>);
  kernels.def_ro("name", &Kernels::name)
      .def("extents", extents, exact("x"), "group"_a, exact("low"), exact("high"), "threads"_a,
           no_gil)
      .def("decode", decode, exact("packed"), "element"_a, exact("scale").none(),
           exact("zero").none(), "group"_a, exact("out"), "threads"_a, no_gil)
      .def("residuals", residuals, exact("x"), "element"_a, exact("scale"), exact("zero").none(),
           "group"_a, exact("importance"), exact("sums"), "threads"_a, no_gil)
      .def("tiled_bytes", tiled_bytes, "rows"_a, "cols"_a, "element"_a, "part"_a)
      .def("tile", tile, exact("packed"), "cols"_a, "element"_a, "part"_a, exact("tiled"),
           "threads"_a, no_gil)
      .def("untile", untile, exact("tiled"), "rows"_a, "cols"_a, "element"_a, "part"_a,
           exact("chosen"), exact("packed"), "threads"_a, no_gil);

  using Owned = TiledWeight::OwnedPlane;
  nb::class_<TiledWeight>(m, "TiledWeight")
      .def(nb::init<const Kernels&, int64_t, int64_t, Owned, std::optional<Owned>,
                    std::optional<Owned>, int64_t, float>(),
           "kernels"_a, "rows"_a, "cols"_a, "codes"_a, "scale"_a.none(), "zero"_a.none(), "group"_a,
           "outer_scale"_a)
      .def("linear_float", &TiledWeight::linear_float, exact("x"), exact("bias").none(),
           exact("out"), "round_to"_a.none(), "threads"_a, no_gil)
      .def("linear_int8", &TiledWeight::linear_int8, exact("x"), exact("bias").none(), exact("out"),
           "group"_a, "float16_scales"_a, "threads"_a, no_gil);

  m.attr("CHUNK") = kChunk;
  m.def("has_threads", has_threads);
  m.def(
      "supported_kernels",
      [] {
        std::vector<const Kernels*> supported;
        for (auto k = supported_kernels(); *k; ++k) supported.push_back(*k);
        return supported;
      },
      nb::rv_policy::reference);
}
