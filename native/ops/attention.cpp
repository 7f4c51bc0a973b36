#include "ops/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

namespace nspeed {
namespace {

// With fewer tasks per thread than this, each span of a long context becomes a task (flash decoding).
constexpr int kTasksPerThread = 4;
// But only while the spans' states, which wait to be merged, take no more than this.
constexpr size_t kMostStateBytes = size_t{256} << 20;
// The most floats of one token's queries in a task. A whole chunk's then take about as much as an L2 cache holds.
constexpr int kMostTaskFloats = 10240;

enum Stage { kStore, kAttend, kMerge };
// Which rows attend to what: all or the selected ones to their own sequence, or all to its source.
enum class Mode { kAll, kSelected, kCross };

int head_size(View x, int heads) {
  require(heads > 0 && heads <= kMaxHeads && x.width > 0 && x.width % heads == 0 && x.width / heads <= kMaxHeadDim,
          "attention's operands do not fit its heads");
  return x.width / heads;
}

// Whether its keys and values are in the pages that a window gives up. A whole sequence keeps none for a later step.
bool slides(const AttentionShape& shape) { return shape.window && !shape.whole_sequences; }

// For kRotatedInt8, a Hadamard transform spreads a head's outliers over its dimensions. It is its own inverse, and
// keeps dot products. Returns x, or `room` with the result.
const float* rotated(const Kernels& kernels, const HeadCache& cache, const float* x, int dim, float* room) {
  if (cache.type != CacheType::kRotatedInt8) return x;
  kernels.transform({nullptr, nullptr, dim & -dim}, x, dim, room);
  return room;
}

void store_token(const Kernels& kernels, const HeadCache& cache, int position, const float* key, const float* value) {
  float key_room[kMaxHeadDim], value_room[kMaxHeadDim];
  kernels.attention(cache.type)
      .cache_store(cache, position, rotated(kernels, cache, key, cache.key_dim, key_room),
                   rotated(kernels, cache, value, cache.value_dim, value_room));
}

// A task is one chunk of tokens with a group of query heads: those of one KV head (GQA), or a part of them if they
// are very many. Its queries are ordered by token, then head.
class Attention : public Op {
 public:
  // Without K and V, it reads those that another op has stored.
  Attention(View q, std::optional<View> k, std::optional<View> v, const AttentionShape& shape, HeadCache first_head,
            Mode mode, View out)
      : q_(q), out_(out), k_(k), v_(v), shape_(shape), first_head_(first_head), mode_(mode) {
    require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0, "the heads cannot be grouped");
    dim_ = first_head.key_dim;
    const int sharing = shape.heads / shape.kv_heads;
    group_ = std::min(sharing, kMostTaskFloats / dim_);
    while (sharing % group_) --group_;
    groups_per_key_ = sharing / group_;
    value_dim_ = first_head.value_dim;
    require(head_size(q, shape.heads) == dim_ && head_size(out, shape.heads) == value_dim_,
            "attention's operands do not fit its heads");
    require(!shape.angles || shape.angles->width <= dim_, "rope does not fit its heads");
    require(shape.window >= 0 && shape.softcap >= 0, "a window or a soft cap is negative");
    require(shape.slopes.empty() || shape.slopes.size() == static_cast<size_t>(shape.heads), "each head needs a slope");
    require(shape.sinks.empty() || shape.sinks.size() == static_cast<size_t>(shape.heads), "each head needs a sink");
    check_norm(shape.q_norm, shape.heads, dim_);
    check_norm(shape.k_norm, shape.kv_heads, dim_);
    check_norm(shape.v_norm, shape.kv_heads, value_dim_);
    if (!shape.bias.empty()) pad_bias();
    padded_dim_ = first_head_.padded_dim;
    state_floats_ = padded_dim_ + kStateExtra;
  }

  std::vector<View> views() const override {
    return {q_, k_.value_or(q_), v_.value_or(q_), out_, shape_.angles.value_or(q_)};
  }

