// Checks a weight's description against its bytes, and works out where a panel's parts lie.
#pragma once

#include <vector>

#include "kernels/api.h"

namespace nspeed {

struct Coding {
  int bits;
  CodeMap map;
  int bias;
  std::vector<float> table;
  int group;  // 0 for one group per row.
  Offset offset;
  int sub_bits, sub_bias;
};

Weight plain_weight(const uint8_t* data, size_t bytes, int rows, int columns, Number number, Compute compute);

// Without its data.
Weight tiled_layout(int rows, int columns, Number scales, Compute compute, const Coding& coding);

Weight tiled_weight(const uint8_t* data, size_t bytes, int rows, int columns, Number scales, Compute compute,
                    const Coding& coding);

// How many int8 activations share a scale in a product with this weight.
int activation_group(const Weight& weight);

}  // namespace nspeed
