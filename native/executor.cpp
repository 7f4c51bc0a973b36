#include "executor.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "dispatch.h"
#include "task_queue.h"

namespace nspeed {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kMaxStepTokens = 1 << 16;
constexpr int kMaxPosition = 1 << 30;
// 5 tiles of 6 queries, for a model whose heads share no keys.
constexpr int kChunkTokens = 30;

int checked_threads(int threads) {
  require(threads > 0 && threads <= kMaxThreads, "the number of threads is out of range");
  return threads;
}

void add_states(SequenceInput& sequence, const Request& request, const States& states) {
  const auto [state, log, replayed] = request.state;
  const auto memory = [&](int index, bool is_log, int length) {
    const States::Slot& slot = states.at(index);
    require(slot.is_log == is_log && (length < 0 || slot.length == length), "a state does not follow its sequence");
    return slot.memory.data<float>();
  };
  require(replayed >= 0 && replayed <= std::min(kLogTokens, sequence.past), "a log has fewer tokens");
  if (state >= 0) sequence.state = memory(state, false, sequence.past - replayed);
  if ((sequence.replayed = replayed)) sequence.replay = memory(log, true, -1);
  int done = 0;
  for (const auto& [tokens, index] : request.snapshots) {
    require(tokens > done && !sequence.log && (index != state || done == 0), "a sequence's states are out of order");
    if (states.at(index).is_log) {
      require(done > 0 && tokens - done <= kLogTokens && index != log, "a log cannot take these tokens");
      sequence.log = memory(index, true, -1);
    } else {
      sequence.snapshots.push_back({tokens, memory(index, false, -1)});
    }
    done = tokens;
  }
  require(done == 0 || done == sequence.tokens, "a sequence's last state must follow its last token");
}

// Neighbouring sequences with one source read its keys and values together.
void add_source(Step& step, SequenceInput& sequence, const Request& request, const KvCache& source) {
  require(request.source_length > 0 &&
              request.source_block_table.size() * kPageTokens >= static_cast<size_t>(request.source_length),
          "a sequence lacks its source");
  sequence.source_length = request.source_length;
  for (const int page : request.source_block_table) sequence.source_block_table.push_back(source.page(page, false));
  const SequenceInput* const before = step.source_chunks.empty() ? nullptr : step.source_chunks.back().sequence;
  bool joins = before && before->source_length == sequence.source_length &&
               before->source_block_table == sequence.source_block_table;
  for (int i = 0; i < sequence.tokens; ++i, joins = true) {
    if (!joins || step.source_chunks.back().tokens == kChunkTokens)
      step.source_chunks.push_back({&sequence, sequence.first_row + i, 0, 0});
    ++step.source_chunks.back().tokens;
  }
}

void add_key_ranges(Step& step, const Request& request) {
  const size_t count = request.tokens.size();
  const bool causal = request.firsts.empty() && request.stops.empty();
  require(causal || (request.firsts.size() == count && request.stops.size() == count), "each token needs a key range");
  for (int i = 0, end = request.past + static_cast<int>(count); request.past + i < end; ++i) {
    const int position = request.past + i;
    const int first = causal ? 0 : request.firsts[i], stop = causal ? position + 1 : request.stops[i];
    require(first >= 0 && first <= position && stop > position && stop <= end, "a token's key range is out of range");
    require(i == 0 || (first >= step.firsts.back() && stop >= step.stops.back()), "a token's key range goes back");
    step.firsts.push_back(first);
    step.stops.push_back(stop);
  }
  for (size_t axis = 0; axis < request.axes.size(); ++axis) {
    require(axis < kAxes && request.axes[axis].size() == count, "the axes of the positions do not fit the tokens");
    step.axes[axis].insert(step.axes[axis].end(), request.axes[axis].begin(), request.axes[axis].end());
  }
}

// Follows `add_key_ranges`.
void add_spans(Step& step, const Request& request) {
  const size_t first_row = step.span_stops.size();
  step.span_stops.insert(step.span_stops.end(), step.stops.begin() + first_row, step.stops.end());
  const int end = request.past + static_cast<int>(request.tokens.size());
  for (const auto& [start, stop] : request.spans) {
    require(start >= end || stop <= end, "a step ends inside a span");
    for (int position = std::max(start, request.past); position < std::min(stop, end); ++position) {
      int& seen = step.span_stops[first_row + position - request.past];
      seen = std::max(seen, stop);
    }
  }
}

void add_coordinates(Step& step, const Request& request) {
  const size_t count = request.tokens.size();
  require(request.coordinates.size() <= kCoordinates, "a token has too many coordinates");
  for (size_t axis = 0; axis < kCoordinates; ++axis) {
    const bool is_given = axis < request.coordinates.size();
    require(!is_given || request.coordinates[axis].size() == count, "the coordinates do not fit the tokens");
    for (size_t i = 0; i < count; ++i) {
      step.coordinates[axis].push_back(is_given ? request.coordinates[axis][i] : request.past + static_cast<int>(i));
    }
  }
}

// An odd number of cache lines, so that a column of the buffer spreads over the cache's sets.
ptrdiff_t stride_for(int width) { return (divide_up(width, kLanes) | 1) * kLanes + kFenceBytes / sizeof(float); }

void fence_rows(const Memory& buffer, size_t rows, ptrdiff_t stride, int width) {
  forbid(buffer.data(), buffer.size());
  for (size_t row = 0; row < rows; ++row) allow(buffer.data<float>() + row * stride, width * sizeof(float));
}

std::vector<uint8_t*> window_block_table(const KvCache& cache, const Request& request) {
  const size_t end = divide_up(request.past + request.tokens.size(), kPageTokens);
  require(request.window_block_table.size() >= end, "a sequence lacks pages");
  std::vector<uint8_t*> pages(end);
  for (size_t i = std::max(0, request.past + 1 - cache.window()) / kPageTokens; i < end; ++i) {
    pages[i] = cache.page(request.window_block_table[i], true);
  }
  return pages;
}

}  // namespace

