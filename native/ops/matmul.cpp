#include "ops/matmul.h"

#include <algorithm>
#include <utility>

#include "ops/activation_ranges.h"
#include "ops/operand.h"

namespace nspeed {
namespace {

// Up to this many rows, each thread prepares its own copy of the input, which costs less than a barrier.
constexpr int kPrivateRows = 4;
// Rows per task of the preparing stage.
constexpr int kPrepareRows = 4;
// The most rows per task of the product. Their 64 sums each stay in the L2 cache, and unpacking costs under 1%.
constexpr int kTaskRows = 258;
constexpr int kLeastTaskRows = 48;
constexpr int kTileRows = 6;
constexpr int kTasksPerThread = 16;

// The first two stages run only where several tokens share their scales.
enum Stage { kMeasure, kMerge, kPrepare, kMultiply };

class Matmul : public Op {
 public:
  Matmul(View x, std::optional<NormWeights> norm, std::vector<Product> products, bool two_terms, RowSteps prologue)
      : x_(x), norm_(std::move(norm)), products_(std::move(products)), prologue_(std::move(prologue)) {
    source_ = prologue_.input(x);
    require(!products_.empty(), "a matmul needs a weight");
    terms_ = two_terms && first_weight().compute == Compute::kInt8 && has_plain_rounding(first_weight()) ? 2 : 1;
    if (norm_) norm_->check(x.width);
    for (const Product& product : products_) {
      check(product.main, product.out.width);
      if (product.factor) check(*product.factor, product.out.width);
      require(product.addend.value_or(product.out).width == product.out.width, "an addend does not fit");
    }
  }

  std::vector<View> views() const override {
    std::vector<View> all = prologue_.views();
    for (const Product& product : products_) {
      all.push_back(product.out);
      if (product.addend) all.push_back(*product.addend);
    }
    return all;
  }

  Work plan(const Step& step, int rows) override {
    rows_ = rows;
    split(step.threads);
    const size_t sequences = step.sequences.size();
    is_pooled_ = shares_scales_between_tokens(first_weight()) && rows > 1 && step.tokens.size() > sequences;
    Layout shared, worker;
    input_ = OperandSpace(is_private() ? worker : shared, worker, first_weight(), rows * terms_);
    if (is_pooled_) ranges_.plan(step, shared, rows, input_.blocks());
    row_at_ = worker.add<float>(x_.width);
    prologue_at_ = worker.add<float>(prologue_.floats());
    main_at_ = worker.add<float>(task_rows_ * terms_ * kBlockRows);
    factor_at_ = worker.add<float>(task_rows_ * terms_ * kBlockRows);
    const int runs = is_private() ? 0 : divide_up(rows, kPrepareRows);
    return {{is_pooled_ ? runs : 0, is_pooled_ ? ranges_.sequences() : 0, runs, blocks_ * divide_up(rows, task_rows_)},
            shared,
            worker};
  }

  void run(const Step& step, int stage, int begin, int end, const Worker& worker) const override {
    uint8_t* const memory = is_private() ? worker.scratch : step.shared;
    if (stage == kMerge) {
      for (int sequence = begin; sequence < end; ++sequence) ranges_.merge(step, sequence);
      return;
    }
    if (stage != kMultiply) {
      const int first = begin * kPrepareRows, stop = std::min(end * kPrepareRows, rows_);
      return stage == kMeasure ? measure(step, first, stop, worker) : prepare(step, memory, first, stop, worker);
    }
    // Of the threads that each run the prologue, the one with the first task stores its results.
    const bool stores = begin == 0 && !prologue_.empty();
    if (is_private() && (worker.fresh || stores)) prepare(step, memory, 0, rows_, worker, stores);
    const Operand x = input_.in(memory);
    for (int task = begin; task < end; ++task) {
      int block = task % blocks_;
      const Product* product = products_.data();
      for (; block * block_rows_ >= product->out.width; ++product) block -= divide_up(product->out.width, block_rows_);
      multiply(step, x, *product, block * block_rows_, task / blocks_ * task_rows_, worker);
    }
  }

 private:
  bool is_private() const { return rows_ <= kPrivateRows && !is_pooled_; }
  const Weight& first_weight() const { return products_[0].main.weight; }

  int count_blocks() const {
    int blocks = 0;
    for (const Product& product : products_) blocks += divide_up(product.out.width, block_rows_);
    return blocks;
  }

