// Bindings for the AdamW step. Its tensors arrive as rows of bytes, whatever their dtypes.
#include "bindings/boundary.h"

namespace fewbits::bindings {
namespace {

using Bytes = Matrix<uint8_t>;

bool gradients_in_range(const Kernels& k, Vector<const uint8_t> gradients, bool is_bfloat16,
                        int threads) {
  return k.gradients_in_range(gradients.data(), gradients.size() / (is_bfloat16 ? 2 : 4),
                              is_bfloat16, threads);
}

void adamw(const Kernels& k, Bytes parameters, Matrix<const uint8_t> gradients,
           bool has_bfloat16_parameters, Moments moments, Bytes mean, Bytes square,
           std::optional<Bytes> mean_scale, std::optional<Bytes> square_scale,
           const std::vector<float>& rates, int64_t first_index, uint32_t mean_key,
           uint32_t parameter_key, uint32_t phase, int threads) {
  const int size = has_bfloat16_parameters ? 2 : 4;
  const int code_size = moments == Moments::float32 ? 4 : moments == Moments::bfloat16 ? 2 : 1;
  const Shape shape{shape_of(parameters).rows, shape_of(parameters).cols / size};
  require_shape(gradients, shape_of(parameters), "the gradients do not match the parameters");
  for (const Bytes& codes : {mean, square}) {
    require_shape(codes, {shape.rows, shape.cols * code_size}, "a moment has the wrong size");
  }
  for (const auto& scale : {mean_scale, square_scale}) {
    require(bool(scale) == (code_size == 1), "only moments of one byte have scales");
    const Shape blocks{shape.rows, ceil_div(shape.cols, kMomentBlock)};
    if (scale) require_shape(*scale, blocks, "a moment's scales have the wrong size");
  }
  require(rates.size() * sizeof(float) == sizeof(AdamRates), "the rates do not match");
  if (shape.rows * shape.cols == 0) return;
  k.adamw(
      {shape,
       parameters.data(),
       gradients.data(),
       has_bfloat16_parameters,
       moments,
       mean.data(),
       square.data(),
       mean_scale ? mean_scale->data() : nullptr,
       square_scale ? square_scale->data() : nullptr,
       {rates[0], rates[1], rates[2], rates[3], rates[4], rates[5], rates[6], rates[7], rates[8]},
       first_index,
       mean_key,
       parameter_key,
       phase},
      threads);
}

}  // namespace

void define_optimizer(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::enum_<Moments>(m, "Moments")
      .value("float32", Moments::float32)
      .value("bfloat16", Moments::bfloat16)
      .value("float8_e4m3fn", Moments::e4m3)
      .value("int8", Moments::int8);
  kernels.def("gradients_in_range", gradients_in_range, array_arg("gradients"), "is_bfloat16"_a,
              "threads"_a, no_gil);
  kernels.def("adamw", adamw, array_arg("parameters"), array_arg("gradients"),
              "has_bfloat16_parameters"_a, "moments"_a, array_arg("mean"), array_arg("square"),
              array_arg("mean_scale").none(), array_arg("square_scale").none(), "rates"_a,
              "first_index"_a, "mean_key"_a, "parameter_key"_a, "phase"_a, "threads"_a, no_gil);
}

}  // namespace fewbits::bindings
