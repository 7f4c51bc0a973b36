#include "ops/recurrent.h"

#include <algorithm>
#include <array>
#include <utility>

namespace nspeed {
namespace {

constexpr int kMaxTaps = 64;
constexpr int kMaxStateSize = 1024;
constexpr int kMaxScanHeads = 4096;
// With 16 numbers per channel, a task's state and rates take 16 kB, half of an L1 cache.
constexpr int kScanChannels = 128;
// A task's rows lie far apart, so each should be a long run of cache lines.
constexpr int kConvChannels = 256;
constexpr int kAheadRows = 4;

// Consecutive tokens of one part of a sequence. `before` may be `after`.
struct Run {
  const Kernels& kernels;
  int part, tokens;
  std::array<Rows, 5> inputs;
  Rows out;
  const float* before;
  float* after;
};

Rows from_column(Rows rows, int column) { return {rows.data + column, rows.stride}; }

// The state falls into independent parts, and a task takes one part of one sequence through all of its new tokens.
class Recurrent : public Op {
 public:
  std::vector<View> views() const override {
    std::vector<View> all = inputs_;
    all.push_back(out_);
    return all;
  }

  Work plan(const Step& step, int) override {
    for (const SequenceInput& sequence : step.sequences) {
      const bool has_states = !sequence.snapshots.empty() && (sequence.state || sequence.past == 0);
      require(has_states || part_floats_ == 0, "a sequence lacks its state");
    }
    Work work = {{static_cast<int>(step.sequences.size()) * parts_}};
    work.worker.add<float>(part_floats_);
    unwanted_at_ = work.worker.add<float>(out_.width);
    return work;
  }

  void run(const Step& step, int, int begin, int end, const Worker& worker) const override {
    for (int task = begin; task < end; ++task) follow(step, step.sequences[task / parts_], task % parts_, worker);
  }

 protected:
  Recurrent(std::vector<View> inputs, View out, int parts, size_t part_floats, States& states)
      : inputs_(std::move(inputs)), out_(out), parts_(parts), part_floats_(part_floats) {
    for (const View& input : inputs_) log_stride_ += part_floats ? input.width : 0;
    state_at_ = states.claim(parts * part_floats, false);
    log_at_ = states.claim(kLogTokens * log_stride_, true);
  }

  virtual void advance(const Run& run) const = 0;

 private:
  void follow(const Step& step, const SequenceInput& sequence, int index, const Worker& worker) const {
    float* const spare = part<float>(worker.scratch, 0);
    const size_t first = state_at_ + index * part_floats_;
    const auto kept = [&](auto* state) { return part_floats_ ? state + first : spare; };
    Run run = {step.kernels, index, 0, {}, {}, sequence.state ? kept(sequence.state) : spare, nullptr};
    if (!sequence.state) std::fill_n(spare, part_floats_, 0.f);
    const auto take = [&](int tokens, float* after) {
      run.tokens = tokens;
      run.after = after;
      advance(run);
      run.before = after;
    };
    if (sequence.replayed && part_floats_) {
      run.inputs = logged(const_cast<float*>(sequence.replay));
      run.out = {part<float>(worker.scratch, unwanted_at_), 0};
      take(sequence.replayed, spare);
    }
    int done = 0;
    const auto take_until = [&](int tokens, float* after) {
      for (size_t i = 0; i < inputs_.size(); ++i) run.inputs[i] = step.at(inputs_[i], sequence.first_row + done);
      run.out = step.at(out_, sequence.first_row + done);
      take(tokens - std::exchange(done, tokens), after);
    };
    for (const StateSnapshot& snapshot : sequence.snapshots) take_until(snapshot.tokens, kept(snapshot.state));
    if (done == sequence.tokens) return;
    take_until(sequence.tokens, spare);
    if (part_floats_) write_log(run, logged(sequence.log));
  }

  std::array<Rows, 5> logged(float* log) const {
    std::array<Rows, 5> rows = {};
    for (size_t i = 0, at = log_at_; i < inputs_.size(); at += inputs_[i++].width) rows[i] = {log + at, log_stride_};
    return rows;
  }

  // The parts take turns at the tokens.
  void write_log(const Run& run, const std::array<Rows, 5>& log) const {
    for (int token = run.part; token < run.tokens; token += parts_) {
      for (size_t i = 0; i < inputs_.size(); ++i) {
        const Rows from = run.inputs[i];
        std::copy_n(from.data + token * from.stride, inputs_[i].width, log[i].data + token * log_stride_);
      }
    }
  }

