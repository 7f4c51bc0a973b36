// A persistent pool of threads, and the queue through which they share one step's work.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "system.h"

namespace nspeed {

// Spins at first, then lets other threads run: the one that is awaited may need this core.
class Backoff {
 public:
  void wait() { ++turns_ < kSpins ? cpu_relax() : std::this_thread::yield(); }

 private:
  static constexpr int kSpins = 1000;
  int64_t turns_ = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return threads_; }

  // Calls job(0) here, and job(i) on each worker that wakes before that returns. So the job must finish with any
  // number of helpers, and must not throw.
  void run(const std::function<void(int)>& job);

 private:
  struct Shared;
  void stop();
  const int threads_;
  const long owner_ = process_id();
  std::unique_ptr<Shared> shared_;
};

// Tasks numbered across consecutive phases. A phase ends when its tasks are done, not when every thread has arrived,
// so a thread that is asleep or slow holds up nothing but the tasks that it has claimed.
class TaskQueue {
 public:
  explicit TaskQueue(int threads) : threads_(threads) {}

  // Runs work(begin, end) on ranges of the phase's `count` tasks, which start at number `first`, and returns once all
  // are done. Ranges start long, so that memory is read in long runs, and shrink, so that threads finish together.
  template <class Work>
  void phase(int64_t first, int count, Work&& work) {
    const int64_t end = first + count;
    for (int64_t next = next_.load(std::memory_order_relaxed); next < end;) {
      const int64_t claim = threads_ == 1 ? end - next : (end - next + 2 * threads_ - 1) / (2 * threads_);
      if (!next_.compare_exchange_weak(next, next + claim, std::memory_order_relaxed)) continue;
      work(static_cast<int>(next - first), static_cast<int>(next + claim - first));
      done_.fetch_add(claim, std::memory_order_release);
      next = next_.load(std::memory_order_relaxed);
    }
    for (Backoff backoff; done_.load(std::memory_order_acquire) < end;) backoff.wait();
  }

 private:
  const int threads_;
  alignas(64) std::atomic<int64_t> next_{0};
  alignas(64) std::atomic<int64_t> done_{0};
};

}  // namespace nspeed
