// The bindings for the searches among a group's candidate scales, and for a path through a trellis.
#include "bindings/boundary.h"

namespace fewbits::bindings {
namespace {

template <class T>
void require_sizes(const Array<T, 3>& array, size_t a, size_t b, size_t c, const char* message) {
  require(array.shape(0) == a && array.shape(1) == b && array.shape(2) == c, message);
}

void search_grids(const Kernels& k, Array<const float, 3> x, const Element& e,
                  Matrix<const float> costs, std::optional<Array<const float, 3>> feedback,
                  Array<const float, 3> scales, std::optional<Array<const float, 3>> offsets,
                  Array<float, 3> rounded, Array<float, 3> best, int threads) {
  const size_t groups = x.shape(0), cols = x.shape(1), rows = x.shape(2);
  const size_t candidates = scales.shape(1);
  require((e.kind == Kind::integer || e.kind == Kind::codebook) && e.bits <= 8,
          "grids are narrow integers or codebooks");
  require(cols <= kMaxGridColumns, "the group is too long");
  require(candidates > 0, "there is no candidate");
  require_shape(costs, {int64_t(groups), int64_t(cols)}, "the costs do not match the columns");
  if (feedback) require_sizes(*feedback, groups, cols, cols, "the feedback does not match");
  require_sizes(scales, groups, candidates, rows, "the scales do not match the rows");
  if (offsets) require_sizes(*offsets, groups, candidates, rows, "the offsets do not match");
  require_sizes(rounded, groups, cols, rows, "the output does not match the values");
  require_sizes(best, 2, groups, rows, "the chosen scales do not match the rows");
  k.search_grids(
      {int64_t(groups), int64_t(rows), int64_t(candidates), int(cols), x.data(), costs.data(),
       feedback ? feedback->data() : nullptr, scales.data(), offsets ? offsets->data() : nullptr,
       rounded.data(), best.data(), best.data() + groups * rows},
      e, threads);
}

void search_trellis(const Kernels& k, Matrix<const float> targets, Matrix<const float> values,
                    const Element& e, Vector<const float> costs, OptionalFloats feedback,
                    Matrix<float> errors, Matrix<uint8_t> codes, int threads) {
  const Shape shape = shape_of(targets);
  const int64_t steps = shape.rows;
  require(e.kind == Kind::trellis, "this type has no trellis");
  require(steps > 0 && steps % 4 == 0, "the steps are not a multiple of 4");
  require(int64_t(costs.size()) == steps, "the costs do not match the steps");
  if (feedback) require_shape(*feedback, {steps, steps}, "the feedback does not match the steps");
  require_shape(values, shape, "the values do not match the targets");
  require_shape(errors, shape, "the errors do not match the targets");
  require_shape(codes, shape, "the codes do not match the targets");
  k.search_trellis({steps, shape.cols, targets.data(), values.data(), costs.data(),
                    feedback ? feedback->data() : nullptr, errors.data(), codes.data()},
                   e, threads);
}

}  // namespace

void define_grids(nb::class_<Kernels>& kernels) {
  kernels.def("search_trellis", search_trellis, array_arg("targets"), array_arg("values"),
              "element"_a, array_arg("costs"), array_arg("feedback").none(), array_arg("errors"),
              array_arg("codes"), "threads"_a, no_gil);
  kernels.def("search_grids", search_grids, array_arg("x"), "element"_a, array_arg("costs"),
              array_arg("feedback").none(), array_arg("scales"), array_arg("offsets").none(),
              array_arg("rounded"), array_arg("best"), "threads"_a, no_gil);
}

}  // namespace fewbits::bindings
