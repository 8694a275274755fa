// Bindings for the tiled layout and for the linear kernels that read it.
#include "bindings/tiled_weight.h"

namespace fewbits::bindings {
namespace {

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
  require_indices(chosen.data(), count, rows);
  k.untile(tiled.data(), {rows, cols}, e, part, chosen.data(), count, packed.data(), threads);
}

}  // namespace

void define_linear(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::enum_<Part>(m, "Part")
      .value("codes", Part::codes)
      .value("per_group", Part::per_group)
      .value("integer_scales", Part::integer_scales);
  kernels.def("tiled_bytes", tiled_bytes, "rows"_a, "cols"_a, "element"_a, "part"_a)
      .def("tile", tile, array_arg("packed"), "cols"_a, "element"_a, "part"_a, array_arg("tiled"),
           "threads"_a, no_gil)
      .def("untile", untile, array_arg("tiled"), "rows"_a, "cols"_a, "element"_a, "part"_a,
           array_arg("chosen"), array_arg("packed"), "threads"_a, no_gil);

  using Owned = TiledWeight::OwnedPlane;
  nb::class_<TiledWeight>(m, "TiledWeight")
      .def(nb::init<const Kernels&, int64_t, int64_t, Owned, std::optional<Owned>,
                    std::optional<Owned>, std::optional<Owned>, std::optional<Owned>, int64_t,
                    float, std::optional<Vector<const int32_t>>, std::optional<Vector<const float>>,
                    const TiledWeight*, std::optional<Vector<const int32_t>>>(),
           "kernels"_a, "rows"_a, "cols"_a, "codes"_a, "scale"_a.none(), "zero"_a.none(),
           "super_scale"_a.none(), "super_offset"_a.none(), "group"_a, "outer_scale"_a,
           array_arg("order").none(), array_arg("column_scale").none(), "residual"_a.none(),
           array_arg("residual_rows").none(), nb::keep_alive<1, 14>())
      .def("linear_float", &TiledWeight::linear_float, array_arg("x"), array_arg("bias").none(),
           array_arg("out"), "round_to"_a.none(), "threads"_a, no_gil)
      .def("linear_backward", &TiledWeight::linear_backward, array_arg("x"), array_arg("out"),
           "round_to"_a.none(), "x_is_rounded"_a, "threads"_a, no_gil)
      .def("look_up", &TiledWeight::look_up, array_arg("rows"), array_arg("out"), "threads"_a,
           no_gil)
      .def("linear_int8", &TiledWeight::linear_int8, array_arg("x"), array_arg("bias").none(),
           array_arg("out"), "group"_a, "float16_scales"_a, "may_fold"_a, "threads"_a, no_gil);

  m.attr("CHUNK") = kChunk;
}

}  // namespace fewbits::bindings
