// Bindings for the KV cache, and for the rotary embedding of its keys.
#include "bindings/cache.h"

#include <cmath>

namespace fewbits::bindings {
namespace {

void write_cache(const Kernels& k, const OwnedFormat& f, Matrix<const float> x, Bytes codes,
                 Bytes scales, int threads) {
  require(shape_of(x).cols == f.format.dims, "the rows do not match the head");
  f.require_rows(shape_of(x).rows, codes, scales);
  k.write_cache(f.format, x.data(), shape_of(x).rows, codes.data(), scales.data(), threads);
}

void rotary_table(Rows<const int64_t> positions, Vector<const float> frequencies, float scale,
                  Rows<float> cos, Rows<float> sin) {
  const int64_t count = positions.size(), pairs = frequencies.size();
  require(has_rows(cos, count, pairs) && has_rows(sin, count, pairs),
          "the table does not match the positions");
  for (int64_t i = 0; i < count * pairs; ++i) {
    const float angle = float(positions.data()[i / pairs]) * frequencies.data()[i % pairs];
    cos.data()[i] = std::cos(angle) * scale, sin.data()[i] = std::sin(angle) * scale;
  }
}

}  // namespace

void define_cache(nb::module_& m, nb::class_<Kernels>& kernels) {
  nb::class_<OwnedFormat>(m, "CacheFormat")
      .def(nb::init<const Element&, std::optional<Element>, int, int, int,
                    const std::vector<float>&>(),
           "element"_a, "scale"_a.none(), "dims"_a, "group"_a, "rotation"_a, "divisors"_a);
  nb::class_<OwnedPage>(m, "Page").def(nb::init<const OwnedFormat&, Bytes, Bytes>(), "format"_a,
                                       array_arg("codes"), array_arg("scales"),
                                       nb::keep_alive<1, 2>());
  kernels.def("write_cache", write_cache, "format"_a, array_arg("x"), array_arg("codes"),
              array_arg("scales"), "threads"_a, no_gil);
  m.def("rotary_table", rotary_table, array_arg("positions"), array_arg("frequencies"), "scale"_a,
        array_arg("cos"), array_arg("sin"));
}

}  // namespace fewbits::bindings
