// A weight in the tiled layout, as Python holds it between calls.
#pragma once

#include "bindings/boundary.h"

namespace fewbits::bindings {

inline int64_t tiled_bytes(const Kernels& k, int64_t rows, int64_t cols, const Element& e,
                           Part part) {
  require(rows >= 0 && cols >= 0 && (double(rows) + 64) * (double(cols) + 64) < 0x1p56,
          "bad shape");
  require(part != Part::integer_scales || (e.kind == Kind::integer && e.bits >= 4 && e.bits <= 8),
          "integer scales have 4 to 8 bits");
  return k.tiled_bytes({rows, cols}, e, part);
}

template <class T>
void require_tiled(const Kernels& k, const Vector<T>& tiled, Shape shape, const Element& e,
                   Part part) {
  require(int64_t(tiled.size()) == tiled_bytes(k, shape.rows, shape.cols, e, part),
          "the tiles do not match the shape");
}

template <class Index>
void require_indices(const Index* indices, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; ++i) {
    if (indices[i] < 0 || indices[i] >= limit) throw std::out_of_range("index out of range");
  }
}

// Checks a weight's codes, scales and zero points once and keeps them alive, so that a call
// converts only its own arrays.
class TiledWeight {
 public:
  using OwnedPlane = std::pair<Vector<const uint8_t>, Element>;

  TiledWeight(const Kernels& k, int64_t rows, int64_t cols, OwnedPlane codes,
              std::optional<OwnedPlane> scale, std::optional<OwnedPlane> zero,
              std::optional<OwnedPlane> super_scale, std::optional<OwnedPlane> super_offset,
              int64_t group, float outer_scale, std::optional<Vector<const int32_t>> order,
              std::optional<Vector<const float>> column_scale, const TiledWeight* residual,
              std::optional<Vector<const int32_t>> residual_rows)
      : kernels_(k),
        codes_(std::move(codes)),
        scale_(std::move(scale)),
        zero_(std::move(zero)),
        super_scale_(std::move(super_scale)),
        super_offset_(std::move(super_offset)),
        order_(order),
        column_scale_(column_scale),
        residual_rows_(residual_rows) {
    require(rows > 0 && cols > 0, "a tiled weight is not empty");
    require(scale_ || !zero_, "zero points need scales");
    require(super_scale_ ? bool(scale_) : !scale_ || scale_->second.kind == Kind::floating,
            "scales are floats, or integers under a second level");
    require(!super_offset_ || (super_scale_ && zero_ && outer_scale == 1 &&
                               zero_->second.bits == scale_->second.bits),
            "integer offsets are as wide as their scales");
    require(!zero_ || codes_.second.kind == Kind::integer, "zero points are for integers");
    if (zero_ && zero_->second.kind != Kind::integer) {
      const NativeFloat type = zero_->second.native;
      require(type == scale_->second.native &&
                  (type == NativeFloat::float16 || type == NativeFloat::float32) &&
                  outer_scale == 1,
              "offsets are float16 or float32, as their scales are");
    }
    require(!order || int64_t(order->size()) == cols, "the order does not match the columns");
    if (order) require_indices(order->data(), cols, cols);
    require(!column_scale || (!order && int64_t(column_scale->size()) == cols),
            "the column scales do not match the columns");
    require(cols % kChunk == 0 || !(column_scale || codes_.second.kind == Kind::trellis),
            "a rotation or a trellis takes whole chunks");
    group = scale_ ? checked_group(group, cols) : cols;
    const Shape shape{rows, cols}, per_group{rows, ceil_div(cols, group)};
    const bool divides = group == cols || (group >= kHalfChunk && kSuperBlock % group == 0);
    require(!super_scale_ || (divides && group < kSuperBlock),
            "integer scales are for groups of 16, 32, 64 or 128");
    const auto first_level = [&](const auto& plane, const auto& second) {
      const Part part = second ? Part::integer_scales : Part::per_group;
      return plane ? checked(*plane, per_group, part) : Plane{};
    };
    const auto second_level = [&](const auto& plane) {
      if (!plane) return Plane{};
      require(plane->second.native == NativeFloat::float16, "the second level is float16");
      return checked(*plane, {rows, ceil_div(cols, kSuperBlock)}, Part::per_group);
    };
    weight_ = {shape,
               checked(codes_, shape, Part::codes),
               first_level(scale_, super_scale_),
               first_level(zero_, super_offset_),
               group,
               per_group.cols,
               outer_scale,
               order ? order->data() : nullptr,
               second_level(super_scale_),
               second_level(super_offset_),
               column_scale ? column_scale->data() : nullptr};
    if (residual) set_residual(*residual);
  }
  TiledWeight(const TiledWeight&) = delete;

  void linear_float(Rows<const float> x, std::optional<Vector<const float>> bias, Rows<float> out,
                    const Element* round_to, int threads) const {
    Projection p{};
    p.rounding = rounding(round_to, /*x_is_rounded=*/!column_scale_);
    run(p, x, bias, out, threads);
  }

  void linear_int8(Rows<const float> x, std::optional<Vector<const float>> bias, Rows<float> out,
                   int64_t group, bool float16_scales, bool may_fold, int threads) const {
    run(integer_projection({group, float16_scales, may_fold}), x, bias, out, threads);
  }

