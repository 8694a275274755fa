// Exercises the threads of a build without OpenMP. Its argument names the case to run.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "runtime.h"

using namespace fewbits;
using namespace std::chrono_literals;

namespace {

void require(bool condition, const char* expectation) {
  if (condition) return;
  std::fprintf(stderr, "expected that %s\n", expectation);
  std::_Exit(1);
}

// The counters are plain integers, so that ThreadSanitizer sees any missing synchronization.
void check_ranges(int threads) {
  for (const int count : {0, 1, 2, 1000}) {
    std::vector<int> visits(count), by_thread(threads);
    parallel_for(count, threads, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t i = begin; i < end; ++i) ++visits[i], ++by_thread.at(thread);
    });
    require(visits == std::vector<int>(count, 1), "the ranges cover each index once");
  }
}

void check_team(int threads, int expected_size) {
  constexpr int tasks = 11;
  std::vector<int> first(tasks), second(tasks);
  std::vector<std::thread::id> members(expected_size);
  as_team(threads, [&](Team& team) {
    require(team.size == expected_size, "the team has the right size");
    members.at(team.thread) = std::this_thread::get_id();
    team.share(tasks, [&](int64_t task) { ++first[task]; });
    team.share(tasks, [&](int64_t task) { second[task] += first[tasks - 1 - task]; });
  });
  require(second == std::vector<int>(tasks, 1), "each step sees all of the one before");
  require(std::set(members.begin(), members.end()).size() == members.size(), "threads differ");
}

void check_both(int threads) { check_ranges(threads), check_team(threads, threads); }

void call_without_end() {
  for (;;) check_both(2);
}

void sizes() {
  for (int i = 0; i < 60; ++i) check_both(1 + i % 5);
}

void reuse() {
  for (int call = 1; call <= 20; ++call) {
    as_team(3, [&](Team&) {
      thread_local int calls = 0;
      require(++calls == call, "every call runs on the same threads");
    });
  }
}

// The pauses straddle the end of the spin, where a wake-up could be lost.
void sleeping() {
  for (int i = 0; i < 200; ++i) {
    const std::chrono::microseconds pause(i);
    as_team(2, [&](Team& team) {
      if (team.thread == 1) std::this_thread::sleep_for(pause);
    });
    std::this_thread::sleep_for(pause);
  }
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(200ms);
  require(std::clock() - before < CLOCKS_PER_SEC / 50, "idle workers use no processor time");
}

void concurrent() {
  std::vector<std::thread> callers;
  for (int i = 0; i < 4; ++i) callers.emplace_back(sizes);
  for (std::thread& caller : callers) caller.join();
}

void nested() {
  as_team(3, [](Team&) { check_ranges(4), check_team(4, 1); });
  check_both(3);
}

void forking() {
  check_both(4);
  std::thread(call_without_end).detach();
  for (int i = 0; i < 20; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);  // A child that hangs must not outlive the test.
      check_both(4);
      std::exit(0);
    }
    int status;
    require(waitpid(child, &status, 0) == child && status == 0, "a forked child has threads");
  }
  check_both(4);
}

void exiting() {
  std::atexit([] { check_both(3); });
  std::thread(call_without_end).detach();
  check_both(3);
}

// Linux has no room for another thread's stack under this limit.
void refused() {
  check_both(2);
  rlimit limit;
  getrlimit(RLIMIT_AS, &limit);
  const rlimit none{0, limit.rlim_max};
  setrlimit(RLIMIT_AS, &none);
  check_ranges(4), check_team(4, 2);
  setrlimit(RLIMIT_AS, &limit);
  check_both(4);
}

}  // namespace

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> cases{
      {"sizes", sizes},   {"reuse", reuse},     {"sleeping", sleeping}, {"concurrent", concurrent},
      {"nested", nested}, {"forking", forking}, {"exiting", exiting},   {"refused", refused},
  };
  require(count == 2 && cases.count(arguments[1]), "the argument names a case");
  cases.at(arguments[1])();
}
