// Bindings that describe a dtype to the kernels.
#include "bindings/boundary.h"

namespace fewbits::bindings {

void define_elements(nb::module_& m) {
  nb::enum_<Rounding>(m, "Rounding")
      .value("nearest_even", Rounding::nearest_even)
      .value("nearest_away", Rounding::nearest_away)
      .value("toward_zero", Rounding::toward_zero)
      .value("up", Rounding::up)
      .value("down", Rounding::down)
      .value("stochastic", Rounding::stochastic)
      .value("to_odd", Rounding::to_odd);
  nb::enum_<NativeFloat>(m, "NativeFloat")
      .value("none", NativeFloat::none)
      .value("e4m3", NativeFloat::e4m3)
      .value("e5m2", NativeFloat::e5m2)
      .value("float16", NativeFloat::float16)
      .value("bfloat16", NativeFloat::bfloat16)
      .value("float32", NativeFloat::float32);
  nb::class_<Element>(m, "Element")
      .def("set_integer_table", set_integer_table, "integers"_a, "step"_a);
  m.def("integer_element", integer_element, "bits"_a, "is_signed"_a);
  m.def("codebook_element", codebook_element, "bits"_a, "values"_a);
  m.def("trellis_element", trellis_element, "bits"_a, "table"_a);
  m.def("float_element", float_element, "bits"_a, "exponent_bits"_a, "mantissa_bits"_a, "bias"_a,
        "padding"_a, "is_signed"_a, "has_negative_zero"_a, "max_code"_a, "infinity_code"_a.none(),
        "nan_code"_a.none(), "native"_a, "values"_a);
}

}  // namespace fewbits::bindings
