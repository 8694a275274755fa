#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace fewbits {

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
    // Each thread takes several ranges, so that one slow thread does not hold up the rest.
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

struct Team::State {
  alignas(64) std::atomic<int64_t> handed_out{0};
  alignas(64) std::atomic<int> arrived{0};
  std::atomic<unsigned> step{0};
};

int64_t Team::next_task() {
  return size + state_.handed_out.fetch_add(1, std::memory_order_relaxed);
}

void Team::wait_for_all() {
  const unsigned step = state_.step.load(std::memory_order_relaxed);
  if (state_.arrived.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    if (state_.handed_out.load(std::memory_order_relaxed))
      state_.handed_out.store(0, std::memory_order_relaxed);
    state_.arrived.store(0, std::memory_order_relaxed);
    state_.step.store(step + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; state_.step.load(std::memory_order_acquire) == step; ++spins) {
    // After a long wait, the thread that is late may need this very core.
    if (spins > 1000) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

void run_team([[maybe_unused]] int threads, TeamFunction function, const void* context) {
  Team::State state;
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    {
      Team team(state, omp_get_thread_num(), omp_get_num_threads());
      function(context, team);
    }
    return;
  }
#endif
  Team alone(state, 0, 1);
  function(context, alone);
}

int threads_for(int64_t work, int64_t grain, int threads) {
  // Use all threads or one, because OpenMP rebuilds its team whenever the size changes.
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

void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

constexpr int64_t kCacheLine = 64;

Scratch::Scratch(int64_t slot_bytes, int slots)
    : slot_bytes_((slot_bytes + kCacheLine - 1) / kCacheLine * kCacheLine),
      memory_(::operator new(slot_bytes_* slots, std::align_val_t{kCacheLine})) {}

Scratch::~Scratch() { ::operator delete(memory_, std::align_val_t{kCacheLine}); }

void* Scratch::slot(int index) const { return static_cast<char*>(memory_) + index * slot_bytes_; }

}  // namespace fewbits
