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
#else
#ifndef _WIN32
#include <pthread.h>
#endif

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>
#endif

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace fewbits {

static void pause_in_spin() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void run_ranges(int64_t count, int threads, RangeFunction function, const void* context) {
  if (count <= 0) return;
  if (threads <= 1 || count == 1) return function(context, 0, count, 0);
  // Each thread takes several ranges, so that one slow thread does not hold up the rest.
  const int64_t length = std::max<int64_t>(1, count / (int64_t{threads} * 8));
  std::atomic<int64_t> next{0};
  as_team(threads, [&](const Team& team) {
    for (int64_t begin; (begin = next.fetch_add(length, std::memory_order_relaxed)) < count;) {
      function(context, begin, std::min(begin + length, count), team.thread);
    }
  });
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
    pause_in_spin();
  }
}

namespace {

// One call of run_team.
struct Job {
  void run(int thread, int size) {
    Team team(state, thread, size);
    function(context, team);
  }
  TeamFunction function;
  const void* context;
  Team::State state;
};

#ifdef _OPENMP

void run_on_threads(Job& job, int threads) {
#pragma omp parallel num_threads(threads)
  job.run(omp_get_thread_num(), omp_get_num_threads());
}

#else

// A short spin catches a call that follows at once, and leaves the cores to torch's own threads
// soon.
constexpr std::chrono::microseconds kSpinTime{100};

thread_local bool is_in_team = false;

// A thread that runs its part of one job after another. It is never stopped or destroyed, because
// other threads may still be calling kernels while the process exits.
class Worker {
 public:
  Worker() { std::thread(&Worker::serve, this).detach(); }

  void start(Job& job, int thread, int size) {
    job_ = &job, thread_ = thread, size_ = size;
    set_busy(true);
  }
  void finish() { wait_until_busy_is(false); }

  Worker* next = nullptr;  // in the pool's list, or in that of the caller who has taken it

 private:
  void serve() {
    is_in_team = true;
    for (;;) {
      wait_until_busy_is(true);
      job_->run(thread_, size_);
      set_busy(false);
    }
  }

  void set_busy(bool is_busy) {
    {
      const std::lock_guard lock(mutex_);
      is_busy_.store(is_busy, std::memory_order_release);
    }
    changed_.notify_all();
  }

  void wait_until_busy_is(bool wanted) {
    const auto is_over = [&] { return is_busy_.load(std::memory_order_acquire) == wanted; };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (is_over()) return;
      pause_in_spin();
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock, is_over);
  }

  alignas(64) std::atomic<bool> is_busy_{false};
  Job* job_ = nullptr;
  int thread_ = 0, size_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// The workers that are idle. A caller takes some for itself, so callers never wait for each other.
class Pool {
 public:
  struct Crew {
    Worker *first = nullptr, *last = nullptr;
    int size = 0;
  };

  // Returns fewer than `count` workers only if the system refuses to start more threads.
  Crew take(int count) {
    const std::lock_guard lock(mutex_);
    Crew crew;
    for (; crew.size < count; ++crew.size) {
      try {
        if (!idle_) idle_ = new Worker;
      } catch (const std::exception&) {
        break;
      }
      Worker* worker = idle_;
      idle_ = std::exchange(worker->next, nullptr);
      (crew.last ? crew.last->next : crew.first) = worker;
      crew.last = worker;
    }
    return crew;
  }

  // The order is kept, so that each worker has the same number, and the same data, in the next
  // call.
  void give_back(const Crew& crew) {
    if (crew.size == 0) return;
    const std::lock_guard lock(mutex_);
    crew.last->next = std::exchange(idle_, crew.first);
  }

 private:
  std::mutex mutex_;
  Worker* idle_ = nullptr;
};

// A forked child has none of the workers, and the old pool may be locked, so it starts a new one.
Pool* pool = [] {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
  return new Pool;
}();

void run_on_threads(Job& job, int threads) {
  if (is_in_team) return job.run(0, 1);  // The outer team has the cores already.
  const Pool::Crew crew = pool->take(threads - 1);
  int thread = 0;
  for (Worker* w = crew.first; w; w = w->next) w->start(job, ++thread, crew.size + 1);
  is_in_team = true;
  job.run(0, crew.size + 1);
  is_in_team = false;
  for (Worker* w = crew.first; w; w = w->next) w->finish();
  pool->give_back(crew);
}

#endif

}  // namespace

void run_team(int threads, TeamFunction function, const void* context) {
  Job job{function, context, {}};
  threads > 1 ? run_on_threads(job, threads) : job.run(0, 1);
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