  Work plan(const Step& step, int) override {
    int most_spans = 0, widest = 0;
    for (const SequenceInput& sequence : step.sequences) {
      require(mode_ != Mode::kCross || sequence.source_length > 0, "a sequence lacks its source");
      require(!shape_.whole_sequences || sequence.past == 0, "an encoder takes each sequence in one step");
    }
    for (const Chunk& chunk : chunks(step)) {
      most_spans = std::max(most_spans, end_span(step, chunk) - first_span(step, chunk));
      widest = std::max(widest, chunk.tokens);
    }
    const int tasks = static_cast<int>(chunks(step).size()) * (shape_.heads / group_);
    // A chunk may store its own keys only if no other task of the step reads them.
    store_first_ = k_ && (step.chunks.size() > step.sequences.size() || groups_per_key_ > 1);
    const size_t queries = static_cast<size_t>(widest) * group_;
    task_floats_ = queries * state_floats_;
    const bool lacks_tasks = step.threads > 1 && tasks < kTasksPerThread * step.threads;
    splits_ = lacks_tasks && task_floats_ * tasks * most_spans * sizeof(float) <= kMostStateBytes ? most_spans : 1;
    Layout shared, worker;
    if (splits_ > 1) shared.add<float>(task_floats_ * tasks * splits_);
    worker.add<float>(queries * dim_);
    key_ranges_at_ = worker.add<KeyRange>(queries);
    states_at_ = worker.add<float>(task_floats_);
    prepared_at_ = worker.add<int>(1);  // The task whose queries the thread holds.
    span_states_at_ = worker.add<float>(task_floats_);
    return {{store_first_ ? tasks : 0, tasks * splits_, splits_ > 1 ? tasks : 0}, shared, worker};
  }

