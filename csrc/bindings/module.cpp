// The Python module. After a change to any binding, `make stubs` rewrites kernels/_core.pyi.
#include <cstdlib>
#include <cstring>

#include "bindings/boundary.h"
#include "processor.h"

using namespace fewbits;
using namespace fewbits::bindings;

static const char* requested_isa() {
  const char* name = std::getenv("FEWBITS_ISA");
  return name ? name : "";
}

// A build from source has the kernels of the processor that compiled it, which may be another.
static void warn_of_missing_kernels() {
  const char *best = instruction_sets()[0], *chosen = supported_kernels()[0]->name;
  if (*requested_isa() || std::strcmp(best, chosen) == 0) return;
  const char* message =
      "this build of fewbits lacks the %s kernels that suit this processor, and runs the slower %s "
      "ones. To get them, install fewbits from source on this machine, with a recent compiler: pip "
      "install --force-reinstall --no-deps --no-cache-dir SOURCE";
  if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, message, best, chosen)) throw nb::python_error();
}

NB_MODULE(_core, m) {
  warn_of_missing_kernels();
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
  m.def("requested_isa", requested_isa);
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