  std::vector<View> inputs_;
  View out_;
  int parts_;
  size_t part_floats_, state_at_, log_at_, unwanted_at_ = 0;
  ptrdiff_t log_stride_ = 0;
};

int checked_taps(size_t taps) {
  require(taps > 0 && taps <= kMaxTaps, "the number of taps is out of range");
  return static_cast<int>(taps);
}

// Its state is the last taps - 1 rows of x. Without weights it unfolds.
class Conv : public Recurrent {
 public:
  Conv(View x, int taps, std::vector<float> weights, Activation activation, States& states, View out)
      : Recurrent({x}, out, divide_up(x.width, kConvChannels), (taps - 1) * std::min(x.width, kConvChannels), states),
        channels_(x.width),
        taps_(taps),
        weights_(std::move(weights)),
        activation_(activation) {
    require(x.width > 0 && out.width == static_cast<int64_t>(x.width) * (weights_.empty() ? taps : 1),
            "the taps do not fit");
  }

 private:
  void advance(const Run& run) const override {
    const int column = run.part * kConvChannels, width = std::min(kConvChannels, channels_ - column);
    const Rows x = from_column(run.inputs[0], column);
    const auto input = [&](int token) -> const float* {
      return token >= 0 ? x.data + token * x.stride : run.before + (token + taps_ - 1) * width;
    };
    for (int token = 0; token < run.tokens; ++token) {
      const float* rows[kMaxTaps];
      for (int tap = 0; tap < taps_; ++tap) rows[tap] = input(token + 1 - taps_ + tap);
      float* const out = run.out.data + token * run.out.stride + column;
      for (int i = 0; i < width && token + kAheadRows < run.tokens; i += kLanes) {
        __builtin_prefetch(input(token + kAheadRows) + i);
        __builtin_prefetch(out + kAheadRows * run.out.stride + i);
      }
      if (weights_.empty()) {
        for (int tap = 0; tap < taps_; ++tap) std::copy_n(rows[tap], width, out + tap * channels_);
      } else {
        const Rows weights = {const_cast<float*>(weights_.data()) + column, channels_};
        run.kernels.convolve(rows, taps_, weights, activation_, width, out);
      }
    }
    // The oldest goes first, so that in place no row is overwritten before it has moved.
    for (int i = 0; i < taps_ - 1; ++i) std::copy_n(input(run.tokens + 1 - taps_ + i), width, run.after + i * width);
  }

  int channels_, taps_;
  std::vector<float> weights_;  // [tap][channel], and then the bias.
  Activation activation_;
};

class SelectiveScan : public Recurrent {
 public:
  SelectiveScan(View x, View step, View b, View c, const std::vector<float>& rates, std::vector<float> skip,
                States& states, View out)
      : Recurrent({x, step, b, c}, out, divide_up(x.width, kScanChannels),
                  floats(std::min(x.width, kScanChannels), b.width), states),
        channels_(x.width),
        size_(b.width),
        rates_(floats(x.width, b.width)),
        skip_(std::move(skip)) {
    for (size_t i = 0; i < rates.size(); ++i) {
      const size_t channel = i / b.width;
      rates_[(channel / kLanes * b.width + i % b.width) * kLanes + channel % kLanes] = rates[i];
    }
  }

 private:
  static size_t floats(int channels, int size) { return static_cast<size_t>(round_up(channels, kLanes)) * size; }

  void advance(const Run& run) const override {
    const int column = run.part * kScanChannels, width = std::min(kScanChannels, channels_ - column);
    if (run.before != run.after) std::copy_n(run.before, floats(width, size_), run.after);
    const Rows x = from_column(run.inputs[0], column), step = from_column(run.inputs[1], column);
    run.kernels.scan({x, step, run.inputs[2], run.inputs[3], from_column(run.out, column), size_,
                      rates_.data() + floats(column, size_), skip_.data() + column, run.after},
                     run.tokens, width);
  }

  int channels_, size_;
  std::vector<float> rates_, skip_;
};

// A part is one value head. The inputs are q, k, v and the step, and then any others, which `kernel` reads.
template <class Kernel>
class ByHead : public Recurrent {
 public:
  ByHead(const std::vector<View>& inputs, ScanHeads heads, Kernel kernel, States& states, View out)
      : Recurrent(inputs, out, inputs[3].width,
                  round_up(out.width / inputs[3].width, kLanes) * (inputs[1].width / heads.key_heads), states),
        heads_(std::move(heads)),
        kernel_(std::move(kernel)),
        count_(inputs[3].width),
        key_dim_(inputs[1].width / heads_.key_heads),
        value_dim_(out.width / count_) {}

