// How the threads of a pool share the tasks of a step.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "check.h"
#include "pool.h"

namespace nspeed {

// Tasks come in numbered phases. Each thread works through its own share of a phase from the front, which reads memory
// in one long run and touches no other thread's cache lines. Then it takes what is left of the others' from the back.
// A phase ends when its tasks are done, not when every thread has arrived, so a thread that is asleep or slow holds up
// nothing but the task that it is on.
class TaskQueue {
 public:
  TaskQueue(int threads, size_t phases) : threads_(threads), shares_(threads), done_(phases) {}

  // Calls work(begin, end) on ranges of the phase's `count` tasks, and returns once all are done.
  template <class Work>
  void phase(int thread, size_t phase, int count, Work&& work) {
    if (threads_ == 1) return work(0, count);
    const int grain = divide_up(count, kMostClaims), claims = divide_up(count, grain);
    std::atomic<int>& done = done_[phase].value;
    for (int turn = 0; turn < threads_ && (turn == 0 || done.load(std::memory_order_relaxed) < claims); ++turn) {
      const int owner = (thread + turn) % threads_;
      const int first = divide_up(owner * claims, threads_), size = divide_up((owner + 1) * claims, threads_) - first;
      int finished = 0;
      for (int at; (at = claim(shares_[owner].value, phase, size, turn == 0)) >= 0; ++finished) {
        work((first + at) * grain, (first + at) * grain + std::min(grain, count - (first + at) * grain));
      }
      if (finished) done.fetch_add(finished, std::memory_order_release);
    }
    for (Backoff backoff; done.load(std::memory_order_acquire) < claims;) backoff.wait();
  }

 private:
  static constexpr int kMostClaims = 0xffff;

  template <class T>
  struct alignas(64) OwnLine {
    std::atomic<T> value{0};
  };

  // A share's word holds the phase, and how many tasks of it have gone from the front and from the back.
  static int claim(std::atomic<uint64_t>& share, uint64_t phase, int size, bool from_front) {
    for (uint64_t seen = share.load(std::memory_order_relaxed);;) {
      const uint64_t state = std::max(seen, phase << 32);
      const int front = state >> 16 & kMostClaims, back = state & kMostClaims;
      if (state >> 32 != phase || front + back >= size) return -1;
      if (share.compare_exchange_weak(seen, state + (from_front ? 1 << 16 : 1), std::memory_order_relaxed)) {
        return from_front ? front : size - 1 - back;
      }
    }
  }

  const int threads_;
  std::vector<OwnLine<uint64_t>> shares_;
  std::vector<OwnLine<int>> done_;
};

}  // namespace nspeed
