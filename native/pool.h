// A persistent pool of threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "system.h"

namespace nspeed {

// Spins at first and then yields, since the thread that it waits for may need this core.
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

  // Keeps thread i on cpus[i], going round if there are fewer. The caller is thread 0, and is held only during `run`.
  void pin(const std::vector<int>& cpus);

  // Calls job(0) here, and job(i) on each worker that wakes before that returns. So the job must finish with any
  // number of helpers, and must not throw.
  void run(const std::function<void(int)>& job);

 private:
  struct Shared;
  void stop();
  const int threads_;
  const int64_t owner_ = process_id();
  int caller_cpu_ = -1;
  std::unique_ptr<Shared> shared_;
};

}  // namespace nspeed
