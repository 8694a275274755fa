// A list of steps, as Python builds it. steps.cpp adds the steps, and program.cpp runs them.
#pragma once

#include <list>
#include <memory>

#include "bindings/boundary.h"
#include "steps.h"

namespace fewbits::bindings {

using Floats = Rows<const float>;
using MaybeFloats = std::optional<Floats>;
// Whether it subtracts the mean, its weight, bias, epsilon and offset.
using NormArg = std::optional<std::tuple<bool, MaybeFloats, MaybeFloats, float, float>>;
using OperandArg = std::optional<std::tuple<int, int64_t, int64_t>>;

// Keeps its steps and their plain parameters alive. The caller keeps the packed weights alive.
struct OwnedProgram {
  explicit OwnedProgram(const Kernels& k) : kernels(k) {}

#define FEWBITS_ADD(name)                                     \
  void add(const name& step) {                                \
    fields.push_back(std::make_shared<name>(step));           \
    steps.push_back({Step::Kind::name, fields.back().get()}); \
  }
  FEWBITS_STEPS(FEWBITS_ADD)
#undef FEWBITS_ADD

  int64_t width(int buffer) const {
    require(buffer >= 0 && size_t(buffer) < widths.size(), "no such buffer");
    return widths[buffer];
  }
  // Checks the size of an array, keeps it alive, and returns its data.
  const float* keep(const MaybeFloats& values, int64_t size) {
    if (!values) return nullptr;
    require(int64_t(values->size()) == size, "a norm or a bias has the wrong size");
    return kept.emplace_back(*values).data();
  }
  Norm keep(const NormArg& norm, int64_t size) {
    if (!norm) return {};
    const auto& [is_centered, weight, bias, epsilon, offset] = *norm;
    return {is_centered ? Norm::Kind::layer : Norm::Kind::rms, keep(weight, size), keep(bias, size),
            epsilon, offset};
  }
  // Checks that `count` pieces of `size` values lie within their buffer.
  Operand checked(const OperandArg& given, int64_t count, int64_t size) const {
    if (!given) return {};
    const auto [buffer, column, stride] = *given;
    require(column >= 0 && stride >= 0 &&
                double(column) + double(count - 1) * double(stride) + double(size) <= width(buffer),
            "an operand lies outside its buffer");
    return {buffer, column, stride};
  }

  const Kernels& kernels;
  std::vector<int64_t> widths;
  std::vector<Step> steps;
  std::vector<std::shared_ptr<const void>> fields;
  std::list<Floats> kept;
};

void define_steps(nb::module_&, nb::class_<OwnedProgram>&);

}  // namespace fewbits::bindings