Executor::Executor(const std::string& isa, int threads, CacheType cache_type, std::vector<int> buffer_widths)
    : Executor(kernels_for(isa), std::make_shared<Pool>(checked_threads(threads)), cache_type,
               std::move(buffer_widths)) {}

Executor::Executor(Executor& encoder, std::vector<int> buffer_widths)
    : Executor(encoder.kernels_, encoder.pool_, encoder.cache_.type(), std::move(buffer_widths)) {
  source_ = &encoder.cache_;
}

Executor::Executor(const Kernels& kernels, std::shared_ptr<Pool> pool, CacheType cache_type,
                   std::vector<int> buffer_widths)
    : kernels_(kernels),
      pool_(std::move(pool)),
      cache_(cache_type),
      widths_(std::move(buffer_widths)),
      buffers_(widths_.size()),
      scratch_(pool_->threads()) {
  require(!widths_.empty(), "a plan needs an output");
  for (const int width : widths_) require(width > 0 && width <= kMaxWidth, "a buffer's width is out of range");
}

void Executor::add(std::unique_ptr<Op> op, bool selected_only) {
  for (const View& view : op->views()) {
    require(view.buffer >= 0 && static_cast<size_t>(view.buffer) < widths_.size(), "there is no such buffer");
    require(view.offset >= 0 && view.width > 0 && view.width <= widths_[view.buffer] - view.offset,
            "a view lies outside its buffer");
    require(view.buffer != 0 || selected_only, "the output holds only the selected rows");
  }
  ops_.push_back({std::move(op), selected_only, {}});
}

