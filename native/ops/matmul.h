// Several weights times one input, with the norm before them and the elementwise work after them.
#pragma once

#include <memory>

#include "ops/op.h"
#include "ops/row_steps.h"

namespace nspeed {

struct Affine {
  Weight weight;
  std::vector<float> bias;  // May be empty.
};

// out = activation(main(x)) * factor(x) + addend
struct Product {
  Affine main;
  ScaledActivation activation;
  std::optional<Affine> factor;
  std::optional<View> addend;
  View out;
};

// With `two_terms`, int8 activations are followed by a second int8 term that holds their rounding error.
// The prologue runs before the norm, and x may be one of its results. No addend may be.
std::unique_ptr<Op> make_matmul(View x, std::optional<NormWeights> norm, std::vector<Product> products, bool two_terms,
                                RowSteps prologue = {});

}  // namespace nspeed
