#include "ops/matmul.h"

#include <algorithm>
#include <utility>

#include "weight.h"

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

class Matmul : public Op {
 public:
  Matmul(View x, std::optional<NormWeights> norm, std::vector<Product> products, bool two_terms)
      : x_(x), norm_(std::move(norm)), products_(std::move(products)) {
    require(!products_.empty(), "a matmul needs a weight");
    compute_ = products_[0].main.weight.compute;
    group_ = activation_group(products_[0].main.weight);
    terms_ = two_terms && compute_ == Compute::kInt8 ? 2 : 1;
    if (norm_) norm_->check(x.width);
    for (const Product& product : products_) {
      check(product.main, product.out.width);
      if (product.factor) check(*product.factor, product.out.width);
      require(product.addend.value_or(product.out).width == product.out.width, "an addend does not fit");
    }
  }

  std::vector<View> views() const override {
    std::vector<View> all = {x_};
    for (const Product& product : products_) {
      all.push_back(product.out);
      if (product.addend) all.push_back(*product.addend);
    }
    return all;
  }

  Work plan(const Step& step, int rows) override {
    rows_ = rows;
    split(step.threads);
    const size_t operand_rows = static_cast<size_t>(rows) * terms_;
    Layout operand, worker;
    if (compute_ == Compute::kInt8) {
      operand.add<int8_t>(operand_rows * round_up(x_.width, kInt8Slab));
      stats_at_ = operand.add<GroupStats>(operand_rows * divide_up(x_.width, group_));
    } else {
      operand.add<float>(operand_rows * round_up(x_.width, kFloatSlab));
    }
    if (is_private()) worker.add<uint8_t>(operand.bytes());
    row_at_ = worker.add<float>(x_.width);
    main_at_ = worker.add<float>(task_rows_ * terms_ * kBlockRows);
    factor_at_ = worker.add<float>(task_rows_ * terms_ * kBlockRows);
    return {{is_private() ? 0 : divide_up(rows, kPrepareRows), blocks_ * divide_up(rows, task_rows_)},
            operand.bytes(),
            worker.bytes()};
  }

  void run(const Step& step, int stage, int begin, int end, const Worker& worker) const override {
    uint8_t* const memory = is_private() ? worker.scratch : step.shared;
    const Operand x = {compute_, rows_ * terms_, group_, memory, part<GroupStats>(memory, stats_at_)};
    if (stage == 0) return prepare(step, x, begin * kPrepareRows, std::min(end * kPrepareRows, rows_), worker);
    if (is_private() && worker.fresh) prepare(step, x, 0, rows_, worker);
    for (int task = begin; task < end; ++task) {
      int block = task % blocks_;
      const Product* product = products_.data();
      for (; block * block_rows_ >= product->out.width; ++product) block -= divide_up(product->out.width, block_rows_);
      multiply(step, x, *product, block * block_rows_, task / blocks_ * task_rows_, worker);
    }
  }

 private:
  bool is_private() const { return rows_ <= kPrivateRows; }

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

  const Arithmetic& arithmetic(const Step& step) const { return step.kernels.arithmetic[static_cast<int>(compute_)]; }

  void check(const Affine& affine, int outputs) const {
    const Weight& weight = affine.weight;
    require(weight.columns == x_.width && weight.rows == outputs, "a weight does not fit its input or output");
    require(affine.bias.empty() || affine.bias.size() == static_cast<size_t>(outputs), "a bias does not fit");
    require(weight.compute == compute_ && activation_group(weight) == group_, "the weights need different inputs");
  }

  void prepare(const Step& step, const Operand& x, int begin, int end, const Worker& worker) const {
    float* const spare = part<float>(worker.scratch, row_at_);
    for (int row = begin; row < end; ++row) {
      const float* values = step.at(x_, row).data;
      if (norm_) {
        norm_->apply(step.kernels, values, spare);
        values = spare;
      }
      arithmetic(step).prepare(values, x_.width, x, row * terms_, terms_ == 2 ? spare : nullptr);
      if (terms_ == 2) arithmetic(step).prepare(spare, x_.width, x, row * terms_ + 1, nullptr);
    }
  }

  // The sums of one block of an affine map, with its bias still to be added.
  Combine sums(const Step& step, const Operand& x, const Affine& affine, int column, int first, int count,
               float* memory) const {
    const Panels panels = {column / kLanes, divide_up(std::min(block_rows_, affine.weight.rows - column), kLanes)};
    arithmetic(step).matmul(affine.weight, panels, x, first * terms_, count * terms_, memory);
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
    product.curve.set(result);
    result.addend = step.at(product.addend, first, column);
    result.out = step.at(product.out, first, column);
    step.kernels.combine(result, count, width);
  }

  View x_;
  std::optional<NormWeights> norm_;
  std::vector<Product> products_;
  Compute compute_;
  int group_, terms_;

  // For the step that was planned last.
  int rows_ = 0, task_rows_ = 0, block_rows_ = 0, blocks_ = 0;
  size_t stats_at_ = 0, row_at_ = 0, main_at_ = 0, factor_at_ = 0;
};

}  // namespace

std::unique_ptr<Op> make_matmul(View x, std::optional<NormWeights> norm, std::vector<Product> products,
                                bool two_terms) {
  return std::make_unique<Matmul>(x, std::move(norm), std::move(products), two_terms);
}

}  // namespace nspeed
