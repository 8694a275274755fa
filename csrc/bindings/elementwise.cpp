// Bindings for the kernels that quantize, dequantize and convert matrices.
#include "bindings/boundary.h"

namespace fewbits::bindings {
namespace {

Scaling checked_scaling(Shape shape, const OptionalFloats& scale, const OptionalFloats& zero,
                        int64_t group) {
  group = checked_group(group, shape.cols);
  const Shape per_group{shape.rows, ceil_div(shape.cols, group)};
  require(scale || !zero, "zero points need scales");
  if (scale) require_shape(*scale, per_group, "the scales do not match the groups");
  if (zero) require_shape(*zero, per_group, "the zero points do not match the groups");
  return {scale ? scale->data() : nullptr, zero ? zero->data() : nullptr, group, per_group.cols};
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

template <class Integer, auto Kernel>
bool encode_from_integers(const Kernels& k, Matrix<const Integer> x, const Element& e,
                          Rounding mode, bool saturate, uint64_t seed, Matrix<uint8_t> packed,
                          int threads) {
  require_shape(packed, packed_shape(shape_of(x), e), "the packed rows do not match the values");
  return (k.*Kernel)(x.data(), shape_of(x), e, {mode, saturate, seed}, packed.data(), threads);
}

bool convert(const Kernels& k, Matrix<const uint8_t> source, int64_t cols, const Element& from,
             const Element& to, Rounding mode, bool saturate, uint64_t seed, Matrix<uint8_t> packed,
             int threads) {
  const Shape shape{shape_of(source).rows, cols};
  require_shape(source, packed_shape(shape, from), "the source does not match the columns");
  require_shape(packed, packed_shape(shape, to), "the packed rows do not match the source");
  return k.convert(source.data(), shape, from, to, {mode, saturate, seed}, packed.data(), threads);
}

bool round_to_int32(const Kernels& k, Vector<const float> x, Vector<int32_t> out, int threads) {
  require(x.size() == out.size(), "the output does not match the values");
  return k.round_to_int32(x.data(), x.size(), out.data(), threads);
}

}  // namespace

void define_elementwise(nb::class_<Kernels>& kernels) {
  const auto define_encode = [&](const char* name, auto function) {
    kernels.def(name, function, array_arg("x"), "element"_a, array_arg("scale").none(),
                array_arg("zero").none(), "group"_a, "mode"_a, "saturate"_a, "seed"_a,
                array_arg("packed"), "threads"_a, no_gil);
  };
  const auto define_from_integers = [&](auto function) {
    kernels.def("encode_from_integers", function, array_arg("x"), "element"_a, "mode"_a,
                "saturate"_a, "seed"_a, array_arg("packed"), "threads"_a, no_gil);
  };
  define_from_integers(encode_from_integers<int32_t, &Kernels::encode_int32>);
  define_from_integers(encode_from_integers<int64_t, &Kernels::encode_int64>);
  define_encode("encode_float", encode<float, &Kernels::encode_float>);
  define_encode("encode_double", encode<double, &Kernels::encode_double>);
  kernels
      .def("extents", extents, array_arg("x"), "group"_a, array_arg("low"), array_arg("high"),
           "threads"_a, no_gil)
      .def("decode", decode, array_arg("packed"), "element"_a, array_arg("scale").none(),
           array_arg("zero").none(), "group"_a, array_arg("out"), "threads"_a, no_gil)
      .def("residuals", residuals, array_arg("x"), "element"_a, array_arg("scale"),
           array_arg("zero").none(), "group"_a, array_arg("importance"), array_arg("sums"),
           "threads"_a, no_gil)
      .def("round_to_int32", round_to_int32, array_arg("x"), array_arg("out"), "threads"_a, no_gil)
      .def("convert", convert, array_arg("source"), "cols"_a, "source_element"_a, "element"_a,
           "mode"_a, "saturate"_a, "seed"_a, array_arg("packed"), "threads"_a, no_gil);
}

}  // namespace fewbits::bindings
