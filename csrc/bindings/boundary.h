// Helpers that all bindings share. The bindings check every size, so the kernels check none.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "elements.h"
#include "runtime.h"

namespace fewbits::bindings {

namespace nb = nanobind;
using namespace nb::literals;

void define_elements(nb::module_&);
void define_bit_moves(nb::module_&);
void define_elementwise(nb::class_<Kernels>&);
void define_grids(nb::class_<Kernels>&);
void define_linear(nb::module_&, nb::class_<Kernels>&);
void define_cache(nb::module_&, nb::class_<Kernels>&);
void define_program(nb::module_&);
void define_accumulators(nb::module_&, nb::class_<Kernels>&);
void define_optimizer(nb::module_&, nb::class_<Kernels>&);

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
template <class T>
using Matrix = Array<T, 2>;
template <class T>
using Vector = Array<T, 1>;
using OptionalFloats = std::optional<Matrix<const float>>;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
Shape shape_of(const Matrix<T>& matrix) {
  return {int64_t(matrix.shape(0)), int64_t(matrix.shape(1))};
}

template <class T>
void require_shape(const Matrix<T>& matrix, Shape shape, const char* message) {
  require(shape_of(matrix).rows == shape.rows && shape_of(matrix).cols == shape.cols, message);
}

// An array of any rank that is read as a matrix: all axes but the last count as rows.
template <class T>
using Rows = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <class T>
bool has_rows(const Rows<T>& array, int64_t rows, int64_t cols) {
  return array.ndim() > 0 && int64_t(array.shape(array.ndim() - 1)) == cols &&
         int64_t(array.size()) == rows * cols;
}

inline Shape packed_shape(Shape shape, const Element& e) {
  require(shape.rows >= 0 && shape.cols >= 0 && shape.cols < int64_t{1} << 56, "bad shape");
  return {shape.rows, ceil_div(shape.cols * e.bits, 8)};
}

// Returns the group size, limited to the length of a row.
inline int64_t checked_group(int64_t group, int64_t cols) {
  require(group > 0, "a group needs at least one element");
  return std::min(group, std::max<int64_t>(cols, 1));
}

// Names an array argument that is never converted, because results written to a converted copy
// would be lost.
constexpr auto array_arg(const char* name) { return nb::arg(name).noconvert(); }

constexpr nb::call_guard<nb::gil_scoped_release> no_gil;

}  // namespace fewbits::bindings
