// Lists the kernels that were compiled and that this processor can run. The build defines
// FEWBITS_HAS_<name> for each instruction set that it compiled.
#include <cstring>

#include "processor.h"
#include "runtime.h"

namespace fewbits {

#define FEWBITS_DECLARE(name)   \
  namespace name {              \
  extern const Kernels kernels; \
  }
FEWBITS_DECLARE(portable)
FEWBITS_DECLARE(avx2)
FEWBITS_DECLARE(avxvnni)
FEWBITS_DECLARE(avx512bw)
FEWBITS_DECLARE(avx512)
FEWBITS_DECLARE(neon)

[[maybe_unused]] static Kernels with_matrix_unit(Kernels kernels, const char* name) {
  kernels.name = name;
  kernels.uses_matrix_unit = true;
  return kernels;
}

const Kernels* const* supported_kernels() {
  static const Kernels compiled[] = {
#ifdef FEWBITS_HAS_amx
      with_matrix_unit(avx512::kernels, "amx"),
#endif
#ifdef FEWBITS_HAS_avx512
      avx512::kernels,
#endif
#ifdef FEWBITS_HAS_avxvnni
      avxvnni::kernels,
#endif
#ifdef FEWBITS_HAS_avx512bw
      avx512bw::kernels,
#endif
#ifdef FEWBITS_HAS_avx2
      avx2::kernels,
#endif
#ifdef FEWBITS_HAS_i8mm
      with_matrix_unit(neon::kernels, "i8mm"),
#endif
#ifdef FEWBITS_HAS_neon
      neon::kernels,
#endif
      portable::kernels};
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
    for (const char* name : instruction_sets()) {
      for (const Kernels& kernels : compiled) {
        if (std::strcmp(kernels.name, name) == 0) found.push_back(&kernels);
      }
    }
    found.push_back(nullptr);
    return found;
  }();
  return supported.data();
}

}  // namespace fewbits
