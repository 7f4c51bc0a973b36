#include "probe.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>

#include "check.h"
#include "dispatch.h"
#include "pool.h"
#include "task_queue.h"

namespace nspeed {
namespace {

constexpr int kRounds = 3;

// The shortest time that the pool takes for task(0) to task(count - 1).
template <class Task>
double best_seconds(Pool& pool, int count, Task&& task) {
  double best = 1e30;
  for (int round = 0; round < kRounds; ++round) {
    TaskQueue queue(pool.threads(), 1);
    const auto start = std::chrono::steady_clock::now();
    pool.run([&](int thread) {
      queue.phase(thread, 0, count, [&](int begin, int end) {
        for (int i = begin; i < end; ++i) task(i);
      });
    });
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

}  // namespace

double measure_read_rate(const std::string& isa, int threads, size_t bytes) {
  // Not a power of two, which would put all streams in the same sets of the cache.
  constexpr size_t kPiece = (4 << 20) + 8 * 1088;
  require(threads > 0 && bytes >= kPiece, "the probe needs a thread and a few megabytes");
  const Kernels& kernels = kernels_for(isa);
  Pool pool(threads);
  const int pieces = static_cast<int>(bytes / kPiece);
  const Memory memory(pieces * kPiece);
  best_seconds(pool, pieces, [&](int i) { std::memset(memory.data() + i * kPiece, i + 1, kPiece); });
  double best = 1e30;
  for (const int streams : {1, 2, 4, 8}) {
    for (const bool prefetch : {false, true}) {
      const auto read = [&](int i) { kernels.read_memory(memory.data() + i * kPiece, kPiece, streams, prefetch); };
      best = std::min(best, best_seconds(pool, pieces, read));
    }
  }
  return static_cast<double>(memory.size()) / best;
}

double measure_int8_rate(const std::string& isa, int threads) {
  require(threads > 0, "the probe needs a thread");
  constexpr int kRepeats = 10000;
  const Kernels& kernels = kernels_for(isa);
  Pool pool(threads);
  const int tasks = 100 * threads;
  const double operations = kernels.multiply_bytes(kRepeats) * tasks;
  return operations / best_seconds(pool, tasks, [&](int) { kernels.multiply_bytes(kRepeats); });
}

}  // namespace nspeed
