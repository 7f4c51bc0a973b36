#include "ops/attention.h"

#include <algorithm>
#include <cmath>

namespace nspeed {
namespace {

constexpr int kMaxHeadDim = 1024;
// With fewer tasks per thread than this, each span of a long context becomes a task of its own.
constexpr int kTasksPerThread = 4;

enum Stage { kStore, kAttend, kMerge };

// A task is one chunk of tokens with the query heads of one KV head. Its queries are ordered by token, then head.
class Attention : public Op {
 public:
  Attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache, View out)
      : q_(q), k_(k), v_(v), out_(out), shape_(shape) {
    require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0, "the heads cannot be grouped");
    group_ = shape.heads / shape.kv_heads;
    dim_ = q.width / shape.heads;
    require(dim_ > 0 && dim_ <= kMaxHeadDim && q.width == dim_ * shape.heads && out.width == q.width &&
                k.width == dim_ * shape.kv_heads && v.width == k.width,
            "attention's operands do not fit its heads");
    require(!shape.angles || shape.angles->width <= dim_, "rope does not fit its heads");
    first_head_ = cache.claim(shape.kv_heads, dim_);
    padded_dim_ = first_head_.padded_dim;
    state_floats_ = padded_dim_ + kStateExtra;
  }

  std::vector<View> views() const override { return {q_, k_, v_, out_, shape_.angles.value_or(q_)}; }

  Work plan(const Step& step, int) override {
    int longest = 0, widest = 0;
    for (const Chunk& chunk : step.chunks) {
      longest = std::max(longest, chunk.position + chunk.tokens);
      widest = std::max(widest, chunk.tokens);
    }
    const int tasks = static_cast<int>(step.chunks.size()) * shape_.kv_heads;
    // A chunk may store its own keys only if no other chunk of the step reads them.
    store_first_ = step.chunks.size() > step.feeds.size();
    splits_ = step.threads > 1 && tasks < kTasksPerThread * step.threads ? divide_up(longest, kSpanTokens) : 1;
    const size_t queries = static_cast<size_t>(widest) * group_;
    task_floats_ = queries * state_floats_;
    Layout worker;
    worker.add<float>(queries * padded_dim_);
    visible_at_ = worker.add<int>(queries);
    states_at_ = worker.add<float>(task_floats_);
    span_states_at_ = worker.add<float>(task_floats_);
    return {{store_first_ ? tasks : 0, tasks * splits_, splits_ > 1 ? tasks : 0},
            splits_ > 1 ? task_floats_ * tasks * splits_ * sizeof(float) : 0,
            worker.bytes()};
  }

  void run(const Step& step, int stage, int begin, int end, const Worker& worker) const override {
    const int chunks = static_cast<int>(step.chunks.size());
    for (int number = begin; number < end; ++number) {
      const int index = stage == kAttend ? number / splits_ : number;
      // Late chunks cost most, so they go first.
      const Chunk& chunk = step.chunks[chunks - 1 - index % chunks];
      const int head = index / chunks;
      HeadCache cache = first_head_;
      cache.pages = chunk.feed->pages.data();
      cache.offset += head * cache.head_bytes;
      const Task task = {step, worker, chunk, head, cache};
      float* const partials = splits_ > 1 ? part<float>(step.shared, 0) + task_floats_ * index * splits_ : nullptr;
      if (stage == kStore) {
        store(task, 0, chunk.position + chunk.tokens);
      } else if (stage == kMerge) {
        reduce(task, [&](int span) { return partials + task_floats_ * span; });
      } else if (splits_ > 1) {
        attend_one_span(task, number % splits_, partials);
      } else {
        attend_all_spans(task);
      }
    }
  }

 private:
  struct Task {
    const Step& step;
    const Worker& worker;
    const Chunk& chunk;
    int head;
    HeadCache cache;
  };

  void read_head(const Step& step, View from, int row, int head, float* to) const {
    std::copy_n(step.at(from, row, head * dim_).data, dim_, to);
    if (!shape_.angles) return;
    step.kernels.rotate({shape_.angles->width / 2, shape_.interleaved}, step.at(shape_.angles, row).data, to);
  }

  // A head's rows lie far apart. Asked for at once, they arrive together and not one by one.
  static void fetch_rows(const Step& step, View view, const Chunk& chunk, int column, int width) {
    for (int token = 0; token < chunk.tokens; ++token) {
      const float* const row = step.at(view, chunk.first_row + token, column).data;
      for (int i = 0; i < width; i += kLanes) __builtin_prefetch(row + i);
    }
  }