  void linear_backward(Matrix<const float> x, Matrix<float> out, const Element* round_to,
                       bool x_is_rounded, int threads) const {
    const int64_t rows = shape_of(x).rows;
    require_shape(x, {rows, weight_.shape.rows}, "the gradients do not match the weight");
    require_shape(out, {rows, weight_.shape.cols}, "the output does not match the weight");
    const FloatRounding to = rounding(round_to, x_is_rounded);
    kernels_.linear_backward(weight_, to, x.data(), rows, out.data(), threads);
    if (!weight_.residual) return;
    const int64_t count = weight_.residual->shape.rows;
    std::vector<float> chosen(rows * count), added(out.size());
    for (int64_t i = 0; i < rows * count; ++i)
      chosen[i] = x.data()[i / count * weight_.shape.rows + weight_.residual_rows[i % count]];
    kernels_.linear_backward(*weight_.residual, to, chosen.data(), rows, added.data(), threads);
    for (size_t i = 0; i < added.size(); ++i) out.data()[i] += added[i];
  }

  void look_up(Rows<const int64_t> rows, Rows<float> out, int threads) const {
    const int64_t count = rows.size();
    require(has_rows(out, count, weight_.shape.cols), "the output does not match the rows");
    require_indices(rows.data(), count, weight_.shape.rows);
    kernels_.look_up(weight_, rows.data(), count, out.data(), threads);
    if (weight_.residual) add_residuals(rows.data(), count, out.data(), threads);
  }

  // Returns a projection with int8 compute, to which the caller adds the outputs.
  Projection integer_projection(ActivationScaling scaling) const {
    const int64_t cols = weight_.shape.cols;
    scaling.group = checked_group(scaling.group, cols);
    for (const int64_t size : {scaling.group, weight_.group}) {
      require(size % kHalfChunk == 0 || size == cols, "int8 compute needs groups of half chunks");
    }
    require(codes_.second.kind == Kind::integer || codes_.second.step > 0,
            "int8 compute needs integer weights or an integer table");
    Projection p{};
    p.is_integer = true;
    p.scaling = scaling;
    p.uses_matrix_unit = kernels_.uses_matrix_unit;
    return p;
  }

  // Tells whether activations that the kernels `k` prepared for `other` also suit this weight.
  bool is_like(const TiledWeight& other, const Kernels& k) const {
    const Element &a = codes_.second, &b = other.codes_.second;
    return &kernels_ == &k && weight_.group == other.weight_.group &&
           weight_.order == other.weight_.order &&
           weight_.column_scale == other.weight_.column_scale && bool(zero_) == bool(other.zero_) &&
           bool(super_scale_) == bool(other.super_scale_) &&
           bool(super_offset_) == bool(other.super_offset_) &&
           (!zero_ || zero_->second.kind == other.zero_->second.kind) && a.kind == b.kind &&
           a.bits == b.bits && a.is_signed == b.is_signed && a.step == b.step &&
           std::equal(a.integers, a.integers + 16, b.integers);
  }

  const Weight& weight() const { return weight_; }

 private:
  // The binding keeps `residual` alive.
  void set_residual(const TiledWeight& residual) {
    const Weight& r = residual.weight_;
    require(&residual.kernels_ == &kernels_ && r.shape.cols == weight_.shape.cols && !r.residual &&
                r.codes.element->kind == Kind::trellis && r.groups == 1 && residual_rows_ &&
                int64_t(residual_rows_->size()) == r.shape.rows,
            "the residual does not match the weight");
    const int32_t *first = residual_rows_->data(), *last = first + r.shape.rows;
    require_indices(first, r.shape.rows, weight_.shape.rows);
    require(std::is_sorted(first, last), "the residual's rows do not rise");
    weight_.residual = &r, weight_.residual_rows = first;
  }

  void add_residuals(const int64_t* rows, int64_t count, float* out, int threads) const {
    const int32_t *first = weight_.residual_rows, *last = first + weight_.residual->shape.rows;
    const int64_t cols = weight_.shape.cols;
    std::vector<int64_t> from, to;
    for (int64_t i = 0; i < count; ++i) {
      const int32_t* found = std::lower_bound(first, last, rows[i]);
      if (found != last && *found == rows[i]) from.push_back(found - first), to.push_back(i);
    }
    if (from.empty()) return;
    std::vector<float> added(from.size() * cols);
    kernels_.look_up(*weight_.residual, from.data(), from.size(), added.data(), threads);
    for (size_t i = 0; i < from.size(); ++i) {
      for (int64_t col = 0; col < cols; ++col) out[to[i] * cols + col] += added[i * cols + col];
    }
  }

  static FloatRounding rounding(const Element* to, bool x_is_rounded) {
    return {to, x_is_rounded && to && to->native == NativeFloat::bfloat16 && !to->padding};
  }

  Plane checked(const OwnedPlane& plane, Shape shape, Part part) const {
    const Element& e = plane.second;
    require(e.bits <= 8 || e.native != NativeFloat::none, "no kernel reads this wide type");
    require_tiled(kernels_, plane.first, shape, e, part);
    return {plane.first.data(), &e};
  }

  void run(Projection p, const Rows<const float>& x, const std::optional<Vector<const float>>& bias,
           const Rows<float>& out, int threads) const {
    const int64_t rows = x.size() / weight_.shape.cols;
    require(has_rows(x, rows, weight_.shape.cols), "the activations do not match the weight");
    require(has_rows(out, rows, weight_.shape.rows), "the output does not match the weight");
    require(!bias || int64_t(bias->size()) == weight_.shape.rows, "the bias does not match");
    p.outputs[p.count++] = {&weight_, bias ? bias->data() : nullptr, 0, {}};
    kernels_.linear(p, x.data(), rows, out.data(), threads);
  }

  const Kernels& kernels_;
  OwnedPlane codes_;
  std::optional<OwnedPlane> scale_, zero_, super_scale_, super_offset_;
  std::optional<Vector<const int32_t>> order_;
  std::optional<Vector<const float>> column_scale_;
  std::optional<Vector<const int32_t>> residual_rows_;
  Weight weight_;
};

}  // namespace fewbits::bindings
