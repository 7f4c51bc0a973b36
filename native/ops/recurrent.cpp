#include "ops/recurrent.h"

#include <algorithm>
#include <utility>

namespace nspeed {
namespace {

constexpr int kMaxTaps = 64;
constexpr int kMaxStateSize = 1024;
constexpr int kMaxDeltaHeads = 4096;
// With 16 numbers per channel, a task's state and rates take 16 kB, half of an L1 cache.
constexpr int kTaskChannels = 128;

void require_states(const Step& step) {
  for (const SequenceInput& sequence : step.sequences) {
    require(!sequence.snapshots.empty() && (sequence.state || sequence.past == 0), "a sequence lacks its state");
  }
}

// A task is a run of channels of one sequence, through all of its new tokens.
class ByChannel : public Op {
 public:
  Work plan(const Step& step, int) override {
    if (stateful_) require_states(step);
    return {{static_cast<int>(step.sequences.size()) * blocks()}};
  }

  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int task = begin; task < end; ++task) {
      const int column = task % blocks() * kTaskChannels;
      advance(step, step.sequences[task / blocks()], column, std::min(kTaskChannels, channels_ - column));
    }
  }

 protected:
  ByChannel(int channels, size_t state_floats, States& states)
      : channels_(channels), state_at_(states.claim(state_floats)), stateful_(state_floats > 0) {}

  virtual void advance(const Step& step, const SequenceInput& sequence, int column, int width) const = 0;

  const int channels_;
  const size_t state_at_;

 private:
  int blocks() const { return divide_up(channels_, kTaskChannels); }
  const bool stateful_;
};

int checked_taps(size_t taps) {
  require(taps > 0 && taps <= kMaxTaps, "the number of taps is out of range");
  return static_cast<int>(taps);
}

// Its state is the last taps - 1 rows of x. Without weights it unfolds.
class Conv : public ByChannel {
 public:
  Conv(View x, int taps, std::vector<float> weights, States& states, View out)
      : ByChannel(x.width, static_cast<size_t>(taps - 1) * x.width, states),
        x_(x),
        out_(out),
        taps_(taps),
        weights_(std::move(weights)) {
    require(out.width == static_cast<int64_t>(x.width) * (weights_.empty() ? taps : 1), "the taps do not fit");
  }

  std::vector<View> views() const override { return {x_, out_}; }

 private:
  void advance(const Step& step, const SequenceInput& sequence, int column, int width) const override {
    static constexpr float kZeros[kTaskChannels] = {};
    const auto kept = [&](int index) { return state_at_ + static_cast<size_t>(index) * channels_ + column; };
    const auto input = [&](int token) -> const float* {
      if (token >= 0) return step.at(x_, sequence.first_row + token, column).data;
      return sequence.state ? sequence.state + kept(token + taps_ - 1) : kZeros;
    };
    for (int token = 0; token < sequence.tokens; ++token) {
      const float* rows[kMaxTaps];
      for (int tap = 0; tap < taps_; ++tap) rows[tap] = input(token + 1 - taps_ + tap);
      float* const out = step.at(out_, sequence.first_row + token, column).data;
      if (weights_.empty()) {
        for (int tap = 0; tap < taps_; ++tap) std::copy_n(rows[tap], width, out + tap * channels_);
      } else {
        step.kernels.convolve(rows, taps_, {const_cast<float*>(weights_.data()) + column, channels_}, width, out);
      }
    }
    for (const StateSnapshot& snapshot : sequence.snapshots) {
      for (int i = 0; i < taps_ - 1; ++i)
        std::copy_n(input(snapshot.tokens + 1 - taps_ + i), width, snapshot.state + kept(i));
    }
  }

  View x_, out_;
  int taps_;
  std::vector<float> weights_;  // [tap][channel], and then the bias.
};

class SelectiveScan : public ByChannel {
 public:
  SelectiveScan(View x, View step, View b, View c, const std::vector<float>& rates, std::vector<float> skip,
                States& states, View out)
      : ByChannel(x.width, floats(x.width, b.width), states),
        x_(x),
        step_(step),
        b_(b),
        c_(c),
        out_(out),
        rates_(floats(x.width, b.width)),
        skip_(std::move(skip)) {
    for (size_t i = 0; i < rates.size(); ++i) {
      const size_t channel = i / b.width;
      rates_[(channel / kLanes * b.width + i % b.width) * kLanes + channel % kLanes] = rates[i];
    }
  }

  std::vector<View> views() const override { return {x_, step_, b_, c_, out_}; }

 private:
  static size_t floats(int channels, int size) { return static_cast<size_t>(round_up(channels, kLanes)) * size; }

  // Each state to be saved starts as a copy of the one before it, and is then advanced in place.
  void advance(const Step& step, const SequenceInput& sequence, int column, int width) const override {
    const size_t first = floats(column, b_.width), count = floats(width, b_.width);
    const float* before = sequence.state;
    int done = 0;
    for (const StateSnapshot& snapshot : sequence.snapshots) {
      float* const state = snapshot.state + state_at_ + first;
      before ? std::copy_n(before + state_at_ + first, count, state) : std::fill_n(state, count, 0.f);
      const int row = sequence.first_row + done;
      const Scan operands = {step.at(x_, row, column), step.at(step_, row, column), step.at(b_, row),
                             step.at(c_, row),         step.at(out_, row, column),  b_.width,
                             rates_.data() + first,    skip_.data() + column,       state};
      step.kernels.scan(operands, snapshot.tokens - done, width);
      before = snapshot.state;
      done = snapshot.tokens;
    }
  }

