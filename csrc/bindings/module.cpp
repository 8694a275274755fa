// The Python module. After a change to any binding, `make stubs` rewrites kernels/_core.pyi.
#include <cstdlib>

#include "bindings/boundary.h"

using namespace fewbits;
using namespace fewbits::bindings;

NB_MODULE(_core, m) {
  // Torch keeps some tensors alive past this module at exit, which nanobind would report.
  nb::set_leak_warnings(false);
  define_elements(m);
  define_bit_moves(m);
  nb::class_<Kernels> kernels(m, "Kernels");
  kernels.def_ro("name", &Kernels::name);
  define_elementwise(kernels);
  define_grids(kernels);
  define_linear(m, kernels);
  define_cache(m, kernels);
  define_program(m);
  define_accumulators(m, kernels);
  define_optimizer(m, kernels);

  m.def(
      "prefer_huge_pages",
      [](nb::ndarray<nb::c_contig, nb::device::cpu> memory, bool replace) {
        prefer_huge_pages(memory.data(), memory.nbytes(), replace);
      },
      array_arg("memory"), "replace"_a);
  // Every product reads FEWBITS_ISA, and os.environ takes as long as a small one.
  m.def("requested_isa", [] {
    const char* name = std::getenv("FEWBITS_ISA");
    return name ? name : "";
  });
  m.def("release_freed_memory", release_freed_memory);
  m.def(
      "supported_kernels",
      [] {
        std::vector<const Kernels*> supported;
        for (auto k = supported_kernels(); *k; ++k) supported.push_back(*k);
        return supported;
      },
      nb::rv_policy::reference);
}
