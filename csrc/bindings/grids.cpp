// The binding for the search among a group's candidate scales.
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
  require(e.kind != Kind::floating && e.bits <= 8, "grids are narrow integers or codebooks");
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

}  // namespace

void define_grids(nb::class_<Kernels>& kernels) {
  kernels.def("search_grids", search_grids, array_arg("x"), "element"_a, array_arg("costs"),
              array_arg("feedback").none(), array_arg("scales"), array_arg("offsets").none(),
              array_arg("rounded"), array_arg("best"), "threads"_a, no_gil);
}

}  // namespace fewbits::bindings
