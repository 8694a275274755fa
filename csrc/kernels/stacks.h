// Products with one matrix of a stack, such as an expert's.
#pragma once

#include "kernels/projection.h"

namespace fewbits::FEWBITS_ISA {

// Returns one matrix of a stack. Each is a whole number of strips.
inline Weight matrix_of(const Weight& stack, int index, int count) {
  Weight w = stack;
  w.shape.rows /= count;
  const Shape before{index * w.shape.rows, w.shape.cols}, groups{before.rows, w.groups};
  w.codes.data += tiled_bytes(before, *w.codes.element, Part::codes);
  const Shape supers{before.rows, ceil_div(before.cols, kSuperBlock)};
  const auto skip = [&](Plane& first_level, Plane& second) {
    const Part part = second.data ? Part::integer_scales : Part::per_group;
    if (first_level.data) first_level.data += tiled_bytes(groups, *first_level.element, part);
    if (second.data) second.data += tiled_bytes(supers, *second.element, Part::per_group);
  };
  skip(w.scale, w.super_scale), skip(w.zero, w.super_offset);
  return w;
}

// Is `project` with one of the `count` matrices that the projection's only output stacks.
inline void project_by_one(Team& team, Memory memory, Projection p, int index, int count,
                           InputRows x, int64_t rows, float* out, int64_t out_stride) {
  const Weight w = matrix_of(*p.outputs[0].weight, index, count);
  p.outputs[0].weight = &w;
  if (p.outputs[0].bias) p.outputs[0].bias += index * w.shape.rows;
  project(team, memory, p, x, rows, out, out_stride);
}

}  // namespace fewbits::FEWBITS_ISA
