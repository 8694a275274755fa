// Threads, scratch memory and the choice of instruction set.
//
// All of it is compiled once, for the baseline processor. Kernels must not instantiate standard
// containers or algorithms: the linker could hand one instruction set another's copy.
#pragma once

#include "core.h"

namespace fewbits {

// Returns the kernels that this processor can run, the default first. A null pointer ends the list.
const Kernels* const* supported_kernels();

using RangeFunction = void (*)(const void* context, int64_t begin, int64_t end, int thread);
void run_ranges(int64_t count, int threads, RangeFunction function, const void* context);

// Calls body(begin, end, thread) on ranges that cover [0, count). The body must not throw.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  RangeFunction call = [](const void* context, int64_t begin, int64_t end, int thread) {
    (*static_cast<const Body*>(context))(begin, end, thread);
  };
  run_ranges(count, threads, call, &body);
}

// One thread's handle on a team of threads that run many short steps together. They spin between
// steps, because going to sleep takes longer than a step.
class Team {
 public:
  struct State;
  Team(State& state, int thread, int size) : thread(thread), size(size), state_(state) {}

  // Calls body(task) for each of `count` tasks, and returns once the whole team is done.
  template <class Body>
  void share(int64_t count, const Body& body) {
    for (int64_t task = thread; task < count; task = count <= size ? count : next_task())
      body(task);
    wait_for_all();
  }

  const int thread, size;

 private:
  int64_t next_task();
  void wait_for_all();
  State& state_;
};

using TeamFunction = void (*)(const void* context, Team&);
void run_team(int threads, TeamFunction function, const void* context);

// Calls body(team) on up to `threads` threads: OpenMP's, or in a build without it, those of a pool.
// The body must not throw.
template <class Body>
void as_team(int threads, const Body& body) {
  run_team(
      threads, [](const void* context, Team& team) { (*static_cast<const Body*>(context))(team); },
      &body);
}

// Returns `threads`, or 1 if the work is under two grains, where waking the others costs more than
// it saves.
int threads_for(int64_t work, int64_t grain, int threads);

// Asks for huge pages under uninitialized memory, since they cause fewer page faults and TLB
// misses. With `replace`, small pages that are mapped there already are dropped.
void prefer_huge_pages(void* memory, int64_t bytes, bool replace);

// Gives freed memory back to the system. The allocator would keep what lies between live blocks.
void release_freed_memory();

// Uninitialised memory in equal slots, each on cache lines of its own.
class Scratch {
 public:
  explicit Scratch(int64_t slot_bytes, int slots = 1);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  void* slot(int index = 0) const;

 private:
  int64_t slot_bytes_;
  void* memory_;
};

}  // namespace fewbits
