#include "ops/pooling.h"

#include <algorithm>
#include <cmath>

namespace nspeed {
namespace {

// A task is this many columns of one sequence, so that a single long text also spreads over the threads.
constexpr int kTaskColumns = 128;

class PoolRows : public Op {
 public:
  PoolRows(View x, Pooling kind, View out) : x_(x), out_(out), kind_(kind), parts_(divide_up(x.width, kTaskColumns)) {
    require(x.width == out.width, "an op's operands differ in width");
  }
  std::vector<View> views() const override { return {x_, out_}; }

  Work plan(const Step& step, int rows) override {
    require(static_cast<size_t>(rows) == step.sequences.size(), "a pooled sequence gives one row");
    for (const SequenceInput& sequence : step.sequences) {
      require(sequence.past == 0, "a pooled sequence takes one step");
      require(sequence.pool_start >= 0 && sequence.pool_start < sequence.tokens, "a sequence has no rows to pool");
    }
    return {{rows * parts_}};
  }

  void run(const Step& step, int, int begin, int end, const Worker&) const override {
    for (int task = begin; task < end; ++task) {
      const SequenceInput& sequence = step.sequences[task / parts_];
      const int column = task % parts_ * kTaskColumns;
      pool(step.at(x_, sequence.first_row, column), sequence.pool_start, sequence.tokens,
           std::min(kTaskColumns, x_.width - column), step.at(out_, task / parts_, column).data);
    }
  }

 private:
  void pool(Rows x, int start, int stop, int width, float* out) const {
    const auto row = [&](int index) { return x.data + index * x.stride; };
    if (kind_ == Pooling::kFirst || kind_ == Pooling::kLast || kind_ == Pooling::kMax) {
      std::copy_n(row(kind_ == Pooling::kLast ? stop - 1 : start), width, out);
      for (int index = start + 1; kind_ == Pooling::kMax && index < stop; ++index) {
        std::transform(out, out + width, row(index), out, [](float a, float b) { return std::max(a, b); });
      }
      return;
    }
    // In doubles, since a text may have tens of thousands of rows.
    double sums[kTaskColumns] = {}, total = 0;
    for (int index = start; index < stop; ++index) {
      const double weight = kind_ == Pooling::kWeightedMean ? index + 1 : 1;
      const float* const values = row(index);
      for (int i = 0; i < width; ++i) sums[i] += weight * values[i];
      total += weight;
    }
    if (kind_ == Pooling::kMeanSqrtLength) total = std::sqrt(total);
    for (int i = 0; i < width; ++i) out[i] = static_cast<float>(sums[i] / total);
  }

  View x_, out_;
  Pooling kind_;
  int parts_;
};

}  // namespace

std::unique_ptr<Op> make_pool(View x, Pooling kind, View out) { return std::make_unique<PoolRows>(x, kind, out); }

}  // namespace nspeed
