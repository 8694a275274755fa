// Detects which kernels this processor can run. The build defines FEWBITS_HAS_<name> for each
// instruction set that it compiled.
#include <vector>

#if defined(FEWBITS_HAS_neon) && defined(__linux__)
#include <sys/auxv.h>
#endif
#if defined(FEWBITS_HAS_i8mm) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif
#ifdef FEWBITS_HAS_amx
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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

#ifdef FEWBITS_HAS_amx
// Call it only on a processor with AVX-512, which shows that xgetbv is allowed.
static bool enable_amx() {
  constexpr unsigned tile_and_int8 = 3u << 24;  // in EDX of CPUID leaf 7
  constexpr unsigned tile_state = 3u << 17;     // in XCR0: the system saves the tile registers
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return false;
  if ((edx & tile_and_int8) != tile_and_int8) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  if ((eax & tile_state) != tile_state) return false;
  // Linux kills a process that uses the tiles without asking. The permission covers all its threads
  // and forks. Older headers lack the names ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
  constexpr long request_permission = 0x1023, tile_data = 18;
  return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}
#endif

#ifdef FEWBITS_HAS_neon
static bool has_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

#ifdef FEWBITS_HAS_i8mm
static bool has_i8mm() {
#if defined(__linux__)
  constexpr unsigned long i8mm = 1 << 13;  // Older headers lack the name HWCAP2_I8MM.
  return getauxval(AT_HWCAP2) & i8mm;
#elif defined(__APPLE__)
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &answer, &size, nullptr, 0) == 0 && answer;
#else
  return false;
#endif
}
#endif

[[maybe_unused]] static Kernels with_matrix_unit(Kernels kernels, const char* name) {
  kernels.name = name;
  kernels.uses_matrix_unit = true;
  return kernels;
}

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef FEWBITS_HAS_avx512
    if (has_avx512() && __builtin_cpu_supports("avx512vnni")) {
#ifdef FEWBITS_HAS_amx
      static const Kernels amx = with_matrix_unit(avx512::kernels, "amx");
      if (enable_amx()) found.push_back(&amx);
#endif
      found.push_back(&avx512::kernels);
    }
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
#ifdef FEWBITS_HAS_neon
    if (has_dot_products()) {
#ifdef FEWBITS_HAS_i8mm
      static const Kernels i8mm = with_matrix_unit(neon::kernels, "i8mm");
      if (has_i8mm()) found.push_back(&i8mm);
#endif
      found.push_back(&neon::kernels);
    }
#endif
    found.push_back(&portable::kernels);
    found.push_back(nullptr);
    return found;
  }();
  return supported.data();
}

}  // namespace fewbits