  void run(const Step& step, int stage, int begin, int end, const Worker& worker) const override {
    const int count = static_cast<int>(chunks(step).size());
    const int groups = shape_.heads / group_;
    const bool by_sequence = chunks(step).size() == step.sequences.size();
    int& prepared = *part<int>(worker.scratch, prepared_at_);
    if (worker.fresh) prepared = -1;
    for (int number = begin; number < end; ++number) {
      const int index = stage == kAttend ? number / splits_ : number;
      // A head's chunks share its keys, and late ones cost most, so they go first. Where no chunks share any, a
      // sequence's heads follow each other, as the kernels' prefetches expect.
      const Chunk& chunk = chunks(step)[by_sequence ? index / groups : count - 1 - index % count];
      const int head = by_sequence ? index % groups : index / count;
      HeadCache cache = first_head_;
      cache.block_table = (mode_ == Mode::kCross ? chunk.sequence->source_block_table
                           : slides(shape_)      ? chunk.sequence->window_block_table
                                                 : chunk.sequence->block_table)
                              .data();
      cache.offset += head / groups_per_key_ * cache.head_bytes;
      const Task task = {step, worker, chunk, head, cache};
      float* const partials = splits_ > 1 ? part<float>(step.shared, 0) + task_floats_ * index * splits_ : nullptr;
      if (stage == kStore) {
        if (head % groups_per_key_ == 0)
          store({step, worker, chunk, head / groups_per_key_, cache}, 0, chunk.position + chunk.tokens);
      } else if (stage == kMerge) {
        reduce(task, [&](int span) { return partials + task_floats_ * (span - first_span(step, chunk)); });
      } else if (splits_ > 1) {
        if (std::exchange(prepared, index) != index) read_queries(task);
        attend_one_span(task, first_span(step, chunk) + number % splits_, partials + task_floats_ * (number % splits_));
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
    int head;  // The group of query heads; to `store`, the KV head.
    HeadCache cache;
  };

  const std::vector<Chunk>& chunks(const Step& step) const {
    return mode_ == Mode::kAll ? step.chunks : mode_ == Mode::kSelected ? step.selected_chunks : step.source_chunks;
  }

  // Repeats both ends of each head's bias, so that the kernel can read a whole vector at any distance.
  void pad_bias() {
    const int offsets = static_cast<int>(shape_.bias.size() / shape_.heads);
    require(offsets % 2 == 1 && shape_.bias.size() % shape_.heads == 0, "a bias does not fit attention's heads");
    reach_ = offsets / 2;
    for (auto head = shape_.bias.begin(); head != shape_.bias.end(); head += offsets) {
      for (int i = -kLanes; i < offsets + kLanes; ++i) bias_.push_back(head[std::clamp(i, 0, offsets - 1)]);
    }
  }

  static void check_norm(const std::optional<NormWeights>& norm, int heads, int dim) {
    if (!norm) return;
    norm->check(heads * dim);
    require(norm->head_dim == dim, "a norm does not fit attention's heads");
  }

  void read_head(const Step& step, View from, const std::optional<NormWeights>& norm, int row, int head,
                 float* to) const {
    const float* const values = step.at(from, row, head * dim_).data;
    if (norm) {
      step.kernels.normalize(norm->operands(head * dim_), values, dim_, to);
    } else {
      std::copy_n(values, dim_, to);
    }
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
    if (!k_ || stop <= task.chunk.position) return;
    const Chunk& chunk = task.chunk;
    float key[kMaxHeadDim], normed[kMaxHeadDim];
    fetch_rows(task.step, *k_, chunk, task.head * dim_, dim_);
    fetch_rows(task.step, *v_, chunk, task.head * value_dim_, value_dim_);
    for (int at = std::max(start, chunk.position); at < std::min(stop, chunk.position + chunk.tokens); ++at) {
      const int row = chunk.first_row + at - chunk.position;
      read_head(task.step, *k_, shape_.k_norm, row, task.head, key);
      const float* const value = task.step.at(v_, row, task.head * value_dim_).data;
      const std::optional<NormWeights>& norm = shape_.v_norm;
      if (norm) task.step.kernels.normalize(norm->operands(task.head * value_dim_), value, value_dim_, normed);
      store_token(task.step.kernels, task.cache, at, key, norm ? normed : value);
    }
  }

  void read_queries(const Task& task) const {
    fetch_rows(task.step, q_, task.chunk, task.head * group_ * dim_, group_ * dim_);
    fetch_rows(task.step, out_, task.chunk, task.head * group_ * value_dim_, group_ * value_dim_);
    for (int i = 0; i < task.chunk.tokens * group_; ++i) {
      const int head = task.head * group_ + i % group_;
      float* const query = part<float>(task.worker.scratch, 0) + static_cast<size_t>(i) * dim_;
      read_head(task.step, q_, shape_.q_norm, task.chunk.first_row + i / group_, head, query);
      std::transform(query, query + dim_, query, [scale = shape_.scale](float value) { return value * scale; });
      rotated(task.step.kernels, task.cache, query, dim_, query);
      if (const auto round = task.step.kernels.attention(task.cache.type).round_query) round(query, dim_);
      KeyRange& seen = part<KeyRange>(task.worker.scratch, key_ranges_at_)[i] =
          key_range(task.step, task.chunk, i / group_);
      if (!shape_.slopes.empty()) seen.slope = shape_.slopes[head];
      if (!bias_.empty()) seen.bias = &bias_[bias_.size() / shape_.heads * head + kLanes + reach_];
    }
  }

  KeyRange key_range(const Step& step, const Chunk& chunk, int token) const {
    if (mode_ == Mode::kCross) return {0, chunk.sequence->source_length, 0};
    const int position = chunk.position + token, row = chunk.sequence->first_row + position - chunk.sequence->past;
    const int first = shape_.window ? std::max(step.firsts[row], position + 1 - shape_.window) : step.firsts[row];
    int stop = (shape_.spans ? step.span_stops : step.stops)[row];
    if (shape_.window && shape_.whole_sequences && stop - position > shape_.window) stop = position + shape_.window;
    return {first, stop, 0, nullptr, position};
  }
  int first_span(const Step& step, const Chunk& chunk) const { return key_range(step, chunk, 0).first / kSpanTokens; }
  int end_span(const Step& step, const Chunk& chunk) const {
    return divide_up(key_range(step, chunk, chunk.tokens - 1).stop, kSpanTokens);
  }
  // The queries before this one end before the span starts.
  size_t first_query(const Task& task, int span) const {
    int token = 0;
    while (key_range(task.step, task.chunk, token).stop <= span * kSpanTokens) ++token;
    return static_cast<size_t>(token) * group_;
  }

  void attend(const Task& task, int span, float* states) const {
    const KeyRange* const key_ranges = part<KeyRange>(task.worker.scratch, key_ranges_at_);
    const size_t first = first_query(task, span);
    size_t end = static_cast<size_t>(task.chunk.tokens) * group_;
    // A window may begin after the chunk's first span. Its query starts from a state that a merge replaces exactly.
    while (key_ranges[end - 1].first >= (span + 1) * kSpanTokens) {
      float* const state = states + --end * state_floats_;
      std::fill_n(state, state_floats_, 0.f);
      state[padded_dim_] = -FLT_MAX;  // Not minus infinity: merging two of these subtracts one from the other.
    }
    const Queries queries = {part<float>(task.worker.scratch, 0) + first * dim_, key_ranges + first,
                             static_cast<int>(end - first), shape_.softcap, reach_};
    task.step.kernels.attention(task.cache.type).attend_span(task.cache, span, queries, states + first * state_floats_);
  }

  void attend_one_span(const Task& task, int span, float* states) const {
    if (span >= end_span(task.step, task.chunk)) return;
    if (!store_first_) store(task, span * kSpanTokens, (span + 1) * kSpanTokens);
    attend(task, span, states);
  }

  void attend_all_spans(const Task& task) const {
    if (!store_first_) store(task, 0, task.chunk.position + task.chunk.tokens);
    read_queries(task);
    reduce(task, [&](int span) {
      float* const states =
          part<float>(task.worker.scratch, span == first_span(task.step, task.chunk) ? states_at_ : span_states_at_);
      attend(task, span, states);
      return states;
    });
  }

  // Merges the spans into the first one, in order, and writes the output.
  template <class SpanStates>
  void reduce(const Task& task, SpanStates&& span_states) const {
    const size_t queries = static_cast<size_t>(task.chunk.tokens) * group_;
    float* const states = span_states(first_span(task.step, task.chunk));
    for (int span = first_span(task.step, task.chunk) + 1; span < end_span(task.step, task.chunk); ++span) {
      const float* const next = span_states(span);
      const size_t first = first_query(task, span);
      task.step.kernels.merge_states(states + first * state_floats_, next + first * state_floats_,
                                     static_cast<int>(queries - first), padded_dim_);
    }
    for (int i = 0; i < static_cast<int>(queries); ++i) {
      const float* const state = states + static_cast<size_t>(i) * state_floats_;
      const int head = task.head * group_ + i % group_;
      float* const out = task.step.at(out_, task.chunk.first_row + i / group_, head * value_dim_).data;
      const float sink = shape_.sinks.empty() ? 0 : std::exp(shape_.sinks[head] - state[padded_dim_]);
      const float inverse = 1 / (state[padded_dim_ + 1] + sink);
      for (int d = 0; d < value_dim_; ++d) out[d] = state[d] * inverse;
      rotated(task.step.kernels, task.cache, out, value_dim_, out);
    }
  }

  View q_, out_;
  std::optional<View> k_, v_;
  AttentionShape shape_;
  HeadCache first_head_;
  Mode mode_;
  int group_, groups_per_key_, dim_, value_dim_, padded_dim_, state_floats_;
  std::vector<float> bias_;
  int reach_ = 0;

  // Set by `plan` for the current step.
  bool store_first_ = false;
  int splits_ = 1;
  size_t task_floats_ = 0, key_ranges_at_ = 0, states_at_ = 0, span_states_at_ = 0, prepared_at_ = 0;
};

class Store : public Op {
 public:
  Store(View k, View v, const StoredHeads& heads) : k_(k), v_(v), heads_(heads) {}
  std::vector<View> views() const override { return {k_, v_}; }
  Work plan(const Step& step, int) override { return {{static_cast<int>(step.chunks.size())}}; }
  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int index = begin; index < end; ++index) {
      const Chunk& chunk = step.chunks[index];
      HeadCache cache = heads_.first;
      cache.block_table = chunk.sequence->block_table.data();
      for (int head = 0; head < heads_.count; ++head, cache.offset += cache.head_bytes) {
        for (int i = 0, row = chunk.first_row; i < chunk.tokens; ++i, ++row) {
          store_token(step.kernels, cache, chunk.position + i, step.at(k_, row, head * cache.key_dim).data,
                      step.at(v_, row, head * cache.value_dim).data);
        }
      }
    }
  }

