// Checks a weight's description against its bytes, and works out where a panel's parts lie.
#pragma once

#include <memory>
#include <vector>

#include "kernels/api.h"

namespace nspeed {

// What a `Grid` points into: a point for every possible index.
struct GridPoints {
  std::vector<uint32_t> points;
  int index_bits;
  bool is_signed;
};

struct Coding {
  int bits;
  CodeMap map;
  int bias;
  std::vector<float> table;
  int group;  // 0 for one group per row.
  Offset offset;
  int sub_bits, sub_bias;
  Factors factors = Factors::kLinear;
  float sub_step = 1;
  std::shared_ptr<const GridPoints> grid = {};  // For a table's codes. It must outlive the weight.
};

Weight plain_weight(const uint8_t* data, size_t bytes, int rows, int columns, Number number, Compute compute);

// A checked description, which does not point to data yet.
Weight tiled_layout(int rows, int columns, Number scales, Compute compute, const Coding& coding);

Weight tiled_weight(const uint8_t* data, size_t bytes, int rows, int columns, Number scales, Compute compute,
                    const Coding& coding);

// Some rows of a weight, from the start of a panel on. It points into the same data.
Weight weight_rows(const Weight& weight, int first, int count);

// The arrays that a `Transform` points into. Each may be empty.
struct InputTransform {
  std::vector<int32_t> order;
  std::vector<float> scales;
  int hadamard;
};

void set_transform(Weight& weight, const InputTransform& transform);

// Rounds the input of linear codes as for the trellis whose values they hold.
void leave_headroom(Weight& weight);

// Returns what `rounding.sums` then points into.
std::vector<float> set_rounding(Weight& weight, const Kernels& kernels, Scope scope, bool asymmetric, Range range);

inline bool has_transform(const Weight& weight) {
  return weight.transform.order || weight.transform.scales || weight.transform.hadamard;
}
inline bool has_plain_rounding(const Weight& weight) {
  return weight.rounding.scope == Scope::kTokenBlock && !weight.rounding.asymmetric;
}
inline bool shares_scales_between_tokens(const Weight& weight) {
  return weight.rounding.scope == Scope::kBlock || weight.rounding.scope == Scope::kTensor;
}

// How many int8 activations are summed as integers in a product with this weight, and how many share a scale.
int activation_group(const Weight& weight);
int activation_block(const Weight& weight);

// Whether one prepared input serves both. Transforms count as equal only if they are the same object.
bool take_same_input(const Weight& a, const Weight& b);

}  // namespace nspeed
