// Detects the processor's instruction sets. The build asks this which kernels to compile, and the
// core asks it which of them may run.
#pragma once

#include <cstddef>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

namespace fewbits {

#ifdef __x86_64__
// Older compilers' __builtin_cpu_supports lacks this name.
inline bool has_avxvnni() {
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || eax < 1) return false;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1u << 4);
}

// Call it only on a processor with AVX-512, which shows that xgetbv is allowed.
inline bool enable_amx() {
#ifdef __linux__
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
#else
  return false;
#endif
}
#endif

// Returns the names of the instruction sets that this processor runs, fastest first.
inline std::vector<const char*> instruction_sets() {
  std::vector<const char*> names;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
  if (avx512bw && __builtin_cpu_supports("avx512vnni")) {
    if (enable_amx()) names.push_back("amx");
    names.push_back("avx512");
  }
  if (avx2 && has_avxvnni()) names.push_back("avxvnni");
  if (avx512bw) names.push_back("avx512bw");
  if (avx2) names.push_back("avx2");
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long i8mm = 1 << 13;  // Older headers lack the name HWCAP2_I8MM.
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & i8mm) names.push_back("i8mm");
    names.push_back("neon");
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (has_i8mm) names.push_back("i8mm");
  names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

}  // namespace fewbits