 private:
  void advance(const Run& run) const override {
    const int head = run.part, key_head = heads_.tiled ? head % heads_.key_heads : head / (count_ / heads_.key_heads);
    const int keys = key_head * key_dim_, values = head * value_dim_;
    const auto input = [&](int index, int column) { return from_column(run.inputs[index], column); };
    kernel_(run,
            HeadScan{input(0, keys), input(1, keys), input(2, values), input(3, head), from_column(run.out, values),
                     key_dim_, value_dim_, heads_.rates[head], heads_.step_bias[head], run.before, run.after});
  }

  ScanHeads heads_;
  Kernel kernel_;
  int count_, key_dim_, value_dim_;
};

template <class Kernel>
std::unique_ptr<Op> by_head(const std::vector<View>& inputs, ScanHeads heads, States& states, View out, Kernel kernel) {
  const View q = inputs[0], k = inputs[1], v = inputs[2];
  const int count = inputs[3].width;
  const auto divides = [](int width, int parts) {
    return parts > 0 && width > 0 && width % parts == 0 && width / parts <= kMaxStateSize;
  };
  require(divides(k.width, heads.key_heads) && divides(v.width, count) && count <= kMaxScanHeads &&
              count % heads.key_heads == 0 && q.width == k.width && out.width == v.width &&
              heads.rates.size() == static_cast<size_t>(count) && heads.step_bias.size() == heads.rates.size(),
          "a recurrence's operands do not fit its heads");
  return std::make_unique<ByHead<Kernel>>(inputs, std::move(heads), std::move(kernel), states, out);
}

}  // namespace

std::unique_ptr<Op> make_unfold(View x, int taps, States& states, View out) {
  return std::make_unique<Conv>(x, checked_taps(taps), std::vector<float>(), Activation::kNone, states, out);
}

std::unique_ptr<Op> make_conv(View x, const std::vector<float>& weights, const std::vector<float>& bias,
                              Activation activation, States& states, View out) {
  const size_t channels = x.width;
  require(x.width > 0 && weights.size() % channels == 0 && (bias.empty() || bias.size() == channels),
          "a convolution does not fit its input");
  const int taps = checked_taps(weights.size() / channels);
  std::vector<float> by_tap(weights.size() + channels);
  for (size_t i = 0; i < weights.size(); ++i) by_tap[i % taps * channels + i / taps] = weights[i];
  std::copy(bias.begin(), bias.end(), by_tap.begin() + weights.size());
  return std::make_unique<Conv>(x, taps, std::move(by_tap), activation, states, out);
}

std::unique_ptr<Op> make_scan(View x, View step, View b, View c, const std::vector<float>& rates,
                              std::vector<float> skip, States& states, View out) {
  const size_t channels = x.width;
  require(x.width > 0 && step.width == x.width && out.width == x.width && skip.size() == channels && b.width > 0 &&
              b.width <= kMaxStateSize && c.width == b.width && rates.size() == channels * b.width,
          "a scan's operands do not fit each other");
  return std::make_unique<SelectiveScan>(x, step, b, c, rates, std::move(skip), states, out);
}

std::unique_ptr<Op> make_delta_rule(View q, View k, View v, View step, View strength, ScanHeads heads, float eps,
                                    States& states, View out) {
  require(strength.width == step.width, "a delta rule needs a strength for each head");
  return by_head({q, k, v, step, strength}, std::move(heads), states, out, [eps](const Run& run, const HeadScan& head) {
    run.kernels.delta_rule(head, from_column(run.inputs[4], run.part), eps, run.tokens);
  });
}

std::unique_ptr<Op> make_ssd(View x, View step, View b, View c, ScanHeads heads, std::vector<float> skip,
                             States& states, View out) {
  require(skip.size() == heads.rates.size(), "a recurrence needs a skip weight for each head");
  return by_head({c, b, x, step}, std::move(heads), states, out,
                 [skip = std::move(skip)](const Run& run, const HeadScan& head) {
                   run.kernels.ssd(head, skip[run.part], run.tokens);
                 });
}

}  // namespace nspeed
