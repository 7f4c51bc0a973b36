// Runs a plan: a list of ops over numbered buffers, for one ragged batch of tokens per call.
#pragma once

#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "kv_cache.h"
#include "ops/op.h"
#include "pool.h"
#include "recurrent_states.h"

namespace nspeed {

// One sequence's part of a step.
struct Request {
  std::vector<int> tokens;
  int past, final_length;
  int outputs;                               // How many of the last tokens' results are wanted.
  std::vector<int> block_table;              // Its pages of the KV cache, in order.
  Rows embeddings = {};                      // If not null, a row for each token, as wide as their stride.
  std::vector<int> window_block_table = {};  // For layers with a window. Those before it may be -1.

  // The slot of its recurrent state or -1, that of a log or -1, and how many of the log's tokens it has too.
  std::tuple<int, int, int> state = {-1, -1, 0};
  std::vector<std::pair<int, int>> snapshots = {};  // Pairs of a token count and the slot to fill. A log comes last.
  std::vector<int> source_block_table = {};         // In the encoder's cache.
  int source_length = 0;
  // The attention mask: token i attends to the positions [firsts[i], stops[i]). If empty, it is causal.
  std::vector<int> firsts = {}, stops = {};
  std::vector<std::vector<int>> axes = {};         // Extra position ids, such as those of 2D positions.
  std::vector<std::vector<int>> coordinates = {};  // By axis. On an axis that is left out, a token has its position.
  std::vector<std::pair<int, int>> spans = {};     // Runs of positions, such as an image's. None may outlast the step.
  Rows extras = {};                                // If not null, a row for each token, as wide as their stride.
  int pool_start = 0;                              // The first token that is pooled.
};

// Not for use from two threads at once.
class Executor {
 public:
  // Buffer 0 is the caller's output, and has a row for each selected token only.
  Executor(const std::string& isa, int threads, CacheType cache_type, std::vector<int> buffer_widths);
  // A decoder, which shares the threads of its encoder and attends to its cache. The encoder must outlive it.
  Executor(Executor& encoder, std::vector<int> buffer_widths);

  // An op that is `selected_only` runs on as many rows as the step has outputs.
  void add(std::unique_ptr<Op> op, bool selected_only);

  Pool& pool() { return *pool_; }
  KvCache& cache() { return cache_; }
  States& states() { return states_; }

  // Returns the seconds that each op took, if `timed`.
  std::vector<double> run(const std::vector<Request>& requests, Rows output, Rows hidden, size_t output_rows,
                          bool timed);

  // Gives the memory of its steps back to the system. The next step takes it anew.
  void free_buffers();

  int output_width() const { return widths_[0]; }

 private:
  struct Entry {
    std::unique_ptr<Op> op;
    bool selected_only;
    Work work;
  };

  Executor(const Kernels& kernels, std::shared_ptr<Pool> pool, CacheType cache_type, std::vector<int> buffer_widths);

  Step describe(const std::vector<Request>& requests) const;
  void allocate(Step& step, Rows output);

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  KvCache cache_;
  const KvCache* source_ = nullptr;
  States states_;
  std::vector<int> widths_;
  std::vector<Entry> ops_;
  std::vector<Memory> buffers_, scratch_;
  Memory shared_;
};

}  // namespace nspeed
