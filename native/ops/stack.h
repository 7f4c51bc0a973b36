// A stack of matrices in one weight, one below the other: those of the experts, or of the heads.
#pragma once

#include "ops/operand.h"

namespace nspeed {

// Matrix i is `rows` rows of the weight, from row first + i * stride on.
struct Stack {
  Weight weight;
  int first, stride, rows;

  // Part `index` of the `parts` that each of `count` matrices is cut into.
  static Stack of(const Weight& weight, int count, int index = 0, int parts = 1) {
    require(count > 0 && weight.rows % count == 0 && weight.rows / count % parts == 0,
            "a weight is not whole matrices");
    require(!shares_scales_between_tokens(weight), "the tokens of experts and heads cannot share activation scales");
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
    multiply_panels(kernels, weight, panels, x, row, count, sums);
    return {sums + shift, kBlockRows};
  }
};

}  // namespace nspeed
