// Detects which kernels this processor can run. The build defines FEWBITS_HAS_<name> for each
// instruction set that it compiled.
#include <vector>

#if defined(FEWBITS_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif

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

#if defined(FEWBITS_HAS_avx512) || defined(FEWBITS_HAS_avx512bw)
static bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef FEWBITS_HAS_avx512
    if (has_avx512() && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512::kernels);
#endif
#ifdef FEWBITS_HAS_avxvnni
    if (__builtin_cpu_supports("avxvnni")) found.push_back(&avxvnni::kernels);
#endif
#ifdef FEWBITS_HAS_avx512bw
    if (has_avx512()) found.push_back(&avx512bw::kernels);
#endif
#ifdef FEWBITS_HAS_avx2
    // Every processor with AVX2 and FMA has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
      found.push_back(&avx2::kernels);
#endif
#if defined(FEWBITS_HAS_neon) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kernels);
#elif defined(FEWBITS_HAS_neon) && defined(__APPLE__)
    found.push_back(&neon::kernels);
#endif
    found.push_back(&portable::kernels);
    found.push_back(nullptr);
    return found;
  }();
  return supported.data();
}

}  // namespace fewbits
