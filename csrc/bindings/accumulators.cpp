// Bindings for matrix products with an emulated accumulator.
#include "bindings/boundary.h"

namespace fewbits::bindings {
namespace {

template <class T>
using Matrices = Array<T, 3>;
using OptionalScales = std::optional<Matrices<const float>>;

template <class T>
bool has_shape(const Matrices<T>& array, int64_t batch, int64_t rows, int64_t cols) {
  return array.shape_ptr()[0] == batch && array.shape_ptr()[1] == rows &&
         array.shape_ptr()[2] == cols;
}

// Checks the arrays of a matrix product, and keeps them alive.
class CheckedProduct {
 public:
  CheckedProduct(Matrices<const double> x, Matrices<const double> w,
                 std::optional<Vector<const double>> bias, Matrices<double> out,
                 OptionalScales x_scale, OptionalScales w_scale, int64_t span)
      : x_(x), w_(w), bias_(bias), out_(out), x_scale_(x_scale), w_scale_(w_scale) {
    const int64_t batch = x.shape(0), rows = x.shape(1), cols = x.shape(2), outputs = w.shape(1);
    require(has_shape(w, batch, outputs, cols), "the operands do not match");
    require(has_shape(out, batch, rows, outputs), "the output does not match the operands");
    require(!bias || int64_t(bias->size()) == outputs, "the bias does not match");
    require(bool(x_scale) == bool(w_scale), "both operands have scales, or neither");
    span = checked_group(span, cols);
    const int64_t spans = ceil_div(cols, span);
    require(!x_scale || (has_shape(*x_scale, batch, rows, spans) &&
                         has_shape(*w_scale, batch, outputs, spans)),
            "the scales do not match the spans");
    const auto data = [](const auto& array) { return array ? array->data() : nullptr; };
    job = {x.data(),   w.data(),      batch,         rows, outputs,   cols,
           data(bias), data(x_scale), data(w_scale), span, out.data()};
  }

  Product job;

 private:
  Matrices<const double> x_, w_;
  std::optional<Vector<const double>> bias_;
  Matrices<double> out_;
  OptionalScales x_scale_, w_scale_;
};

void rounded_sums(const Kernels& k, const CheckedProduct& product, double eps, double least_step,
                  double min, double max, Rounding mode, bool saturate, uint64_t seed, bool flushes,
                  bool has_wide_operands, int threads) {
  const RoundingRule rule{mode, saturate, seed};
  k.rounded_sums(product.job,
                 {eps, least_step, min, max, rule, flushes, eps == 0x1p-52, has_wide_operands},
                 threads);
}

void tensor_core_sums(const Kernels& k, const CheckedProduct& product, int block,
                      int alignment_bits, int result_bits, double least_binade,
                      double x_least_normal, double w_least_normal, int threads) {
  require(block > 0 && 64 % block == 0 && alignment_bits >= 0 && alignment_bits <= 28 &&
              result_bits >= 0 && result_bits <= 23,
          "no such tensor core");
  k.tensor_core_sums(
      product.job,
      {block, alignment_bits, result_bits, least_binade, x_least_normal, w_least_normal}, threads);
}

}  // namespace

void define_accumulators(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::class_<CheckedProduct>(m, "Product")
      .def(nb::init<Matrices<const double>, Matrices<const double>,
                    std::optional<Vector<const double>>, Matrices<double>, OptionalScales,
                    OptionalScales, int64_t>(),
           array_arg("x"), array_arg("w"), array_arg("bias").none(), array_arg("out"),
           array_arg("x_scale").none(), array_arg("w_scale").none(), "span"_a);
  kernels
      .def("rounded_sums", rounded_sums, "product"_a, "eps"_a, "least_step"_a, "min"_a, "max"_a,
           "mode"_a, "saturate"_a, "seed"_a, "flushes"_a, "has_wide_operands"_a, "threads"_a,
           no_gil)
      .def("tensor_core_sums", tensor_core_sums, "product"_a, "block"_a, "alignment_bits"_a,
           "result_bits"_a, "least_binade"_a, "x_least_normal"_a, "w_least_normal"_a, "threads"_a,
           no_gil);
}

}  // namespace fewbits::bindings