  // Stores the chunk's tokens whose positions lie in [start, stop).
  void store(const Task& task, int start, int stop) const {
    const Chunk& chunk = task.chunk;
    float key[kMaxHeadDim];
    for (const View& view : {k_, v_}) fetch_rows(task.step, view, chunk, task.head * dim_, dim_);
    for (int at = std::max(start, chunk.position); at < std::min(stop, chunk.position + chunk.tokens); ++at) {
      const int row = chunk.first_row + at - chunk.position;
      read_head(task.step, k_, row, task.head, key);
      task.step.kernels.cache_store(task.cache, at, key, task.step.at(v_, row, task.head * dim_).data);
    }
  }

  void read_queries(const Task& task) const {
    for (const View& view : {q_, out_})
      fetch_rows(task.step, view, task.chunk, task.head * group_ * dim_, group_ * dim_);
    for (int i = 0; i < task.chunk.tokens * group_; ++i) {
      float* const query = part<float>(task.worker.scratch, 0) + static_cast<size_t>(i) * padded_dim_;
      read_head(task.step, q_, task.chunk.first_row + i / group_, task.head * group_ + i % group_, query);
      std::transform(query, query + dim_, query, [scale = shape_.scale](float value) { return value * scale; });
      part<int>(task.worker.scratch, visible_at_)[i] = task.chunk.position + i / group_ + 1;
    }
  }

  int spans(const Chunk& chunk) const { return divide_up(chunk.position + chunk.tokens, kSpanTokens); }
  // The queries before this one end before the span starts.
  size_t first_query(const Chunk& chunk, int span) const {
    return static_cast<size_t>(std::max(0, span * kSpanTokens - chunk.position)) * group_;
  }

  void attend(const Task& task, int span, float* states) const {
    const size_t first = first_query(task.chunk, span);
    task.step.kernels.attend_span(task.cache, span, part<float>(task.worker.scratch, 0) + first * padded_dim_,
                                  part<int>(task.worker.scratch, visible_at_) + first,
                                  task.chunk.tokens * group_ - static_cast<int>(first), states + first * state_floats_);
  }

  void attend_one_span(const Task& task, int span, float* partials) const {
    if (span >= spans(task.chunk)) return;
    if (!store_first_) store(task, span * kSpanTokens, (span + 1) * kSpanTokens);
    read_queries(task);
    attend(task, span, partials + task_floats_ * span);
  }

  void attend_all_spans(const Task& task) const {
    if (!store_first_) store(task, 0, task.chunk.position + task.chunk.tokens);
    read_queries(task);
    reduce(task, [&](int span) {
      float* const states = part<float>(task.worker.scratch, span == 0 ? states_at_ : span_states_at_);
      attend(task, span, states);
      return states;
    });
  }

  // Merges the spans into the first one, in order, and writes the output.
  template <class SpanStates>
  void reduce(const Task& task, SpanStates&& span_states) const {
    const size_t queries = static_cast<size_t>(task.chunk.tokens) * group_;
    float* const states = span_states(0);
    for (int span = 1; span < spans(task.chunk); ++span) {
      const float* const next = span_states(span);
      for (size_t i = first_query(task.chunk, span); i < queries; ++i) {
        task.step.kernels.merge_state(states + i * state_floats_, next + i * state_floats_, padded_dim_);
      }
    }
    for (int i = 0; i < static_cast<int>(queries); ++i) {
      const float* const state = states + static_cast<size_t>(i) * state_floats_;
      const int column = (task.head * group_ + i % group_) * dim_;
      float* const out = task.step.at(out_, task.chunk.first_row + i / group_, column).data;
      const float inverse = 1 / state[padded_dim_ + 1];
      for (int d = 0; d < dim_; ++d) out[d] = state[d] * inverse;
    }
  }

  View q_, k_, v_, out_;
  AttentionShape shape_;
  HeadCache first_head_;
  int group_, dim_, padded_dim_, state_floats_;

  // For the step that was planned last.
  bool store_first_ = false;
  int splits_ = 1;
  size_t task_floats_ = 0, visible_at_ = 0, states_at_ = 0, span_states_at_ = 0;
};

}  // namespace

std::unique_ptr<Op> make_attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache, View out) {
  return std::make_unique<Attention>(q, k, v, shape, cache, out);
}

}  // namespace nspeed
