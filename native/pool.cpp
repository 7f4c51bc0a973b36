#include "pool.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "check.h"

namespace nspeed {

// Longer than the caller takes between two tokens, and too short to notice as load on an idle machine.
constexpr std::chrono::milliseconds kSpinAfterJob{2};

struct Pool::Shared {
  std::atomic<uint64_t> epoch{0};
  std::atomic<const std::function<void(int)>*> job{nullptr};
  std::atomic<int> inside{0};
  std::atomic<bool> stopping{false};
  std::mutex mutex;
  std::condition_variable wake;
  std::vector<std::thread> workers;

  void announce() {
    {
      const std::lock_guard lock(mutex);
      ++epoch;
    }
    wake.notify_all();
  }

  void await(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinAfterJob;
    for (Backoff backoff; epoch == seen && std::chrono::steady_clock::now() < deadline;) backoff.wait();
    if (epoch != seen) return;
    std::unique_lock lock(mutex);
    wake.wait(lock, [&] { return epoch != seen; });
  }

  void work(int thread) {
    prefer_performance_cores();
    for (uint64_t seen = 0;;) {
      await(seen);
      seen = epoch;
      if (stopping) return;
      ++inside;  // Before the job is read: `run` clears the job first, and then waits for this to fall.
      if (const auto* current = job.load()) (*current)(thread);
      --inside;
    }
  }
};

Pool::Pool(int threads) : threads_(threads), shared_(std::make_unique<Shared>()) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      shared_->workers.emplace_back(&Shared::work, shared_.get(), thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  // A forked child has no workers to join, and their locks may be in any state.
  if (process_id() != owner_) {
    static_cast<void>(shared_.release());
    return;
  }
  stop();
}

void Pool::stop() {
  shared_->stopping = true;
  shared_->announce();
  for (std::thread& worker : shared_->workers) worker.join();
}

void Pool::pin(const std::vector<int>& cpus) {
  require(!cpus.empty(), "pinning needs a CPU");
  for (int thread = 1; thread < threads_; ++thread)
    pin_thread(shared_->workers[thread - 1], cpus[thread % cpus.size()]);
  caller_cpu_ = cpus[0];
}

void Pool::run(const std::function<void(int)>& job) {
  std::optional<PinnedCaller> pinned;
  if (caller_cpu_ >= 0) pinned.emplace(caller_cpu_);
  if (threads_ == 1 || process_id() != owner_) return job(0);
  shared_->job = &job;
  shared_->announce();
  job(0);
  shared_->job = nullptr;
  for (Backoff backoff; shared_->inside != 0;) backoff.wait();
}

}  // namespace nspeed
