// Ops in which each row of the result needs only one row of the input.
#pragma once

#include <memory>

#include "ops/op.h"

namespace nspeed {

// An embedding lookup by one of each row's indices, such as kTokenIndex.
std::unique_ptr<Op> make_embed(const Weight& table, int index, View out, float factor);

// Copies the rows that every request brings as its embeddings.
std::unique_ptr<Op> make_features(View out);

// out = norm(x) + addend
std::unique_ptr<Op> make_norm(View x, NormWeights norm, std::optional<View> addend, View out);

// out = activation(x) * factor + addend
std::unique_ptr<Op> make_elementwise(View x, ScaledActivation activation, std::optional<View> factor,
                                     std::optional<View> addend, View out);

// Copies x, after the norm if there is one, to the step's hidden states when those are wanted.
std::unique_ptr<Op> make_hidden(View x, std::optional<NormWeights> norm);

// Copies the parts side by side.
std::unique_ptr<Op> make_concat(std::vector<View> parts, View out);

// Copies the selected rows of x to the top of `out`.
std::unique_ptr<Op> make_select(View x, View out);

struct Frequencies {
  std::vector<float> normal;
  float magnitude;
  // RoPE. A sequence longer than `long_after` (if not 0) uses `long_ones`, or without them dynamic NTK scaling.
  int long_after;
  std::vector<float> long_ones;
  float dynamic_factor;
};

std::unique_ptr<Op> make_rope_angles(Frequencies frequencies, int index, View out);

std::unique_ptr<Op> make_rope(View x, View angles, int head_dim, bool interleaved, View out);

}  // namespace nspeed