  View x_, step_, b_, c_, out_;
  std::vector<float> rates_, skip_;
};

// A task is one value head of one sequence, through all of its new tokens.
class GatedDeltaRule : public Op {
 public:
  GatedDeltaRule(View q, View k, View v, View step, View strength, DeltaHeads heads, States& states, View out)
      : q_(q),
        k_(k),
        v_(v),
        step_(step),
        strength_(strength),
        out_(out),
        heads_(std::move(heads)),
        count_(step.width),
        key_dim_(k.width / heads_.key_heads),
        value_dim_(v.width / count_),
        head_floats_(static_cast<size_t>(round_up(value_dim_, kLanes)) * key_dim_),
        state_at_(states.claim(count_ * head_floats_)) {}

  std::vector<View> views() const override { return {q_, k_, v_, step_, strength_, out_}; }

  Work plan(const Step& step, int) override {
    require_states(step);
    return {{static_cast<int>(step.sequences.size()) * count_}};
  }

  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int task = begin; task < end; ++task) advance(step, step.sequences[task / count_], task % count_);
  }

 private:
  // The kernel reads one saved state and writes the next, so none is copied.
  void advance(const Step& step, const SequenceInput& sequence, int head) const {
    const int key_head = heads_.tiled ? head % heads_.key_heads : head / (count_ / heads_.key_heads);
    const int keys = key_head * key_dim_, values = head * value_dim_;
    const size_t first = state_at_ + head * head_floats_;
    const float* before = sequence.state ? sequence.state + first : nullptr;
    int done = 0;
    for (const StateSnapshot& snapshot : sequence.snapshots) {
      float* const after = snapshot.state + first;
      if (!before) std::fill_n(after, head_floats_, 0.f);
      const int row = sequence.first_row + done;
      step.kernels.delta_rule(
          {step.at(q_, row, keys), step.at(k_, row, keys), step.at(v_, row, values), step.at(step_, row, head),
           step.at(strength_, row, head), step.at(out_, row, values), key_dim_, value_dim_, heads_.rates[head],
           heads_.step_bias[head], heads_.eps, before ? before : after, after},
          snapshot.tokens - done);
      before = after;
      done = snapshot.tokens;
    }
  }

  View q_, k_, v_, step_, strength_, out_;
  DeltaHeads heads_;
  int count_, key_dim_, value_dim_;
  size_t head_floats_, state_at_;
};

}  // namespace

std::unique_ptr<Op> make_unfold(View x, int taps, States& states, View out) {
  return std::make_unique<Conv>(x, checked_taps(taps), std::vector<float>(), states, out);
}

std::unique_ptr<Op> make_conv(View x, const std::vector<float>& weights, const std::vector<float>& bias, States& states,
                              View out) {
  const size_t channels = x.width;
  require(x.width > 0 && weights.size() % channels == 0 && (bias.empty() || bias.size() == channels),
          "a convolution does not fit its input");
  const int taps = checked_taps(weights.size() / channels);
  std::vector<float> by_tap(weights.size() + channels);
  for (size_t i = 0; i < weights.size(); ++i) by_tap[i % taps * channels + i / taps] = weights[i];
  std::copy(bias.begin(), bias.end(), by_tap.begin() + weights.size());
  return std::make_unique<Conv>(x, taps, std::move(by_tap), states, out);
}

std::unique_ptr<Op> make_scan(View x, View step, View b, View c, const std::vector<float>& rates,
                              std::vector<float> skip, States& states, View out) {
  const size_t channels = x.width;
  require(x.width > 0 && step.width == x.width && out.width == x.width && skip.size() == channels && b.width > 0 &&
              b.width <= kMaxStateSize && c.width == b.width && rates.size() == channels * b.width,
          "a scan's operands do not fit each other");
  return std::make_unique<SelectiveScan>(x, step, b, c, rates, std::move(skip), states, out);
}

std::unique_ptr<Op> make_delta_rule(View q, View k, View v, View step, View strength, DeltaHeads heads, States& states,
                                    View out) {
  const int count = step.width;
  const auto divides = [](int width, int parts) {
    return parts > 0 && width > 0 && width % parts == 0 && width / parts <= kMaxStateSize;
  };
  require(divides(k.width, heads.key_heads) && divides(v.width, count) && count <= kMaxDeltaHeads &&
              count % heads.key_heads == 0 && q.width == k.width && out.width == v.width && strength.width == count &&
              heads.rates.size() == static_cast<size_t>(count) && heads.step_bias.size() == heads.rates.size(),
          "a delta rule's operands do not fit each other");
  return std::make_unique<GatedDeltaRule>(q, k, v, step, strength, std::move(heads), states, out);
}

}  // namespace nspeed
