// A weight's input on its way to the kernels: transformed, rounded, and laid out in scratch memory.
#pragma once

#include "ops/op.h"
#include "weight.h"

namespace nspeed {

class OperandSpace {
 public:
  OperandSpace() = default;
  // The prepared rows go into `layout`. `own` is each thread's own memory, and may be the same.
  OperandSpace(Layout& layout, Layout& own, const Weight& weight, int rows)
      : weight_(&weight), rows_(rows), group_(activation_group(weight)), block_(activation_block(weight)) {
    const size_t count = rows, width = weight.columns;
    if (weight.compute == Compute::kInt8) {
      values_at_ = layout.add<int8_t>(count * round_up(width, kInt8Slab));
      stats_at_ = layout.add<GroupStats>(count * divide_up(width, group_));
      if (weight.rounding.asymmetric) offsets_at_ = layout.add<float>(count * blocks());
      if (!is_plain()) ranges_at_ = own.add<Range>(blocks());
    } else {
      values_at_ = layout.add<float>(count * round_up(width, kFloatSlab));
    }
    if (has_transform(weight)) row_at_ = own.add<float>(width);
  }

  bool suits(const Weight& weight) const { return take_same_input(weight, *weight_); }
  int blocks() const { return divide_up(weight_->columns, block_); }
  // Whether it is rounded by `Arithmetic::prepare`, which can also give what the rounding lost.
  bool is_plain() const { return has_plain_rounding(*weight_); }

  Operand in(uint8_t* memory) const {
    float* const offsets = weight_->rounding.asymmetric ? part<float>(memory, offsets_at_) : nullptr;
    GroupStats* const stats = part<GroupStats>(memory, stats_at_);
    return {weight_->compute, rows_, group_, memory + values_at_, stats, block_, offsets, weight_->rounding.headroom};
  }

  // x, or else a row of `own` that lasts until the next call.
  const float* transformed(const Kernels& kernels, const float* x, uint8_t* own) const {
    if (!has_transform(*weight_)) return x;
    kernels.transform(weight_->transform, x, weight_->columns, part<float>(own, row_at_));
    return part<float>(own, row_at_);
  }

  // Writes one row from transformed values, with scales that are static or its own.
  void round(const Kernels& kernels, const float* x, uint8_t* memory, int row, uint8_t* own,
             float* residual = nullptr) const {
    const int width = weight_->columns;
    if (is_plain()) {
      return kernels.arithmetic[static_cast<int>(weight_->compute)].prepare(x, width, in(memory), row, residual);
    }
    const bool is_static = weight_->rounding.scope == Scope::kStatic;
    if (!is_static) kernels.find_ranges(x, width, block_, part<Range>(own, ranges_at_));
    kernels.round_within(x, width, is_static ? &weight_->rounding.range : part<Range>(own, ranges_at_), in(memory),
                         row);
  }

  void prepare(const Kernels& kernels, const float* x, uint8_t* memory, int row, uint8_t* own) const {
    round(kernels, transformed(kernels, x, own), memory, row, own);
  }

 private:
  const Weight* weight_ = nullptr;
  int rows_ = 0, group_ = 0, block_ = 0;
  size_t values_at_ = 0, stats_at_ = 0, offsets_at_ = 0, ranges_at_ = 0, row_at_ = 0;
};

// As `Arithmetic::matmul`, for any rounding of the input.
inline void multiply_panels(const Kernels& kernels, const Weight& weight, Panels panels, const Operand& x, int first,
                            int count, float* out) {
  kernels.arithmetic[static_cast<int>(weight.compute)].matmul(weight, panels, x, first, count, out);
  if (x.offsets) kernels.add_offsets(weight, panels, x, first, count, out);
}

}  // namespace nspeed