Step Executor::describe(const std::vector<Request>& requests) const {
  Step step = {kernels_, pool_->threads()};
  step.sequences.reserve(requests.size());  // The chunks point into it.
  for (const Request& request : requests) {
    require(step.tokens.size() + request.tokens.size() <= kMaxStepTokens, "a step has too many tokens");
    const int first = static_cast<int>(step.tokens.size()), count = static_cast<int>(request.tokens.size());
    require(count > 0 && request.outputs >= 0 && request.outputs <= count, "a sequence's outputs exceed its tokens");
    require(request.past >= 0 && request.past <= kMaxPosition, "a sequence's length is out of range");
    require(request.block_table.size() * kPageTokens >= static_cast<size_t>(request.past + count),
            "a sequence lacks pages");
    const Rows given = request.embeddings;
    SequenceInput& sequence =
        step.sequences.emplace_back(SequenceInput{first, count, request.past, static_cast<int>(given.stride), {}});
    for (const int page : request.block_table) sequence.block_table.push_back(cache_.page(page, false));
    if (cache_.window()) sequence.window_block_table = window_block_table(cache_, request);
    if (source_ && request.source_length) add_source(step, sequence, request, *source_);
    add_states(sequence, request, states_);
    add_key_ranges(step, request);
    add_spans(step, request);
    add_coordinates(step, request);
    sequence.extras = request.extras;
    sequence.pool_start = request.pool_start;
    for (int i = 0; i < request.outputs; i += kChunkTokens) {
      step.selected_chunks.push_back({&sequence, static_cast<int>(step.selected.size()) + i,
                                      std::min(kChunkTokens, request.outputs - i),
                                      request.past + count - request.outputs + i});
    }
    for (int i = 0; i < count; ++i) {
      step.tokens.push_back(request.tokens[i]);
      step.positions.push_back(request.past + i);
      step.final_lengths.push_back(request.final_length);
      step.embeddings.push_back(given.data ? given.data + i * given.stride : nullptr);
      if (i >= count - request.outputs) step.selected.push_back(first + i);
      if (i % kChunkTokens == 0) {
        step.chunks.push_back({&sequence, first + i, std::min(kChunkTokens, count - i), request.past + i});
      }
    }
  }
  return step;
}

void Executor::allocate(Step& step, Rows output) {
  step.buffers.push_back(output);
  for (size_t i = 1; i < widths_.size(); ++i) {
    const ptrdiff_t stride = stride_for(widths_[i]);
    buffers_[i].reserve(step.tokens.size() * stride * sizeof(float));
    if (kFenceBytes) fence_rows(buffers_[i], step.tokens.size(), stride, widths_[i]);
    step.buffers.push_back({buffers_[i].data<float>(), stride});
  }
  size_t shared_bytes = 0, worker_bytes = 0;
  for (Entry& entry : ops_) {
    const int rows = static_cast<int>(entry.selected_only ? step.selected.size() : step.tokens.size());
    entry.work = rows ? entry.op->plan(step, rows) : Work{};
    shared_bytes = std::max(shared_bytes, entry.work.shared.bytes());
    worker_bytes = std::max(worker_bytes, entry.work.worker.bytes());
  }
  shared_.reserve(shared_bytes);
  step.shared = shared_.data();
  for (Memory& scratch : scratch_) scratch.reserve(worker_bytes);
}

void Executor::free_buffers() {
  for (Memory& buffer : buffers_) buffer = Memory();
  shared_ = Memory();
}

std::vector<double> Executor::run(const std::vector<Request>& requests, Rows output, Rows hidden, size_t output_rows,
                                  bool timed) {
  using Clock = std::chrono::steady_clock;
  Step step = describe(requests);
  require(output_rows == step.selected.size(), "the output has the wrong number of rows");
  step.hidden = hidden;
  allocate(step, output);

  std::vector<double> seconds(timed ? ops_.size() : 0);
  size_t phases = 0;
  for (const Entry& entry : ops_)
    phases += Work::kStages - std::count(std::begin(entry.work.tasks), std::end(entry.work.tasks), 0);
  TaskQueue queue(pool_->threads(), phases);
  // Nothing fails from here on, so no state is left half changed.
  for (const Request& request : requests) {
    for (const auto& [tokens, index] : request.snapshots) states_.set_length(index, request.past + tokens);
  }
  pool_->run([&](int thread) {
    const DefaultFloatMode floats;
    const bool times = timed && thread == 0;
    for (size_t i = 0, phase = 0; i < ops_.size(); ++i) {
      const Entry& entry = ops_[i];
      const Clock::time_point start = times ? Clock::now() : Clock::time_point();
      if (kFenceBytes && step.threads == 1) {  // Several threads are not all at the same op.
        entry.work.shared.fence(shared_);
        entry.work.worker.fence(scratch_[0]);
      }
      for (int stage = 0; stage < Work::kStages; ++stage) {
        const int tasks = entry.work.tasks[stage];
        if (tasks == 0) continue;
        Worker worker = {scratch_[thread].data(), true};
        queue.phase(thread, phase++, tasks, [&](int begin, int end) {
          entry.op->run(step, stage, begin, end, worker);
          worker.fresh = false;
        });
      }
      if (times) seconds[i] = std::chrono::duration<double>(Clock::now() - start).count();
    }
  });
  return seconds;
}

}  // namespace nspeed
