#include "ops/head_linear.h"

#include <algorithm>

#include "ops/stack.h"

namespace nspeed {
namespace {

// Enough that decoding the weights costs little, and few enough that a prompt gives every thread several tasks.
constexpr int kTaskRows = 96;

class HeadLinear : public Op {
 public:
  HeadLinear(View x, const Weight& weight, int heads, View out)
      : x_(x), out_(out), stack_(Stack::of(weight, heads)), heads_(heads), passed_(x.width / heads - weight.columns) {
    require(heads <= kMaxHeads && x.width % heads == 0 && passed_ >= 0 && out.width == heads * (passed_ + stack_.rows),
            "a weight does not fit its heads");
  }

  std::vector<View> views() const override { return {x_, out_}; }

  Work plan(const Step&, int rows) override {
    rows_ = rows;
    Layout worker;
    input_ = OperandSpace(worker, worker, stack_.weight, std::min(rows, kTaskRows));
    sums_at_ = worker.add<float>(kTaskRows * kBlockRows);
    return {{heads_ * divide_up(rows, kTaskRows)}, {}, worker};
  }

  void run(const Step& step, int, int begin, int end, const Worker& worker) const override {
    for (int task = begin; task < end; ++task) {
      const int head = task % heads_, first = task / heads_ * kTaskRows, count = std::min(kTaskRows, rows_ - first);
      const int inputs = stack_.weight.columns, start = head * (passed_ + stack_.rows), block = stack_.widest_block();
      for (int i = 0; i < count; ++i) {
        const float* const x = step.at(x_, first + i, head * (inputs + passed_)).data;
        input_.prepare(step.kernels, x, worker.scratch, i, worker.scratch);
        std::copy_n(x + inputs, passed_, step.at(out_, first + i, start).data);
      }
      for (int column = 0; column < stack_.rows; column += block) {
        const int width = std::min(block, stack_.rows - column);
        const Rows sums = stack_.multiply(step.kernels, head, column, width, input_.in(worker.scratch), 0, count,
                                          part<float>(worker.scratch, sums_at_));
        step.kernels.combine({sums, {}, Activation::kNone, {}, {}, step.at(out_, first, start + passed_ + column)},
                             count, width);
      }
    }
  }

 private:
  View x_, out_;
  Stack stack_;
  int heads_, passed_;

  // Set by `plan` for the current step.
  int rows_ = 0;
  OperandSpace input_;
  size_t sums_at_ = 0;
};

}  // namespace

std::unique_ptr<Op> make_head_linear(View x, const Weight& weight, int heads, View out) {
  return std::make_unique<HeadLinear>(x, weight, heads, out);
}

}  // namespace nspeed
