#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

namespace fewbits {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> supported = [] {
    std::vector<const Kernels*> found;
#ifdef FEWBITS_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
      found.push_back(&avx512::kernels);
    }
    // Every processor with AVX2 and FMA has F16C too.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back(&avx2::kernels);
    }
#endif
    found.push_back(&portable::kernels);
    found.push_back(nullptr);
    return found;
  }();
  return supported.data();
}

bool has_threads() {
#ifdef _OPENMP
  return true;
#else
  return false;
#endif
}

void run_ranges(int64_t count, [[maybe_unused]] int threads, RangeFunction function,
                const void* context) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    // Several ranges a thread, so that one slowed by a neighbour does not hold up the rest.
    const int64_t length = std::max<int64_t>(1, count / (int64_t{threads} * 8));
    std::atomic<int64_t> next{0};
#pragma omp parallel num_threads(threads)
    for (int64_t begin; (begin = next.fetch_add(length, std::memory_order_relaxed)) < count;) {
      function(context, begin, std::min(begin + length, count), omp_get_thread_num());
    }
    return;
  }
#endif
  if (count > 0) function(context, 0, count, 0);
}

int threads_for(int64_t work, int64_t grain, int threads) {
  // All or one: OpenMP runtimes rebuild their team when its size changes between regions.
  return work >= 2 * grain ? std::max(threads, 1) : 1;
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes,
                       [[maybe_unused]] bool replace) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 1 << 21;
  const uintptr_t begin = (uintptr_t(memory) + page - 1) / page * page;
  const uintptr_t end = (uintptr_t(memory) + bytes) / page * page;
  if (begin >= end || madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE)) return;
  if (replace) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
#endif
}

constexpr int64_t kCacheLine = 64;

Scratch::Scratch(int64_t slot_bytes, int slots)
    : slot_bytes_((slot_bytes + kCacheLine - 1) / kCacheLine * kCacheLine),
      memory_(::operator new(slot_bytes_* slots, std::align_val_t{kCacheLine})) {}

Scratch::~Scratch() { ::operator delete(memory_, std::align_val_t{kCacheLine}); }

void* Scratch::slot(int index) const { return static_cast<char*>(memory_) + index * slot_bytes_; }

}  // namespace fewbits