 private:
  View k_, v_;
  StoredHeads heads_;
};

}  // namespace

std::unique_ptr<Op> make_attention(View q, View k, View v, const AttentionShape& shape, KvCache& cache,
                                   StoredHeads& stored, View out) {
  const int heads = shape.kv_heads, dim = head_size(k, heads), value_dim = head_size(v, heads);
  require(!shape.values_in_keys || (value_dim <= dim && !shape.v_norm), "the values are not part of the keys");
  const HeadCache first = shape.whole_sequences
                              ? cache.borrow(heads, dim, value_dim)
                              : cache.claim(heads, dim, value_dim, shape.window, shape.values_in_keys);
  stored = {first, heads, slides(shape) ? shape.window : 0};
  return std::make_unique<Attention>(q, k, v, shape, first, Mode::kAll, out);
}

std::unique_ptr<Op> make_shared_attention(View q, const StoredHeads& stored, const AttentionShape& shape, bool selected,
                                          View out) {
  require(shape.kv_heads == stored.count && shape.window == stored.window, "layers that share a cache differ");
  const Mode mode = selected ? Mode::kSelected : Mode::kAll;
  return std::make_unique<Attention>(q, std::nullopt, std::nullopt, shape, stored.first, mode, out);
}

std::unique_ptr<Op> make_store(View k, View v, int kv_heads, KvCache& cache, StoredHeads& stored) {
  stored = {cache.claim(kv_heads, head_size(k, kv_heads), head_size(v, kv_heads), 0), kv_heads};
  return std::make_unique<Store>(k, v, stored);
}

std::unique_ptr<Op> make_cross_attention(View q, const StoredHeads& stored, int heads, float scale, View out) {
  const AttentionShape shape = {heads, stored.count, scale, {}, false, 0, 0, {}, {}, {}};
  return std::make_unique<Attention>(q, std::nullopt, std::nullopt, shape, stored.first, Mode::kCross, out);
}

}  // namespace nspeed
