// Matrices that lie one below the other in a weight, and the scratch memory of their inputs.
#pragma once

#include "ops/op.h"
#include "weight.h"

namespace nspeed {

// Where the prepared rows of a weight's input lie in scratch memory.
class OperandSpace {
 public:
  OperandSpace() = default;
  OperandSpace(Layout& layout, const Weight& weight, int rows)
      : compute_(weight.compute), rows_(rows), width_(weight.columns), group_(activation_group(weight)) {
    const size_t count = rows;
    if (compute_ == Compute::kInt8) {
      values_at_ = layout.add<int8_t>(count * round_up(width_, kInt8Slab));
      stats_at_ = layout.add<GroupStats>(count * divide_up(width_, group_));
    } else {
      values_at_ = layout.add<float>(count * round_up(width_, kFloatSlab));
    }
  }

  bool suits(const Weight& weight) const { return weight.compute == compute_ && activation_group(weight) == group_; }
  Operand in(uint8_t* memory) const {
    return {compute_, rows_, group_, memory + values_at_, part<GroupStats>(memory, stats_at_)};
  }
  void prepare(const Kernels& kernels, const float* x, uint8_t* memory, int row) const {
    kernels.arithmetic[static_cast<int>(compute_)].prepare(x, width_, in(memory), row, nullptr);
  }

 private:
  Compute compute_ = Compute::kF32;
  int rows_ = 0, width_ = 0, group_ = 0;
  size_t values_at_ = 0, stats_at_ = 0;
};

// Matrix i is `rows` rows of the weight, from row first + i * stride on.
struct Stack {
  Weight weight;
  int first, stride, rows;

  // Part `index` of the `parts` that each of `count` matrices is cut into.
  static Stack of(const Weight& weight, int count, int index = 0, int parts = 1) {
    require(count > 0 && weight.rows % count == 0 && weight.rows / count % parts == 0,
            "a weight is not whole matrices");
    const int stride = weight.rows / count;
    return {weight, index * (stride / parts), stride, stride / parts};
  }

  // The most outputs of one `multiply`. If a matrix may start inside a panel, they can touch one panel more.
  int widest_block() const {
    const bool is_aligned = first % kLanes == 0 && (stride % kLanes == 0 || stride == weight.rows);
    return is_aligned ? kBlockRows : kBlockRows - kLanes;
  }

  // Outputs [column, column + width) of a matrix for rows [row, row + count) of x. `sums` holds [count][kBlockRows].
  Rows multiply(const Kernels& kernels, int matrix, int column, int width, const Operand& x, int row, int count,
                float* sums) const {
    const int start = first + matrix * stride + column, shift = start % kLanes;
    const Panels panels = {start / kLanes, divide_up(shift + width, kLanes)};
    kernels.arithmetic[static_cast<int>(weight.compute)].matmul(weight, panels, x, row, count, sums);
    return {sums + shift, kBlockRows};
  }
};

}  // namespace nspeed
