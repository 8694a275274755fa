// The tiled layout, and the linear kernels that read it.
#include "bindings/boundary.h"

namespace fewbits::bindings {
namespace {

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

  void linear_float(Rows<const float> x, std::optional<Vector<const float>> bias, Rows<float> out,
                    const Element* round_to, int threads) const {
    kernels_.linear_float(job(x, bias, out), round_to, threads);
  }

  void linear_int8(Rows<const float> x, std::optional<Vector<const float>> bias, Rows<float> out,
                   int64_t group, bool float16_scales, int threads) const {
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

  Linear job(const Rows<const float>& x, const std::optional<Vector<const float>>& bias,
             const Rows<float>& out) const {
    const int64_t rows = x.size() / weight_.shape.cols;
    require(has_rows(x, rows, weight_.shape.cols), "the activations do not match the weight");
    require(has_rows(out, rows, weight_.shape.rows), "the output does not match the weight");
    require(!bias || int64_t(bias->size()) == weight_.shape.rows, "the bias does not match");
    return {x.data(), rows, &weight_, bias ? bias->data() : nullptr, out.data()};
  }

  const Kernels& kernels_;
  OwnedPlane codes_;
  std::optional<OwnedPlane> scale_, zero_;
  Weight weight_;
};

}  // namespace

void define_linear(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::enum_<Part>(m, "Part").value("codes", Part::codes).value("per_group", Part::per_group);
  kernels.def("tiled_bytes", tiled_bytes, "rows"_a, "cols"_a, "element"_a, "part"_a)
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
}

}  // namespace fewbits::bindings