  // Tasks are as large as they can be while every thread gets several. Many rows are divided first, then the blocks.
  void split(int threads) {
    const int wanted = threads == 1 ? 1 : kTasksPerThread * threads;
    block_rows_ = kBlockRows;
    const int parts = std::max(divide_up(rows_ * terms_, kTaskRows),
                               std::min(divide_up(wanted, count_blocks()), rows_ / kLeastTaskRows));
    task_rows_ = round_up(divide_up(rows_, parts), kTileRows);
    if (rows_ * terms_ == 1 && count_blocks() < wanted) block_rows_ = kBlockRows / 2;  // That costs one token nothing.
    if (count_blocks() * parts < threads) block_rows_ = kLanes;
    blocks_ = count_blocks();
  }

  void check(const Affine& affine, int outputs) const {
    const Weight& weight = affine.weight;
    require(weight.columns == x_.width && weight.rows == outputs, "a weight does not fit its input or output");
    require(affine.bias.empty() || affine.bias.size() == static_cast<size_t>(outputs), "a bias does not fit");
    require(take_same_input(weight, first_weight()), "the weights need different inputs");
  }

  const float* transformed(const Step& step, int row, const Worker& worker, bool stores = true) const {
    const RowSteps::Row own = {step, row, part<float>(worker.scratch, prologue_at_), stores};
    prologue_.run(own);
    const float* values = own[source_];
    if (norm_) {
      norm_->apply(step.kernels, values, part<float>(worker.scratch, row_at_));
      values = part<float>(worker.scratch, row_at_);
    }
    return input_.transformed(step.kernels, values, worker.scratch);
  }

  void measure(const Step& step, int begin, int end, const Worker& worker) const {
    const int block = activation_block(first_weight());
    for (int row = begin; row < end; ++row) {
      step.kernels.find_ranges(transformed(step, row, worker), x_.width, block, ranges_.of_row(step, row));
    }
  }

  void prepare(const Step& step, uint8_t* memory, int begin, int end, const Worker& worker, bool stores = true) const {
    float* const lost = terms_ == 2 ? part<float>(worker.scratch, row_at_) : nullptr;
    for (int row = begin; row < end; ++row) {
      const float* const values = transformed(step, row, worker, stores);
      if (is_pooled_) {
        step.kernels.round_within(values, x_.width, ranges_.merged(step, row), input_.in(memory), row);
        continue;
      }
      input_.round(step.kernels, values, memory, row * terms_, worker.scratch, lost);
      if (lost) input_.round(step.kernels, lost, memory, row * terms_ + 1, worker.scratch);
    }
  }

  // The sums of one block of an affine map, with its bias still to be added.
  Combine sums(const Step& step, const Operand& x, const Affine& affine, int column, int first, int count,
               float* memory) const {
    const Panels panels = {column / kLanes, divide_up(std::min(block_rows_, affine.weight.rows - column), kLanes)};
    multiply_panels(step.kernels, affine.weight, panels, x, first * terms_, count * terms_, memory);
    const Rows rows = {memory, kBlockRows * terms_};
    if (terms_ == 2) {
      const Rows second = {memory + kBlockRows, rows.stride};
      step.kernels.combine({rows, second, Activation::kNone, {}, {}, rows}, count, panels.count * kLanes);
    }
    float* const bias = affine.bias.empty() ? nullptr : const_cast<float*>(affine.bias.data()) + column;
    return {rows, {bias, 0}, Activation::kNone, {}, {}, rows};
  }

  void multiply(const Step& step, const Operand& x, const Product& product, int column, int first,
                const Worker& worker) const {
    const int count = std::min(task_rows_, rows_ - first);
    const int width = std::min(block_rows_, product.out.width - column);
    Combine result = sums(step, x, product.main, column, first, count, part<float>(worker.scratch, main_at_));
    if (product.factor) {
      const Combine factor =
          sums(step, x, *product.factor, column, first, count, part<float>(worker.scratch, factor_at_));
      if (factor.bias.data) step.kernels.combine(factor, count, width);
      result.factor = factor.out;
    }
    product.activation.set(result);
    result.addend = step.at(product.addend, first, column);
    result.out = step.at(product.out, first, column);
    step.kernels.combine(result, count, width);
  }

  View x_;
  std::optional<NormWeights> norm_;
  std::vector<Product> products_;
  RowSteps prologue_;
  RowSteps::Place source_;
  int terms_;

  // Set by `plan` for the current step.
  int rows_ = 0, task_rows_ = 0, block_rows_ = 0, blocks_ = 0;
  bool is_pooled_ = false;  // Whether any tokens share their scales.
  OperandSpace input_;
  SharedRanges ranges_;
  size_t row_at_ = 0, prologue_at_ = 0, main_at_ = 0, factor_at_ = 0;
};

}  // namespace

std::unique_ptr<Op> make_matmul(View x, std::optional<NormWeights> norm, std::vector<Product> products, bool two_terms,
                                RowSteps prologue) {
  return std::make_unique<Matmul>(x, std::move(norm), std::move(products), two_terms, std::move(prologue));
}

}  // namespace nspeed
